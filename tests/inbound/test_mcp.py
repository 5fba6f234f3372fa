"""The `/mcp` door, as the official SDK's client sees it in both generations, and as raw HTTP."""

import asyncio
import json
import random
import sys
from contextlib import asynccontextmanager

import httpx2
import pytest
from mcp import Client, MCPError, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client
from mcp.types import ElicitResult

from tests import fake_agent as fake
from tests import mcp_server
from tests.harness import eventually
from tests.redis_server import RedisServer

PREFIX = "io.modelcontextprotocol/"
ORDER = {"type": "object", "required": ["order"], "properties": {"order": {"type": "integer"}}}
both = pytest.mark.parametrize("mode", ["auto", "legacy"])


@asynccontextmanager
async def connect(gateway, mode="auto", path="/mcp", **options):
    async with httpx2.AsyncClient(headers=gateway.headers, timeout=30, verify=False) as http:
        transport = streamable_http_client(gateway.url + path, http_client=http)
        async with Client(transport, mode=mode, **options) as client:
            assert (client.protocol_version == "2026-07-28") == (mode == "auto")
            yield client


@pytest.fixture
async def redis(stack, tmp_path):
    return await stack.enter_async_context(RedisServer(tmp_path / "redis"))


def user(action="accept", **content):
    async def answer(context, params):
        answer.asked.append(params.message)
        return ElicitResult(action=action, content=content or None)

    answer.asked = []
    return answer


async def names(client):
    return [tool.name for tool in (await client.list_tools()).tools]


def stateless(gateway, method="tools/call", headers=None, meta=None, **params):
    meta = {f"{PREFIX}protocolVersion": "2026-07-28", f"{PREFIX}clientCapabilities": {"elicitation": {}}} | (meta or {})
    mirrored = {"MCP-Protocol-Version": meta[f"{PREFIX}protocolVersion"], "Mcp-Method": method}
    mirrored["Mcp-Name"] = params.get("name", "")
    return gateway.post(method, path="/mcp", headers=mirrored | (headers or {}), _meta=meta, **params)


async def read(posting):
    """The response, which a slow machine makes the last event of a stream."""
    async with posting as response:
        return json.loads((await response.text()).rpartition("data: ")[2])


async def open_session(gateway):
    hello = {"protocolVersion": "2025-06-18", "capabilities": {"elicitation": {}}}
    async with gateway.post("initialize", path="/mcp", **hello) as response:
        assert (await response.json())["result"]["protocolVersion"] == "2025-06-18"
        return {"Mcp-Session-Id": response.headers["Mcp-Session-Id"]}


async def tell(gateway, session, **message):
    body, headers = {"jsonrpc": "2.0", **message}, gateway.headers | session
    async with gateway.session.post(f"{gateway.url}/mcp", json=body, headers=headers) as response:
        assert (response.status, await response.read()) == (202, b"")


@both
async def test_a_skill_is_a_tool_with_progress_data_files_and_a_conversation(gateway, worker, mode):
    files = [
        {"raw": "_w", "mediaType": "image/png"},
        {"raw": "YSxi", "mediaType": "text/csv", "filename": "a b.csv"},
        {"url": "https://example.com/r.pdf", "filename": "r.pdf"},
    ]
    worker.queue(fake.ack(), fake.progress("reading"), fake.artifact("Done", {"data": {"total": 3}}, *files))
    heard = []

    async def on_progress(progress, total, message):
        heard.append((progress, message))

    async with connect(gateway, mode) as client:
        assert "echo" in await names(client)
        arguments = {"text": "sum", "payload": {"n": 1}, "files": [{"data": "aGk=", "mimeType": "text/plain"}]}
        result = await client.call_tool("echo", arguments, progress_callback=on_progress)
        text, data, image, table, link, conversation = result.content
        context_id = result.meta["a2a-gateway/run"]["contextId"]
        await client.call_tool("echo", {"text": "more", "contextId": context_id, "taskId": ""})
    first, second = worker.executions
    assert first["parts"] == [{"text": "sum"}, {"data": {"n": 1}}, {"raw": "aGk=", "mediaType": "text/plain"}]
    assert (text.text, json.loads(data.text), result.structured_content) == ("Done", {"total": 3}, {"total": 3})
    assert (image.data, table.resource.text, str(link.uri)) == ("/w==", "a,b", "https://example.com/r.pdf")
    assert heard[0] == (1, "reading")
    assert second["contextId"] == context_id
    assert context_id in conversation.text


