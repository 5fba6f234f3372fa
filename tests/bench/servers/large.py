"""An agent that answers with as many MiB of text as its message names, and holds little itself: `PORT`."""

import asyncio
import json
import sys
from contextlib import suppress

import uvloop
from aiohttp import web

from tests.bench import wire

PIECE = b"x" * 65536


async def handle(request: web.BaseRequest) -> web.StreamResponse:
    if request.method == "GET":
        return web.json_response(wire.card(f"http://{request.host}/", ["large"], streaming=True, version="1.0"))
    start = b""
    async for chunk in request.content.iter_any():
        start = (start + chunk[:4096])[:4096]
    mebibytes = int(start.partition(b"MiB=")[2].partition(b";")[0] or 0)
    task = wire.finished(wire.new_task(), {"text": "@"})
    opening, _, closing = json.dumps({"jsonrpc": "2.0", "id": 1, "result": {"task": task}}).encode().partition(b"@")
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    with suppress(ConnectionError):
        await response.prepare(request)
        await response.write(b"data: " + opening)
        for _ in range(mebibytes * 16):
            await response.write(PIECE)
        await response.write_eof(closing + b"\n\n")
    return response


async def serve(port: int) -> None:
    runner = web.ServerRunner(web.Server(handle, access_log=None))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", port, backlog=4096).start()
    await asyncio.Event().wait()


if __name__ == "__main__":
    uvloop.run(serve(int(sys.argv[1])))
