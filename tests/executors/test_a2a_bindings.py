"""Calls over HTTP+JSON and gRPC, to the official SDK's servers."""

import asyncio
import socket
from types import SimpleNamespace

import grpc
import pytest
import trustme
import uvicorn
from a2a.helpers import new_task_from_user_message
from a2a.server.agent_execution import AgentExecutor
from a2a.server.request_handlers import DefaultRequestHandler, GrpcHandler
from a2a.server.routes import create_agent_card_routes, create_rest_routes
from a2a.server.tasks import InMemoryTaskStore, TaskUpdater
from a2a.types import AgentCapabilities, AgentCard, AgentInterface, AgentSkill, Part
from a2a.types.a2a_pb2_grpc import add_A2AServiceServicer_to_server
from aiohttp import web
from starlette.applications import Starlette

from gateway.a2a import protobuf
from tests.harness import eventually, free_port

FILE = {"raw": "AAEC/w==", "filename": "a.bin", "mediaType": "application/octet-stream"}
BINDINGS = [("HTTP+JSON", "1.0"), ("HTTP+JSON", "0.3"), ("GRPC", "1.0")]
DONE = {"task": {"id": "t", "status": {"state": "TASK_STATE_COMPLETED", "message": {"parts": [{"text": "ok"}]}}}}


class Scripted(AgentExecutor):
    def __init__(self):
        self.calls, self.canceled = [], []

    async def execute(self, context, event_queue):
        self.calls.append(context.call_context)
        if not context.current_task:
            await event_queue.enqueue_event(new_task_from_user_message(context.message))
        task = TaskUpdater(event_queue, context.task_id, context.context_id)
        match context.message.parts[0].text:
            case "ask":
                await task.requires_input(task.new_agent_message([Part(text="Which?")]))
            case "fail":
                await task.failed(task.new_agent_message([Part(text="Out of paint.")]))
            case "hang":
                await asyncio.Event().wait()
            case _:
                for index, part in enumerate(context.message.parts):
                    await task.add_artifact([part], "out", append=index > 0)
                await task.complete()

    async def cancel(self, context, event_queue):
        self.canceled.append(context.task_id)
        await TaskUpdater(event_queue, context.task_id, context.context_id).cancel()


@pytest.fixture
def sdk_agent(stack):
    async def start(binding, version, streaming=True, tenant=""):
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        rpc = grpc.aio.server(options=[("grpc.max_receive_message_length", -1)])
        address = f"0.0.0.0:{rpc.add_insecure_port('127.0.0.1:0')}" if binding == "GRPC" else f"{url}/a2a"
        card = AgentCard(
            name="sdk",
            supported_interfaces=[
                AgentInterface(url=address, protocol_binding=binding, protocol_version=version, tenant=tenant)
            ],
            capabilities=AgentCapabilities(streaming=streaming),
            skills=[AgentSkill(id="echo")],
        )
        script, served = Scripted(), AgentCard()
        served.CopyFrom(card)
        handler = DefaultRequestHandler(script, InMemoryTaskStore(), served)
        add_A2AServiceServicer_to_server(GrpcHandler(handler), rpc)
        await rpc.start()
        stack.push_async_callback(rpc.stop, None)
        rest = create_rest_routes(handler, enable_v0_3_compat=True)
        app = Starlette(routes=create_agent_card_routes(card))
        app.mount("/a2a", Starlette(routes=rest))
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, lifespan="off", ws="none"))
        server.config.load()
        server.lifespan = server.config.lifespan_class(server.config)
        await server.startup([listener])
        stack.callback(server.servers[0].close)
        return SimpleNamespace(url=url, calls=script.calls, canceled=script.canceled, served=served, rpc=rpc)

    return start


@pytest.fixture
def raw_grpc(stack):
    """A gRPC server with no card, whose SendMessage is the given function."""

    async def start(send, credentials=None, port=0):
        server, address = grpc.aio.server(), f"127.0.0.1:{port}"
        port = server.add_secure_port(address, credentials) if credentials else server.add_insecure_port(address)
        methods = {"SendMessage": grpc.unary_unary_rpc_method_handler(send)}
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(protobuf.SERVICE, methods)])
        await server.start()
        stack.push_async_callback(server.stop, None)
        url = f"{'https' if credentials else 'http'}://127.0.0.1:{port}"
        return {"url": url, "binding": "grpc", "skills": ["echo"]}

    return start


async def answer_ok(request, context):
    return protobuf.encode(protobuf.METHODS["SendMessage"].response, DONE)


