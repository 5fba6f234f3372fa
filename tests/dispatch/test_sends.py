"""When a caller who needs a task gets one of the gateway's, and what becomes of the run if it leaves first."""

import asyncio
import time

import pytest

from gateway import Failure, Reason
from gateway.dispatch import sends
from tests.dispatch.scripted import HOLDER, attempt, call, emit, hang, settle
from tests.harness import eventually


def chained(**fields):
    plain = call(waits=False, **fields)
    return plain._replace(origin=plain.origin._replace(path=("outer@1/work",)))


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(sends, "LOCAL_ID_TIMEOUT", 0.001)
    monkeypatch.setattr(sends, "AGENT_ID_TIMEOUT", 0.004)
    monkeypatch.setattr(sends, "CHAIN_ID_TIMEOUT", 3600.0)


async def test_a_caller_who_asked_for_no_waiting_gets_a_task_from_a_silent_agent(runtime, add, monkeypatch):
    monkeypatch.setattr(sends, "AGENT_ID_TIMEOUT", 0.1)
    add("a", hang, traits=HOLDER)
    began = time.monotonic()
    run, reply = await asyncio.wait_for(runtime.sends.send(call(waits=False, detached=True)), 10)
    assert (reply["task"]["id"], run.outcome) == (run.record.id, None)
    assert time.monotonic() - began > 0.05, "the agent has its chance first"


@pytest.mark.parametrize("caller", ["reader", "gateway", "in no hurry"])
async def test_a_caller_who_can_wait_gets_the_agents_own_task(runtime, add, monkeypatch, caller):
    add("a", attempt(lambda request: asyncio.sleep(0.05), emit("working"), hang), traits=HOLDER)
    if caller == "in no hurry":
        monkeypatch.setattr(sends, "AGENT_ID_TIMEOUT", 3600.0)
        run, _ = await runtime.sends.send(call(waits=False, detached=True))
    else:
        run = (await runtime.sends.stream(chained() if caller == "gateway" else call(waits=False))).run
    assert run.record.task_id == "t1"


@pytest.mark.parametrize("queued", [False, True])
async def test_an_outer_gateway_gets_a_task_to_cancel_from_a_queue_or_in_the_end(runtime, add, monkeypatch, queued):
    agent = add("a", hang, traits=HOLDER, max_concurrency=1)
    if queued:
        await runtime.dispatcher.start(call(detached=True))
        await eventually(lambda: agent.requests)
    else:
        monkeypatch.setattr(sends, "CHAIN_ID_TIMEOUT", 0.008)
    run = (await asyncio.wait_for(runtime.sends.stream(chained()), 10)).run
    assert run.record.task_id == run.record.id


@pytest.mark.parametrize("webhook", [False, True])
async def test_a_reader_who_leaves_before_there_is_a_task_cancels_the_run_after_any_webhook_is_set(
    runtime, add, webhook
):
    named, told = asyncio.Event(), []

    async def on_task(run):
        told.append((run.record.task_id, run.outcome))

    agent = add("a", attempt(named, emit("working"), hang), traits=HOLDER)
    opening = asyncio.create_task(runtime.sends.stream(call(waits=False), on_task if webhook else None))
    [request] = await eventually(lambda: agent.requests)
    run = runtime.active.by_id[request.run_id]
    opening.cancel()
    with pytest.raises(asyncio.CancelledError):
        await opening
    named.set()
    await asyncio.wait_for(run.wait(), 10)
    assert (run.outcome.reason, told) == (Reason.CANCELED, [("t1", None)] * webhook)


async def test_a_webhook_that_is_refused_fails_the_call_and_cancels_its_run(runtime, add):
    runs = []

    async def refuse(run):
        runs.append(run)
        raise Failure(Reason.INVALID_PARAMS, "Refused.")

    add("a", attempt(emit("working"), hang), traits=HOLDER)
    with pytest.raises(Failure, match="Refused"):
        await runtime.sends.stream(call(waits=False), refuse)
    await asyncio.wait_for(runs[0].wait(), 10)
    assert runs[0].outcome.reason is Reason.CANCELED


async def test_a_caller_who_reads_no_events_does_not_hold_back_its_run(runtime, add):
    async def chatter(request):
        for _ in range(100):
            await request.progress("busy")

    add("a", chatter)
    run, _ = await runtime.sends.send(call(waits=False, detached=True))
    await asyncio.wait_for(run.wait(), 10)
    assert run.record.state == "completed"


@pytest.mark.parametrize("stop", ["cancel", "end"])
async def test_a_caller_who_waits_and_has_a_webhook_gets_the_end_of_the_run(runtime, add, stop):
    told = asyncio.Event()

    async def on_task(run):
        run.cancel() if stop == "cancel" else told.set()

    add("a", attempt(emit("working"), told, lambda request: settle(), emit("completed")), traits=HOLDER)
    _, reply = await runtime.sends.send(call(detached=True), on_task)
    assert reply["task"]["status"]["state"] == ("TASK_STATE_CANCELED" if stop == "cancel" else "TASK_STATE_COMPLETED")
