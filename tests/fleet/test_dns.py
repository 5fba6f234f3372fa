import asyncio
import socket
import ssl

import pytest
import trustme

from tests.harness import eventually


@pytest.fixture
def records(monkeypatch):
    """The addresses of `agents.test`. With none, the look-up fails."""
    records, real = [], socket.getaddrinfo

    def resolve(host, *rest, **more):
        if host == "agents.test" and not records:
            raise socket.gaierror(socket.EAI_AGAIN, "no answer")
        return [
            found for ip in (list(records) if host == "agents.test" else [host]) for found in real(ip, *rest, **more)
        ]

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    return records


@pytest.fixture
async def pods(agent):
    first = await agent()
    return [first, *[await agent(host=f"127.0.0.{number}", port=first.port) for number in (2, 3)]]


async def discovering(serve, port):
    entry = {"url": f"http://agents.test:{port}", "discover": "dns"}
    return await serve(gateway={"refresh": "50ms"}, agents={"a": entry})


async def has_replicas(gateway, count):
    async def check():
        return len((await gateway.call("agent.list"))["agents"][0]["replicas"]) == count

    assert await eventually(check)


async def spread(gateway, pods, calls=6):
    before = [len(pod.executions) for pod in pods]
    for _ in range(calls):
        await gateway.execute()
    return [len(pod.executions) - earlier for pod, earlier in zip(pods, before, strict=True)]


async def test_each_address_is_a_replica_that_is_called_by_the_name(serve, pods, records):
    records += ["127.0.0.1", "127.0.0.2"]
    gateway = await discovering(serve, pods[0].port)
    assert await spread(gateway, pods) == [3, 3, 0]
    assert pods[1].sends[0].headers["Host"] == f"agents.test:{pods[0].port}"
    records[:] = ["127.0.0.3"]
    await has_replicas(gateway, 1)
    assert await spread(gateway, pods) == [0, 0, 6]


async def test_the_last_good_set_stays_while_the_look_up_fails(serve, pods, records, caplog):
    records += ["127.0.0.2", "127.0.0.3"]
    gateway = await discovering(serve, pods[0].port)
    records.clear()
    await eventually(lambda: "a look-up failed" in caplog.text)
    await asyncio.sleep(0.1)
    assert await spread(gateway, pods) == [0, 3, 3]


async def test_a_name_that_has_no_address_yet_joins_later(serve, pods, records):
    gateway = await discovering(serve, pods[0].port)
    assert (await gateway.call("agent.list"))["agents"][0]["cardMissing"]
    records += ["127.0.0.1", "127.0.0.2", "127.0.0.3"]
    await has_replicas(gateway, 3)
    await eventually(lambda: gateway.runtime.fleet.registry.skills)
    assert await spread(gateway, pods) == [2, 2, 2]


async def test_a_replicas_certificate_is_checked_against_the_name(serve, agent, records, tmp_path):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("agents.test").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    pod = await agent(ssl=context)
    records.append("127.0.0.1")
    entry = {"url": f"https://agents.test:{pod.port}", "discover": "dns", "tls": {"ca": "ca.pem"}}
    assert (await (await serve(agents={"a": entry})).execute())["text"] == "hello"
