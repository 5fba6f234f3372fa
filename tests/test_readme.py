"""The README's example and the chaining page, typed as they stand into a shell, against the demo."""

import asyncio
import json
import os
import re
import shutil
import signal
import sys
from pathlib import Path

import aiohttp
import pytest

from tests.harness import Client, eventually, free_port

ROOT = Path(__file__).parent.parent


def blocks(page):
    return re.findall(r"```sh\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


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
    moved = {
        "127.0.0.1:8080": demo.url.removeprefix("http://"),
        "127.0.0.1:8081": demo.edge.url.removeprefix("http://"),
        "/tmp/edge": str(tmp_path / "edge"),
        ".venv/bin/a2a-gateway": f"{sys.executable} -m gateway",
    }

    async def start(commands):
        commands = re.sub("|".join(map(re.escape, moved)), lambda match: moved[match[0]], commands)
        options = {"stdout": asyncio.subprocess.PIPE, "env": os.environ | ports, "start_new_session": True}
        process = await asyncio.create_subprocess_exec("bash", "-ec", commands, **options)
        stack.push_async_callback(stop, process)
        return process

    async def type_in(commands):
        return (await (await start(commands)).communicate())[0].decode()

    demo.start, demo.type, demo.ports = start, type_in, ports.values()
    demo.process = await start(f"exec {sys.executable} {tmp_path}/scripts/examples/demo.py")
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
    serve, call, target, look = blocks("docs/chaining.md")
    await demo.start(serve)

    async def serving():
        try:
            return await demo.edge.call("skill.list")
        except aiohttp.ClientError:
            return None

    await eventually(serving, 60)
    assert (await demo.type(call)).strip() == "words: 3, sentences: 1"
    assert json.loads(await demo.type(target))["result"]["text"] == "One."
    assert [run["agent"] for run in json.loads(await demo.type(look))["result"]["runs"]] == ["skimmer"]