@both
async def test_failures_are_results_that_say_whether_the_work_ran(gateway, worker, mode):
    worker.queue(fake.fail("Out of stock"))
    worker.queue(fake.work(), fake.reset())
    async with connect(gateway, mode) as client:
        results = [await client.call_tool("echo", arguments) for arguments in ({}, {}, {"txt": "hi"})]
        with pytest.raises(MCPError) as unknown:
            await client.call_tool("nothing", {})
    assert all(result.is_error for result in results)
    failed, broken, mistaken = (result.content[0].text for result in results)
    assert (failed, unknown.value.code, len(worker.executions)) == ("Out of stock", -32602, 2)
    assert "may have run" in broken
    assert "txt" in mistaken
    assert mistaken.endswith("Nothing ran.")


@both
async def test_questions_go_to_the_user_and_the_answers_continue_the_task(gateway, worker, mode):
    worker.queue(fake.ask("Which day?"))
    worker.queue(fake.ask("Are you sure?"))
    async with connect(gateway, mode, elicitation_callback=(answer := user(answer="Monday"))) as client:
        result = await client.call_tool("echo", {"text": "book"})
    assert (answer.asked, result.content[0].text) == (["Which day?", "Are you sure?"], "Monday")
    assert (len(worker.tasks), len(worker.executions)) == (1, 3)


@both
async def test_declining_cancels_the_task_and_dismissing_leaves_the_question_to_the_model(gateway, worker, mode):
    worker.always(fake.ask("Which day?"))
    async with connect(gateway, mode, elicitation_callback=user("decline")) as client:
        assert (await client.call_tool("echo", {"text": "book"})).is_error
    assert worker.cancels == list(worker.tasks)
    async with connect(gateway, mode, elicitation_callback=user("cancel")) as client:
        assert "taskId" in (await client.call_tool("echo", {"text": "book"})).content[-1].text


@pytest.mark.parametrize("by", ["taskId", "contextId"])
async def test_a_model_can_answer_where_its_client_cannot_ask(gateway, worker, by):
    worker.queue(fake.ask("Which day?"))
    async with connect(gateway) as client:
        asked = await client.call_tool("echo", {"text": "book"})
        ids = asked.meta["a2a-gateway/run"]
        assert f'echo with taskId "{ids["taskId"]}"' in asked.content[-1].text
        result = await client.call_tool("echo", {"text": "Monday", by: ids[by]})
    assert (result.content[0].text, len(worker.tasks)) == ("Monday", 1)


async def test_a_schema_is_the_tools_arguments_and_another_tool_takes_its_answers(serve, worker):
    gateway = await serve(agents={"w": {"url": worker.url, "skills": ["refund"], "input_schema": ORDER}})
    worker.queue(fake.ask("Why?"))
    async with connect(gateway) as client:
        tool, other = (await client.list_tools()).tools
        assert (tool.input_schema, other.name) == (ORDER, "answer_question")
        assert "required" in (await client.call_tool("refund", {"text": "17"})).content[0].text
        asked = await client.call_tool("refund", {"order": 17})
        assert "answer_question" in asked.content[-1].text
        await client.call_tool("answer_question", {"taskId": asked.meta["a2a-gateway/run"]["taskId"], "text": "Late"})
    assert [sent["parts"] for sent in worker.executions] == [[{"data": {"order": 17}}], [{"text": "Late"}]]
    assert len(worker.tasks) == 1


