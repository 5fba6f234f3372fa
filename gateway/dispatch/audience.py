"""Whoever follows a run: its listeners, the run that it is a step of, and the timer that a silence would set off."""

import math
import time
from collections.abc import Awaitable, Callable

from gateway.core.codec import Json
from gateway.dispatch.cutoff import Cutoff
from gateway.dispatch.listener import Listener


class Audience:
    __slots__ = ("_parent", "listeners", "silence")

    def __init__(self, parent: Callable[[list[Json]], Awaitable[None]] | None) -> None:
        self.listeners: list[Listener] = []
        self.silence: tuple[Cutoff, float] | None = None
        """The attempt's timer, and the time that each event sets it back to."""
        self._parent = parent

    def __bool__(self) -> bool:
        """Whether events are worth making."""
        return bool(self.listeners or self._parent)

    def add(self, listener: Listener) -> None:
        self.listeners = [*(other for other in self.listeners if not other.closed), listener]

    def put(self, events: list[Json]) -> list[Listener]:
        """Tell the listeners without waiting, and return those that are now behind."""
        return [listener for listener in self.listeners if listener.put(events)]

    async def tell(self, events: list[Json]) -> None:
        """Tell everyone, at the pace of the slowest."""
        behind = self.put(events)
        if behind or self._parent:
            if self.silence:
                self.silence[0].deadline = math.inf  # a slow reader is not a silent agent
            for listener in behind:
                await listener.room()
            if self._parent:
                await self._parent(events)
        self.heard()

    def heard(self) -> None:
        """The work has shown a sign of life."""
        if self.silence:
            cutoff, seconds = self.silence
            cutoff.deadline = time.monotonic() + seconds

    def close(self) -> None:
        for listener in self.listeners:
            listener.close()
