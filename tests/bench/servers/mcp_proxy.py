"""FastMCP's proxy at its cheapest: one connected client for all calls, JSON replies, and no access log."""

import asyncio
import sys

import uvicorn
from fastmcp import Client
from fastmcp.server.providers.proxy import FastMCPProxy


async def main(port: int, url: str) -> None:
    async with Client(url) as client:
        app = FastMCPProxy(client_factory=lambda: client).http_app(json_response=True, stateless_http=True)
        await uvicorn.Server(uvicorn.Config(app, host="127.0.0.1", port=port, log_level="warning")).serve()


if __name__ == "__main__":
    asyncio.run(main(int(sys.argv[1]), sys.argv[2]))