@pytest.mark.parametrize("streaming", [True, False])
@pytest.mark.parametrize(("binding", "version"), BINDINGS)
async def test_an_answer_a_question_a_failure_and_a_cancel(serve, sdk_agent, binding, version, streaming):
    worker = await sdk_agent(binding, version, streaming)
    gateway = await serve(agents={"a": {"url": worker.url}})
    payload = {"data": {"n": 3}}
    result = await gateway.execute(content="héllo", payload=payload, parts=[FILE])
    assert result["artifacts"][0]["parts"] == [{"text": "héllo"}, {"data": payload}, FILE]
    assert (await gateway.call("GetTask", id=result["taskId"]))["status"]["state"] == "TASK_STATE_COMPLETED"

    asked = await gateway.execute(content="ask")
    assert (asked["state"], asked["text"]) == ("input-required", "Which?")
    assert (await gateway.execute(content="red", taskId=asked["taskId"]))["text"] == "red"
    assert (await gateway.execute(content="fail"))["error"]["message"] == "Out of paint."

    started = await gateway.call("skill.start", skill="echo", content="hang")
    await eventually(lambda: len(worker.calls) == 5)
    await gateway.call("run.cancel", runId=started["runId"])
    await eventually(lambda: worker.canceled)
    assert len(worker.calls) == 5


@pytest.mark.parametrize(("binding", "version"), BINDINGS)
async def test_an_agent_that_only_claims_to_stream_is_sent_to_plainly(serve, sdk_agent, binding, version):
    worker = await sdk_agent(binding, version)
    worker.served.capabilities.streaming = False
    assert (await (await serve(agents={"a": {"url": worker.url}})).execute())["text"] == "hello"
    assert len(worker.calls) == 1


@pytest.mark.parametrize("binding", ["HTTP+JSON", "GRPC"])
async def test_the_tenant_is_sent(serve, sdk_agent, binding):
    worker = await sdk_agent(binding, "1.0", tenant="acme")
    await (await serve(agents={"a": {"url": worker.url}})).execute()
    assert worker.calls[0].tenant == "acme"


async def test_an_answer_over_grpcs_usual_limit_arrives(serve, sdk_agent):
    gateway = await serve(agents={"a": {"url": (await sdk_agent("GRPC", "1.0")).url}})
    assert len((await gateway.execute(content="x" * 5_000_000))["text"]) == 5_000_000


async def test_a_grpc_port_that_is_closed_ran_nothing_and_is_used_once_it_opens(serve, raw_grpc):
    port = free_port()
    entry = {"url": f"http://127.0.0.1:{port}", "binding": "grpc", "protocol": "1.0", "skills": ["echo"], "retry": 1}
    gateway = await serve(agents={"a": entry})
    error = await gateway.error("skill.execute", skill="echo")
    assert (error.reason, error.ran) == ("AGENT_UNAVAILABLE", "no")
    await raw_grpc(answer_ok, port=port)
    assert (await gateway.execute())["text"] == "ok"


@pytest.mark.parametrize(
    ("status", "ran"),
    [(status, "perhaps") for status in ("UNAVAILABLE", "RESOURCE_EXHAUSTED", "UNKNOWN", "CANCELLED", "ABORTED")]
    + [(status, "no") for status in ("UNAUTHENTICATED", "PERMISSION_DENIED", "UNIMPLEMENTED")],
)
async def test_an_ambiguous_grpc_status_means_that_the_work_may_have_run(serve, raw_grpc, status, ran):
    calls = []

    async def send(request, context):
        calls.append(request)
        await context.abort(grpc.StatusCode[status], "secret")

    error = await (await serve(agents={"a": await raw_grpc(send)})).error("skill.execute", skill="echo")
    assert (error.ran, len(calls), "secret" in error.message) == (ran, 1, False)


async def test_grpc_gets_the_entrys_credentials_over_mutual_tls(serve, raw_grpc, tmp_path):
    authority, seen = trustme.CA(), {}
    own = authority.issue_cert("127.0.0.1")
    pair = (own.private_key_pem.bytes(), own.cert_chain_pems[0].bytes())
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("gateway.example").private_key_and_cert_chain_pem.write_to_path(tmp_path / "me.pem")

    async def send(request, context):
        seen.update(context.invocation_metadata())
        return await answer_ok(request, context)

    entry = await raw_grpc(send, grpc.ssl_server_credentials([pair], authority.cert_pem.bytes(), True))
    entry |= {"tls": {"ca": "ca.pem", "cert": "me.pem"}, "headers": {"Authorization": "Bearer k"}}
    await (await serve(agents={"a": entry})).execute(correlationId="é")
    assert (seen["authorization"], seen["a2a-version"], seen["x-correlation-id"]) == ("Bearer k", "1.0", "%C3%A9")


