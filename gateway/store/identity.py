"""An id that replicas share and a restart keeps, and that no other gateway has, even with the same name."""

import asyncio
import os
import socket
from contextlib import suppress
from hashlib import sha256

from gateway.store import Store, StoreUnavailable, is_redis

_KEY = "gateway/id"
_KEPT_SECONDS = 365 * 86400


class GatewayId:
    """Read `id` at each use: a replica that starts while its store is down has one of its own until then."""

    def __init__(self, store: Store, location: str, name: str) -> None:
        self.name = name
        self._store = store
        # A store file may have been copied, along with a folder or an image.
        self._place = "" if is_redis(location) else f"{socket.gethostname()}:{location}"
        self._agreed = False
        self._adopt(os.urandom(16).hex())

    async def agree(self) -> None:
        """Take the id that is in the store, or put this one there."""
        with suppress(StoreUnavailable):
            if not await self._store.put(_KEY, {"seed": self._seed}, ttl=_KEPT_SECONDS, only_new=True, final=True):
                if (note := await self._store.get(_KEY)) is None:
                    return
                self._adopt(note["seed"])
                await self._store.put(_KEY, note, ttl=_KEPT_SECONDS)
            self._agreed = True

    async def keep_agreeing(self) -> None:
        """This goes on, since Redis may come back empty."""
        while True:
            await asyncio.sleep(30 if self._agreed else 0.5)
            await self.agree()

    def _adopt(self, seed: str) -> None:
        self._seed = seed
        self.id = sha256(ascii((seed, self.name, self._place)).encode()).hexdigest()[:12]
