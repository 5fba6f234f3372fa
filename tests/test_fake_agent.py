"""The fake agent is held to the official SDK's types, since every other test trusts it."""

import asyncio
import json

import aiohttp
import pytest
from a2a.compat.v0_3 import types as v03
from a2a.types import a2a_pb2 as v1
from google.protobuf.json_format import ParseDict

from tests import fake_agent as fake


class Client:
    def __init__(self, agent, session):
        self.agent, self.session, self.old = agent, session, agent.version == "0.3"

    def post(self, name, params):
        method = {new: old for old, new in fake.METHODS_03.items()}[name] if self.old else name
        body = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        return self.session.post(self.agent.url, json=body, headers={"A2A-Version": self.agent.version})

    def params(self, **ids):
        role = "user" if self.old else "ROLE_USER"
        return {"message": {"messageId": "m", "role": role, "parts": [{"text": "hi"}], **ids}}

    async def call(self, name, params):
        async with self.post(name, params) as response:
            return await response.json()

    async def send(self, configuration=None, **ids):
        result = (await self.call("SendMessage", self.params(**ids) | {"configuration": configuration}))["result"]
        self.check(result)
        return result.get("task", result)

    async def stream(self, name="SendStreamingMessage", params=None):
        async with self.post(name, params or self.params()) as response:
            lines = (await response.read()).splitlines()
        return [json.loads(line.removeprefix(b"data: ")) for line in lines if line.startswith((b"data: ", b"{"))]

    def check(self, result):
        if self.old:
            v03.SendStreamingMessageSuccessResponse.model_validate({"id": 1, "result": result})
        else:
            ParseDict(result, v1.StreamResponse())


@pytest.fixture(params=["1.0", "0.3"])
async def agent(request):
    async with fake.FakeAgent(version=request.param, sequential_ids=True) as agent:
        yield agent


@pytest.fixture
async def client(agent):
    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(5)) as session:
        yield Client(agent, session)


async def test_echoes_by_default(agent, client):
    task = await client.send()
    assert task["artifacts"][0]["parts"][0]["text"] == agent.sends[0].text == "hi"
    assert agent.state_of(task["id"]) == "completed"


async def test_streams_events_that_the_sdk_accepts(agent, client):
    agent.queue(fake.progress("so far"), fake.chunks("a", {"data": {"n": 1}}, {"raw": "aGk=", "filename": "f"}))
    events = await client.stream()
    for event in events:
        client.check(event["result"])
    assert len(events) == 6
    assert len(agent.tasks["task-1"]["artifacts"][0]["parts"]) == 3


async def test_a_refusal_starts_no_work(agent, client):
    agent.queue(fake.http(503, {"Retry-After": "1"}, "busy")).queue(fake.reset())
    async with client.post("SendMessage", client.params()) as response:
        assert (response.status, response.headers["Retry-After"], await response.text()) == (503, "1", "busy")
    with pytest.raises(aiohttp.ClientError):
        await client.send()
    assert (len(agent.sends), agent.executions) == (2, [])


async def test_works_on_after_a_reset_and_a_restart(agent, client):
    gate = asyncio.Event()
    agent.queue(fake.ack(), fake.reset(), fake.wait(gate))
    with pytest.raises(aiohttp.ClientPayloadError):
        await client.stream()
    await agent.stop(keep_working=True)
    gate.set()
    await agent.start()
    assert "completed" in (await client.call("GetTask", {"id": "task-1"}))["result"]["status"]["state"].lower()


async def test_a_cancel_ends_the_send_and_its_subscribers(agent, client):
    agent.queue(fake.ack(), fake.hang())
    send = asyncio.create_task(client.send())
    await agent.until(lambda: agent.tasks)
    subscription = asyncio.create_task(client.stream("SubscribeToTask", {"id": "task-1"}))
    await agent.until(lambda: len(agent.turns) == 2)
    await client.call("CancelTask", {"id": "task-1"})
    assert "canceled" in (await send)["status"]["state"].lower()
    assert len(await subscription) == 2
    assert agent.cancels == ["task-1"]


async def test_a_question_takes_a_follow_up(agent, client):
    agent.queue(fake.ask()).queue(fake.repeat_question(), fake.complete("done"))
    task = await client.send()
    first, last = await client.stream(params=client.params(taskId=task["id"]))
    assert "required" in str(first).lower()
    assert "done" in str(last)
    assert len(agent.tasks[task["id"]]["history"]) == 3


async def test_chooses_when_to_answer(agent, client):
    at_once = {"blocking": False} if client.old else {"returnImmediately": True}
    agent.queue(fake.polled()).queue().queue(fake.ignore_return_immediately())
    tasks = [await client.send(), await client.send(at_once), await client.send(at_once)]
    assert [task["status"]["state"].lower()[-9:] for task in tasks] == ["submitted", "submitted", "completed"]


async def test_a_bare_message_starts_no_task(agent, client):
    agent.queue(fake.bare("hello"))
    assert "hello" in str(await client.send())
    assert (len(agent.executions), agent.tasks) == (1, {})


@pytest.mark.parametrize("form", ["json", "data", "event"])
async def test_sends_errors_in_each_form(agent, client, form):
    agent.queue(fake.rpc_error(-32005, form=form)).queue(fake.rpc_error(form="cut"))
    assert [event["error"]["code"] for event in await client.stream()] == [-32005]
    with pytest.raises(aiohttp.ClientPayloadError):
        await client.stream()


async def test_serves_its_card_with_an_etag(agent, client):
    agent.etag, url = True, agent.url + agent.card_path
    async with client.session.get(url) as response:
        card, headers = await response.json(), {"If-None-Match": response.headers["ETag"]}
    assert (v03.AgentCard.model_validate(card) if client.old else ParseDict(card, v1.AgentCard())).name == "fake"
    assert (await client.session.get(url, headers=headers)).status == 304
    agent.card["skills"] = []
    assert (await client.session.get(url, headers=headers)).status == 200


async def test_refuses_a_call_without_the_required_header(agent, client):
    agent.require = {"Authorization": "Bearer s"}
    async with client.post("SendMessage", client.params()) as response:
        assert response.status == 401


async def test_raw_bytes_are_the_whole_body_of_any_answer(agent, client):
    agent.queue(fake.raw(b"<html>", "text/html"), on="card").queue(fake.raw(b"<html>", "text/html"))
    assert await (await client.session.get(agent.url + agent.card_path)).read() == b"<html>"
    assert await (await client.post("SendMessage", client.params())).read() == b"<html>"
