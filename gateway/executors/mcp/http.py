"""Streamable HTTP: each message is a POST, and a request's reply is JSON or an event stream."""

from collections import deque
from collections.abc import Mapping
from contextlib import suppress

from multidict import CIMultiDict
from yarl import URL

from gateway.a2a.sse import SseReader
from gateway.core.codec import Json, dumps, loads
from gateway.core.failure import Failure
from gateway.core.memory import Intake
from gateway.core.meter import MAX_BYTES, MAX_ENCODED_BYTES
from gateway.core.request import SkillRequest
from gateway.executors.mcp.channel import Reply, Stale
from gateway.mcp.headers import ACCEPT, SESSION_ID
from gateway.mcp.messages import HEADER_MISMATCH, UNSUPPORTED_VERSION, object_at
from gateway.transport import failures
from gateway.transport.connection import Response
from gateway.transport.remote import Remote


class HttpChannel:
    is_process = False
    stderr = ""

    def __init__(self, url: URL, remote: Remote) -> None:
        self._url = url
        self._remote = remote

    async def start(self) -> None:
        pass

    async def open(self, message: Json, headers: Mapping[str, str], call: SkillRequest | None) -> Reply:
        response = await self._post(message, headers, call)
        if response.status == 200:
            return _HttpReply(self._remote, response, call.intake if call else None)
        body = await self._remote.read(response)
        failure = failures.from_status(self._remote.agent, response, body)
        if response.status not in (400, 404):
            raise failure
        answer = {}
        with suppress(ValueError):
            answer = object_at(loads(body))
        # The stateless generation also gives these statuses to an error that a tool raised after it had begun.
        error = object_at(answer, "error") if answer.get("id") == message["id"] else {}
        outdated = (
            error.get("code") in (HEADER_MISMATCH, UNSUPPORTED_VERSION) and message["method"] != "server/discover"
        )
        if SESSION_ID in headers or outdated or not error:
            raise Stale(failure)
        return _HttpReply(self._remote, response, None, answer)

    async def send(self, message: Json, headers: Mapping[str, str], call: SkillRequest | None) -> None:
        response = await self._post(message, headers, call)
        body = await self._remote.read(response)
        if response.status >= 300:
            raise failures.from_status(self._remote.agent, response, body)

    async def close(self, headers: Mapping[str, str]) -> None:
        if SESSION_ID in headers:
            with suppress(Failure):
                (await self._remote.send(self._url, CIMultiDict(headers), method="DELETE")).release()

    async def _post(self, message: Json, headers: Mapping[str, str], call: SkillRequest | None) -> Response:
        fields = self._remote.headers_for(call, message.get("method") == "tools/call") if call else CIMultiDict()
        fields.update(ACCEPT)
        fields.update(headers)
        return await self._remote.send(self._url, fields, dumps(message), caller=call.caller if call else None)


class _HttpReply:
    def __init__(self, remote: Remote, response: Response, intake: Intake | None, answer: Json | None = None) -> None:
        self.session_id = response.headers.get(SESSION_ID)
        self._remote = remote
        self._response = response
        self._intake = intake
        self._answer = answer
        self._pending = 0
        self._reader = SseReader(MAX_ENCODED_BYTES) if response.content_type == "text/event-stream" else None
        self._unread: deque[bytes | bytearray] = deque()

    async def next(self) -> Json:
        if self._answer:
            return self._answer
        remote = self._remote
        try:
            while not self._unread:
                await self._read()
            message = loads(self._unread.popleft())
            if isinstance(message, dict):
                return message
        except ValueError:
            pass
        detail = f"Content-Type: {self._response.content_type[:100]}"
        raise failures.invalid(remote.agent, f"sent what is no MCP message of at most {MAX_BYTES >> 20} MiB.", detail)

    async def _read(self) -> None:
        remote = self._remote
        data = await (remote.chunk(self._response) if self._reader else remote.read(self._response, self._intake))
        if not data:
            raise failures.interrupted(remote.agent, "ended its reply before it had answered.")
        if self._reader and self._intake:
            await self._intake.grow_to(self._pending + len(data))
        self._unread.extend(self._reader.feed(bytes(data)) if self._reader else [data])
        self._pending = 0 if self._unread else self._pending + len(data)

    def close(self) -> None:
        self._response.release()
