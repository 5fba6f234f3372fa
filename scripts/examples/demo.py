"""Runs the sample agents and the gateway on agents.toml until Ctrl-C. `scripts/demo` starts this."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
CONFIG = ROOT / "agents.toml"
TEXT = "Agents can fail. The gateway routes calls around agents that fail. Other calls carry on."


def read_ports() -> dict[str, int]:
    """Finds each process's port in agents.toml, and exits if one cannot be used."""
    ports: dict[str, int] = {}
    for name, default in re.findall(r"\$\{DEMO_(\w+)_PORT:-(\d+)\}", CONFIG.read_text("utf-8")):
        variable = f"DEMO_{name}_PORT"
        port = os.environ.get(variable) or default
        try:
            socket.create_server(("127.0.0.1", int(port))).close()
        except (OSError, OverflowError, ValueError) as error:
            reason = os.strerror(error.errno) if isinstance(error, OSError) else "not a port number"
            sys.exit(f"The {name.lower()} cannot listen on port {port} ({reason}). Set {variable} to a free port.")
        ports[name.lower()] = int(port)
    return ports


def watch(processes: dict[str, subprocess.Popen]) -> None:
    time.sleep(0.1)
    for name, process in processes.items():
        if process.poll() is not None:
            sys.exit(f"The {name} stopped with exit code {process.returncode}.")


def launch(commands: dict[str, list], ports: dict[str, int], processes: dict[str, subprocess.Popen]) -> None:
    """Starts the commands, adds them to `processes` and waits until they listen."""
    for name, command in commands.items():
        # A session of its own keeps Ctrl-C from a child that is still importing, which would print a traceback.
        processes[name] = subprocess.Popen([sys.executable, *command], start_new_session=True)
    for name in commands:
        while not listening(ports[name]):
            watch(processes)


def listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def stop(processes: dict[str, subprocess.Popen]) -> None:
    for process in processes.values():
        process.terminate()
    for process in processes.values():
        try:
            process.wait(5)
        except subprocess.TimeoutExpired:
            process.kill()


def invitation(port: int) -> str:
    url = f"http://127.0.0.1:{port}"
    call = {"jsonrpc": "2.0", "id": 1, "method": "skill.execute", "params": {"skill": "summarize", "content": TEXT}}
    return f"""
The gateway is at {url}, with the skills summarize, count, convert, classify, digest and triage.
Its console is at {url}/console.
Paste this into another terminal:

  curl {url} -d '{json.dumps(call)}'

Ctrl-C stops everything.
"""


def main() -> None:
    ports = read_ports()
    stops = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    for number in stops:
        signal.signal(number, lambda *_: sys.exit(0))
    agents = {
        name: [ROOT / "scripts/examples/agents.py", name, str(port)]
        for name, port in ports.items()
        if name != "gateway"
    }
    processes: dict[str, subprocess.Popen] = {}
    try:
        launch(agents, ports, processes)
        launch({"gateway": ["-m", "gateway", "serve", "--config", CONFIG]}, ports, processes)
        print(invitation(ports["gateway"]), flush=True)
        # Only the gateway is watched from here on, so that an agent can be killed to see the failover.
        while True:
            watch({"gateway": processes["gateway"]})
    finally:
        for number in stops:
            signal.signal(number, signal.SIG_IGN)
        stop(processes)


if __name__ == "__main__":
    main()
