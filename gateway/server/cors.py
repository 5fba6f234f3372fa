"""Lets the web pages in `cors_origins` call the gateway and read its answers."""

from aiohttp import web
from aiohttp.typedefs import Handler

from gateway.inbound.admission.origin import is_listed
from gateway.runtime import Runtime


def add_cors(app: web.Application, runtime: Runtime) -> None:
    """Cookies are never allowed: a page sends its key in a header."""

    def is_allowed(http: web.Request) -> bool:
        return "Origin" in http.headers and is_listed(http.headers["Origin"], runtime.settings.gateway.cors_origins)

    @web.middleware
    async def answer_preflight(request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.method != "OPTIONS" or not is_allowed(request):
            return await handler(request)
        headers = {
            "Access-Control-Allow-Methods": "GET, POST, DELETE",
            "Access-Control-Allow-Headers": request.headers.get("Access-Control-Request-Headers", ""),
            "Access-Control-Allow-Private-Network": "true",
            "Access-Control-Max-Age": "600",
        }
        return web.Response(status=204, headers=headers)

    async def add_headers(http: web.Request, response: web.StreamResponse) -> None:
        response.headers.add("Vary", "Origin")
        if is_allowed(http):
            response.headers["Access-Control-Allow-Origin"] = http.headers["Origin"]
            response.headers["Access-Control-Expose-Headers"] = "*"

    app.middlewares.append(answer_preflight)
    app.on_response_prepare.append(add_headers)
