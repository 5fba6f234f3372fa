"""A caller with a budget, who spends a little all through the faults and then asks for more than the rest at once."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import aiohttp

from tests.bench import wire
from tests.bench.wire import Json
from tests.chaos.fleet import ONCE
from tests.chaos.verdict import Check, Evidence

KEY = "thrifty-0123456789abcdef0123456789"
LIMIT = 100_000
PRICES = {"cheap": 1, "dear": 1000}
CALLERS, PAUSE, BURST = 2, 0.05, 150
LOST_IN_A_FAULT = 50
"""The calls that were paid for and never arrived, and the second of spending that a killed replica had taken ahead."""


class Budgets:
    def __init__(self, http: aiohttp.ClientSession, url: str) -> None:
        self.http, self.url = http, url
        self.prices: dict[str, int] = {}
        self.refused: set[str] = set()

    @staticmethod
    def added_to(settings: Json) -> Json:
        url = settings["agents"][f"{ONCE}-main"]["url"]
        agents = {name: {"url": url, "skills": name, "price": {"call": price}} for name, price in PRICES.items()}
        callers = {"thrifty": {"key": KEY, "budget": f"{LIMIT}/month"}}
        return settings | {"agents": settings["agents"] | agents, "callers": settings["callers"] | callers}

    @asynccontextmanager
    async def flowing(self) -> AsyncIterator[None]:
        ending = asyncio.Event()

        async def keep_calling() -> None:
            while not ending.is_set():
                await asyncio.gather(self.call("cheap"), asyncio.sleep(PAUSE))

        async with asyncio.TaskGroup() as group:
            for _ in range(CALLERS):
                group.create_task(keep_calling())
            yield
            ending.set()
        await asyncio.gather(*(self.call("dear") for _ in range(BURST)))

    async def call(self, skill: str) -> None:
        token = f"paid-{len(self.prices)}"
        self.prices[token] = PRICES[skill]
        request = wire.request("skill.execute", {"skill": skill, "content": f"{token} 0.03 keep"})
        with suppress(aiohttp.ClientError):
            async with self.http.post(self.url, json=request, headers=wire.headers(KEY)) as reply:
                if (await reply.json()).get("error", {}).get("code") == -31013:
                    self.refused.add(token)

    def checks(self, evidence: Evidence) -> list[Check]:
        """By the agents' ledger, and not by the gateway's own count."""
        spent = sum(price * len(evidence.ran.get(token, ())) for token, price in self.prices.items())
        # At the end, the other replica may hold 1% ahead.
        least = LIMIT - PRICES["dear"] - LIMIT // 100 - LOST_IN_A_FAULT * len(evidence.faults)
        return [
            Check(
                f"the budget held ({spent:,} of {LIMIT:,} spent, {len(self.refused):,} calls refused)",
                [f"{token} was refused, and ran" for token in self.refused if evidence.ran.get(token)]
                + ["it was overspent"] * (spent > LIMIT)
                + ["calls were refused while much was left"] * (spent < least)
                + ["it never ran out"] * (not self.refused),
            )
        ]