@both
@pytest.mark.parametrize("generation", ["stateless", "session"])
async def test_an_mcp_servers_form_reaches_an_mcp_client_of_either_generation(serve, stack, tmp_path, mode, generation):
    url = await stack.enter_async_context(mcp_server.over_http(tmp_path / "log", generation))
    gateway = await serve(agents={"tools": {"type": "mcp", "url": url}})
    await eventually(lambda: gateway.runtime.fleet.registry.skills)
    async with connect(gateway, mode, elicitation_callback=user(seats=2)) as client:
        await client.list_tools()
        assert [block.text for block in (await client.call_tool("book", {"city": "Oslo"})).content] == ["2 to Oslo"]
        assert [block.text for block in (await client.call_tool("echo", {"words": "hé"})).content] == ["hé"]


@both
async def test_a_client_that_gives_up_cancels_the_task(gateway, worker, mode):
    worker.queue(fake.ack(), fake.hang())
    async with connect(gateway, mode) as client:
        calling = asyncio.create_task(client.call_tool("echo", {"text": "slow"}))
        await eventually(lambda: gateway.runtime.active.by_task)
        calling.cancel()
        await worker.until(lambda: worker.cancels)


async def test_in_a_session_a_lost_connection_cancels_nothing_and_nor_does_another_session(gateway, worker):
    worker.queue(fake.ack(), fake.progress("busy"), fake.hang())
    mine, other = await open_session(gateway), await open_session(gateway)
    async with gateway.post("tools/call", path="/mcp", headers=mine, name="echo", _meta={"progressToken": 1}) as call:
        await call.content.readuntil(b"busy")
        call.close()
    await tell(gateway, other, method="notifications/cancelled", params={"requestId": 1})
    await gateway.execute()
    assert not worker.cancels
    async with gateway.session.delete(f"{gateway.url}/mcp", headers=mine) as response:
        assert response.status == 204
    await worker.until(lambda: worker.cancels)


async def test_one_user_of_a_caller_cannot_end_anothers_call_in_the_same_session(serve, worker):
    web = (await serve(agents={"a": {"url": worker.url}}, callers={"web": {"key": "k", "delegates": True}})).with_key(
        "k"
    )
    session, gate = await open_session(web), asyncio.Event()
    ann, bob = (web.headers | session | {"X-On-Behalf-Of": user} for user in ("ann", "bob"))
    worker.queue(fake.ack(), fake.wait(gate), fake.complete("done"))
    calling = asyncio.create_task(read(web.post("tools/call", path="/mcp", headers=ann, name="echo")))
    await worker.until(lambda: worker.sends)
    await tell(web, bob, method="notifications/cancelled", params={"requestId": 1})
    async with web.session.delete(f"{web.url}/mcp", headers=bob):
        gate.set()
    assert (await calling)["result"]["content"][0]["text"] == "done"


async def test_a_caller_sees_and_calls_only_its_own_skills(serve, worker):
    skills = ["echo", "hr.pay", "a b/é"]
    callers = {"web": {"key": "w" * 32, "skills": ["echo", "a b*"]}}
    gateway = await serve(agents={"w": {"url": worker.url, "skills": skills}}, callers=callers)
    async with connect(gateway.with_key("w" * 32)) as client:
        odd, echo = await names(client)
        assert (odd[:6], echo) == ("a_b__-", "echo")
        assert not (await client.call_tool(odd, {"text": "hi"})).is_error
        with pytest.raises(MCPError, match="no tool"):
            await client.call_tool("hr.pay", {})
        assert (await client.call_tool("call_skill", {"skill": "hr.pay"})).is_error
    async with stateless(gateway, "tools/list") as response:
        assert (response.status, response.headers["WWW-Authenticate"]) == (401, "Bearer")
    async with stateless(gateway.with_key("w" * 32), "tools/list", {"Origin": "https://example.com"}) as response:
        assert response.status == 403
    assert len(worker.executions) == 1


