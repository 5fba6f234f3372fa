"""One HTTP request on a pooled connection.

aiohttp's connector, writer and parser do the work. `ClientSession.request` is left out: its cookies, redirects and
middleware are all unwanted here, and it costs a seventh of a call. This is why aiohttp's minor version is pinned.
"""

import asyncio
import ssl
from collections.abc import Callable

import aiohttp
from aiohttp.connector import Connection
from aiohttp.helpers import HeadersMixin
from aiohttp.http import RawResponseMessage, StreamWriter
from multidict import CIMultiDict
from yarl import URL

_SEND_APART = 65536
Sending = Callable[[], None]
"""Called just before a request's first byte is written. Until then, cancelling the request leaves no trace."""


class Response(HeadersMixin):
    def __init__(self, message: RawResponseMessage, content: aiohttp.StreamReader, connection: Connection) -> None:
        self.status = message.code
        self.headers = self._headers = message.headers
        self.content = content
        self._connection: Connection | None = connection
        self._closed = None
        if not content.is_eof():
            # On bad framing aiohttp closes the connection, but does not tell whoever is reading the body.
            self._closed = None if connection.protocol is None else connection.protocol.closed
            if self._closed:
                self._closed.remove_done_callback(_noticed)
                self._closed.add_done_callback(self._cut_short)
            else:
                self._cut_short()
        # At once, because the pool counts a connection's idle time from when it gets it back.
        content.on_eof(self.release)

    def release(self) -> None:
        """The pool keeps the connection only if the request was all sent and the response has all arrived."""
        if connection := self._connection:
            self._connection = None
            if self._closed:
                self._closed.remove_done_callback(self._cut_short)
                self._closed.add_done_callback(_noticed)
            if (transport := connection.transport) and transport.get_write_buffer_size():
                transport.abort()
            connection.release()

    def _cut_short(self, _: object = None) -> None:
        if not (self.content.is_eof() or self.content.exception()):
            self.content.set_exception(aiohttp.ClientPayloadError())


def _noticed(closed: asyncio.Future[None]) -> None:
    """Keeps asyncio from logging the reset of a connection that nobody is using."""
    if not closed.cancelled():
        closed.exception()


class Destination:
    """What all requests to one address have in common."""

    def __init__(self, url: URL, tls: ssl.SSLContext | bool, connector: aiohttp.BaseConnector, patience: float) -> None:
        self._loop = asyncio.get_running_loop()
        self._template = aiohttp.ClientRequest("GET", url, ssl=tls, loop=self._loop)
        self._target = f" {url.raw_path_qs} HTTP/1.1"
        self._connector = connector
        self._timeout = aiohttp.ClientTimeout(connect=patience)

    async def request(self, headers: CIMultiDict[str], body: bytes | None, sending: Sending | None) -> Response:
        """POST the body, or GET without one."""
        fields = self._template.headers.copy()
        fields.update(headers)
        if body is not None:
            fields["Content-Length"] = str(len(body))
        try:
            connection = await self._connector.connect(self._template, [], self._timeout)
        except TimeoutError as error:
            raise aiohttp.ConnectionTimeoutError from error
        try:
            protocol = connection.protocol
            assert protocol is not None
            protocol.set_response_params(read_until_eof=True, max_field_size=65536)
            if sending:
                sending()
            writer = StreamWriter(protocol, self._loop)
            await writer.write_headers(("GET" if body is None else "POST") + self._target, fields)
            if not body or len(body) > _SEND_APART:
                writer.send_headers()
            if body:
                # Waiting for the body to go out would miss an agent that refuses it early.
                await writer.write(body, drain=False)
            message, content = await protocol.read()
            while message.code < 200:
                message, content = await protocol.read()
        except BaseException:
            if connection.transport:
                connection.transport.abort()
            connection.close()
            raise
        return Response(message, content, connection)
