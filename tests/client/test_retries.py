"""Both clients against a server that misbehaves as a gateway, or a proxy before one, may."""

import asyncio
import ssl

import pytest
import trustme
from aiohttp import web

from gateway import Failure, Reason, SkillResult
from tests.harness import free_port


def answer(status=200, headers=None, **member):
    return lambda request: web.json_response({"jsonrpc": "2.0", "id": 1, **member}, status=status, headers=headers)


def page(status, **headers):
    return lambda request: web.Response(status=status, text="<html>", headers=headers)


def drop(request):
    request.transport.abort()
    return web.Response()


def refusal(reason, ran=False, wait="0"):
    return answer(503, {"Retry-After": wait}, error=Failure(reason, "No.", ran=ran).to_json())


DONE = answer(result=SkillResult("done").to_json())


@pytest.fixture
def scripted(aiohttp_raw_server):
    async def scripted(*replies, **options):
        requests = []

        async def handle(request):
            await request.read()
            requests.append(request)
            return replies[min(len(requests), len(replies)) - 1](request)

        server = await aiohttp_raw_server(handle, **options)
        return server.make_url("/"), requests

    return scripted


@pytest.mark.parametrize(
    ("first", "key", "retried", "ran"),
    [
        (refusal(Reason.OVERLOADED), None, True, False),
        (page(429), None, True, False),
        (drop, "k", True, True),
        (page(502), "k", True, True),
        (refusal(Reason.OVERLOADED, wait="3600"), None, False, False),
        (refusal(Reason.OVERLOADED, ran=True), None, False, True),
        (refusal(Reason.AGENT_UNAVAILABLE), None, False, False),
        (drop, None, False, True),
        (page(200), None, False, True),
        (page(408), None, False, True),
        (page(503), None, False, True),
        (page(307, Location="/elsewhere"), None, False, False),
        (answer(result={"text": "odd"}), None, False, True),
    ],
)
async def test_a_call_is_sent_again_only_where_that_is_safe(connect, scripted, first, key, retried, ran):
    url, requests = await scripted(first)
    with pytest.raises(Failure) as caught:
        await connect(url, retries=1).execute("s", idempotency_key=key)
    assert (len(requests), caught.value.ran) == (1 + retried, ran)


async def test_a_refusal_after_an_attempt_that_may_have_run_does_not_say_that_nothing_ran(connect, scripted):
    url, requests = await scripted(drop, refusal(Reason.OVERLOADED))
    with pytest.raises(Failure) as caught:
        await connect(url, retries=1).execute("s", idempotency_key="k", timeout=60)
    assert caught.value.ran
    assert int(requests[1].headers["X-Gateway-Timeout-Ms"]) < 60_000


async def test_a_handle_that_polls_outlasts_a_gateways_restart(connect, scripted):
    ended = answer(result={"result": SkillResult("done").to_json()})
    url, requests = await scripted(answer(result={"runId": "r"}), drop, page(502), ended)
    handle = await connect(url, retries=0).start("echo", webhook="http://hook.test/")
    assert ((await handle.result()).text, len(requests)) == ("done", 4)


async def test_a_read_is_retried_and_connections_are_kept(connect, scripted):
    url, requests = await scripted(drop, DONE)
    client = connect(url)
    for _ in range(4):
        assert (await client.call("run.get", run_id="r"))["text"] == "done"
    assert len({id(request.protocol) for request in requests}) < len(requests)


async def test_an_unreachable_gateway_ran_nothing_and_a_silent_one_may_have(connect, aiohttp_raw_server):
    with pytest.raises(Failure, match="Cannot reach") as caught:
        await connect(f"127.0.0.1:{free_port()}", retries=0).execute("s")
    assert not caught.value.ran

    async def silent(request):
        await asyncio.Event().wait()

    with pytest.raises(Failure, match="was silent") as caught:
        await connect((await aiohttp_raw_server(silent)).make_url("/"), timeout=0.1).execute("s")
    assert caught.value.ran


async def test_tls_is_verified(connect, scripted):
    authority, serving, trusting = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.create_default_context()
    authority.issue_cert("127.0.0.1").configure_cert(serving)
    authority.configure_trust(trusting)
    url, requests = await scripted(DONE, ssl=serving)
    with pytest.raises(Failure, match="Cannot reach") as caught:
        await connect(url, retries=0).execute("s")
    assert (caught.value.ran, requests) == (False, [])
    assert (await connect(url, tls=trusting).execute("s")).text == "done"


async def test_a_gateway_elsewhere_is_reached_through_the_proxy(connect, scripted, monkeypatch):
    proxy, requests = await scripted(DONE)
    monkeypatch.setenv("http_proxy", str(proxy.with_user("me").with_password("p w")))
    monkeypatch.setenv("no_proxy", "")
    assert (await connect("http://gateway.invalid/a/", retries=0).execute("s")).text == "done"
    [request] = requests
    assert (str(request.url), request.headers["Proxy-Authorization"]) == ("http://gateway.invalid/a/", "Basic bWU6cCB3")
