"""Fan-out of published messages to this process's subscribers."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from gateway.core.codec import Json
from gateway.core.failure import Failure, Reason

BACKLOG = 1000


class _Subscription:
    def __init__(self) -> None:
        self.queue: asyncio.Queue[Json | Failure] = asyncio.Queue()

    def __aiter__(self) -> "_Subscription":
        return self

    async def __anext__(self) -> Json:
        message = await self.queue.get()
        if isinstance(message, Failure):
            raise message
        return message


class Channels:
    def __init__(self) -> None:
        self._subscribers: dict[str, set[_Subscription]] = {}

    def publish(self, channel: str, message: Json) -> None:
        for subscription in self._subscribers.get(channel, ()):
            waiting = subscription.queue.qsize()
            if waiting < BACKLOG:
                subscription.queue.put_nowait(message)
            elif waiting == BACKLOG:
                behind = f"This subscriber fell {BACKLOG} messages behind and has missed some. Subscribe again."
                subscription.queue.put_nowait(Failure(Reason.OVERLOADED, behind))

    def __contains__(self, channel: str) -> bool:
        return channel in self._subscribers

    def interrupt(self) -> None:
        """Tell every subscriber that messages may have been missed."""
        for subscribers in self._subscribers.values():
            for subscription in subscribers:
                missed = "The gateway lost its store for a while, so messages may have been missed. Subscribe again."
                subscription.queue.put_nowait(Failure(Reason.STORE_UNAVAILABLE, missed))

    @asynccontextmanager
    async def subscribe(self, channel: str) -> AsyncIterator[AsyncIterator[Json]]:
        subscription = _Subscription()
        subscribers = self._subscribers.setdefault(channel, set())
        subscribers.add(subscription)
        try:
            yield subscription
        finally:
            subscribers.discard(subscription)
            if not subscribers:
                del self._subscribers[channel]
