import asyncio
import json

import pytest

from gateway.inbound import sse
from tests import fake_agent as fake
from tests.harness import RpcError, eventually, message

NOW = {"returnImmediately": True}
STRUCT = "type.googleapis.com/google.protobuf.Struct"
OLD = {"messageId": "m", "role": "user", "kind": "message", "parts": [{"kind": "text", "text": "hello"}]}


@pytest.fixture(params=["1.0", "0.3"])
async def worker(request, agent):
    return await agent(version=request.param)


def state(event):
    return (event.get("task") or event.get("statusUpdate") or event)["status"]["state"].removeprefix("TASK_STATE_")


async def test_the_caller_gets_the_agents_own_task_and_the_agent_the_callers_own_message(gateway, worker):
    worker.response_headers = {"A2A-Extensions": "urn:x", "X-A2A-Extensions": "urn:x"}
    worker.queue(fake.artifact("out", metadata={"n": 3}, novel=[1]))
    sent = message(metadata={"mine": 1, "skill": "echo"}, extensions=["urn:x"], novel=True)
    async with gateway.post("SendMessage", message=sent, headers={"A2A-Extensions": "urn:x"}) as response:
        task = (await response.json())["result"]["task"]
    assert task["artifacts"] == worker.tasks[task["id"]]["artifacts"]
    assert worker.executions == [sent | {"metadata": {"mine": 1, "skill": "echo", "skillHint": "echo"}}]
    header = "A2A-Extensions" if worker.version == "1.0" else "X-A2A-Extensions"
    assert worker.sends[0].headers[header] == response.headers["A2A-Extensions"] == "urn:x"


async def test_a_caller_of_the_old_version_gets_its_own_spelling(gateway):
    task = await gateway.call("message/send", message=OLD)
    assert (task["kind"], task["status"]["state"], task["artifacts"][0]["parts"]) == ("task", "completed", OLD["parts"])
    assert (await gateway.call("tasks/get", id=task["id"]))["artifacts"] == task["artifacts"]
    assert [event.get("final") for event in await gateway.stream("message/stream", message=OLD)] == [None, None, True]


async def test_blocking_and_history_length_hold_where_the_agent_ignores_them(gateway, worker):
    worker.always(fake.polled(), fake.progress("a"), fake.progress("b"), fake.sleep(0.05))
    task = (await gateway.call("SendMessage", message=message(), configuration={"historyLength": 1}))["task"]
    assert (state(task), len(task["history"])) == ("COMPLETED", 1)
    assert "history" not in await gateway.call("GetTask", id=task["id"], historyLength=0)


@pytest.mark.parametrize("ending", [fake.echo(), fake.bare("hello")])
async def test_return_immediately_holds_where_the_agent_ignores_it(serve, agent, ending):
    release = asyncio.Event()
    worker = (await agent(streaming=False)).queue(fake.ignore_return_immediately(), fake.wait(release), ending)
    gateway = await serve(agents={"worker": {"url": worker.url}})
    task = (await gateway.call("SendMessage", message=message(), configuration=NOW))["task"]
    assert state(await gateway.call("GetTask", id=task["id"])) == "WORKING"
    async with gateway.open("SubscribeToTask", id=task["id"]) as events:
        await anext(events)
        release.set()
        assert [state(event) async for event in events if "statusUpdate" in event] == ["COMPLETED"]
    done = await gateway.call("GetTask", id=task["id"])
    assert (done["id"], done["contextId"]) == (task["id"], task["contextId"])
    assert done["artifacts"][0]["parts"] == [{"text": "hello"}]


async def test_a_stream_works_from_an_agent_that_has_none(serve, agent):
    worker = (await agent(streaming=False)).queue(fake.ack(), fake.sleep(0.1))
    events = await (await serve(agents={"w": {"url": worker.url}})).stream("SendStreamingMessage", message=message())
    assert [next(iter(event)) for event in events] == ["task", "artifactUpdate", "statusUpdate"]


