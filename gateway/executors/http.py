"""Agents behind a plain HTTP endpoint."""

import logging
from collections.abc import Mapping
from typing import Annotated, Any
from uuid import UUID

from pydantic import Field
from yarl import URL

from gateway.core.codec import Json, dumps, loads
from gateway.core.executor import Executor
from gateway.core.failure import Again, Failure, Reason
from gateway.core.importing import Function
from gateway.core.request import SkillRequest
from gateway.core.result import SkillResult
from gateway.core.settings import Duration
from gateway.executors import AgentSettings, Host
from gateway.executors._calling import UserFunction, checked_result, json_bytes
from gateway.transport import failures
from gateway.transport.connection import Response
from gateway.transport.remote import Remote
from gateway.transport.settings import RemoteSettings

log = logging.getLogger("gateway")


class Settings(RemoteSettings, AgentSettings):
    type: str = "http"
    """The kind of executor."""
    timeout: Duration = 30.0
    """The time for one attempt."""
    to_request: Function | None = None
    """A function, as `package.module:function`, that takes the request and returns the JSON body to send."""
    from_response: Function | None = None
    """A function that takes the reply's JSON or text, and returns a result, a string or data."""
    default_confidence: Annotated[float, Field(ge=0, le=1)] = 0.7
    """The `confidence` of a reply that has `position` and `reasoning` only."""

    def build(self, name: str, host: Host) -> Mapping[str, Executor]:
        remote = Remote(name, self, self.timeout, host.session)
        return {url: HttpExecutor(URL(url), remote, self) for url in self.url}


class HttpExecutor:
    type = "http"

    def __init__(self, url: URL, remote: Remote, settings: Settings) -> None:
        self._url = url
        self._remote = remote
        self._to_request = UserFunction(settings.to_request) if settings.to_request else None
        self._from_response = UserFunction(settings.from_response) if settings.from_response else None
        self._confidence = settings.default_confidence

    async def execute(self, request: SkillRequest) -> SkillResult:
        remote = self._remote
        body = await self._body(request)
        headers = remote.headers_for(request)
        headers["Accept"] = "application/json, text/plain;q=0.9, */*;q=0.1"
        headers["X-Workstream-Trace-Id"] = str(UUID(request.trace.trace_id))
        headers["X-Workstream-Attempt"] = str(request.attempt)
        response = await remote.send(self._url, headers, body)
        reply = await remote.read(response)
        if response.status >= 300:
            raise failures.from_status(remote.agent, response, reply)
        return await self._result(self._decode(response, reply), request)

    async def probe(self) -> None:
        await self._remote.reach(self._url)

    async def _body(self, request: SkillRequest) -> bytes:
        if self._to_request is None:
            return dumps(_envelope(request))
        try:
            return json_bytes(await self._to_request(request))
        except Exception:
            agent = self._remote.agent
            log.exception("to_request failed", extra={"agent": agent, "run_id": request.run_id})
            message = f"`to_request` of {agent!r} failed, so nothing was sent. The gateway's log has the cause."
            raise Failure(
                Reason.INTERNAL_ERROR, message, again=Again.OTHER_AGENT, reached=False, healthy=True
            ) from None

    def _decode(self, response: Response, body: bytearray) -> Any:
        kind = response.content_type if "Content-Type" in response.headers else "text/plain"
        try:
            if not body:
                return ""
            if kind.endswith(("/json", "+json")):
                return loads(body)
            # A page is what a proxy or a login screen sends in the agent's place, unless a function expects one.
            if kind.startswith("text/") and (kind != "text/html" or self._from_response):
                return body.decode(response.charset or "utf-8")
        except (ValueError, LookupError) as error:
            why = "sent a reply that is not what its Content-Type says."
            raise failures.invalid(self._remote.agent, why, str(error)[:200]) from None
        raise failures.invalid(self._remote.agent, "sent neither JSON nor plain text.", f"Content-Type: {kind[:100]}")

    async def _result(self, reply: Any, request: SkillRequest) -> SkillResult:
        if self._from_response is None:
            match reply:
                case {"position": _, "reasoning": str(reasoning)}:
                    if reply.get("confidence") is None:
                        reply["confidence"] = self._confidence
                    return SkillResult(reasoning, reply)
            return SkillResult.of(reply)
        try:
            return checked_result(await self._from_response(reply))
        except Exception:
            log.exception("from_response failed", extra={"agent": self._remote.agent, "run_id": request.run_id})
            raise failures.invalid(self._remote.agent, "sent a reply that its `from_response` failed on.") from None


def _envelope(request: SkillRequest) -> Json:
    payload = request.payload
    if "item" in payload:
        item = payload["item"]
    else:
        item = {"skill": request.skill, "title": request.content, "payload": payload}
        if request.parts:
            item["parts"] = request.parts
    return {"item": item, "ctx": payload.get("ctx", {})}
