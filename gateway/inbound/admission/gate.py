"""The checks that stand before every door, and the report of what they refuse."""

import time
from collections.abc import Awaitable, Callable
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler

from gateway.core.caller import Caller
from gateway.core.failure import Failure, Reason
from gateway.inbound.admission.body import read_json
from gateway.inbound.admission.callers import Callers
from gateway.inbound.admission.origin import check_origin
from gateway.inbound.errors import Refusal
from gateway.inbound.request import Invocation
from gateway.inbound.sse import Streams
from gateway.runtime import Runtime
from gateway.store import StoreUnavailable

Serve = Callable[[Invocation], Awaitable[web.StreamResponse]]
Render = Callable[[Failure], web.StreamResponse]


class Admission:
    """A door wraps its handler in `guard`, and from there calls `read_json` and `spend`."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self.callers = Callers(runtime)
        self.streams = Streams()

    def guard(self, serve: Serve, render: Render) -> Handler:
        """A handler that checks the origin and the caller first. `render` answers a Failure, from `serve` too."""

        async def handle(http: web.Request) -> web.StreamResponse:
            call = None
            try:
                call = await self.admit(http)
                response = await serve(call)
            except Failure as failure:
                self.report(http, failure, call.caller if call else None, call.method if call else None)
                response = render(failure)
            if self.runtime.closing:
                response.force_close()
            return response

        return handle

    async def admit(self, http: web.Request) -> Invocation:
        arrived = time.monotonic()
        check_origin(http, self.runtime.settings)
        identify = self.callers.identify
        return Invocation(self.runtime, http, await identify(http), arrived, identify)

    async def read_json(self, call: Invocation) -> Any:
        return await read_json(call.http)

    async def spend(self, call: Invocation, calls: int = 1) -> None:
        """Count these calls against the caller's rate."""
        rate = call.caller.rate
        if not rate:
            return
        try:
            wait = await self.runtime.store.spend(call.caller.name, rate, calls)
        except StoreUnavailable:
            return  # a rate protects capacity and not data, so it is not worth an outage
        if wait is not None:
            message = f"This goes past your rate of {rate}, in which each member of a batch counts. Slow down."
            raise Refusal(429, Reason.OVERLOADED, message, wait)

    def report(
        self,
        http: web.Request,
        failure: Failure,
        caller: Caller | None = None,
        method: str | None = None,
        params: object = None,
    ) -> None:
        """Log, count and audit a failure, unless it ended a run and so is in that run's record."""
        if "runId" in failure.metadata:
            return
        asked = params if isinstance(params, dict) else {}
        fields: dict[str, object] = {
            "correlation_id": failure.metadata.get("correlationId")
            or asked.get("correlationId")
            or http.headers.get("X-Correlation-Id"),
            "caller": caller and caller.name,
            "user": caller and caller.user,
            "client": http.remote,
            "path": http.path,
            "method": method,
            "skill": http.match_info.get("skill") or asked.get("skill"),
        }
        self.runtime.reporter.refused(failure.reason, fields)
