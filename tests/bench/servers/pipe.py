"""The floor for an aiohttp gateway, a proxy that passes bytes on without reading them: `PORT AGENT_URL`."""

import sys

import aiohttp
import uvloop
from aiohttp import web
from yarl import URL


async def pipe(agent: URL) -> web.Application:
    session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))

    async def forward(request: web.Request) -> web.StreamResponse:
        async with session.post(agent, data=await request.read()) as reply:
            if reply.content_length is not None:
                return web.Response(body=await reply.read(), status=reply.status, content_type="application/json")
            stream = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
            await stream.prepare(request)
            async for data in reply.content.iter_any():
                await stream.write(data)
            return stream

    app = web.Application(client_max_size=32 * 1024 * 1024)
    app.router.add_post("/", forward)
    return app


if __name__ == "__main__":
    port, agent = int(sys.argv[1]), URL(sys.argv[2])
    web.run_app(pipe(agent), host="127.0.0.1", port=port, access_log=None, loop=uvloop.new_event_loop())
