"""Sends a method's stream as server-sent events."""

import asyncio
from collections.abc import Callable
from contextlib import aclosing, suppress
from typing import Any

from aiohttp import web

from gateway.a2a.sse import KEEP_ALIVE, frame
from gateway.core.codec import Json, dumps
from gateway.core.failure import Failure, Reason
from gateway.inbound.jsonrpc.protocol import error_of, error_response
from gateway.inbound.request import Stream

KEEP_ALIVE_SECONDS = 2.0
"""The official Python clients give up after 5 s of silence."""
STALL_SECONDS = 60.0
_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


class EventStream:
    """The response begins only with the first event or comment, so that an early error can still be a JSON body."""

    __slots__ = ("_extra", "_http", "_id", "_response", "_scope", "_stalled", "_timer", "_turn", "_unsent", "_writing")

    def __init__(self, http: web.Request, request_id: Any, extra_headers: Callable[[], dict[str, str]]) -> None:
        self._http = http
        self._id = request_id
        self._extra = extra_headers
        self._response: web.StreamResponse | None = None
        self._turn = asyncio.Lock()
        self._writing: asyncio.Task[None] | None = None
        self._stalled = 0.0
        self._unsent = 0
        self._scope = asyncio.timeout(None)

    async def send(self, stream: Stream, early_errors_as_events: bool) -> tuple[web.StreamResponse | None, Json | None]:
        """The response, unless an error came before it began; and that error or a later one."""
        error = None
        self._timer = asyncio.get_running_loop().call_later(KEEP_ALIVE_SECONDS, self._tick)
        try:
            async with aclosing(stream), self._scope:
                async for results in stream:
                    envelopes = ({"jsonrpc": "2.0", "id": self._id, "result": result} for result in results)
                    if results and not await self._write(b"".join([frame(dumps(one)) for one in envelopes])):
                        break
                    del results
        except Exception as exception:
            closing = Failure(Reason.OVERLOADED, "The gateway is shutting down. Subscribe again.", ran=True)
            error = error_of(closing if self._scope.expired() else exception)
            if self._response is not None or early_errors_as_events:
                await self._write(frame(dumps(error_response(error, self._id))))
        finally:
            self._timer.cancel()
            if self._writing:
                self._writing.cancel()
        if self._response is None and error is None:
            await self._write(KEEP_ALIVE)
        return self._response, error

    def end_if_idle(self) -> None:
        """End, with an error, a stream that is only waiting for something to happen."""
        if not (self._turn.locked() or self._scope.expired()):
            with suppress(RuntimeError):  # it is ending by itself
                self._scope.reschedule(0)

    async def _write(self, data: bytes) -> bool:
        """Whether the reader is still there."""
        with suppress(ConnectionError):
            async with self._turn:
                if self._response is None:
                    self._response = web.StreamResponse(headers=_HEADERS | self._extra())
                    await self._response.prepare(self._http)
                await self._response.write(data)
                self._stalled = 0
                return True
        return False

    def _tick(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(KEEP_ALIVE_SECONDS, self._tick)
        if not self._turn.locked():
            self._writing = asyncio.create_task(self._keep_alive())
            return
        # A reader that takes nothing holds back its run, and with it any other reader.
        if transport := self._http.transport:
            before, self._unsent = self._unsent, transport.get_write_buffer_size()
            self._stalled = self._stalled + KEEP_ALIVE_SECONDS if before == self._unsent else 0
            if self._stalled >= STALL_SECONDS:
                transport.abort()

    async def _keep_alive(self) -> None:
        await self._write(KEEP_ALIVE)
        self._writing = None
