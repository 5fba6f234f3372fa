"""JSON-RPC to one A2A endpoint. What goes in and comes out is 1.0, whichever version the agent speaks."""

from dataclasses import dataclass
from typing import Any

from multidict import CIMultiDict
from yarl import URL

from gateway.a2a.events import read_event
from gateway.a2a.sse import SseReader
from gateway.a2a.translate import EXTENSIONS_HEADER, METHODS_03, V03, params_to_03, result_from_03
from gateway.core.codec import MAX_BYTES, Json, dumps, loads
from gateway.core.failure import Again, AgentError, Failure, Reason
from gateway.core.request import SkillRequest
from gateway.transport import failures
from gateway.transport.connection import Response, Sending
from gateway.transport.remote import Remote

STREAM = "SendStreamingMessage"
CARD = "GetExtendedAgentCard"
# With these the HTTP status is the story, even if the body is a JSON-RPC error.
_STATUS_DECIDES = frozenset({401, 403, 404, 408, 413, 429, 502, 503, 504})


@dataclass(frozen=True, slots=True)
class Client:
    remote: Remote
    url: URL
    protocol: str
    tenant: str | None
    streaming: bool

    async def open(
        self, method: str, params: Json, request: SkillRequest | None = None, sending: Sending | None = None
    ) -> "Replies":
        headers = self.remote.headers_for(request, work="message" in params) if request else CIMultiDict()
        headers["A2A-Version"] = self.protocol
        headers["Accept"] = "text/event-stream" if method == STREAM else "application/json"
        if request and request.extensions:
            headers[EXTENSIONS_HEADER[self.protocol]] = request.extensions
        if self.protocol == V03:
            call = {"jsonrpc": "2.0", "id": 1, "method": METHODS_03[method], "params": params_to_03(method, params)}
        else:
            params = {**params, "tenant": self.tenant} if self.tenant else params
            call = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        response = await self.remote.send(self.url, headers, dumps(call), sending)
        if request and request.extensions:
            request.activated = response.headers.get(EXTENSIONS_HEADER[self.protocol], request.activated)
        return Replies(self, method, response)

    async def ask(self, method: str, params: Json, request: SkillRequest | None = None) -> Json:
        """A method that has one reply."""
        replies = await self.open(method, params, request)
        try:
            reply = await replies.next()
        finally:
            replies.close()
        if reply is None:
            raise failures.interrupted(self.remote.agent, "sent no reply.")
        return reply

    async def task(self, method: str, task_id: str, request: SkillRequest | None = None) -> Json:
        task: Json | None = (await self.ask(method, {"id": task_id}, request)).get("task")
        if task is None or task["id"] != task_id:
            raise failures.invalid(self.remote.agent, "was asked for a task, and answered with something else.")
        return task


class Replies:
    """The events in one response, whether it is a stream or a single JSON body. Raises Failure or AgentError."""

    __slots__ = ("_client", "_method", "_ready", "_response", "_sse", "ended", "size")

    def __init__(self, client: Client, method: str, response: Response) -> None:
        self._client = client
        self._method = method
        self._response = response
        streams = response.status == 200 and "text/event-stream" in response.headers.get("Content-Type", "").lower()
        self._sse = SseReader(MAX_BYTES) if streams else None
        self._ready: list[bytes] = []
        self.ended = False
        self.size = 0

    async def next(self) -> Json | None:
        remote = self._client.remote
        try:
            if self._sse is None:
                return None if self.ended else self._whole(await remote.read(self._response))
            while not self._ready:
                if not (chunk := await remote.chunk(self._response)):
                    self.ended = True
                    return None
                self.size += len(chunk)
                self._ready = self._sse.feed(chunk)[::-1]
            return self._read(loads(self._ready.pop()))
        except ValueError as error:
            raise failures.invalid(remote.agent, "sent something that is not A2A.", str(error)[:200]) from None

    @property
    def complete(self) -> bool:
        """Whether the agent has sent everything, so that closing keeps the connection for the next call."""
        return self._response.content.is_eof()

    def close(self) -> None:
        self._response.release()

    def _whole(self, body: bytearray) -> Json:
        self.ended = True
        if self._response.status < 300:
            return self._read(loads(body))
        failure = failures.from_status(self._client.remote.agent, self._response, body)
        try:
            error = loads(body)["error"]
        except (ValueError, TypeError, KeyError):
            raise failure from None
        raised = _raised(error)
        # A chained gateway's own word on whether the work ran outranks any status, but for a refusal of our key.
        if isinstance(raised, Failure) and raised.reason is not Reason.UNAUTHENTICATED:
            raise raised
        raise raised if raised and self._response.status not in _STATUS_DECIDES else failure

    def _read(self, envelope: Any) -> Json:
        if not isinstance(envelope, dict):
            raise ValueError("the reply is not a JSON object")
        result = envelope.get("result")
        if result is None:
            # Some servers put the bare error object into an `event: error`.
            raise _raised(envelope.get("error", envelope)) or ValueError("the reply has no result and no error")
        if self._method == CARD:
            return {"card": result}
        return read_event(result_from_03(self._method, result) if self._client.protocol == V03 else result)


def _raised(error: Any) -> Failure | AgentError | None:
    failure = Failure.from_json(error)
    # A gateway's complaints about params or task ids are answers, like any other agent's.
    if failure and (failure.ran or failure.reason > -32000):
        if not failure.ran:
            # The inner gateway has had its retries. Only an overloaded one leaves hope for its replicas.
            failure.again = Again.OTHER_REPLICA if failure.reason is Reason.OVERLOADED else Again.OTHER_AGENT
        return failure
    match error:
        case {"code": int(), "message": str()}:
            return AgentError(error)
    return None
