"""Shortcuts through aiohttp's pool and buffers. They use its private parts, so its minor version is pinned."""

from functools import cached_property

import aiohttp
from aiohttp.client_proto import ResponseHandler
from aiohttp.client_reqrep import ConnectionKey

from gateway.core.memory import READ_BUFFER, UNCOUNTED


class Template(aiohttp.ClientRequest):
    """Stands for every request to one origin, when the connector is asked for a connection."""

    @cached_property
    def connection_key(self) -> ConnectionKey:
        """Unlike any key of a session's, since that would leave its own parser on the connection."""
        return super().connection_key._replace(proxy_headers_hash=0)


def expect_response(protocol: ResponseHandler) -> None:
    """One parser reads all of a connection's responses, as one reads all of a server's requests."""
    if protocol._parser is None:
        protocol.set_response_params(read_until_eof=True, read_bufsize=READ_BUFFER, max_field_size=65536)


def take_small_body(content: aiohttp.StreamReader) -> bytes | None:
    """An unread body, if it is too small to count and has all come in one piece.

    Each of aiohttp's own reads runs the parser again in case that was paused, which such a body never does.
    """
    if 0 < content.total_bytes <= UNCOUNTED and content._eof and len(content._buffer) == 1 and not content._exception:
        return content._buffer.pop()
    return None