async def test_many_skills_become_a_search_and_a_call(serve, worker):
    many = {"url": worker.url, "skills": [f"s{number}" for number in range(40)]}
    refund = {"url": worker.url, "skills": ["refund"], "description": "Reverses a payment", "input_schema": ORDER}
    gateway = await serve(agents={"many": many, "billing": refund})
    async with connect(gateway) as client:
        assert await names(client) == ["search_skills", "call_skill"]
        (found,) = (await client.call_tool("search_skills", {"query": "payments"})).structured_content["skills"]
        assert (found["id"], found["inputSchema"]) == ("refund", ORDER)
        result = await client.call_tool("call_skill", {"skill": "refund", "payload": {"order": 1}})
        assert result.structured_content == {"order": 1}
    async with connect(gateway, path="/mcp?tools=all") as client:
        assert len(await names(client)) == 42


async def test_a_request_state_is_good_once_for_one_caller_and_tool(serve, worker):
    callers = {name: {"key": name * 32} for name in "ab"}
    gateway = await serve(agents={"w": {"url": worker.url, "skills": ["echo", "other"]}}, callers=callers)
    mine = gateway.with_key("a" * 32)
    worker.queue(fake.ask("Which day?"))
    state = (await read(stateless(mine, name="echo")))["result"]["requestState"]
    again = await read(stateless(mine, name="echo", requestState=state, inputResponses={}))
    assert again["result"]["resultType"] == "input_required"
    answer = {"inputResponses": {"answer": {"action": "accept", "content": {"answer": "Monday"}}}}
    for caller, params in [
        (gateway.with_key("b" * 32), {"name": "echo", "requestState": state}),
        (mine, {"name": "other", "requestState": state}),
        (mine, {"name": "echo", "requestState": state + "x"}),
        (mine, {"name": "echo"}),
    ]:
        assert (await read(stateless(caller, **params, **answer)))["error"]["code"] == -32602
    replies = await asyncio.gather(*(read(stateless(mine, name="echo", requestState=state, **answer)) for _ in "123"))
    assert sorted("result" in reply for reply in replies) == [False, False, True]
    assert (len(worker.tasks), len(worker.executions)) == (1, 2)


async def test_answers_and_cancels_may_come_to_another_replica(redis, serve, worker):
    one, two = [await serve(agents={"w": {"url": worker.url}}, gateway={"store": redis.url}) for _ in range(2)]
    accepted = {"action": "accept", "content": {"answer": "Monday"}}
    session = await open_session(one)

    worker.queue(fake.ask("Which day?"))
    state = (await read(stateless(one, name="echo")))["result"]["requestState"]
    reply = await read(stateless(two, name="echo", requestState=state, inputResponses={"answer": accepted}))
    assert reply["result"]["content"][0]["text"] == "Monday"

    worker.queue(fake.ask("Which day?"))
    worker.queue(fake.ack(), fake.hang())
    async with one.post("tools/call", path="/mcp", headers=session, name="echo") as call:
        await call.content.readuntil(b"data: ")
        await tell(two, session, id=json.loads(await call.content.readline())["id"], result=accepted)
        await worker.until(lambda: len(worker.executions) == 4)
        await tell(two, session, method="notifications/cancelled", params={"requestId": 1})
        assert b"data:" not in await call.read()
    await worker.until(lambda: worker.cancels)
    assert len(worker.tasks) == 2


@pytest.mark.parametrize(
    ("asked", "status", "code"),
    [
        ({"method": "ping"}, 404, -32601),
        ({"name": "echo", "headers": {"Mcp-Name": "other"}}, 400, -32020),
        ({"name": "echo", "headers": {"Mcp-Name": "=?base64?ZWNobw?="}}, 400, -32020),
        ({"name": "echo", "meta": {f"{PREFIX}protocolVersion": "2099-01-01"}}, 400, -32022),
        ({"name": "echo", "meta": {f"{PREFIX}clientCapabilities": None}}, 400, -32602),
        ({"name": "echo", "arguments": []}, 200, -32602),
    ],
)
async def test_a_bad_request_gets_mcps_own_error(gateway, worker, asked, status, code):
    async with stateless(gateway, **asked) as response:
        assert (response.status, (await response.json())["error"]["code"], worker.executions) == (status, code, [])


