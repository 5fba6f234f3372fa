"""Reads a request's body, within the limits on its size and on the time that it takes to arrive."""

import asyncio
from typing import Any

from aiohttp import web

from gateway.core.codec import MAX_BYTES, loads
from gateway.core.failure import Failure, Reason
from gateway.inbound.errors import Refusal

BODY_TIMEOUT = 60.0


async def read_json(http: web.Request) -> Any:
    content, body = http.content, bytearray()
    try:
        if content.is_eof():
            body += content.read_nowait()
        size = len(body)
        if not content.at_eof():
            async with asyncio.timeout(BODY_TIMEOUT):
                size = http.content_length or 0
                while size <= MAX_BYTES and not content.at_eof():
                    body += await content.readany()
                    size = max(size, len(body))
        if size > MAX_BYTES:
            large = f"A request is at most {MAX_BYTES >> 20} MiB. Send a large file by its URL."
            raise Refusal(413, Reason.INVALID_REQUEST, large)
        return loads(body)
    except TimeoutError:
        raise Refusal(408, Reason.INVALID_REQUEST, f"A request must arrive within {BODY_TIMEOUT:g} s.") from None
    except web.RequestPayloadError:
        raise Refusal(400, Reason.PARSE_ERROR, "Parse error: the body's encoding is broken.") from None
    except ValueError as error:
        problem = "it is not UTF-8" if isinstance(error, UnicodeError) else str(error).partition(";")[0]
        raise Failure(Reason.PARSE_ERROR, f"Parse error: {problem}.") from None
