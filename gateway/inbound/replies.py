"""Writes replies, for every door. A large one goes out in pieces, and counts against the budget until it has gone."""

import asyncio
from contextlib import suppress
from itertools import chain
from typing import Any

from aiohttp import web

from gateway.a2a.sse import frame
from gateway.core.codec import dumps
from gateway.core.memory import SMALL, out_of_memory
from gateway.core.pacing import HEAVY, dumps_paced, is_heavy, join_paced
from gateway.core.pieces import json_pieces, weight_of
from gateway.inbound.request import Invocation

STALL_TIMEOUT = 60.0
_PIECE = 128 * 1024


def json_response(value: Any, status: int = 200, headers: dict[str, str] | None = None) -> web.Response:
    return web.Response(body=dumps(value), status=status, content_type="application/json", headers=headers)


async def result_response(
    call: Invocation, value: Any, status: int = 200, headers: dict[str, str] | None = None
) -> web.Response:
    """`json_response` for what may hold a call's content. Raises OVERLOADED, but only for a read."""
    body = await encode_result(call, value)
    return web.Response(body=body, status=status, content_type="application/json", headers=headers)


async def encode_result(call: Invocation, value: Any) -> bytes:
    """What a read has found is not counted yet, and must be before it waits to be encoded."""
    if call.read_only and (weight := weight_of(value)) > HEAVY and not call.lease.try_charge(weight):
        raise out_of_memory()
    return await dumps_paced(value, call.lease)


async def encode_events(call: Invocation, events: list[Any]) -> bytes:
    """One SSE frame for each."""
    if is_heavy(call.lease) and weight_of(events, HEAVY) > HEAVY:
        return await join_paced(
            piece for event in events for piece in chain([b"data: "], json_pieces(event), [b"\n\n"])
        )
    return b"".join([frame(dumps(event)) for event in events])


def hold_reply(call: Invocation, size: int) -> None:
    """Count a reply in place of the request and the answer. Raises OVERLOADED, but only for a read."""
    if not call.read_only or size <= max(SMALL, call.lease.size):
        call.lease.replace(size)
    elif not call.lease.try_charge(size - call.lease.size):
        raise out_of_memory()


async def send_large(http: web.Request, response: web.StreamResponse, body: bytes) -> web.StreamResponse:
    sent = web.StreamResponse(status=response.status, headers=response.headers)
    sent.content_length = len(body)
    if response.keep_alive is False:
        sent.force_close()
    with suppress(ConnectionError):
        await sent.prepare(http)
        await write_pieces(http, sent, body)
    return sent


async def write_pieces(http: web.Request, response: web.StreamResponse, data: bytes) -> None:
    """Raises ConnectionError, also for a reader that is dropped because it takes nothing."""
    view = memoryview(data)
    for start in range(0, len(data), _PIECE):
        try:
            async with asyncio.timeout(STALL_TIMEOUT):
                await response.write(view[start : start + _PIECE])
        except TimeoutError:
            if http.transport:
                http.transport.abort()
            raise ConnectionResetError from None
