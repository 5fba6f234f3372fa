"""The rules by which a run, a task or a conversation is taken to be a caller's."""

import time
from dataclasses import replace

import pytest

from gateway.core.caller import Caller
from gateway.core.failure import Failure
from gateway.core.record import RunRecord
from gateway.runs.ownership import contradicts, is_unique, needs_proof, proves

RANDOM = "3f2b8c1e-9d4a-4e7b-a6c5-0123456789ab"
ANN = Caller("ann")


def record(run_id="run", **fields):
    return replace(RunRecord(run_id, "ann", "", "echo", "flow", "trace", time.time()), **fields)


def task(context=None, *sent):
    history = [{"messageId": each, "role": "ROLE_USER"} for each in sent]
    return {"history": history} | ({"contextId": context} if context else {})


@pytest.mark.parametrize(
    ("known", "shown", "verdict"),
    [
        ({"remote_task": RANDOM}, task(), "same"),
        ({"remote_context": RANDOM}, task(RANDOM), "same"),
        ({"message_id": RANDOM}, task("c1", "other", RANDOM), "same"),
        ({"remote_context": RANDOM}, task(), "unknown"),
        ({"message_id": RANDOM}, task("c1"), "unknown"),
        ({"remote_context": "c1", "message_id": "1"}, task("c1", "1"), "unknown"),
        ({}, task("c1", "1"), "unknown"),
        ({"remote_context": RANDOM}, task("c1"), "another"),
        ({"message_id": RANDOM}, task("c1", "other"), "another"),
    ],
)
def test_a_task_is_the_records_only_by_something_random_that_both_have(known, shown, verdict):
    known = record(**{"remote_task": "task-1", **known})
    assert (proves(known, shown), contradicts(known, shown)) == (verdict == "same", verdict == "another")


def test_only_a_named_callers_counted_id_needs_proof():
    cases = [("ann", "task-1"), ("ann", RANDOM), ("ann", None), ("", "task-1")]
    assert [needs_proof(record(caller=caller), id) for caller, id in cases] == [True, False, False, False]


@pytest.mark.parametrize(
    ("enough", "too_little"),
    [
        ("00000000-0000-0000-0000-000001234567", "00000000-0000-0000-0000-000000123456"),
        ("a1b2c3d44444", "a1b2c3d4444"),
        ("a1b2c3d44444", "a1b2c3dddddd"),
        (" " * 244 + "a1b2c3d44444", " " * 245 + "a1b2c3d44444"),
    ],
)
def test_where_an_id_begins_to_look_random(enough, too_little):
    assert (is_unique(enough), is_unique(too_little)) == (True, False)


@pytest.mark.parametrize("hidden", [False, True])
@pytest.mark.parametrize("caller", [ANN, Caller("ann", user="joe"), Caller("bob"), Caller("root", admin=True)])
async def test_a_run_is_its_callers_alone_and_an_admin_may_only_look(serve, caller, hidden):
    async def found(lookup):
        try:
            return (await lookup).id == "run"
        except Failure:
            return False

    services = (await serve()).runtime.services
    await services.store.save(record(task_id="task", hidden=hidden), True)
    ownership, owner = services.ownership, caller is ANN
    assert await found(ownership.run(caller, "run")) == await found(ownership.task(caller, "task")) == (owner > hidden)
    assert await found(ownership.run(caller, "run", to_show=True)) == (owner or caller.admin)
    assert await found(ownership.task(caller, "task", for_flow=True)) == owner
    assert not await found(ownership.run(caller, "no such run", to_show=True))


async def test_a_conversation_gives_only_the_callers_own_runs_in_it_newest_first(serve):
    services, now = (await serve()).runtime.services, time.time()
    for age, (name, caller, context) in enumerate(
        [("a", "bob", "c"), ("b", "ann", "x"), ("d", "ann", "c"), ("c", "ann", "c")]
    ):
        run = record(name, caller=caller, holder=name, context_id=context, context_key="c", started=now - age)
        await services.store.save(run, True)
    assert [run.id for run in await services.ownership.conversations(ANN, "c")] == ["d", "c"]