@pytest.mark.parametrize(("certified", "works"), [("agents.test", True), ("127.0.0.1", False)])
async def test_grpc_goes_to_the_address_that_the_gateway_found_and_checks_the_name(
    serve, raw_grpc, tmp_path, monkeypatch, certified, works
):
    real, authority = socket.getaddrinfo, trustme.CA()
    monkeypatch.setattr(socket, "getaddrinfo", lambda host, *rest, **more: real("127.0.0.1", *rest, **more))
    own = authority.issue_cert(certified)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    pair = (own.private_key_pem.bytes(), own.cert_chain_pems[0].bytes())
    entry = await raw_grpc(answer_ok, grpc.ssl_server_credentials([pair]))
    entry |= {"url": entry["url"].replace("127.0.0.1", "agents.test"), "tls": {"ca": "ca.pem"}, "proxy": False}
    gateway = await serve(agents={"a": entry | {"discover": "dns", "retry": 1}})
    if works:
        assert (await gateway.execute())["text"] == "ok"
    else:
        assert (await gateway.error("skill.execute", skill="echo")).ran == "no"


async def test_a_token_that_grpc_refuses_is_renewed_once(serve, raw_grpc, aiohttp_server):
    issued, seen = [], []

    async def issue(request):
        issued.append(f"t{len(issued)}")
        return web.json_response({"access_token": issued[-1], "expires_in": 3600})

    async def send(request, context):
        seen.append(dict(context.invocation_metadata())["authorization"])
        if len(seen) != 2:
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, "expired")
        return await answer_ok(request, context)

    app = web.Application()
    app.router.add_post("/", issue)
    oauth = {"token_url": str((await aiohttp_server(app)).make_url("/")), "client_id": "a", "client_secret": "b"}
    gateway = await serve(agents={"a": await raw_grpc(send) | {"oauth": oauth}})
    assert (await gateway.execute())["text"] == "ok" and seen == ["Bearer t0", "Bearer t1"]
    assert ((await gateway.error("skill.execute", skill="echo")).ran, len(seen)) == ("no", 4)


async def test_a_03_agent_on_express_gets_a_file_encoded_once(serve, aiohttp_server):
    async def card(request):
        document = {"name": "js", "url": "/", "preferredTransport": "HTTP+JSON", "skills": [{"id": "echo"}]}
        return web.json_response(document, headers={"X-Powered-By": "Express"})

    async def send(request):
        file = (await request.json())["message"]["content"][1]["file"]
        return web.json_response({"message": {"content": [{"text": file["fileWithBytes"]}]}})

    app = web.Application()
    app.add_routes([web.get("/.well-known/agent-card.json", card), web.post("/v1/message:send", send)])
    gateway = await serve(agents={"a": {"url": str((await aiohttp_server(app)).make_url("/"))}})
    assert (await gateway.execute(parts=[FILE]))["text"] == FILE["raw"]


async def test_what_protobuf_cannot_carry_or_read_is_a_clear_error(serve, raw_grpc):
    async def send(request, context):
        return b"\xff\xff"

    gateway = await serve(agents={"a": await raw_grpc(send)})
    error = await gateway.error("skill.execute", skill="echo", content="\ud83d")
    assert (error.reason, error.ran) == ("INVALID_PARAMS", "no")
    error = await gateway.error("skill.execute", skill="echo", payload={"ids": [-(2**53) - 1]})
    assert (error.reason, error.ran, "2^53" in error.message) == ("INVALID_PARAMS", "no", True)
    assert (await gateway.error("skill.execute", skill="echo")).reason == "INVALID_AGENT_RESPONSE"


INFO = {"@type": "type.googleapis.com/google.rpc.ErrorInfo", "reason": "CONTENT_TYPE_NOT_SUPPORTED"}


@pytest.mark.parametrize(
    ("protocol", "status", "body", "outcome"),
    [
        ("1.0", 400, {"error": {"code": 400, "message": "No.", "details": [INFO]}}, -32005),
        ("1.0", 415, {"error": {"code": 415, "message": "No.", "details": [INFO]}}, -32005),
        ("1.0", 404, {"error": {"code": 404, "message": "No."}}, "no"),
        ("1.0", 500, {"error": {"code": 500, "message": "No."}}, "perhaps"),
        ("0.3", 415, {"message": "No."}, -32005),
        ("0.3", 404, {"message": "No."}, "no"),
        ("0.3", 500, {"message": "No."}, "perhaps"),
    ],
)
async def test_an_http_error_is_the_agents_answer_only_if_it_names_its_kind(
    serve, aiohttp_server, protocol, status, body, outcome
):
    async def send(request):
        return web.json_response(body, status=status, content_type="application/a2a+json")

    app = web.Application()
    app.router.add_post("/v1/message:send" if protocol == "0.3" else "/message:send", send)
    url = str((await aiohttp_server(app)).make_url("/"))
    gateway = await serve(agents={"a": {"url": url, "binding": "http+json", "protocol": protocol, "skills": ["echo"]}})
    if isinstance(outcome, int):
        assert (await gateway.execute())["error"] == {"code": outcome, "message": "No."}
    else:
        error = await gateway.error("skill.execute", skill="echo")
        assert error.ran == outcome and "No." in error.message
