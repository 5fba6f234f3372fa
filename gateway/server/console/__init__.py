"""The web console's files. All that it shows comes through the public JSON-RPC methods."""

from aiohttp import web


def add_console(app: web.Application) -> None:
    """Serve the console at `/console`."""
