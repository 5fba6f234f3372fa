"""Keeps work on large content from holding the event loop, and so other calls, for longer than it must.

A pass over such content is a generator of short steps, and `paced` runs one pass at a time. A thread would not help:
the codecs keep the interpreter to themselves.
"""

import asyncio
import time
from collections.abc import Callable, Iterable, Iterator
from io import BytesIO
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from gateway.core.codec import dumps, loads
from gateway.core.memory import SMALL, Lease
from gateway.core.meter import Meter
from gateway.core.pieces import PIECE, json_pieces, weight_of

T = TypeVar("T")
HEAVY = 256 * 1024
_SLICE_SECONDS = 0.004
_PAUSE_SHARE = 1 / 4
_FIRST_TURNS_SECONDS = 0.002
_locks: WeakValueDictionary[asyncio.AbstractEventLoop, asyncio.Lock] = WeakValueDictionary()
"""The lock that allows one pass at a time on each event loop. It exists while a pass runs or waits there."""


def is_heavy(lease: Lease | None) -> bool:
    """Whether a call holds so much content that going through it would keep other calls waiting."""
    return lease is not None and lease.size > HEAVY


async def paced(steps: Iterable[T], take: Callable[[T], object]) -> None:
    """Give `take` what each step yields. Other calls get a turn between the steps, and after the last."""
    async with _locks.setdefault(asyncio.get_running_loop(), asyncio.Lock()):
        began = time.monotonic()
        for step in steps:
            take(step)
            if time.monotonic() - began > _SLICE_SECONDS:
                await _pause(began)
                began = time.monotonic()
        await _pause(began)


async def wait_turn(size: int) -> None:
    """For a chunk of an answer that was just read. Large chunks queue here, so each turn of the loop reads only one."""
    if size > SMALL:
        await paced((), id)


async def _pause(began: float) -> None:
    """One turn of the loop is too short: a small call needs a dozen, and the store's thread needs the GIL."""
    took = time.monotonic() - began
    await asyncio.sleep(took * _PAUSE_SHARE if took > _SLICE_SECONDS else 0)


async def loads_paced(data: bytes | bytearray, meter: Meter | None = None) -> Any:
    """`loads` for a document that may be large, and so should never be in memory three times.

    A bytearray may be emptied on the way. Bytes are freed then, if the caller has kept no reference to them.
    """
    if len(data) <= PIECE:
        return loads(data, meter)
    steps, results = _reading(data, meter), list[Any]()
    del data
    await paced(steps, results.append)
    return results[-1]


def _reading(data: bytes | bytearray, meter: Meter | None) -> Iterator[Any]:
    """The last step yields the value."""
    if meter is None:
        meter = Meter()
        for start in range(0, len(data), PIECE):
            meter.feed(data[start : start + PIECE])
            yield None
    text = data.decode()
    if isinstance(data, bytearray):
        data.clear()
    del data
    yield None
    yield loads(text, meter)


async def dumps_paced(value: Any, lease: Lease | None) -> bytes:
    """`dumps` for content of the call that holds this lease."""
    return await dumps_large(value) if is_heavy(lease) else dumps(value)


async def dumps_large(value: Any) -> bytes:
    """`dumps` for a value that may be large. For a small one, weighing it first doubles the cost."""
    return dumps(value) if weight_of(value, PIECE) <= PIECE else await join_paced(json_pieces(value))


async def join_paced(pieces: Iterable[bytes]) -> bytes:
    """Unlike `join`, this never holds the content twice."""
    joined = BytesIO()
    await paced(pieces, joined.write)
    return joined.getvalue()


async def give_way() -> None:
    """Let a task that was just started have its first turns, and then leave other calls a share of that time."""
    began = time.thread_time()
    await asyncio.sleep(_FIRST_TURNS_SECONDS)
    await asyncio.sleep((time.thread_time() - began) * _PAUSE_SHARE)
