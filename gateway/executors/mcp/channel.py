"""What the two transports to an MCP server have in common."""

from collections.abc import Mapping
from typing import Protocol

from gateway.core.codec import Json
from gateway.core.failure import Failure
from gateway.core.request import SkillRequest


class Stale(Exception):
    """The server turned a request away unread, as it does when it has restarted or changed since the handshake."""

    def __init__(self, failure: Failure) -> None:
        self.failure = failure


class Reply(Protocol):
    """All that a server sends for one request: notifications, requests of its own, and last the response."""

    session_id: str | None

    async def next(self) -> Json:
        """Raises Failure if the server breaks off. The first call may also raise whatever `Channel.open` may."""

    def close(self) -> None: ...


class Channel(Protocol):
    """`call` is the gateway's call that a message is for, if any."""

    is_process: bool
    stderr: str
    """The end of what a child process wrote there. It may quote callers, so it is for admins alone."""

    async def open(self, message: Json, headers: Mapping[str, str], call: SkillRequest | None) -> Reply:
        """Send a request. Raises Failure or Stale."""

    async def send(self, message: Json, headers: Mapping[str, str], call: SkillRequest | None) -> None:
        """Send a notification or a response. Raises Failure."""

    async def start(self) -> None:
        """Get ready for a handshake. Raises Failure."""

    async def listen(self, headers: Mapping[str, str]) -> None:
        """From now on, take the requests that the server sends in this session outside of any reply."""

    async def close(self, headers: Mapping[str, str]) -> None:
        """End the session that these headers name, or the process."""
