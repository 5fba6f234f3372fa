"""Calls that wait for approval while replicas come and go. Each is decided twice at once, and some both ways."""

import asyncio
import random
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field

import aiohttp

from tests.bench import wire
from tests.bench.wire import Json
from tests.chaos.doors import TIMEOUT
from tests.chaos.faults import DRAIN, KILL_AGENT, KILL_GATEWAY
from tests.chaos.fleet import ONCE
from tests.chaos.verdict import Check, Evidence

KEYS = {caller: f"{caller}-0123456789abcdef0123456789" for caller in ("asker", "approver")}
AT_ONCE = 12
_PASSING = ("OVERLOADED", "STORE_UNAVAILABLE")


@dataclass
class Held:
    token: str
    began: float
    decided: float = float("inf")
    ended: float = float("inf")
    words: set[bool] = field(default_factory=set)
    """The decisions that the gateway accepted."""
    run: Json = field(default_factory=dict)


class Approvals:
    def __init__(self, http: aiohttp.ClientSession, url: str, seed: int) -> None:
        self.http, self.url, self.random = http, url, random.Random(seed)
        self.calls: list[Held] = []

    @staticmethod
    def added_to(settings: Json) -> Json:
        callers = settings["callers"] | {caller: {"key": key} for caller, key in KEYS.items()}
        return settings | {"callers": callers, "approvals": {"all": {"callers": "asker", "approvers": "approver"}}}

    @asynccontextmanager
    async def flowing(self) -> AsyncIterator[None]:
        ending = asyncio.Event()

        async def keep_asking() -> None:
            while not ending.is_set():
                self.calls.append(call := Held(f"held-{len(self.calls)}", time.monotonic()))
                with suppress(TimeoutError):
                    await asyncio.wait_for(self.see_through(call), TIMEOUT)

        async with asyncio.TaskGroup() as group:
            for _ in range(AT_ONCE):
                group.create_task(keep_asking())
            yield
            ending.set()

    async def see_through(self, call: Held) -> None:
        params = {"skill": ONCE, "content": f"{call.token} 0 keep", "idempotencyKey": call.token}
        run = {"runId": (await self.ask("asker", "skill.start", params))["runId"]}
        await asyncio.sleep(0.5 + self.random.random())
        while (await self.ask("asker", "run.get", run)).get("state") == "working":
            await asyncio.sleep(0.2)

        async def decide(approve: bool) -> None:
            if await self.ask("approver", "approval.decide", run | {"approve": approve}):
                call.words.add(approve)

        call.decided = time.monotonic()
        await asyncio.gather(*(decide(self.random.random() < 0.8) for _ in range(2)))
        while (shown := await self.ask("asker", "run.get", run)) and "endedAt" not in shown:
            await asyncio.sleep(0.2)
        call.run, call.ended = shown, time.monotonic()

    async def ask(self, caller: str, method: str, params: Json) -> Json:
        """The result, or nothing for an error that will not pass. Every request here is safe to repeat."""
        while True:
            request, headers = wire.request(method, params), wire.headers(KEYS[caller])
            with suppress(aiohttp.ClientError):
                async with self.http.post(self.url, json=request, headers=headers) as reply:
                    answer = await reply.json()
                if "result" in answer or answer["error"]["data"][0]["reason"] not in _PASSING:
                    return answer.get("result", {})
            await asyncio.sleep(0.2)

    def checks(self, evidence: Evidence) -> list[Check]:
        def against(broken) -> list[str]:
            return [f"{call} ran {len(ran)} times" for call, ran in pairs if broken(call, ran)]

        def wrongly_sent(call: Held, ran: list) -> bool:
            return len(ran) > 1 or any(call.words != {True} or entry.time < call.decided for entry in ran)

        def lost(call: Held, ran: list) -> bool:
            state = call.run.get("state")
            if call.words:
                if call.words == {state == "completed"} and (bool(ran) or state == "rejected"):
                    return False
                # It may have been on its way to the agent, but was not sent again.
                unknown = call.run.get("error", {}).get("code") == -31004
                return not (unknown and evidence.caught(call.decided, call.ended, KILL_GATEWAY, KILL_AGENT))
            # It never came to wait.
            struck = any(call.began <= one.end + 5 and call.ended >= one.start for one in evidence.faults)
            return call.ended == float("inf") or not struck

        def outlived(kind: str) -> bool:
            faults = list(evidence.of(kind))
            return any(call.words and call.began < one.start < call.ended for call, _ in pairs for one in faults)

        pairs = [(call, evidence.ran.get(call.token, [])) for call in self.calls]
        unmet = [f"no call waited during: {kind}" for kind in (DRAIN, KILL_GATEWAY) if not outlived(kind)]
        return [
            Check(f"no held call ran twice, or without a yes ({len(pairs):,} calls)", against(wrongly_sent)),
            Check("every held call came to the end that was decided", against(lost) + unmet),
        ]
