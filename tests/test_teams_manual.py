"""The page that sets up two teams, typed as it stands into one shell. `...` in its output stands for any text."""

import asyncio
import json
import os
import re
import signal
import sys
from contextlib import suppress
from pathlib import Path

from tests.harness import free_port

PAGE = Path(__file__).parent.parent / "docs/teams.md"
MARK = "-- next command --"


async def test_the_page_can_be_followed(tmp_path):
    address = f"127.0.0.1:{free_port()}"
    page = PAGE.read_text().replace("127.0.0.1:8080", address)
    [setup] = re.findall(r"```sh\n(.*?)```", page, re.DOTALL)
    session = "".join(re.findall(r"```console\n(.*?)```", page, re.DOTALL))
    steps = re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", session, re.MULTILINE)
    script = setup + "".join(f"echo '{MARK}'\n{command}\n" for command, _ in steps) + "wait"
    env = {name: value for name, value in os.environ.items() if not name.startswith("A2A_GATEWAY_")}
    env |= {"A2A_GATEWAY_URL": f"http://{address}", "PATH": f"{Path(sys.executable).parent}:{env['PATH']}"}
    pipes = {
        "stdin": asyncio.subprocess.DEVNULL,
        "stdout": asyncio.subprocess.PIPE,
        "stderr": asyncio.subprocess.STDOUT,
    }
    shell = await asyncio.create_subprocess_exec(
        "bash", "-c", script, cwd=tmp_path, env=env | {"no_proxy": "127.0.0.1"}, start_new_session=True, **pipes
    )
    try:
        printed = (await asyncio.wait_for(shell.communicate(), 110))[0].decode()
    finally:
        with suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)

    for (command, expected), output in zip(steps, printed.split(f"{MARK}\n")[1:], strict=True):
        pattern = ".*".join(map(re.escape, expected.strip().split("...")))
        assert re.fullmatch(pattern, output.strip(), re.DOTALL), f"{command}\n{output}"
    lines = [json.loads(line) for line in (tmp_path / "audit.jsonl").read_text().splitlines()]
    assert [line["usage"]["cost"] for line in lines if "usage" in line] == [0.012, 0.6]
    assert [line["event"] for line in lines].count("approved") == 1 and "cards" in str(lines)
