"""Guards on the reads of a task, and on the conversations of a guarded flow's steps."""

from dataclasses import replace

import pytest

from gateway import Failure, Reason
from gateway.core.failure import AgentError
from gateway.runs.remote import Asker
from tests import fake_agent as fake
from tests.dispatch.scripted import Keeper, call


@pytest.fixture
async def runtime(serve):
    return (await serve(guards={"pii": {"skills": "work", "on": "answer", "redact": "secret"}})).runtime


@pytest.mark.parametrize(("skill", "said"), [("work", "a [redacted]"), ("other", "a secret")])
@pytest.mark.parametrize("kind", [Failure, AgentError])
async def test_a_failed_read_keeps_its_kind_and_is_guarded_as_its_task_is(runtime, add, skill, said, kind):
    keeper = Keeper("input_required")
    add("a", keeper.report, traits=keeper.traits, skills=["work", "other"], retry=1)
    await runtime.dispatcher.execute(call(skill=skill))
    lost = Failure(Reason.AGENT_UNAVAILABLE, "a secret")
    keeper.fault = lost if kind is Failure else AgentError({"code": -32603, "message": "a secret"})
    with pytest.raises(kind) as raised:
        await runtime.tasks.get(Asker(call().origin), "t1")
    assert said in str(raised.value)


async def test_a_guarded_failure_keeps_the_gateways_own_metadata_and_hides_the_rest(runtime, add):
    add("a", Failure(Reason.FORBIDDEN, "No.", metadata={"step": "secret", "quote": "secret"}))
    metadata = (await runtime.dispatcher.execute(call())).outcome.metadata
    assert (metadata["step"], metadata["quote"]) == ("secret", "[redacted]")


async def test_the_conversation_of_a_hidden_step_whose_flow_has_expired_gets_every_guard(runtime, add):
    add("a", "a secret", skills=["other"])
    first = await runtime.dispatcher.execute(call(skill="other", context_id="chat"))
    await runtime.store.save(replace(first.record, hidden=True, parent_id="expired"))
    second = await runtime.dispatcher.execute(call(skill="other", context_id="chat"))
    assert (first.result().text, second.result().text) == ("a secret", "a [redacted]")


def broken(content):
    raise ConnectionError


async def test_a_read_whose_guard_is_broken_fails_and_says_that_the_work_ran(serve, worker):
    worker.always(fake.ask())
    gateway = await serve(agents={"a": {"url": worker.url}})
    task_id = (await gateway.execute())["taskId"]
    await gateway.reload("[agents.a]", '[guards.g]\ncall = "tests.dispatch.test_screening:broken"\n[agents.a]')
    error = await gateway.error("GetTask", id=task_id)
    assert (error.reason, error.ran) == ("REFUSED", "perhaps")
