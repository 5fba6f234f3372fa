"""A stub MCP server with one tool, which answers "N:0" with "N:1"."""

import sys

from aiohttp import web

TOOL = {
    "name": "tool",
    "inputSchema": {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]},
}
LISTING = {"supportedVersions": ["2026-07-28"], "capabilities": {"tools": {}}, "tools": [TOOL]}


async def answer(http: web.Request) -> web.Response:
    call = await http.json()
    if call["method"] == "tools/call":
        result = {"content": [{"type": "text", "text": call["params"]["arguments"]["text"][:-1] + "1"}]}
    else:
        result = LISTING | {"ttlMs": 3_600_000, "cacheScope": "public"}
    return web.json_response({"jsonrpc": "2.0", "id": call["id"], "result": result | {"resultType": "complete"}})


if __name__ == "__main__":
    app = web.Application()
    app.router.add_post("/mcp", answer)
    web.run_app(app, host="127.0.0.1", port=int(sys.argv[1]), access_log=None)
