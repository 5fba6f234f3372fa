"""Keeps callers apart at a server that may hold state for its client: each gets a session, or a process, of its own."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable

from gateway.core.background import Background
from gateway.core.caller import Caller
from gateway.core.failure import Again, Failure, Reason
from gateway.executors.mcp.channel import Channel
from gateway.executors.mcp.server import Server
from gateway.mcp.headers import SESSION_ID

MAX_SESSIONS = 256
MAX_PROCESSES = 16
IDLE_TTL = 1800.0
Owner = tuple[str, str | None]


class Sessions:
    def __init__(
        self, agent: str, channel_for: Callable[[Caller | None], Channel], background: Background, shared: bool
    ) -> None:
        self.common = Server(agent, channel_for(None), background)
        """Lists the tools, and takes the calls that need not be kept apart."""
        self._agent = agent
        self._channel_for = channel_for
        self._background = background
        self._shared = shared
        self._own: dict[Owner, Server] = {}
        self._used: dict[Owner, float] = {}
        self._busy: Counter[Owner] = Counter()

    def hold(self, caller: Caller) -> None:
        """Until `release`, this caller's session is neither ended nor taken to be hung."""
        self._busy[caller.name, caller.user] += 1

    def release(self, caller: Caller) -> None:
        owner = (caller.name, caller.user)
        self._busy[owner] -= 1
        if not self._busy[owner]:
            del self._busy[owner]
        if owner in self._own:
            self._used[owner] = time.monotonic()

    def stderr(self, caller: Caller) -> str:
        return self._own.get((caller.name, caller.user), self.common).channel.stderr

    async def server_for(self, caller: Caller, seconds: float) -> Server:
        """Raises Failure."""
        common, owner = self.common, (caller.name, caller.user)
        if self._shared or caller.anonymous or common.closed:
            return common
        if owner not in self._own:
            # A process has one user in mind, whichever generation it speaks. Over HTTP only a session's id says so.
            if not common.channel.is_process and SESSION_ID not in (await common.session(seconds)).headers:
                return common
            if owner not in self._own:
                self._make_room()
                self._own[owner] = Server(self._agent, self._channel_for(caller), self._background, common)
                self._used[owner] = time.monotonic()
        return self._own[owner]

    async def refresh(self) -> None:
        """Only the common one speaks for the agent's health."""
        for owner, server in list(self._own.items()):
            if owner in self._busy:
                continue
            if time.monotonic() - self._used[owner] > IDLE_TTL:
                self._end(owner)
            elif server.channel.is_process:
                self._background.spawn(self._end_if_hung(owner, server))
        await self.common.refresh(lambda: not self._busy)

    async def close(self) -> None:
        servers, self._own = [self.common, *self._own.values()], {}
        await asyncio.gather(*(server.close() for server in servers))

    async def _end_if_hung(self, owner: Owner, server: Server) -> None:
        if await server.hangs() and owner not in self._busy and self._own.get(owner) is server:
            self._end(owner)

    def _make_room(self) -> None:
        if len(self._own) < (MAX_PROCESSES if self.common.channel.is_process else MAX_SESSIONS):
            return
        idle = self._own.keys() - self._busy.keys()
        if not idle:
            message = f"Agent {self._agent!r} is serving as many callers as it may at once. Try again shortly."
            raise Failure(Reason.OVERLOADED, message, again=Again.ANYWHERE, reached=False, healthy=True, retry_after=1)
        self._end(min(idle, key=self._used.__getitem__))

    def _end(self, owner: Owner) -> None:
        del self._used[owner]
        self._background.spawn(self._own.pop(owner).close())
