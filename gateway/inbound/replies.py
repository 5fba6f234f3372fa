"""JSON replies, for every door."""

from typing import Any

from aiohttp import web

from gateway.core.codec import dumps


def json_response(value: Any, status: int = 200, headers: dict[str, str] | None = None) -> web.Response:
    return web.Response(body=dumps(value), status=status, content_type="application/json", headers=headers)
