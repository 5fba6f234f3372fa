"""Which replicas are alive. A false "dead" lets work be done twice, so every doubt counts as "alive"."""

import asyncio
import time
from contextlib import suppress

from gateway.store import StoreUnavailable
from gateway.store.redis.link import Link
from gateway.store.redis.scripts import BEAT, quote

PULSE = 1.0
GRACE = 10.0
"""How long a replica may be without a connection, while this one has had its own all along."""
LEASE = 60.0
"""How long a replica may be silent on a connection that is still open: its loop is busy, or its host has gone."""
_FORMAT_SECONDS = 366 * 86400


class Presence:
    """Each replica renews a lease, and subscribes to a channel of its own so that Redis can count its connection."""

    def __init__(self, link: Link, instance: str, prefix: str, retention: float) -> None:
        self._link = link
        self._instance = instance
        self._prefix = prefix
        self._format_ms = int(max(retention, _FORMAT_SECONDS) * 1000)
        self._steady_since = self._last_beat = float("-inf")

    def channel(self, instance: str) -> str:
        return f"{self._prefix}present:{quote(instance)}"

    async def beat(self) -> None:
        with suppress(StoreUnavailable):
            await self._link.send(*BEAT.call, quote(self._instance), int(LEASE * 1000), self._format_ms)
            if not self._beating():
                self._steady_since = time.monotonic()
            self._last_beat = time.monotonic()

    async def keep_beating(self) -> None:
        while True:
            await asyncio.sleep(PULSE)
            await self.beat()

    def interrupted(self) -> None:
        """What cut this replica off may have cut off the others, and taken their leases with it."""
        self._last_beat = float("-inf")

    async def leave(self) -> None:
        with suppress(StoreUnavailable):
            await self._link.send("SET", _lease(self._instance), "gone", "PX", int(LEASE * 1000))

    async def alive(self, instance: str) -> bool:
        if instance == self._instance:
            return True
        lease, left, (_, connections) = await asyncio.gather(
            self._link.send("GET", _lease(instance)),
            self._link.send("PTTL", _lease(instance)),
            self._link.send("PUBSUB", "NUMSUB", self.channel(instance)),
        )
        if lease == b"gone":
            return False
        if lease and (connections or LEASE - left / 1000 < GRACE):
            return True
        steady = time.monotonic() - self._steady_since if self._beating() else 0
        return steady < (LEASE if connections else GRACE)

    def _beating(self) -> bool:
        return time.monotonic() - self._last_beat < 3 * PULSE


def _lease(instance: str) -> str:
    return f"a2a:alive:{quote(instance)}"
