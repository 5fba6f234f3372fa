"""Writes that an outage swallowed, kept until Redis takes them.

Without them, a run that ended during the outage would stay `working` for every other replica.
"""

import asyncio
import logging
import time
from collections import OrderedDict
from collections.abc import Hashable, Iterable
from contextlib import suppress
from itertools import islice

from gateway.store import StoreUnavailable
from gateway.store.redis_link import Argument, Link

log = logging.getLogger("gateway")
Command = tuple[Argument, ...]
MAX_BYTES = 32 * 1024 * 1024
_GROUP = 100


class Arrears:
    """Only for commands that are harmless when they land twice, late or out of order."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._owed: OrderedDict[Hashable, Command] = OrderedDict()
        self._any = asyncio.Event()
        self._bytes = 0
        self._stale: set[str | None] = set()
        self._full_since: float | None = None

    def add(self, name: Hashable, command: Command, begun: float = 0, about: Iterable[str | None] = ()) -> None:
        """This replaces an earlier command of that name. Once memory is short, only work begun before then is taken."""
        if self._full_since is not None and begun > self._full_since:
            return
        self._bytes += _size(command) - _size(self._owed.get(name, ()))
        self._owed[name] = command
        self._stale.update(about)
        self._any.set()
        if self._bytes > MAX_BYTES and self._full_since is None:
            self._full_since = time.time()
            log.error("too many runs are waiting for the store: those that begin from now on will not be recorded")

    def check(self, *ids: str) -> None:
        """What Redis says of an id that an owed write is about would be taken for the truth."""
        if not self._stale.isdisjoint(ids):
            raise StoreUnavailable("a write is still waiting for Redis")

    async def keep_paying(self) -> None:
        while True:
            await self._any.wait()
            await self.pay()
            await asyncio.sleep(0.02 if self._link.down else 0.5)

    async def pay(self) -> None:
        """Send what is owed, a group at a time so that calls get their turn, until Redis takes none of a group."""
        with suppress(StoreUnavailable):
            while group := list(islice(self._owed.items(), _GROUP)):
                sent = [self._link.send(*command) for _, command in group]
                replies = await asyncio.gather(*sent, return_exceptions=True)
                for (name, command), reply in zip(group, replies, strict=True):
                    if isinstance(reply, Exception):
                        self._owed.move_to_end(name)
                    elif self._owed[name] is command:
                        self._bytes -= _size(self._owed.pop(name))
                if all(isinstance(reply, Exception) for reply in replies):
                    return
            self._any.clear()
            self._stale.clear()
            self._full_since = None


def _size(command: Command) -> int:
    return sum(len(argument) for argument in command if not isinstance(argument, int))
