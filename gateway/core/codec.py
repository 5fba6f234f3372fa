"""The one JSON codec.

It must keep long integers and half surrogate pairs, which leaves the standard library and ujson. The first reads,
since it alone refuses all that is not JSON; the second writes, in half the time.
"""

import json
import math
from typing import Any, TypeAlias

import ujson

Json: TypeAlias = dict[str, Any]

MAX_BYTES = 32 * 1024 * 1024
MAX_DEPTH = 128


def _finite(literal: str) -> float:
    number = float(literal)
    if not math.isfinite(number):
        raise ValueError(f"{literal[:20]} is not a number that JSON can carry")
    return number


_decode = json.JSONDecoder(parse_constant=_finite, parse_float=_finite).decode


def loads(data: bytes | bytearray) -> Any:
    """Parse UTF-8 JSON, or raise ValueError with a message that is fit for the sender.

    A bytearray is emptied on the way, so that a large document is never in memory three times.
    """
    text = data.decode().removeprefix("\ufeff")
    if isinstance(data, bytearray):
        data.clear()
    try:
        value = _decode(text)
    except RecursionError:
        raise ValueError(f"nested deeper than {MAX_DEPTH} levels") from None
    if len(text) > 2 * MAX_DEPTH and text.count("{") + text.count("[") > MAX_DEPTH:
        _check_depth(value)
    return value


def loads_own(data: bytes) -> Any:
    """Parse what the gateway wrote itself, which wraps accepted input and so may be nested a little deeper."""
    return _decode(data.decode())


def dumps(value: Any) -> bytes:
    """Raises ValueError or TypeError. ASCII output hides U+2028 from clients that would split a line on it."""
    try:
        return ujson.dumps(value, escape_forward_slashes=False, allow_nan=False).encode()
    except OverflowError as error:
        raise ValueError(str(error)) from None


def _check_depth(value: Any) -> None:
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_DEPTH):
        level = [
            child
            for parent in level
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, (dict, list))
        ]
        if not level:
            return
    raise ValueError(f"nested deeper than {MAX_DEPTH} levels")
