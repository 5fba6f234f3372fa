"""Writes a large JSON value in pieces, none of which takes more than a few milliseconds."""

import gc
import sys
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from operator import length_hint
from typing import Any

from gateway.core.codec import dumps

PIECE = 128 * 1024
_VALUE_WEIGHT = 32
_CONTAINERS = frozenset({dict, list, tuple})
Write = Callable[[Any], bytes]


def weight_of(value: Any, enough: int = sys.maxsize) -> int:
    """Roughly the work of writing a value: its characters, and a few for each member. Counting stops past `enough`."""
    level, weight = [value], 0
    while level:
        weight += sum(map(length_hint, level))
        if weight > enough:
            break
        containers = [item for item in level if type(item) in _CONTAINERS]
        weight += sum(map(length_hint, chain.from_iterable([item for item in containers if type(item) is dict])))
        level = gc.get_referents(*containers)  # their values, without a Python loop
        weight += _VALUE_WEIGHT * len(level)
    return weight


def json_pieces(value: Any, write: Write = dumps, sort: bool = False, size: int = PIECE) -> Iterator[bytes]:
    """Joined, these equal `write(value)`. Say with `sort` if that sorts keys."""
    comma, colon = write([0, 0])[2:-2], write({"": 0})[3:-2]

    def pieces(value: Any) -> Iterator[bytes]:
        if isinstance(value, str) and len(value) > size:
            yield b'"'
            for start in range(0, len(value), size):
                yield write(value[start : start + size])[1:-1]
            yield b'"'
        elif type(value) not in _CONTAINERS or weight_of(value, size) <= size:
            yield write(value)
        elif isinstance(value, dict):
            # These are copies, since another task may change the value between two pieces.
            yield from members(b"{", sorted(value) if sort else list(value), value.copy(), b"}")
        else:
            yield from members(b"[", list(value), None, b"]")

    def members(opening: bytes, items: Sequence[Any], values: dict[str, Any] | None, closing: bytes) -> Iterator[bytes]:
        """As many at a time as fit in a piece. With `values`, the items are its keys."""
        yield opening
        start, count = 0, 1
        while start < len(items):
            some = items[start : start + count]
            group = some if values is None else {key: values[key] for key in some}
            weight = weight_of(group, size)
            if weight > size and count > 1:
                count //= 2
                continue
            if start:
                yield comma
            if weight <= size:
                yield write(group)[1:-1]
            elif values is None:
                yield from pieces(some[0])
            else:
                yield from chain(pieces(str(some[0])), [colon], pieces(values[some[0]]))
            start += count
            if 2 * weight <= size:
                count *= 2
        yield closing

    return pieces(value)