async def test_events_are_relayed_as_they_come_and_a_cancel_ends_every_stream(gateway, worker):
    worker.queue(fake.chunks("a"), fake.hang())
    async with gateway.open("SendStreamingMessage", message=message()) as events:
        task_id = (await anext(events))["task"]["id"]
        assert "artifactUpdate" in await anext(events)
        async with gateway.open("SubscribeToTask", id=task_id) as late:
            assert (await anext(late))["task"]["artifacts"][0]["parts"] == [{"text": "a"}]
            assert state(await gateway.call("CancelTask", id=task_id)) == "CANCELED"
            assert [state(event) async for event in late] == [state(event) async for event in events] == ["CANCELED"]
    assert worker.cancels == [task_id]
    assert (await gateway.error("CancelTask", id=task_id)).code == -32002
    assert (await gateway.error("SubscribeToTask", id=task_id)).code == -32004


async def test_a_subscriber_to_a_waiting_task_sees_it_answered(gateway, worker):
    worker.queue(fake.ask())
    task_id = (await gateway.execute())["taskId"]
    async with gateway.open("SubscribeToTask", id=task_id) as events:
        assert state(await anext(events)) == "INPUT_REQUIRED"
        await gateway.execute(taskId=task_id)
        assert state([event async for event in events][-1]) == "COMPLETED"


async def test_a_stream_that_cannot_be_finished_ends_with_an_error(gateway, worker):
    worker.queue(fake.ack(), fake.hang())
    with pytest.raises(RpcError, match="DEADLINE_EXCEEDED"):
        await gateway.stream("SendStreamingMessage", message=message(), headers={"X-Gateway-Timeout-Ms": "300"})


@pytest.mark.parametrize(
    ("method", "sent", "data"),
    [
        ("SendStreamingMessage", message(), [{"@type": STRUCT, "value": {"why": 1}}]),
        ("message/stream", OLD, {"why": 1}),
    ],
)
async def test_an_agents_early_error_is_an_event_in_the_callers_version(gateway, worker, method, sent, data):
    worker.queue(fake.rpc_error(-32005, "no", data={"why": 1}))
    async with gateway.post(method, message=sent) as response:
        body = (await response.text()).removeprefix("data: ")
    assert response.content_type == "text/event-stream"
    assert json.loads(body)["error"] == {"code": -32005, "message": "no", "data": data}


@pytest.mark.parametrize("method", ["SendStreamingMessage", "SubscribeToTask"])
async def test_a_stream_with_bad_params_gets_its_error_as_an_event(gateway, method):
    async with gateway.post(method) as response:
        assert response.content_type == "text/event-stream" and "-32602" in await response.text()


@pytest.mark.parametrize(
    ("data", "details"),
    [
        ("why", [{"@type": "type.googleapis.com/google.protobuf.Value", "value": "why"}]),
        ({"why": 1}, [{"@type": STRUCT, "value": {"why": 1}}]),
        ([{"@type": "t", "why": 1}], [{"@type": "t", "why": 1}]),
    ],
)
async def test_an_agents_error_data_is_a_list_of_typed_details_in_version_1(gateway, worker, data, details):
    worker.queue(fake.rpc_error(-32005, "no", data=data))
    async with gateway.post("SendMessage", message=message()) as response:
        assert (await response.json())["error"]["data"] == details


async def test_the_version_may_be_in_the_query(gateway):
    assert (await gateway.error("SendMessage", message=message(), path="/?A2A-Version=9.0")).code == -32009
    assert await gateway.call("SendMessage", message=message(), path="/?A2A-Version=1.0")


async def test_long_baggage_and_tokens_are_taken(gateway):
    assert await gateway.call("skill.list", headers={"baggage": "k=" + "v" * 8190, "Authorization": "t" * 16000})


async def test_the_page_size_of_a_listing_is_its_number_of_tasks(gateway):
    await gateway.execute()
    page = await gateway.call("ListTasks", pageSize=10)
    assert (len(page["tasks"]), page["pageSize"]) == (1, 1)


async def test_tasks_are_listed_by_their_last_update_across_pages(gateway, worker):
    worker.queue(fake.ask())
    first, second, third = [(await gateway.execute())["taskId"] for _ in range(3)]
    await gateway.execute(taskId=first)
    listed, token = [], ""
    for _ in range(3):
        page = await gateway.call("ListTasks", pageSize=1, pageToken=token)
        listed, token = [*listed, page["tasks"][0]["id"]], page["nextPageToken"]
    assert (listed, token) == ([first, third, second], "")


