import asyncio
import gzip
import ssl

import pytest
import trustme
from aiohttp import web

from gateway.transport import remote
from tests import fake_agent as fake


async def test_one_callers_cookies_are_not_replayed_for_the_next(serve, agent):
    worker = await agent(response_headers={"Set-Cookie": "session=first"})
    gateway = await serve(agents={"a": {"url": f"http://localhost:{worker.port}"}})
    await gateway.execute(), await gateway.execute()
    assert [call.headers.get("Cookie") for call in worker.sends] == [None, None]


async def test_only_listed_headers_are_passed_on(serve, agent):
    worker = await agent()
    entry = {"url": worker.url, "forward_headers": ["X-Tenant"], "headers": {"x-fixed": "file"}}
    await (await serve(agents={"a": entry})).execute(headers={"x-tenant": "t", "X-Fixed": "caller", "X-Other": "o"})
    sent = worker.sends[0].headers
    assert (sent["X-Tenant"], sent.getall("X-Fixed"), sent.get("X-Other")) == ("t", ["file"], None)


async def test_redirects_are_followed_only_within_the_origin(serve, agent):
    worker, other = await agent(), await agent()
    worker.queue(fake.http(307, {"Location": "/"})).queue().queue(fake.http(307, {"Location": other.url}))
    worker.queue(fake.http(302, {"Location": other.url + other.card_path}), on="card")
    gateway = await serve(agents={"a": {"url": worker.url, "skills": "echo"}})
    await gateway.call("skill.list")
    await worker.until(lambda: len(worker.card_fetches) >= 2)
    assert (await gateway.execute())["text"] == "hello"
    assert (await gateway.error("skill.execute", skill="echo")).reason == "AGENT_UNAVAILABLE"
    assert other.calls == other.card_fetches == []


async def test_a_reply_past_the_limit_is_refused_after_decompression(serve, agent, monkeypatch):
    monkeypatch.setattr(remote, "MAX_BYTES", 1 << 20)
    worker = (await agent()).queue(fake.http(200, {"Content-Encoding": "gzip"}, gzip.compress(b" " * (50 << 20))))
    error = await (await serve(agents={"a": {"url": worker.url}})).error("skill.execute", skill="echo")
    assert error.reason == "INVALID_AGENT_RESPONSE" and "more than 1 MiB" in error.message


async def test_a_token_is_cached_and_renewed_once_for_everyone_on_a_401(serve, agent, aiohttp_server):
    grants = []

    async def issue(request):
        grants.append((request.headers["Authorization"], dict(await request.post())))
        await asyncio.sleep(0.05)
        return web.json_response({"access_token": f"t{len(grants)}", "expires_in": 3600})

    app = web.Application()
    app.router.add_post("/", issue)
    oauth = {"token_url": str((await aiohttp_server(app)).make_url("/")), "client_id": "a", "client_secret": "b"}
    worker = await agent(require={"Authorization": "Bearer t1"})
    gateway = await serve(agents={"a": {"url": worker.url, "oauth": oauth | {"scopes": ["x", "y"]}}})
    await asyncio.gather(*(gateway.execute() for _ in range(5)))
    assert grants == [("Basic YTpi", {"grant_type": "client_credentials", "scope": "x y"})]
    worker.require = {"Authorization": "Bearer t2"}
    await asyncio.gather(*(gateway.execute() for _ in range(5)))
    assert (len(grants), len(worker.executions)) == (2, 10)
    worker.require = {"Authorization": "never"}
    assert ((await gateway.error("skill.execute", skill="echo")).ran, len(grants)) == ("no", 3)


@pytest.mark.parametrize("tls", [{"ca": "ca.pem", "cert": "client.pem"}, {"ca": "ca.pem"}, {"cert": "client.pem"}])
async def test_a_private_authority_and_a_client_certificate_are_both_needed(serve, agent, tmp_path, tls):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("gateway").private_key_and_cert_chain_pem.write_to_path(tmp_path / "client.pem")
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.verify_mode = ssl.CERT_REQUIRED
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.configure_trust(context)
    worker = await agent(ssl=context)
    gateway = await serve(agents={"a": {"url": worker.url, "tls": tls, "skills": "echo", "retry": 1}})
    if len(tls) == 2:
        assert (await gateway.execute())["text"] == "hello"
    else:
        error = await gateway.error("skill.execute", skill="echo")
        assert (error.reason, error.ran, worker.calls) == ("AGENT_UNAVAILABLE", "no", [])


async def test_a_message_that_still_waits_for_its_token_is_not_sent_after_a_cancel(serve, agent, aiohttp_server):
    asked, issue = asyncio.Event(), asyncio.Event()

    async def token(request):
        asked.set()
        await issue.wait()
        return web.json_response({"access_token": "t", "expires_in": 0.001})

    app = web.Application()
    app.router.add_post("/", token)
    oauth = {"token_url": str((await aiohttp_server(app)).make_url("/")), "client_id": "c", "client_secret": "s"}
    worker = await agent()
    issue.set()
    gateway = await serve(agents={"a": {"url": worker.url, "oauth": oauth}})
    await gateway.execute(content="before")
    await asyncio.sleep(0.01)
    asked.clear(), issue.clear()
    run = await gateway.call("skill.start", skill="echo", content="cancelled")
    await asked.wait()
    await gateway.call("run.cancel", runId=run["runId"])
    issue.set()
    await gateway.execute(content="after")
    assert [call.text for call in worker.sends] == ["before", "after"]


async def test_bad_framing_in_a_stream_counts_as_a_broken_connection(serve, agent):
    async def error_page(turn):
        await asyncio.sleep(0.1)
        turn._request.transport.write(b"HTTP/1.1 500 Internal Server Error\r\n\r\n")
        await asyncio.sleep(0.1)

    worker = (await agent()).queue(fake.ack(), error_page)
    gateway = await serve(agents={"a": {"url": worker.url, "timeout": 5}})
    assert ((await gateway.execute())["text"], len(worker.executions)) == ("hello", 1)
