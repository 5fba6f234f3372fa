"""Keeps web pages from using a gateway that asks for no credentials."""

from functools import lru_cache

from aiohttp import web
from yarl import URL

from gateway.config.settings import Settings
from gateway.core.address import is_loopback
from gateway.core.failure import Failure, Reason


def check_origin(http: web.Request, settings: Settings) -> None:
    if settings.secured:
        return
    gateway = settings.gateway
    problem = _problem(http.headers.get("Host"), http.headers.get("Origin"), gateway.public_url, gateway.anonymous)
    if problem:
        raise Failure(Reason.FORBIDDEN, problem)


@lru_cache(maxsize=64)
def _problem(host: str | None, origin: str | None, public_url: str | None, anonymous: bool) -> str | None:
    try:
        asked, page, public = URL(f"http://{host or 'localhost'}"), URL(origin or ""), URL(public_url or "")
        # A page whose own name has been pointed at this machine is same-origin to the browser, but not by this name.
        if not (anonymous or is_loopback(asked.host or "") or (public.host and asked.host == public.host)):
            return "This gateway has no callers, so it answers only to a loopback name or to its `public_url`."
        if origin is None or (page.host and (page.authority == asked.authority or page.origin() == _origin(public))):
            return None
    except ValueError:
        pass
    return "This gateway has no callers, so it takes no requests from web pages of another origin."


def _origin(url: URL) -> URL | None:
    return url.origin() if url.host else None
