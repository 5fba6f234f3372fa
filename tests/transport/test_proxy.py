"""The `.test` hosts here are never looked up: the test's own proxy leads each of them to loopback."""

import asyncio
import os
from contextlib import suppress
from types import SimpleNamespace

import pytest
from aiohttp import web
from yarl import URL

from gateway.transport.proxy import proxy_for
from tests.harness import free_port

CREDENTIALS = "Basic bWU6cEBzcw=="


@pytest.fixture(autouse=True)
def no_variables(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


@pytest.fixture
async def proxy():
    """A forward proxy that wants a password. `seen` has the first line of each connection."""
    seen, writers = [], []

    async def pipe(reader, writer):
        with suppress(OSError):
            while data := await reader.read(65536):
                writer.write(data)
        writer.close()

    async def handle(reader, writer):
        writers.append(writer)
        with suppress(asyncio.IncompleteReadError):
            head = await reader.readuntil(b"\r\n\r\n")
            method, target, _ = head.decode().split(" ", 2)
            seen.append(f"{method} {target}")
            if f"Proxy-Authorization: {CREDENTIALS}" not in head.decode():
                writer.write(b"HTTP/1.1 407 Who\r\nContent-Length: 0\r\nConnection: close\r\n\r\n")
                return
            port = URL(f"//{target}" if method == "CONNECT" else target).port
            answers, upstream = await asyncio.open_connection("127.0.0.1", port)
            writer.write(b"HTTP/1.1 200 OK\r\n\r\n") if method == "CONNECT" else upstream.write(head)
            await asyncio.gather(pipe(reader, upstream), pipe(answers, writer))

    server = await asyncio.start_server(handle, "127.0.0.1", 0)
    address = f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
    yield SimpleNamespace(url=f"http://me:p%40ss@{address}", address=address, seen=seen)
    server.close()
    for writer in writers:
        writer.close()


async def test_an_agent_and_its_token_issuer_are_reached_through_the_variables_proxy(
    proxy, serve, agent, listen, monkeypatch
):
    async def issue(request):
        return web.json_response({"access_token": "t"})

    monkeypatch.setenv("HTTP_PROXY", proxy.url)
    worker, issuer = await agent(require={"Authorization": "Bearer t"}), await listen(issue) + "/token"
    oauth = {"token_url": issuer.replace("127.0.0.1", "issuer.test"), "client_id": "a", "client_secret": "b"}
    gateway = await serve(agents={"a": {"url": f"http://agent.test:{worker.port}", "oauth": oauth, "endpoint": "/"}})
    assert [(await gateway.execute())["text"] for _ in range(2)] == ["hello"] * 2
    assert {URL(line.split()[1]).host for line in proxy.seen} == {"issuer.test", "agent.test"}
    assert {call.headers["Proxy-Authorization"] for call in worker.sends} == {CREDENTIALS}


async def test_https_goes_through_a_tunnel_that_hides_the_proxys_password(proxy, serve, agent, server_tls):
    worker = await agent(ssl=server_tls)
    entry = {"url": f"https://agent.test:{worker.port}", "endpoint": "/", "tls": {"ca": "ca.pem"}, "proxy": proxy.url}
    assert (await (await serve(agents={"a": entry})).execute())["text"] == "hello"
    assert set(proxy.seen) == {f"CONNECT agent.test:{worker.port}"}
    assert "Proxy-Authorization" not in worker.sends[0].headers


@pytest.mark.parametrize(("scheme", "listening"), [("http", True), ("https", True), ("https", False)])
async def test_a_proxy_that_refuses_or_is_down_ran_nothing(proxy, serve, scheme, listening):
    address = proxy.address if listening else f"127.0.0.1:{free_port()}"
    entry = {"type": "http", "url": f"{scheme}://agent.test/", "proxy": f"http://{address}", "retry": 1}
    error = await (await serve(agents={"a": entry})).error("skill.execute", skill="a")
    assert (error.reason, error.ran) == ("AGENT_UNAVAILABLE", "no") and "proxy" in error.message


async def test_the_jwt_issuers_keys_are_fetched_through_the_proxy(proxy, serve, listen, monkeypatch):
    async def key_set(request):
        return web.json_response({"keys": []})

    monkeypatch.setenv("http_proxy", proxy.url)
    jwks_url = (await listen(key_set)).replace("127.0.0.1", "issuer.test") + "/keys"
    gateway = await serve(jwt={"issuer": "i", "audience": "a", "jwks_url": jwks_url})
    assert (await gateway.with_key("eyJhbGciOiJFUzI1NiJ9.e30.AAAA").error("skill.list")).reason == "UNAUTHENTICATED"
    assert proxy.seen == [f"GET {jwks_url}"]


@pytest.mark.parametrize(
    ("url", "no_proxy", "proxied"),
    [
        ("https://a.example", "", True),
        ("http://a.example", "", False),
        ("https://localhost:1", "", False),
        ("https://[::1]", "", False),
        ("https://a.example", "*", False),
        ("https://a.example", "other, .example", False),
        ("https://a.example", "*.example", False),
        ("https://notexample", "example", True),
        ("https://a.example:8443", "a.example:8443", False),
        ("https://a.example", "a.example:8443", True),
        ("https://192.0.2.7", "svc, 192.0.2.0/24", False),
        ("https://198.51.100.7", "192.0.2.0/24", True),
        ("https://[2001:db8::1]", "2001:db8::/32", False),
    ],
)
def test_the_variables_decide_by_scheme_and_host(monkeypatch, url, no_proxy, proxied):
    monkeypatch.setenv("HTTPS_PROXY", "proxy.test:3128")
    monkeypatch.setenv("NO_PROXY", no_proxy)
    assert proxy_for(URL(url), None) == (URL("http://proxy.test:3128") if proxied else None)
    assert proxy_for(URL(url), False) is None


def test_a_variable_that_names_no_http_proxy_is_an_error_that_does_not_quote_it(monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", "socks5://me:secret@proxy.test")
    with pytest.raises(ValueError, match=r"^HTTPS_PROXY is not the address of an HTTP proxy$"):
        proxy_for(URL("https://a.example"), None)
