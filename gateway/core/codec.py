"""The one JSON codec.

It must keep long integers and half surrogate pairs, which leaves the standard library and ujson. The first reads,
since it alone refuses all that is not JSON; the second writes, in half the time.
"""

import gc
import json
import math
from typing import Any, TypeAlias

import ujson

from gateway.core.meter import MAX_VALUES, Meter

Json: TypeAlias = dict[str, Any]

MAX_DEPTH = 128
_LINE_BREAKS = {"\x85": "\\u0085", "\u2028": "\\u2028", "\u2029": "\\u2029"}
"""Some clients split a stream of events at these."""
_OPTIONS = (False, False, False, False, 0, False)
"""No escapes for non-ASCII, HTML or slashes; no sorting, indent or NaN. Passing them by name is slower."""


def _finite(literal: str) -> float:
    number = float(literal)
    if not math.isfinite(number):
        raise ValueError(f"{literal[:20]} is not a number that JSON can carry")
    return number


_decode = json.JSONDecoder(parse_constant=_finite, parse_float=_finite).decode


def loads(data: bytes | bytearray | str, meter: Meter | None = None) -> Any:
    """Parse UTF-8 JSON, or raise ValueError with a message that is fit for the sender.

    `meter` is one that has been fed all of the data already, as it must have been for a `str`.
    """
    if meter is None and len(data) > MAX_VALUES and not isinstance(data, str):
        meter = Meter()
        meter.feed(data)
    text = (data if isinstance(data, str) else data.decode()).removeprefix("\ufeff")
    try:
        value = _decode(text)
    except RecursionError:
        raise ValueError(f"nested deeper than {MAX_DEPTH} levels") from None
    if len(text) > 2 * MAX_DEPTH and (meter.containers if meter else text.count("{") + text.count("[")) > MAX_DEPTH:
        _check_depth(value)
    return value


def loads_own(data: bytes) -> Any:
    """Parse what the gateway wrote itself, which wraps accepted input and so may be nested a little deeper."""
    return json.loads(data.decode())


def dumps(value: Any) -> bytes:
    """UTF-8 JSON, which is as long as its content. Raises ValueError or TypeError."""
    try:
        text = ujson.dumps(value, *_OPTIONS)
    except OverflowError as error:
        raise ValueError(str(error)) from None
    if not text.isascii():
        for character, escape in _LINE_BREAKS.items():
            text = text.replace(character, escape)
    # Half a surrogate pair has no UTF-8, and Python's escape for it is JSON's too.
    return text.encode("utf-8", "backslashreplace")


def dumps_ascii(value: Any) -> bytes:
    """JSON with all else escaped: for a header, or for a digest that is compared with stored ones."""
    return ujson.dumps(value, escape_forward_slashes=False, allow_nan=False).encode()


def _check_depth(value: Any) -> None:
    level = [value]
    for _ in range(MAX_DEPTH):
        level = gc.get_referents(*level)  # the values in its lists and dicts, without a Python loop
        if not level:
            return
    if not {dict, list}.isdisjoint(map(type, level)):
        raise ValueError(f"nested deeper than {MAX_DEPTH} levels")
