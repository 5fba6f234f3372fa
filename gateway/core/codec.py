"""The one JSON codec.

The standard library's is the only one that keeps long integers and half surrogate pairs, refuses what is not JSON,
and needs no multiple of the input as working memory.
"""

import json
import math
from typing import Any, TypeAlias

Json: TypeAlias = dict[str, Any]

MAX_BYTES = 32 * 1024 * 1024
MAX_DEPTH = 128


def _finite(literal: str) -> float:
    number = float(literal)
    if not math.isfinite(number):
        raise ValueError(f"{literal[:20]} is not a number that JSON can carry")
    return number


_decode = json.JSONDecoder(parse_constant=_finite, parse_float=_finite).decode
# ASCII output keeps half surrogate pairs, and hides U+2028 from clients that would split a line on it.
_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False).encode


def loads(data: bytes | bytearray) -> Any:
    """Parse UTF-8 JSON, or raise ValueError with a message that is fit for the sender."""
    try:
        value = _decode(data.decode().removeprefix("\ufeff"))
    except RecursionError:
        raise ValueError(f"nested deeper than {MAX_DEPTH} levels") from None
    if len(data) > 2 * MAX_DEPTH and data.count(b"{") + data.count(b"[") > MAX_DEPTH:
        _check_depth(value)
    return value


def loads_own(data: bytes) -> Any:
    """Parse what the gateway wrote itself, which wraps accepted input and so may be nested a little deeper."""
    return _decode(data.decode())


def dumps(value: Any) -> bytes:
    return _encode(value).encode()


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
