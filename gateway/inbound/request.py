"""What a JSON-RPC method is, and what it is given."""

from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from aiohttp import web
from pydantic import BaseModel

from gateway.core.call import Origin
from gateway.core.caller import Caller
from gateway.core.codec import Json
from gateway.runs.run import Observed
from gateway.runtime import Runtime
from gateway.transport.headers import read_origin

Stream: TypeAlias = AsyncGenerator[list[Json], None]
"""Results to send as SSE events, in the batches in which they became ready."""


@dataclass(slots=True)
class Invocation:
    """One JSON-RPC request, and the HTTP request that it came in."""

    runtime: Runtime
    http: web.Request
    caller: Caller
    arrived: float
    identify: Callable[[web.Request], Awaitable[Caller]]
    method: str | None = None
    observed: Observed | None = None
    """Of the run that it began, for the response's headers."""
    acknowledge: Callable[[], None] | None = None
    """See `Origin.acknowledge`."""

    def origin(self) -> Origin:
        """What the headers say. Raises Failure."""
        return read_origin(self.http.headers, self.arrived, self.caller, self.method, self.acknowledge)

    async def while_allowed(self, subscription: Stream) -> Stream:
        """A subscription can outlive its key, so the request is authenticated again for each batch."""
        async with aclosing(subscription):
            async for batch in subscription:
                await self.identify(self.http)
                yield batch


class Method(NamedTuple):
    """The handler gets the call and its params, as an instance of `params` if there is one. Its docstring is public."""

    handler: Callable[[Invocation, Any], Awaitable[Any]]
    params: type[BaseModel] | None = None
    streams: bool = False
    a2a_v1: bool = False
    """Its errors have typed details, and a stream that is refused before it begins gets that HTTP status."""