async def test_the_trace_in_meta_reaches_the_agent(gateway, worker):
    await read(stateless(gateway, name="echo", meta={"traceparent": f"00-{'a' * 32}-{'b' * 16}-01"}))
    assert "a" * 32 in worker.sends[0].headers["traceparent"]


async def test_a_client_is_told_where_to_sign_in(serve, gateway):
    jwt = {"issuer": "https://id.example.com", "audience": "gateway", "jwks_url": "http://127.0.0.1:1/keys"}
    secured = await serve(jwt=jwt)
    path = "/.well-known/oauth-protected-resource/mcp"
    async with stateless(secured, "tools/list") as response:
        assert response.headers["WWW-Authenticate"] == f'Bearer resource_metadata="{secured.url}{path}"'
    async with secured.get(path) as response, gateway.get(path) as absent:
        metadata = await response.json()
    assert (metadata["resource"], metadata["authorization_servers"]) == (f"{secured.url}/mcp", [jwt["issuer"]])
    assert absent.status == 404


async def test_no_mangled_message_crashes_the_door(gateway, caplog):
    draw, session = random.Random(7), await open_session(gateway)
    odd = [None, True, -1, 1.5, "", "\ud800", "x" * 300, [], [[]], {}, {"a": {}}]
    arguments = {"text": "hi", "payload": {}, "files": [{"data": "aGk=", "name": "a"}], "contextId": "c", "query": "q"}
    meta = {f"{PREFIX}protocolVersion": "2026-07-28", f"{PREFIX}clientCapabilities": {"elicitation": {}}}

    def mangled(value):
        if draw.random() < 0.06:
            return draw.choice(odd)
        if isinstance(value, list):
            return list(map(mangled, value))
        return {k: mangled(v) for k, v in value.items() if draw.random() > 0.06} if isinstance(value, dict) else value

    for _ in range(600):
        method = draw.choice(["tools/call"] * 5 + ["initialize", "logging/setLevel", "notifications/cancelled"])
        name, new = draw.choice(["echo", "search_skills", "call_skill", "answer_question"]), draw.random() < 0.5
        params = {"name": name, "arguments": dict(draw.sample(list(arguments.items()), 2)), "requestId": 1}
        params |= {
            "level": "info",
            "capabilities": {"elicitation": {}},
            "_meta": {"progressToken": 1, "traceparent": ""},
        }
        params["_meta"] |= meta if new else {}
        params |= draw.choice([{}, {}, {}, {"requestState": "s", "inputResponses": {"answer": {}}}])
        body = mangled({"jsonrpc": "2.0", "id": 1, "method": method, "params": params, "result": {}})
        headers = {"MCP-Protocol-Version": "2026-07-28", "Mcp-Method": method, "Mcp-Name": name} if new else session
        async with gateway.session.post(f"{gateway.url}/mcp", data=json.dumps(body), headers=headers) as response:
            assert response.status in (200, 202, 400, 404), body
            assert "The gateway failed" not in await response.text(), body
    assert "crashed" not in caplog.text


@both
async def test_the_bridge_carries_calls_questions_and_cancels_over_stdio(serve, worker, mode):
    gateway = await serve(agents={"w": {"url": worker.url}}, callers={"me": {"key": "k" * 32}})
    worker.queue(fake.ask("Which day?"))
    worker.queue()
    worker.queue(fake.ack(), fake.hang())
    arguments, env = ["-m", "gateway", "mcp", "--url", gateway.url], {"A2A_GATEWAY_KEY": "k" * 32}
    bridge = StdioServerParameters(command=sys.executable, args=arguments, env=env)
    async with Client(bridge, mode=mode, elicitation_callback=user(answer="Måndag")) as client:
        assert "echo" in await names(client)
        assert (await client.call_tool("echo", {"text": "book"})).content[0].text == "Måndag"
        calling = asyncio.create_task(client.call_tool("echo", {"text": "slow"}))
        await eventually(lambda: gateway.runtime.active.by_task)
        calling.cancel()
        await worker.until(lambda: worker.cancels)
