"""The current agents, and the background work of reading their cards and probing those that are down."""

import asyncio
import logging
import random
import time
from collections.abc import Callable
from contextlib import suppress

from gateway.config.settings import Settings
from gateway.core.background import Background
from gateway.core.caller import Caller
from gateway.core.codec import Json
from gateway.core.executor import Discovery, Executor
from gateway.core.failure import Failure
from gateway.core.registry import Endpoint, Profile, Registry
from gateway.executors import AgentSettings, Host
from gateway.fleet.member import Member
from gateway.fleet.search import SkillSearch
from gateway.policy.health import Health
from gateway.store import StoreUnavailable

log = logging.getLogger("gateway")
FIRST_CARDS_SECONDS = 2.0
DOWN_PROBE_SECONDS = 1.5
CHAIN_REFRESH_SECONDS = 3.0
"""Short, because each hop of a chain adds this much to the time that a new skill takes to reach the edge."""


class Fleet:
    def __init__(self, host: Host, health: Health, gateway_id: Callable[[], str]) -> None:
        self.settling = False
        self._host = host
        self._health = health
        self._gateway_id = gateway_id
        self._settings = Settings()
        self._members: dict[str, Member] = {}
        self._registered: dict[str, Member] = {}
        self._registered_default: str | None = None
        self._registry: Registry | None = None
        self._probed: dict[Endpoint, float] = {}
        """When each endpoint's last probe ended; infinity during one."""
        self._remembered: dict[Endpoint, float] = {}
        self._closable: list[Endpoint] = []
        self._settled = asyncio.Event()
        self._background = Background()
        self._search = SkillSearch()

    @property
    def registry(self) -> Registry:
        """Built when it is first needed, so that a thousand cards arriving together cost one snapshot."""
        if self._registry is None:
            settings = self._settings
            self._registry = Registry(
                (member.agent for member in (self._members | self._registered).values()),
                self._registered_default or settings.gateway.default,
                {name: Profile(profile.default, profile.skills) for name, profile in settings.profiles.items()},
            )
        return self._registry

    async def start(self, settings: Settings) -> None:
        members, first_cards = await self._enlist(settings)
        self._swap(settings, members)
        self.settling = True
        self._background.spawn(self._watch(first_cards))

    async def settled(self) -> None:
        await self._settled.wait()

    async def search(self, caller: Caller, query: str, limit: int) -> list[Json]:
        await self.settled()
        return await self._search.find(self.registry, caller, query, limit)

    async def reload(self, settings: Settings) -> None:
        """The old routes serve until the new agents' cards are in. If this raises, nothing has changed."""
        members, first_cards = await self._enlist(settings)
        if first_cards:
            await asyncio.wait(first_cards, timeout=FIRST_CARDS_SECONDS)
        self._swap(settings, members)

    def register(
        self, name: str, settings: AgentSettings, executor: Executor | None = None, default: bool = False
    ) -> None:
        """Add an agent that is not in the file, and so outlives reloads. By default its settings build its executor."""
        self._registered[name] = self._member(name, self._settings.effective(settings), executor)
        self._registered_default = name if default else self._registered_default
        self._registry = None

    def unregister(self, name: str) -> None:
        del self._registered[name]
        self._registry = None
        self._health.keep_only({at.holder for agent in self.registry.agents.values() for at in agent.endpoints})

    async def close(self) -> None:
        self._settled.set()
        self._search.close()
        await self._background.close()
        for endpoint in self._closable:
            if endpoint.close:
                await endpoint.close()

    def _member(self, name: str, settings: AgentSettings, executor: Executor | None = None) -> Member:
        member = Member(name, settings, executor or settings.build(name, self._host), self._gateway_id)
        self._closable += [endpoint for endpoint in member.endpoints if endpoint.close]
        return member

    async def _enlist(self, settings: Settings) -> tuple[dict[str, Member], list[asyncio.Task[None]]]:
        members, new = {}, []
        for name, entry in settings.agents.items():
            entry, member = settings.effective(entry), self._members.get(name)
            if member is None or member.settings != entry:
                new.append(member := self._member(name, entry))
            members[name] = member
        memories = {}
        with suppress(StoreUnavailable):
            memories = await self._host.store.scan("card") if new else {}
        first_cards = []
        for member in new:
            for endpoint in member.endpoints:
                if endpoint.discovery:
                    if memory := memories.get(endpoint.holder):
                        endpoint.discovery.recall(memory)
                    probe = self._probe_soon(member, endpoint)
                    # A remembered card is good enough for an agent that hangs, but a live one may have changed.
                    if member.settings.skills is None:
                        first_cards.append(self._background.spawn(_briefly(probe)) if memory else probe)
            member.update()
        return members, first_cards

    def _swap(self, settings: Settings, members: dict[str, Member]) -> None:
        self._settings, self._members, self._registry = settings, members, None
        current = {endpoint for member in members.values() for endpoint in member.endpoints}
        self._probed = {endpoint: at for endpoint, at in self._probed.items() if endpoint in current}
        self._remembered = {endpoint: at for endpoint, at in self._remembered.items() if endpoint in current}

    async def _watch(self, first_cards: list[asyncio.Task[None]]) -> None:
        if first_cards:
            await asyncio.wait(first_cards, timeout=FIRST_CARDS_SECONDS)
        self.settling = False
        self._settled.set()
        while True:
            refresh = self._settings.gateway.refresh
            await asyncio.sleep(min(refresh, 0.5))
            now = time.monotonic()
            for member in (*self._members.values(), *self._registered.values()):
                agent = member.agent
                for endpoint in member.endpoints:
                    if self._health[endpoint.holder].failures:
                        interval = min(refresh, DOWN_PROBE_SECONDS)
                    elif endpoint.probe:
                        interval = refresh if agent.via is None else min(refresh, CHAIN_REFRESH_SECONDS)
                    else:
                        continue
                    if now - self._probed.get(endpoint, 0) >= interval:
                        self._probe_soon(member, endpoint)

    def _probe_soon(self, member: Member, endpoint: Endpoint) -> asyncio.Task[None]:
        self._probed[endpoint] = float("inf")
        return self._background.spawn(self._probe(member, endpoint))

    async def _probe(self, member: Member, endpoint: Endpoint) -> None:
        vitals = self._health[endpoint.holder]
        try:
            # An executor with no probe is simply given another chance.
            if endpoint.probe:
                await endpoint.probe()
            if not vitals.healthy:
                log.info("an agent is back", extra={"agent": member.name, "address": endpoint.address})
            vitals.probe_passed()
        except Failure as failure:
            if not vitals.failures:
                facts = {"agent": member.name, "address": endpoint.address, "cause": failure.detail}
                log.warning("%s", failure.message, extra=facts)
            vitals.probe_failed(failure.message)
        finally:
            # The jitter spreads out the refreshes of agents that were all first read at once.
            self._probed[endpoint] = time.monotonic() - random.random() * self._settings.gateway.refresh / 30
        if endpoint.discovery and endpoint.discovery.offer:
            if changed := member.update():
                self._registry = None
            stale = time.monotonic() - self._remembered.get(endpoint, -1e9) > self._settings.gateway.retention / 4
            if changed or stale:
                self._background.spawn(self._remember(endpoint, endpoint.discovery))

    async def _remember(self, endpoint: Endpoint, discovery: Discovery) -> None:
        with suppress(StoreUnavailable):
            await self._host.store.put(f"card/{endpoint.holder}", discovery.remembered() or {})
            self._remembered[endpoint] = time.monotonic()


async def _briefly(probe: asyncio.Task[None]) -> None:
    await asyncio.wait([probe], timeout=0.25)
