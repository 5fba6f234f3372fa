"""Runs the examples on two pages of the manual, each with the files that the page has shown up to there."""

import os
import re
import shlex
import socket
import subprocess
import sys
import tomllib
from contextlib import ExitStack
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PROGRAMS = {"python": [sys.executable], "a2a-gateway": [sys.executable, "-m", "gateway"]}
PORT = "9002"


def examples(page):
    files = {}
    for kind, block in re.findall(r"^```(\w+)\n(.*?)^```", (ROOT / "docs" / page).read_text(), re.M | re.S):
        first, _, rest = block.partition("\n")
        if kind == "console":
            yield pytest.param(dict(files), first.removeprefix("$ "), rest, id=f"{page}: {first[2:]}")
        else:
            files[first.removeprefix("# ")] = block


def install(project, folder):
    """Leave what an installer would, for the entry points of a pyproject.toml."""
    lines = []
    for group, entries in tomllib.loads(project)["project"]["entry-points"].items():
        lines += [f"[{group}]", *(f"{name} = {target}" for name, target in entries.items())]
    (folder / "example-1.dist-info").mkdir()
    (folder / "example-1.dist-info" / "METADATA").write_text("Name: example\nVersion: 1\n")
    (folder / "example-1.dist-info" / "entry_points.txt").write_text("\n".join(lines))


@pytest.mark.parametrize(("files", "command", "output"), [*examples("executors.md"), *examples("python.md")])
def test_an_example_prints_what_the_manual_says(files, command, output, tmp_path):
    with ExitStack() as stack:
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        for name, text in files.items():
            (tmp_path / name).write_text(text.replace(PORT, str(listener.getsockname()[1])))
        if "pyproject.toml" in files:
            install(files["pyproject.toml"], tmp_path)
        if PORT in files.get("agents.toml", ""):
            serve = [sys.executable, "-m", "uvicorn", "judge:app", "--fd", str(listener.fileno())]
            stack.callback(
                stack.enter_context(subprocess.Popen(serve, cwd=tmp_path, pass_fds=[listener.fileno()])).kill
            )
        program, *arguments = shlex.split(command)
        ran = subprocess.run(
            [*PROGRAMS[program], *arguments],
            cwd=tmp_path,
            env=os.environ | {"PYTHONPATH": str(ROOT)},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=60,
        )
    assert (ran.returncode, ran.stdout.rstrip()) == (0, output.rstrip()), ran.stderr
