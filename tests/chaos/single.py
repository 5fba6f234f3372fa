"""One gateway, under agent deaths, reset streams, reloads, drains and its own death."""

import asyncio
import signal
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

from tests.bench import wire
from tests.bench.lab import MIB, Failure, Lab, Process, until
from tests.chaos.faults import Saboteur
from tests.chaos.fleet import AGENTS, KEYS, ONCE, Fleet
from tests.chaos.traffic import Traffic
from tests.chaos.verdict import DRAIN, KILL_AGENT, KILL_GATEWAY, Check, Evidence, invariants, struck

# Room for what a warm process rightly keeps: the store's files and page cache, and the allocator's slack.
SPARE_FILES = 6
SPARE_MEMORY = 10 * MIB


class Run:
    def __init__(self, lab: Lab, fleet: Fleet, gateway: Process, seed: int) -> None:
        self.lab, self.fleet, self.gateway = lab, fleet, gateway
        self.traffic, self.saboteur = Traffic(lab.http, gateway.url, seed), Saboteur(seed)
        self.spares_first = False
        self.exit_codes: list[int] = []

    async def phase(self, calls: int, faults: list[Callable[[], Awaitable[object]]]) -> None:
        """At least so many calls, with the faults spread among them in a seeded order."""
        self.saboteur.random.shuffle(faults)
        share = -(-calls // (len(faults) + 1))
        async with self.traffic.flowing(self.traffic.place):
            for fault in faults:
                await self.traffic.advance(share)
                await fault()
            await self.traffic.advance(share)

    async def kill_agent(self, skill: str) -> None:
        """Takes the agent that is getting the skill's calls."""
        name = await self.first_choice(skill)
        await self.saboteur.strike(KILL_AGENT, name, self.fleet.agents[name])

    async def kill_gateway(self) -> None:
        await self.saboteur.strike(KILL_GATEWAY, "gateway", self.gateway)

    async def drain(self) -> None:
        self.exit_codes.append(await self.saboteur.strike(DRAIN, "gateway", self.gateway))

    async def reload(self) -> None:
        """A broken file, which must change nothing, then a good one that swaps the priorities."""
        self.lab.config("agents", {"agents": {"broken": {"priority": "high"}}})
        self.gateway.child.send_signal(signal.SIGHUP)
        await asyncio.sleep(0.3)
        self.spares_first = not self.spares_first
        self.lab.config("agents", self.fleet.settings(spares_first=self.spares_first))

        async def swapped() -> bool:
            return (await self.first_choice(ONCE)).endswith("spare") == self.spares_first

        await until(swapped, "the saved file to take effect", seconds=30)

    async def first_choice(self, skill: str) -> str:
        request = wire.request("skill.resolve", {"skill": skill})
        reply = await self.lab.http.post(self.gateway.url, json=request, headers=wire.headers(KEYS["first"]))
        if "result" not in (body := await reply.json()):
            raise Failure(f"skill.resolve answered {body}")
        return body["result"]["agent"]

    async def settled(self, files: int) -> int:
        """The open files that are left once idle connections have had time to close."""

        async def level() -> bool:
            return self.gateway.open_files() <= files

        with suppress(Failure):
            await until(level, "files to close", seconds=20)
        return self.gateway.open_files()


async def single(lab: Lab, calls: int, rounds: int, seed: int) -> tuple[Evidence, list[Check]]:
    fleet = await Fleet(lab).start()
    run = Run(lab, fleet, await lab.gateway(lab.config("agents", fleet.settings())), seed)
    await run.first_choice(ONCE)
    files = run.gateway.open_files()

    survivable = [*(partial(run.kill_agent, skill) for skill, _, first in AGENTS.values() if first), run.reload]
    await run.phase(calls // 5 + 1, [*survivable, run.drain, run.kill_gateway] * rounds)
    # From here on the gateway stays one process, so that whatever it leaks adds up. Its level is taken after a long
    # quiet stretch, since caches and uncollected cycles grow for the first ten thousand calls or so.
    await run.phase(calls * 2 // 5, [])
    memory = run.gateway.memory()
    await run.phase(calls * 2 // 5 + 1, survivable * rounds)
    files_after, memory_after = await run.settled(files + SPARE_FILES), run.gateway.memory()

    evidence = Evidence(run.traffic.calls, fleet.entries("ran"), run.saboteur.faults)
    resets = len(fleet.entries("reset"))
    growth = f"{memory / MIB:.1f} MiB, then {memory_after / MIB:.1f}"
    return evidence, [
        *invariants(evidence),
        Check(f"memory returned to its level ({growth})", ["it grew"] * (memory_after > memory + SPARE_MEMORY)),
        Check(
            f"open files returned to their level ({files}, then {files_after})",
            ["some stayed open"] * (files_after > files + SPARE_FILES),
        ),
        Check("every drain exited with code 0", [f"code {code}" for code in run.exit_codes if code]),
        Check(
            f"every kind of fault met live calls ({resets:,} streams reset)",
            struck(evidence) + ["no stream was reset"] * (not resets),
        ),
    ]
