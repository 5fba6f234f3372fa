"""Keeps work on large content from holding the event loop, and so other calls, for longer than it must."""

import asyncio
import time
from typing import Any

from gateway.core.codec import loads
from gateway.core.memory import Lease
from gateway.core.meter import MAX_VALUES, Meter

_HEAVY_BYTES = 256 * 1024
_PACE_BYTES = 1024 * 1024
_PACE_SECONDS = 0.02
_FIRST_TURNS_SECONDS = 0.002


def is_heavy(lease: Lease | None) -> bool:
    """Whether a call holds so much content that going through it would keep other calls waiting."""
    return lease is not None and lease.size > _HEAVY_BYTES


async def loads_paced(data: bytes | bytearray, meter: Meter | None = None) -> Any:
    """`loads` for a document that may be large. It leaves the event loop a pause before whatever is done with it next.

    A thread would not help: the parser keeps the interpreter to itself from start to end.
    """
    if meter is None and len(data) > MAX_VALUES:
        meter = Meter()
        for start in range(0, len(data), _PACE_BYTES):
            meter.feed(data[start : start + _PACE_BYTES])
            await asyncio.sleep(0)
    began = time.monotonic()
    value = loads(data, meter)
    if meter and (took := time.monotonic() - began) > _PACE_SECONDS:
        await asyncio.sleep(took / 4)
    return value


async def give_way() -> None:
    """Let a task that was just started have its first turns, and then leave other calls a share of that time."""
    began = time.thread_time()
    await asyncio.sleep(_FIRST_TURNS_SECONDS)
    await asyncio.sleep((time.thread_time() - began) / 4)