async def test_a_waiting_task_that_its_agent_has_ended_is_not_listed_as_waiting(gateway, worker):
    worker.queue(fake.ask())
    task_id = (await gateway.execute())["taskId"]
    worker.tasks[task_id]["status"] = {"state": "TASK_STATE_CANCELED"}
    page = await gateway.call("ListTasks", status="TASK_STATE_INPUT_REQUIRED")
    assert (page["tasks"], page["totalSize"]) == ([], 0)
    assert [task["id"] for task in (await gateway.call("ListTasks", status="TASK_STATE_CANCELED"))["tasks"]] == [
        task_id
    ]


async def test_a_quiet_stream_gets_comments(gateway, worker, monkeypatch):
    monkeypatch.setattr(sse, "KEEP_ALIVE_INTERVAL", 0.02)
    worker.queue(fake.hang())
    async with gateway.post("SendStreamingMessage", message=message()) as response:
        assert (await response.content.readline()).startswith(b":")
        response.close()


async def test_a_slow_reader_holds_the_agent_back(serve, agent, slow_clock):
    worker = (await agent()).queue(fake.chunks(*["x" * 100_000] * 600))
    gateway = await serve(agents={"worker": {"url": worker.url, "timeout": 1}})
    slow_clock.until(lambda: gateway.runtime.active.by_task)
    async with gateway.open("SendStreamingMessage", message=message()) as events:
        task_id = (await anext(events))["task"]["id"]
        await asyncio.sleep(1.5)
        assert len(worker.tasks[task_id]["artifacts"][0]["parts"]) < 400
        assert sum([1 async for event in events if "artifactUpdate" in event]) == 600


async def test_each_way_of_saying_where_a_message_goes(serve, agent):
    a, b = await agent(skills=["x"]), await agent(skills=["y/z"])
    gateway = await serve(agents={"a": {"url": a.url}, "b": {"url": b.url}})
    for how in (
        {"path": "/agents/b"},
        {"path": "/skills/y%2Fz/", "metadata": {"skill": "x"}},
        {"tenant": "b"},
        {"metadata": {"skillId": "y/z"}},
        {"metadata": {"targets": ["b"]}},
        {"message": message(metadata={"skillHint": "y/z"})},
    ):
        task = (await gateway.call("SendMessage", **{"message": message()} | how))["task"]
    await gateway.call("SendMessage", message=message(contextId=task["contextId"]))
    assert (len(a.sends), len(b.sends)) == (0, 7)
    assert not any("tenant" in call.params for call in b.sends)
    assert "/skills/x/" in (await gateway.error("SendMessage", message=message())).message
    assert (
        await gateway.error("SendMessage", message=message(), path="/agents/c/", metadata={"skill": "x"})
    ).code == -31001


async def test_bad_calls_get_a2as_own_errors(gateway, worker):
    assert (await gateway.error("GetTask", id="nothing")).code == -32001
    assert (await gateway.error("SendMessage", message=message(taskId="nothing"))).code == -32001
    assert (await gateway.error("SendMessage", message=message(), headers={"A2A-Version": "9.0"})).code == -32009
    assert "message.parts" in (await gateway.error("SendMessage", message=message(parts=[]))).message
    assert worker.calls == []


async def test_a_call_that_no_agent_took_keeps_its_context_id_and_pins_it_nowhere(serve, agent):
    a, b = (await agent()).always(fake.http(503)), (await agent()).queue(fake.http(503))
    agents = {"a": {"url": a.url, "priority": 1, "retry": {"initial": 0.6}}, "b": {"url": b.url, "retry": 1}}
    gateway = await serve(agents=agents)
    sent = await gateway.call("SendMessage", path="/skills/echo/", message=message(contextId="c"), configuration=NOW)
    await eventually(lambda: not gateway.runtime.active.by_id)
    assert (sent["task"]["contextId"], (await gateway.execute(contextId="c"))["agent"]) == ("c", "b")


async def test_other_spellings_of_the_gateways_own_keys_do_not_travel(gateway, worker):
    sent = message(TaskId="x", CONTEXTID="x", metadata={"Skill_Hint": "x"})
    await gateway.call("SendMessage", message=sent, Message="x", configuration={"PushNotificationConfig": "x"})
    assert '"x"' not in json.dumps(worker.sends[0].params)
