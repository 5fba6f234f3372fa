"""Hands a run's events to one reader, and holds the run back while that reader is behind."""

import asyncio

from gateway.core.codec import Json

BACKLOG = 16


class Listener:
    __slots__ = ("_arrival", "_events", "_room", "closed")

    def __init__(self) -> None:
        self._events: list[Json] = []
        self._arrival: asyncio.Future[None] | None = None
        self._room: asyncio.Event | None = None
        self.closed = False

    def put(self, events: list[Json]) -> bool:
        """Whether the reader is now behind, so that the writer should wait for `room`."""
        if self.closed:
            return False
        self._events += events
        self._wake_reader()
        return len(self._events) >= BACKLOG

    async def room(self) -> None:
        if len(self._events) >= BACKLOG and not self.closed:
            self._room = self._room or asyncio.Event()
            await self._room.wait()

    async def ready(self, seconds: float) -> bool:
        """Wait at most this long for `take` to have something to say."""
        if not self._events and not self.closed:
            loop = asyncio.get_running_loop()
            self._arrival = loop.create_future()
            timer = loop.call_later(seconds, self._wake_reader)
            try:
                await self._arrival
            finally:
                timer.cancel()
        return bool(self._events) or self.closed

    async def take(self) -> list[Json]:
        """All events since the last take. None of them means that the run has ended."""
        while not self._events and not self.closed:
            self._arrival = asyncio.get_running_loop().create_future()
            await self._arrival
        events, self._events = self._events, []
        self._wake_writers()
        return events

    def close(self) -> None:
        """Either side is done. What was put can still be taken."""
        self.closed = True
        self._wake_reader()
        self._wake_writers()

    def _wake_reader(self) -> None:
        if self._arrival and not self._arrival.done():
            self._arrival.set_result(None)

    def _wake_writers(self) -> None:
        if self._room:
            self._room.set()
            self._room = None
