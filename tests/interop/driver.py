"""Starts the agents, the clients and the gateway, and runs every scenario for every pair."""

import argparse
import asyncio
import socket
import sys
import tempfile
from collections import Counter
from contextlib import AsyncExitStack, suppress
from itertools import count, product
from pathlib import Path
from subprocess import PIPE

import aiohttp

from tests.interop import scenarios
from tests.interop.callers import SdkCaller, SkillCaller
from tests.interop.scenarios import Agent

HERE = Path(__file__).parent
MODES = {"blocking": False, "streaming": True}
VERSIONS = {"py1": "1.0", "py03": "0.3", "js1": "1.0", "js03": "0.3"}


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


class Stage:
    """The processes of one run. Their logs go to one folder."""

    def __init__(self, stack: AsyncExitStack, session: aiohttp.ClientSession, folder: Path) -> None:
        self.stack, self.session, self.folder = stack, session, folder
        self.printed: Counter[str] = Counter()

    async def spawn(self, name: str, *command) -> asyncio.subprocess.Process:
        with (self.folder / f"{name}.log").open("w") as log:
            process = await asyncio.create_subprocess_exec(*command, stdin=PIPE, stdout=PIPE, stderr=log, limit=2**20)
        self.stack.push_async_callback(self._stop, process)
        return process

    async def serve(self, name: str, ready: str, *command) -> None:
        process = await self.spawn(name, *command)
        self.stack.callback(asyncio.create_task(self._read(process)).cancel)
        for _ in range(600):
            with suppress(aiohttp.ClientError):
                async with self.session.get(ready, raise_for_status=True):
                    return
            if process.returncode is not None:
                break
            await asyncio.sleep(0.1)
        raise ChildProcessError(f"{name} did not start:\n{(self.folder / f'{name}.log').read_text()}")

    async def agents(self, sdk: str, command: list) -> list[Agent]:
        port = free_port()
        url = f"http://127.0.0.1:{port}"
        await self.serve(f"agent-{sdk}", f"{url}/plain/.well-known/agent-card.json", *command, str(port))
        kinds = {"streaming": True, "plain": False}
        return [Agent(f"{sdk}-{kind}", f"{url}/{kind}/", streams, self.printed) for kind, streams in kinds.items()]

    async def gateway(self, agents: list[Agent]) -> str:
        config = self.folder / "agents.toml"
        config.write_text("".join(f'[agents.{agent.name}]\nurl = "{agent.url}"\n' for agent in agents))
        address = f"127.0.0.1:{free_port()}"
        command = [sys.executable, "-m", "gateway", "serve", "--config", config, "--listen", address]
        await self.serve("gateway", f"http://{address}/readyz", *command)
        return f"http://{address}/"

    async def _read(self, process) -> None:
        async for line in process.stdout:
            self.printed[line.decode().removesuffix("\n")] += 1

    async def _stop(self, process) -> None:
        with suppress(ProcessLookupError):
            process.kill()
        await process.wait()


def client_checks(client: str, process, agents: list[Agent], gateway: str | None):
    for agent, (mode, streaming) in product(agents, MODES.items()):
        if gateway:
            doors = {
                f"{gateway}agents/{agent.name}/": scenarios.FOR_AGENT_ADDRESS,
                f"{gateway}skills/try.{agent.name}/": scenarios.FOR_SKILL_ADDRESS,
            }
        elif VERSIONS[client] == VERSIONS[agent.name.split("-")[0]]:
            doors = {agent.url: scenarios.FOR_AGENT_ADDRESS}
        else:
            continue
        for url, chosen in doors.items():
            caller = SdkCaller(process, VERSIONS[client], url, streaming)
            door = url.removeprefix(gateway[:-1]) if gateway else agent.name
            yield from ((f"{client} {mode} {door}", caller, agent, scenario) for scenario in chosen)


def skill_checks(session: aiohttp.ClientSession, agent: Agent, gateway: str):
    for method, streaming in {"skill.execute": False, "skill.stream": True}.items():
        caller = SkillCaller(session, gateway, f"try.{agent.name}", streaming)
        yield from ((f"{method} {agent.name}", caller, agent, each) for each in scenarios.for_skill_methods(agent))


async def run(stage: Stage, options: argparse.Namespace) -> Counter[str]:
    servers = {
        "py1": [sys.executable, HERE / "agent_py1.py"],
        "py03": [options.py03, HERE / "agent_py03.py"],
        "js1": ["node", HERE / "agent_js1.mjs"],
    }
    clients = {
        "py1": [sys.executable, HERE / "client_py.py"],
        "py03": [options.py03, HERE / "client_py.py"],
        "js1": ["node", HERE / "client_js.mjs", "1.0"],
        "js03": ["node", HERE / "client_js.mjs", "0.3"],
    }
    processes = {name: await stage.spawn(f"client-{name}", *command) for name, command in clients.items()}
    agents = [agent for sdk, command in servers.items() for agent in await stage.agents(sdk, command)]
    gateway = None if options.direct else await stage.gateway(agents)
    tally: Counter[str] = Counter()
    tags = count()

    def record(name: str, problem: str | None) -> None:
        tally["failed" if problem else "passed"] += 1
        if problem:
            print(f"FAIL {name}: {problem}", flush=True)

    async def lane(checks) -> None:
        for route, caller, agent, scenario in checks:
            name = f"{route} {scenario.__name__}"
            if options.only not in name:
                continue
            try:
                await asyncio.wait_for(scenario(caller, agent, f"#{next(tags)}"), 30)
            except Exception as error:
                record(name, ascii(error))
            else:
                record(name, None)

    if gateway:
        await asyncio.gather(*(lane(skill_checks(stage.session, agent, gateway)) for agent in agents))
    await asyncio.gather(*(lane(client_checks(name, process, agents, gateway)) for name, process in processes.items()))
    if not tally:
        record("--only", "no check has that in its name")
        return tally
    twice = [line for line, times in stage.printed.items() if line.startswith("ran ") and times > 1]
    record("every message ran once", ascii(twice) if twice else None)
    return tally


async def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/interop", description=__doc__)
    parser.add_argument("--py03", required=True, help=argparse.SUPPRESS)
    parser.add_argument("--only", default="", metavar="TEXT", help="run the checks that have TEXT in their name")
    parser.add_argument("--direct", action="store_true", help="leave the gateway out, to see if a fault is an SDK's")
    parser.add_argument("--logs", type=Path, metavar="FOLDER", help="keep each process's log in FOLDER")
    options = parser.parse_args()
    async with AsyncExitStack() as stack:
        folder = options.logs or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        folder.mkdir(parents=True, exist_ok=True)
        session = await stack.enter_async_context(aiohttp.ClientSession())
        try:
            tally = await run(Stage(stack, session, folder), options)
        except ChildProcessError as error:
            print(f"FAIL {error}")
            tally = Counter(failed=1)
    print(f"{tally['passed']} passed, {tally['failed']} failed")
    return 1 if tally["failed"] else 0


if __name__ == "__main__":
    sys.exit(asyncio.run(main()))
