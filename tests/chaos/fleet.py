"""The agents under the gateway, and their ledger."""

from collections import defaultdict
from dataclasses import dataclass

from tests.bench.lab import Lab, Process
from tests.bench.wire import Json

ONCE, REPEATABLE = "pay", "read"
KEYS = {caller: f"{caller}-0123456789abcdef0123456789" for caller in ("first", "second")}

# Name: skill, style, priority. With one agent down at a time, every skill always has a healthy candidate.
AGENTS = {
    "pay-main": (ONCE, "streaming", 10),
    "pay-spare": (ONCE, "blocking", 0),
    "read-main": (REPEATABLE, "blocking", 10),
    "read-spare": (REPEATABLE, "blocking", 0),
}


@dataclass(frozen=True)
class Entry:
    agent: str
    time: float


class Fleet:
    def __init__(self, lab: Lab) -> None:
        self.lab, self.ledger = lab, lab.folder / "ledger"
        self.agents: dict[str, Process] = {}

    async def start(self) -> "Fleet":
        self.ledger.touch()
        for name, (skill, style, _) in AGENTS.items():
            self.agents[name] = await self.lab.module("tests.chaos.agent", name, skill, style, self.ledger)
        return self

    def settings(self, *, spares_first: bool = False) -> Json:
        agents = {
            name: {
                "url": self.agents[name].url,
                "priority": -priority if spares_first else priority,
                "idempotent": skill == REPEATABLE,
            }
            for name, (skill, _, priority) in AGENTS.items()
        }
        return {"agents": agents, "callers": {caller: {"key": key} for caller, key in KEYS.items()}}

    def entries(self, what: str) -> dict[str, list[Entry]]:
        """By token, each time that an agent `ran` it, `reset` its stream or sent a `late` 503."""
        found = defaultdict(list)
        for line in self.ledger.read_text().splitlines():
            kind, token, agent, time = line.split()
            if kind == what:
                found[token].append(Entry(agent, float(time)))
        return found
