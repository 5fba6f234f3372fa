"""Tasks and conversations belong to an agent, and not to an address."""

import asyncio

import pytest

from tests import fake_agent as fake
from tests.harness import eventually

CALLERS = {"ann": {"key": "a"}, "bob": {"key": "b"}}


async def sibling(agent, of):
    """A replica with the same task store."""
    replica = await agent(sequential_ids=of.sequential_ids)
    replica.tasks = of.tasks
    return replica


@pytest.mark.parametrize("counted", [False, True])
@pytest.mark.parametrize("callers", [{}, CALLERS])
async def test_waiting_tasks_follow_their_agent_to_the_replica_that_has_them(serve, agent, counted, callers):
    old = await agent(sequential_ids=counted)
    served = await serve(agents={"a": {"url": old.url}}, callers=callers)
    gateway = served.with_key("a")
    old.queue(fake.ask("Which?"), times=3)
    answered, fetched, canceled = [(await gateway.execute())["taskId"] for _ in range(3)]
    empty, new = await agent(), await sibling(agent, old)
    await served.reload(f'"{old.url}"', f'["{empty.url}", "{new.url}"]')
    await old.stop()
    new.queue(fake.ask("Sure?"))
    for state in ("input-required", "completed"):
        result = await gateway.execute(taskId=answered)
        assert (result["state"], result["taskId"]) == (state, answered)
    assert (await gateway.call("GetTask", id=answered))["status"]["state"] == "TASK_STATE_COMPLETED"
    assert (await gateway.call("GetTask", id=fetched))["status"]["state"] == "TASK_STATE_INPUT_REQUIRED"
    assert (await gateway.call("CancelTask", id=canceled))["status"]["state"] == "TASK_STATE_CANCELED"
    assert {call.name for call in empty.calls} <= {"GetTask"}


@pytest.mark.parametrize("history", [True, False])
@pytest.mark.parametrize("callers", [{}, CALLERS])
async def test_a_task_does_not_follow_to_one_that_only_has_its_id(serve, agent, callers, history):
    old, new = await agent(sequential_ids=True), await agent(sequential_ids=True)
    served = await serve(agents={"a": {"url": old.url}}, callers=callers)
    ann, bob = served.with_key("a"), served.with_key("b")
    old.queue(fake.ask("Ann?"))
    new.queue(fake.ask("Bob?"))
    asked = await ann.execute()
    await served.reload(old.url, new.url)
    await bob.execute()
    assert new.tasks.keys() == old.tasks.keys()
    if not history:
        new.tasks["task-1"]["history"] = []
    for method in ("GetTask", "CancelTask"):
        assert (await ann.error(method, id=asked["taskId"])).reason == "TASK_NOT_FOUND"
    assert (await ann.error("skill.execute", taskId=asked["taskId"], content="yes")).reason == "TASK_NOT_FOUND"
    assert (len(new.sends), new.cancels) == (1, [])


async def test_a_conversation_follows_to_the_replica_that_has_its_last_task(serve, agent):
    old, rival = await agent(), await agent()
    gateway = await serve(agents={"a": {"url": old.url}, "b": {"url": rival.url, "priority": 1}})
    first = await gateway.execute(targets=["a"])
    empty, new = await agent(), await sibling(agent, old)
    await gateway.reload(f'"{old.url}"', f'["{empty.url}", "{new.url}"]')
    for _ in range(3):
        assert (await gateway.execute(contextId=first["contextId"]))["contextId"] == first["contextId"]
    assert [message["contextId"] for message in new.executions] == [first["contextId"]] * 3


async def test_with_shared_state_a_sibling_serves_the_work_of_a_replica_that_has_just_died(serve, agent):
    one = await agent()
    other = await sibling(agent, one)
    gateway = await serve(agents={"a": {"url": [one.url, other.url], "shared_state": True}})
    one.queue(fake.ask("Which?"))
    asked = await gateway.execute()
    await one.stop()
    assert (await gateway.call("GetTask", id=asked["taskId"]))["status"]["state"] == "TASK_STATE_INPUT_REQUIRED"
    answer = await gateway.execute(taskId=asked["taskId"])
    assert (answer["state"], answer["taskId"]) == ("completed", asked["taskId"])
    assert (await gateway.execute(contextId=asked["contextId"]))["contextId"] == asked["contextId"]
    assert len(other.executions) == 2


async def test_without_it_a_task_waits_for_its_own_replica(serve, agent):
    one, other = await agent(), await agent()
    gateway = await serve(gateway={"refresh": "50ms"}, agents={"a": {"url": [one.url, other.url], "retry": 1}})
    one.queue(fake.ask("Which?"))
    asked = await gateway.execute()
    await one.stop()

    async def noticed():
        return not (await gateway.call("agent.list"))["agents"][0]["replicas"][0]["healthy"]

    await eventually(noticed)
    error = await gateway.error("skill.execute", taskId=asked["taskId"], content="yes")
    assert (error.reason, error.ran, other.sends) == ("AGENT_UNAVAILABLE", "no", [])
    await one.start()
    assert (await gateway.execute(taskId=asked["taskId"]))["state"] == "completed"


@pytest.mark.parametrize("kept", [True, False])
async def test_a_resume_collects_a_step_at_the_new_address_or_repeats_it_when_told(serve, agent, kept, slow_clock):
    old = await agent()
    flow = {"type": "workflow", "steps": [{"skill": "echo"}]}
    gateway = await serve(agents={"a": {"url": old.url}, "flow": flow})
    old.queue(fake.ack(), fake.hang())
    slow_clock.until(lambda: gateway.runtime.active.by_task)
    error = await gateway.error("skill.execute", skill="flow", content="hello", timeout=1)
    await old.until(lambda: old.cancels)
    (task,) = old.tasks.values()
    task |= {
        "status": {"state": "TASK_STATE_COMPLETED"},
        "artifacts": [{"artifactId": "1", "parts": [{"text": "done"}]}],
    }
    new = await (sibling(agent, old) if kept else agent())
    await gateway.reload(old.url, new.url)
    await old.stop()
    run_id = error.metadata["runId"]
    if not kept:
        assert (await gateway.error("run.resume", runId=run_id)).reason == "OUTCOME_UNKNOWN"
    result = await gateway.call("run.resume", runId=run_id, repeat=not kept)
    assert (result["text"], len(new.executions)) == (("done", 0) if kept else ("hello", 1))


async def test_a_running_call_collects_its_task_at_a_sibling_when_its_replica_goes_away(serve, agent):
    one, release = await agent(), asyncio.Event()
    other = await sibling(agent, one)
    gateway = await serve(agents={"a": {"url": [one.url, other.url], "shared_state": True}})
    one.queue(fake.ack(), fake.wait(release))
    async with gateway.open("skill.stream", skill="echo", content="hello") as events:
        await eventually(lambda: any(run.record.remote_task for run in gateway.runtime.active.by_id.values()))
        await one.stop(keep_working=True)
        release.set()
        result = [event async for event in events][-1]
    assert (result["text"], other.executions) == ("hello", [])
