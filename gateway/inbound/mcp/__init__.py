"""The door for MCP clients, to which each skill is a tool."""

from functools import cache

from aiohttp import web
from aiohttp.typedefs import Handler

from gateway.inbound.admission.gate import Admission
from gateway.inbound.mcp.oauth import METADATA_PATH, resource_metadata


def add_mcp(app: web.Application, admission: Admission) -> None:
    @cache
    def door() -> Handler:
        from gateway.inbound.mcp.endpoint import McpEndpoint

        return McpEndpoint(admission).handle

    async def handle(http: web.Request) -> web.StreamResponse:
        return await door()(http)

    async def metadata(http: web.Request) -> web.Response:
        return resource_metadata(admission.runtime.settings, http)

    for path in ("/mcp", "/mcp/"):
        app.router.add_post(path, handle)
        app.router.add_delete(path, handle)
    app.router.add_get(METADATA_PATH, metadata)
