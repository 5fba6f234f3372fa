"""A POST, from its bytes to its response."""

import asyncio
import math
import time
from collections.abc import Callable, Mapping
from typing import Any

from aiohttp import web

from gateway.core.caller import Caller
from gateway.core.codec import MAX_BYTES, Json, dumps, loads
from gateway.core.failure import AgentError, Failure, Reason
from gateway.inbound.admission.callers import Callers
from gateway.inbound.admission.origin import check_origin
from gateway.inbound.jsonrpc.protocol import MAX_BATCH, JsonRpc, error_response, id_of, only_notifies
from gateway.inbound.request import Invocation, Method, Stream
from gateway.inbound.sse import EventStream
from gateway.runtime import Runtime
from gateway.store import StoreUnavailable

SEND_SECONDS = 60.0
_STATUS = {Reason.UNAUTHENTICATED: 401, Reason.FORBIDDEN: 403, Reason.OVERLOADED: 503}
_WORK = ("skill.execute", "skill.start", "run.resume", "SendMessage")
Refusal = Callable[[web.Request, Caller | None, str | None, Json, object], None]


class _Refused(Exception):
    """A failure of the HTTP request as a whole, with a status of its own."""

    def __init__(self, status: int, failure: Failure) -> None:
        self.status, self.failure = status, failure


class RpcEndpoint:
    def __init__(self, runtime: Runtime, callers: Callers, methods: Mapping[str, Method], refused: Refusal) -> None:
        """`refused` is told of every error that ended no run, and so is in no run's record."""
        self.streams: set[EventStream] = set()
        self._runtime = runtime
        self._callers = callers
        self._refused = refused
        self._rpc = JsonRpc(methods, self._failed)

    async def post(self, http: web.Request) -> web.StreamResponse:
        response = await self._answer(http)
        if self._runtime.closing:
            response.force_close()
        return response

    async def _answer(self, http: web.Request) -> web.StreamResponse:
        arrived = time.monotonic()
        caller = document = None
        try:
            check_origin(http, self._runtime.settings)
            caller = await self._callers.identify(http)
            document = await _read(http)
            if caller.rate:
                await self._spend(caller, caller.rate, document)
            # The status is the only way to tell the sender of a notification that it will not run.
            if (refusal := self._runtime.dispatcher.refusal()) and only_notifies(document, _WORK):
                raise refusal
        except (Failure, _Refused) as error:
            failure, status = (error.failure, error.status) if isinstance(error, _Refused) else (error, None)
            asked = document if isinstance(document, dict) else {}
            self._refused(http, caller, asked.get("method"), failure.to_json(), asked.get("params"))
            return failure_response(failure, id_of(document), status)

        call = Invocation(self._runtime, http, caller, arrived, self._callers.identify)
        answer = await self._rpc.answer(call, document)
        if answer is None:
            return web.Response(status=204)
        if isinstance(answer, list):
            return json_response(answer)
        method = self._rpc.methods.get(call.method or "")
        if method and method.streams:
            return await self._stream(call, method, document.get("params"), answer)
        headers = _activated(call)
        del call, document  # or a large request is still in memory while its answer is being written
        return _error_response(answer) if "error" in answer else json_response(answer, headers=headers)

    async def _stream(self, call: Invocation, method: Method, params: object, answer: Json) -> web.StreamResponse:
        events = EventStream(call.http, answer["id"], lambda: _activated(call))
        self.streams.add(events)
        try:
            stream = answer.get("result") or _failing(answer["error"])
            response, error = await events.send(stream, method.early_errors_as_events)
        finally:
            self.streams.discard(events)
        if error and "result" in answer:
            self._failed(call, error, params)
        return _error_response(error_response(error or {}, answer["id"])) if response is None else response

    async def end_streams(self, _: web.Application) -> None:
        """At shutdown, let each stream send what it has. A subscription would otherwise stay open for good."""
        deadline = time.monotonic() + self._runtime.settings.gateway.grace
        while self.streams and time.monotonic() < deadline:
            await asyncio.sleep(0.05)
            for events in self.streams:
                events.end_if_idle()

    async def _spend(self, caller: Caller, rate: str, document: Any) -> None:
        calls = len(document) if isinstance(document, list) and 0 < len(document) <= MAX_BATCH else 1
        try:
            wait = await self._runtime.store.spend(caller.name, rate, calls)
        except StoreUnavailable:
            return  # a rate protects capacity and not data, so it is not worth an outage
        if wait is not None:
            message = f"This goes past your rate of {rate}, in which each member of a batch counts. Slow down."
            raise _Refused(429, Failure(Reason.OVERLOADED, message, retry_after=wait))

    def _failed(self, call: Invocation, error: Json, params: object) -> None:
        failure = Failure.from_json(error)
        if failure and "runId" not in failure.metadata:
            self._refused(call.http, call.caller, call.method, error, params)


def json_response(value: Any, status: int = 200, headers: dict[str, str] | None = None) -> web.Response:
    return web.Response(body=dumps(value), status=status, content_type="application/json", headers=headers)


def failure_response(failure: Failure, request_id: Any = None, status: int | None = None) -> web.Response:
    return _error_response(error_response(failure.to_json(), request_id), status, failure.retry_after)


def _error_response(answer: Json, status: int | None = None, retry_after: float | None = None) -> web.Response:
    if status is None:
        # Clients and proxies take these statuses to mean that the request may be sent again.
        failure = Failure.from_json(answer["error"])
        status = _STATUS.get(failure.reason, 200) if failure and not failure.ran else 200
    headers = {}
    if status == 401:
        headers["WWW-Authenticate"] = "Bearer"
    elif status in (429, 503):
        headers["Retry-After"] = str(max(math.ceil(retry_after or 1), 1))
    return json_response(answer, status, headers)


async def _read(http: web.Request) -> Any:
    content, body = http.content, bytearray()
    try:
        if content.is_eof():
            body += content.read_nowait()
        size = len(body)
        if not content.at_eof():
            async with asyncio.timeout(SEND_SECONDS):
                size = http.content_length or 0
                while size <= MAX_BYTES and not content.at_eof():
                    body += await content.readany()
                    size = max(size, len(body))
        if size > MAX_BYTES:
            large = f"A request is at most {MAX_BYTES >> 20} MiB. Send a large file by its URL."
            raise _Refused(413, Failure(Reason.INVALID_REQUEST, large))
        return loads(body)
    except TimeoutError:
        raise _Refused(
            408, Failure(Reason.INVALID_REQUEST, f"A request must arrive within {SEND_SECONDS:g} s.")
        ) from None
    except web.RequestPayloadError:
        raise _Refused(400, Failure(Reason.PARSE_ERROR, "Parse error: the body's encoding is broken.")) from None
    except ValueError as error:
        problem = "it is not UTF-8" if isinstance(error, UnicodeError) else str(error).partition(";")[0]
        raise Failure(Reason.PARSE_ERROR, f"Parse error: {problem}.") from None


def _activated(call: Invocation) -> dict[str, str]:
    activated = call.last_request and call.last_request.activated
    if not (activated and activated.isprintable()):
        return {}
    return {name: activated for name in ("A2A-Extensions", "X-A2A-Extensions") if name in call.http.headers}


async def _failing(error: Json) -> Stream:
    yield []
    raise AgentError(error)
