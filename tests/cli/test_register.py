import asyncio
import signal

from tests.harness import eventually

CONFIG = {"callers": {"deploy": {"key": "k", "register": "billing"}}, "registration": {"allow": "127.0.0.1"}}


async def test_it_keeps_a_registration_past_its_ttl_and_removes_it_on_sigterm(cli, serve, worker):
    gateway = (await serve(**CONFIG)).with_key("k")
    process = await cli.start("register", "billing", worker.url, "--ttl", 2, "--url", gateway.url, "--key", "k")

    async def agents():
        return (await gateway.call("agent.list"))["agents"]

    await eventually(agents, 60)
    await asyncio.sleep(3.2)
    await eventually(agents)
    process.send_signal(signal.SIGTERM)
    done = await cli.finish(process)
    assert (done.code, done.err.splitlines()[-1]) == (0, f"Removed billing at {worker.url}.")
    assert await agents() == []


async def test_it_stops_at_a_refusal(cli, serve, worker):
    gateway = await serve(**CONFIG)
    done = await cli("register", "payroll", worker.url, "--url", gateway.url, "--key", "k")
    assert done.code == 3 and done.err.startswith("FORBIDDEN")
