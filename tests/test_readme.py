"""The README's example, the tutorial and the chaining page, typed as they stand into a shell, against the demo."""

import asyncio
import json
import os
import re
import shutil
import signal
import sys
from contextlib import suppress
from pathlib import Path

import aiohttp
import pytest

from tests.harness import Client, eventually, free_port

ROOT = Path(__file__).parent.parent


def blocks(page, language="sh"):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


async def follow(demo, session):
    for step in session.split("$ ")[1:]:
        command, _, shown = step.partition("\n")
        assert (await demo.type(command)).strip() == shown.strip(), command


async def skills(gateway):
    with suppress(aiohttp.ClientError):
        return (await gateway.call("skill.list"))["skills"]


async def stop(process):
    if process.returncode is None:
        os.killpg(process.pid, signal.SIGINT)
    return await process.wait()


@pytest.fixture
async def demo(stack, session, tmp_path):
    """The demo, from a copy so that its store is new, on free ports. `start` and `type` run a page's commands."""
    shutil.copytree(ROOT / "scripts/examples", tmp_path / "scripts/examples")
    config = Path(shutil.copy(ROOT / "agents.toml", tmp_path))
    ports = {name: str(free_port()) for name in re.findall(r"DEMO_\w+_PORT", config.read_text())}
    demo = Client(session, f"http://127.0.0.1:{ports['DEMO_GATEWAY_PORT']}")
    demo.edge = Client(session, f"http://127.0.0.1:{free_port()}")
    agent_port = free_port()
    moved = {
        "9000": str(agent_port),
        "~/gateway": str(tmp_path / "own"),
        "a2a-gateway serve\n": f"a2a-gateway serve --listen {ports['DEMO_GATEWAY_PORT']}\n",
        ".venv/bin/python": sys.executable,
        "127.0.0.1:8080": demo.url.removeprefix("http://"),
        "127.0.0.1:8081": demo.edge.url.removeprefix("http://"),
        "/tmp/edge": str(tmp_path / "edge"),
        ".venv/bin/a2a-gateway": "a2a-gateway",
    }
    env = (
        os.environ
        | ports
        | {"A2A_GATEWAY_URL": demo.url, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    )

    async def start(commands):
        commands = re.sub("|".join(map(re.escape, moved)), lambda match: moved[match[0]], commands)
        options = {"stdout": asyncio.subprocess.PIPE, "env": env, "cwd": tmp_path, "start_new_session": True}
        process = await asyncio.create_subprocess_exec("bash", "-ec", commands, **options)
        stack.push_async_callback(stop, process)
        return process

    async def type_in(commands):
        return (await (await start(commands)).communicate())[0].decode()

    async def agent_listens():
        with suppress(aiohttp.ClientError):
            async with session.get(f"http://127.0.0.1:{agent_port}/.well-known/agent-card.json") as card:
                return card.ok

    demo.agent_listens = agent_listens
    demo.start, demo.type, demo.ports = start, type_in, ports.values()
    demo.process = await start("exec .venv/bin/python scripts/examples/demo.py")
    demo.invitation = (await demo.process.stdout.readuntil(b"Ctrl-C")).decode()
    return demo


async def test_the_demo_does_what_the_readme_says_and_ctrl_c_stops_it_all(demo):
    (example,) = [block for block in blocks("README.md") if block.startswith("curl")]
    text = json.loads(await demo.type(example))["result"]["text"]
    assert f'`"text": "{text}"`' in (ROOT / "README.md").read_text()
    assert json.loads(await demo.type(re.search("curl .*", demo.invitation)[0]))["result"]["agent"] == "summarizer"
    assert (await demo.execute("digest", "One two. Three."))["text"] == "words: 2, sentences: 1"
    asked = await demo.execute("triage", "2 kg")
    assert (await demo.call("skill.execute", taskId=asked["taskId"], content="g"))["text"] == "2 kg is 2000 g"

    assert await stop(demo.process) == 0
    for port in demo.ports:
        with pytest.raises(ConnectionRefusedError):
            await asyncio.open_connection("127.0.0.1", port)


async def test_the_chaining_page_can_be_followed(demo):
    await demo.start(*blocks("docs/chaining.md"))
    await eventually(lambda: skills(demo.edge), 60)
    await follow(demo, *blocks("docs/chaining.md", "console"))


async def test_the_tutorial_can_be_followed(demo, tmp_path):
    start_agent, serve = blocks("docs/tutorial.md")
    on_the_demo, on_the_agent, on_the_standby = blocks("docs/tutorial.md", "console")
    await follow(demo, on_the_demo)
    await stop(demo.process)

    agent = await demo.start(start_agent)
    await eventually(demo.agent_listens, 60)
    await demo.start(serve)
    await eventually(lambda: skills(demo), 60)
    await follow(demo, on_the_agent)

    async def reloaded():
        return (await skills(demo))[0]["agents"] == ["summarizer", "standby"]

    with (tmp_path / "own/agents.toml").open("a") as config:
        config.write(*blocks("docs/tutorial.md", "toml"))
    await eventually(reloaded, 60)
    await stop(agent)
    await follow(demo, on_the_standby)
