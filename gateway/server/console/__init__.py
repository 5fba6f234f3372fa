"""The web console's files. All that it shows comes through the public JSON-RPC methods."""

from functools import partial
from pathlib import Path

from aiohttp import web

_FOLDER = Path(__file__).with_name("static")
_TYPES = {".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; "
    "trusted-types 'none'"
)
_HEADERS = {
    "Content-Security-Policy": _POLICY,
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",
}


def add_console(app: web.Application) -> None:
    """Serve the console at `/console`."""
    # The page names its files relative to its own address, since a proxy may have put any prefix before it.
    app.router.add_get("/console", partial(_page, "console/"))
    app.router.add_get("/console/", partial(_page, "./"))
    files = {path.name: path for path in _FOLDER.iterdir() if path.suffix in _TYPES}
    app.router.add_get("/console/{name}", partial(_file, files))


async def _page(folder: str, http: web.Request) -> web.Response:
    page = (_FOLDER / "index.html").read_text("utf-8").replace("{folder}", folder)
    return web.Response(text=page, content_type="text/html", headers=_HEADERS)


async def _file(files: dict[str, Path], http: web.Request) -> web.FileResponse:
    path = files.get(http.match_info["name"])
    if path is None:
        raise web.HTTPNotFound
    return web.FileResponse(path, headers=_HEADERS | {"Content-Type": f"{_TYPES[path.suffix]}; charset=utf-8"})
