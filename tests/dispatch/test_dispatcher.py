"""Admission, hanging up and shutting down."""

import asyncio

import pytest

from gateway import Failure, Reason
from tests import fake_agent as fake
from tests.dispatch.scripted import Faults, call, hang
from tests.harness import eventually


async def test_the_gateway_takes_exactly_max_calls(runtime, add):
    runtime.limits.max_calls = 2
    for name in "ab":
        add(name, hang)
        await runtime.dispatcher.start(call(agent=name, detached=True))
    with pytest.raises(Failure) as raised:
        await runtime.dispatcher.execute(call(skill="unknown"))
    assert (raised.value.reason, raised.value.retry_after) == (Reason.OVERLOADED, 1)


async def test_a_background_run_is_on_record_before_its_id_is_given_out(runtime, add):
    add("a", hang)
    assert await runtime.store.run((await runtime.dispatcher.start(call(detached=True))).record.id)


async def test_a_stream_that_is_left_while_its_run_is_being_announced_is_canceled(runtime, add):
    agent, faults = add("a", hang), Faults(runtime.store)
    faults.queue("save", write := asyncio.Event())
    stream = runtime.dispatcher.stream(call(waits=False), announce=True)
    entering = asyncio.create_task(stream.__aenter__())
    await eventually(lambda: faults.begun["save"])
    entering.cancel()
    with pytest.raises(asyncio.CancelledError):
        await entering
    write.set()
    await asyncio.wait_for(stream.run.wait(), 10)
    assert (stream.run.outcome.reason, stream.run.outcome.ran, agent.requests) == (Reason.CANCELED, False, [])


async def test_a_reader_who_has_left_does_not_hold_back_a_detached_run(runtime, add):
    async def chatter(request):
        for _ in range(100):
            await request.progress("busy")

    add("a", chatter)
    async with runtime.dispatcher.stream(call(waits=False, detached=True)) as stream:
        pass
    await asyncio.wait_for(stream.run.wait(), 10)
    assert stream.run.record.state == "completed"


async def test_a_drain_lets_running_calls_finish(runtime, add):
    release = asyncio.Event()
    add("a", lambda request: release.wait())
    run = await runtime.dispatcher.start(call(detached=True))
    closing = asyncio.create_task(runtime.dispatcher.close(30))
    await eventually(lambda: runtime.dispatcher.draining)
    release.set()
    await closing
    assert run.record.state == "completed"


async def test_a_shutdown_hands_over_only_the_detached_tasks_that_are_on_record(gateway, worker):
    worker.always(fake.ack(), fake.hang())
    runtime = gateway.runtime
    dispatcher = runtime.dispatcher
    kept = await dispatcher.start(call(skill="echo", waits=False, detached=True, record=True))
    async with dispatcher.stream(call(skill="echo", waits=False)) as attended:
        await eventually(lambda: len(runtime.active.by_task) == 2)
        worker.queue(fake.hang())
        unnamed = await dispatcher.start(call(skill="echo", waits=False, detached=True))
        await worker.until(lambda: len(worker.sends) == 3)
        await dispatcher.close(0)
    stored = [(await runtime.store.run(run.record.id)).state for run in (kept, attended.run, unnamed)]
    assert (stored, kept.outcome.ran, runtime.active.by_id) == (["working", "canceled", "canceled"], True, {})
    await worker.until(lambda: worker.cancels)
    assert worker.cancels == [attended.run.record.remote_task]


async def test_an_observer_that_crashes_keeps_no_other_from_hearing_of_a_runs_end(runtime, add):
    ended = []
    add("a")
    runtime.services.observers.on_end += [lambda run: 1 / 0, ended.append]
    run = await runtime.dispatcher.execute(call())
    assert (ended, run.result().text) == ([run], "done")


async def test_a_run_is_not_retried_while_it_or_a_retry_of_it_may_be_running(serve, worker):
    gateway = await serve(gateway={"capture": "all"}, agents={"a": {"url": worker.url, "retry": 1}})
    worker.queue(fake.http(503)).always(fake.ack(), fake.hang())
    failed = (await gateway.error("skill.execute", skill="echo")).metadata["runId"]
    retrying = asyncio.create_task(gateway.error("run.retry", runId=failed))
    await worker.until(lambda: len(worker.executions) == 1)
    [second] = gateway.runtime.active.by_id
    assert "under way" in (await gateway.error("run.retry", runId=second, repeat=True)).message
    retrying.cancel()
    await eventually(lambda: not gateway.runtime.active.by_id)
    assert second in (await gateway.error("run.retry", runId=failed)).message


async def test_a_retry_that_is_turned_away_can_be_made_again(serve, worker):
    gateway = await serve(gateway={"capture": "all"}, agents={"a": {"url": worker.url, "retry": 1}})
    worker.queue(fake.http(503))
    failed = (await gateway.error("skill.execute", skill="echo", content="hello")).metadata["runId"]
    gateway.runtime.limits.max_calls = 0
    assert (await gateway.error("run.retry", runId=failed)).reason == "OVERLOADED"
    gateway.runtime.limits.max_calls = 10
    assert (await gateway.call("run.retry", runId=failed))["text"] == "hello"
