import pytest

from tests import fake_agent as fake
from tests.harness import eventually, message

pytestmark = [pytest.mark.parametrize("version", ["1.0", "0.3"]), pytest.mark.parametrize("streaming", [True, False])]


@pytest.fixture
async def worker(agent, version, streaming):
    return await agent(version=version, streaming=streaming)


@pytest.fixture
async def gateway(serve, worker):
    return await serve(agents={"worker": {"url": worker.url, "retry": {"initial": "10ms"}}})


async def test_one_call_gives_the_finished_result(gateway, worker):
    result = await gateway.execute(payload={"n": 3})
    assert (result["text"], result["data"], result["state"]) == ("hello", {"n": 3}, "completed")
    assert (await gateway.call("GetTask", id=result["taskId"]))["status"]["state"] == "TASK_STATE_COMPLETED"
    assert (await gateway.call("run.get", runId=result["runId"]))["agent"] == "worker"
    assert len(worker.executions) == 1


async def test_a_busy_agent_is_tried_again(gateway, worker):
    worker.queue(fake.http(503))
    assert (await gateway.execute())["attempts"] == 2


async def test_a_question_can_be_answered(gateway, worker):
    worker.queue(fake.ask("which?"))
    asked = await gateway.execute()
    assert (asked["state"], asked["text"]) == ("input-required", "which?")
    answered = await gateway.call("skill.execute", taskId=asked["taskId"], content="this")
    assert (answered["state"], answered["text"], answered["taskId"]) == ("completed", "this", asked["taskId"])


async def test_a_stream_shows_progress_and_ends_with_the_result(gateway, worker):
    worker.queue(fake.ack(), fake.sleep(0.05), fake.chunks("a", "b"))
    events = await gateway.stream("skill.stream", skill="echo")
    assert (events[0]["type"], events[-1]["type"], events[-1]["text"]) == ("started", "result", "ab")
    assert "".join(event["text"] for event in events[1:-1]) == "ab"


async def test_a_background_run_is_collected_or_cancelled(gateway, worker):
    done = await gateway.call("skill.start", skill="echo", content="later")

    async def result():
        return (await gateway.call("run.get", runId=done["runId"])).get("result")

    assert (await eventually(result))["text"] == "later"
    worker.queue(fake.ack(), fake.hang())
    stuck = await gateway.call("skill.start", skill="echo")
    await worker.until(lambda: len(worker.executions) == 2)
    assert (await gateway.call("run.cancel", runId=stuck["runId"]))["state"] == "canceled"
    await worker.until(lambda: worker.cancels)


async def test_a_key_runs_once(gateway, worker):
    first, second = [await gateway.execute(idempotencyKey="k") for _ in range(2)]
    assert first == second
    assert len(worker.executions) == 1


async def test_a_gateway_is_an_agent_to_the_next(gateway, serve, worker):
    edge = await serve(agents={"inner": {"url": gateway.url}})
    assert (await edge.execute())["text"] == "hello"
    task = (await edge.call("SendMessage", message=message()))["task"]
    assert worker.tasks[task["id"]]["artifacts"] == task["artifacts"]
    old = {"messageId": "m", "role": "user", "parts": [{"kind": "text", "text": "old"}]}
    assert (await edge.stream("message/stream", message=old))[-1]["status"]["state"] == "completed"
    assert (await edge.call("ListTasks"))["totalSize"] == 3
