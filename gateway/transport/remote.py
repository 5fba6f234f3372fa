"""Requests to one agent, with its credentials."""

import asyncio
from functools import lru_cache, partial
from typing import cast

import aiohttp
from multidict import CIMultiDict
from yarl import URL

from gateway.core.codec import MAX_BYTES
from gateway.core.request import SkillRequest
from gateway.transport import failures
from gateway.transport.connection import Destination, Response, Sending
from gateway.transport.headers import write_flow
from gateway.transport.oauth import Tokens
from gateway.transport.settings import RemoteSettings

CONNECT_SECONDS = 5.0
_REDIRECTS = 3
_BROKEN = (aiohttp.ClientError, aiohttp.http.HttpProcessingError, aiohttp.EofStream, OSError)


def open_session() -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        # Servers close idle connections after as little as 2 s. A request that races that close has no known outcome.
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=1),
        cookie_jar=aiohttp.DummyCookieJar(),
        timeout=aiohttp.ClientTimeout(total=None),
    )


class Remote:
    """Shared by an agent's replicas. Every method raises only Failure."""

    def __init__(self, agent: str, settings: RemoteSettings, timeout: float, session: aiohttp.ClientSession) -> None:
        self.agent = agent
        # Giving up on a connection before the attempt runs out is what makes "nothing was sent" certain.
        self.patience = min(CONNECT_SECONDS, timeout / 2)
        tls = settings.tls.context() if settings.tls else True
        reach = partial(Destination, tls=tls, connector=cast(aiohttp.BaseConnector, session.connector))
        self._destination = lru_cache(256)(partial(reach, patience=self.patience))
        self._headers = {name: value.get_secret_value() for name, value in settings.headers.items()}
        self._forward = settings.forward_headers
        self._tokens = settings.oauth and Tokens(agent, settings.oauth, settings.tls, session, self.patience)

    def headers_for(self, request: SkillRequest, work: bool = True) -> CIMultiDict[str]:
        headers = CIMultiDict(write_flow(request, work))
        for name in self._forward:
            if (value := request.headers.get(name)) and value.isprintable():
                headers.setdefault(name, value)
        return headers

    async def send(
        self, url: URL, headers: CIMultiDict[str], body: bytes | None = None, sending: Sending | None = None
    ) -> Response:
        """POST the body, or GET without one. The caller reads the response with `read` or `chunk`, or closes it."""
        if self._headers:
            headers.update(self._headers)
        if body is not None:
            headers.setdefault("Content-Type", "application/json")
        token = None
        renewed, redirects = False, 0
        while True:
            if self._tokens:
                token = await self._tokens.get()
                headers["Authorization"] = f"Bearer {token}"
            try:
                response = await self._destination(url).request(headers, body, sending)
            except _BROKEN as error:
                raise failures.from_exception(self.agent, error) from None
            if response.status < 300:
                return response
            if response.status == 401 and self._tokens and not renewed:
                self._tokens.refused(token)
                renewed = True
            elif redirects < _REDIRECTS and (target := _redirect(url, response, keeps_body=body is not None)):
                url, redirects = target, redirects + 1
            else:
                return response
            response.release()

    async def chunk(self, response: Response) -> bytes:
        """The next bytes to arrive, decompressed; none at the end."""
        try:
            return await response.content.readany()
        except (*_BROKEN, RuntimeError) as error:  # the last is aiohttp's word for a connection that has just closed
            raise failures.from_exception(self.agent, error) from None

    async def read(self, response: Response) -> bytearray:
        body, content = bytearray(), response.content
        try:
            while not content.at_eof():
                body += await self.chunk(response)
                if len(body) > MAX_BYTES or (not content.is_eof() and (response.content_length or 0) > MAX_BYTES):
                    raise failures.invalid(self.agent, f"sent a reply of more than {MAX_BYTES >> 20} MiB.")
        finally:
            response.release()
        return body

    async def reach(self, url: URL) -> None:
        """Open a connection and close it, for an agent that has nothing harmless to be asked."""
        try:
            async with asyncio.timeout(self.patience):
                _, writer = await asyncio.open_connection(url.host, url.port)
        except OSError as error:
            raise failures.unreachable(self.agent, "could not be reached.", type(error).__name__) from None
        writer.close()


def _redirect(url: URL, response: Response, keeps_body: bool) -> URL | None:
    if response.status not in ((307, 308) if keeps_body else (301, 302, 303, 307, 308)):
        return None
    try:
        target = url.join(URL(response.headers.get("Location", "")))
        return target if (target.scheme, target.host, target.port) == (url.scheme, url.host, url.port) else None
    except ValueError:
        return None
