"""Where the current registry is had from."""

from typing import Protocol

from gateway.core.caller import Caller
from gateway.core.codec import Json
from gateway.core.registry import Registry


class Directory(Protocol):
    @property
    def registry(self) -> Registry: ...

    @property
    def settling(self) -> bool:
        """Whether first cards are still awaited."""

    async def settled(self) -> None: ...

    async def search(self, caller: Caller, query: str, limit: int) -> list[Json]: ...
