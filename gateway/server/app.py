"""Every path that the gateway serves."""

from functools import partial

from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from gateway.core.caller import Caller
from gateway.core.codec import Json
from gateway.core.failure import Failure, Reason
from gateway.inbound.a2a import methods as a2a_methods
from gateway.inbound.a2a import webhooks
from gateway.inbound.a2a.cards import card_for, card_response
from gateway.inbound.admission.callers import Callers, has_credentials
from gateway.inbound.admission.origin import check_origin
from gateway.inbound.jsonrpc import fleet, skills
from gateway.inbound.jsonrpc.endpoint import RpcEndpoint, failure_response, json_response
from gateway.inbound.jsonrpc.openrpc import with_discovery
from gateway.runtime import Runtime
from gateway.server.console import add_console

METHODS = with_discovery({**skills.METHODS, **fleet.METHODS, **a2a_methods.METHODS, **webhooks.METHODS})
_ADDRESSES = ("", "/agents/{agent:[^/]+}", "/skills/{skill:[^/]+}")


def create_app(runtime: Runtime) -> web.Application:
    """The runtime must be open for as long as this serves. Run it with `handler_cancellation`, to see hang-ups."""
    app = web.Application()
    callers = Callers(runtime)
    rpc = RpcEndpoint(runtime, callers, METHODS, partial(_refused, runtime))
    card = partial(_card, runtime, callers)

    def route(method: str, path: str, handler: Handler) -> None:
        for spelling in dict.fromkeys((f"{path}/", path or "/")):
            app.router.add_routes([web.route(method, spelling, handler)])

    for address in _ADDRESSES:
        route("POST", address, rpc.post)
        for path in ("", "/.well-known/agent-card.json", "/.well-known/agent.json"):
            route("GET", address + path, card)
    route("GET", "/healthz", _alive)
    route("GET", "/readyz", partial(_ready, runtime))
    route("GET", "/metrics", partial(_metrics, runtime, callers, rpc))
    add_console(app)
    app.on_shutdown.append(rpc.end_streams)
    return app


async def _card(runtime: Runtime, callers: Callers, http: web.Request) -> web.Response:
    secured = runtime.settings.secured
    try:
        check_origin(http, runtime.settings)
        caller = None if secured and not has_credentials(http) else await callers.identify(http)
    except Failure as failure:
        _refused(runtime, http, None, None, failure.to_json())
        return failure_response(failure)
    await runtime.fleet.settled()
    card = card_for(runtime, http, caller)
    if card is None:
        return failure_response(Failure(Reason.NO_ROUTE, "There is no such agent or skill."), status=404)
    return card_response(card, http, secured, private=secured and caller is not None)


async def _alive(http: web.Request) -> web.Response:
    return json_response({"status": "ok"})


async def _ready(runtime: Runtime, http: web.Request) -> web.Response:
    state = (
        "draining" if runtime.closing or runtime.dispatcher.draining else "starting" if runtime.fleet.settling else "ok"
    )
    return json_response({"status": state}, 200 if state == "ok" else 503)


async def _metrics(runtime: Runtime, callers: Callers, rpc: RpcEndpoint, http: web.Request) -> web.Response:
    caller = None
    try:
        check_origin(http, runtime.settings)
        caller = await callers.identify(http)
        if not (caller.admin or caller.anonymous):
            raise Failure(Reason.FORBIDDEN, "Metrics need the key of a caller that has admin = true.")
    except Failure as failure:
        _refused(runtime, http, caller, None, failure.to_json())
        return failure_response(failure)
    body = await runtime.reporter.metrics.scrape(len(rpc.streams))
    return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4, "Cache-Control": "no-store"})


def _refused(
    runtime: Runtime, http: web.Request, caller: Caller | None, method: str | None, error: Json, params: object = None
) -> None:
    failure = Failure.from_json(error)
    assert failure is not None
    asked = params if isinstance(params, dict) else {}
    facts: dict[str, object] = {
        "correlation_id": failure.metadata.get("correlationId")
        or asked.get("correlationId")
        or http.headers.get("X-Correlation-Id"),
        "caller": caller and caller.name,
        "client": http.remote,
        "path": http.path,
        "method": method,
        "skill": http.match_info.get("skill") or asked.get("skill"),
    }
    runtime.reporter.refused(failure.reason, facts)
