"""Runs each command on the manual's page for clients, against the gateway that the page shows."""

import asyncio
import os
import re
import sys
from pathlib import Path

import pytest

from tests.test_python_examples import examples

ADDRESS = "http://127.0.0.1:8080"
KEY = "example-0123456789abcdef"


@pytest.mark.parametrize(("files", "command", "output"), list(examples("clients.md")))
async def test_an_example_prints_what_the_manual_says(files, command, output, serve, tmp_path, monkeypatch):
    """In the manual's output, `...` stands for any text."""
    monkeypatch.setenv("A2A_GATEWAY_KEY", KEY)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    gateway = await serve(files["agents.toml"])
    for name, text in files.items():
        if re.fullmatch(r"[\w.]+", name):
            (tmp_path / name).write_text(text.replace(ADDRESS, gateway.url))
    process = await asyncio.create_subprocess_shell(
        command.replace(ADDRESS, gateway.url), cwd=tmp_path, stdout=asyncio.subprocess.PIPE
    )
    printed = (await process.communicate())[0].decode().rstrip()
    assert process.returncode == 0
    assert re.fullmatch(".*".join(map(re.escape, output.rstrip().split("..."))), printed), printed
