"""W3C trace context, and the gateway's own ids."""

import os
import re
import time
from random import Random

from gateway.core.value import Value

_TRACEPARENT = re.compile(r"(?!ff)[0-9a-f]{2}-(?!0{32})([0-9a-f]{32})-(?!0{16})([0-9a-f]{16})-([0-9a-f]{2})(?:-|$)")
# Ids must be unique but need not be secret, since ownership is checked. This generator costs no system call.
_random = Random()
os.register_at_fork(after_in_child=_random.seed)


class Trace(Value):
    trace_id: str
    span_id: str
    flags: str = "00"
    state: str | None = None
    baggage: str | None = None
    inherited: bool = False
    """Whether `span_id` names a real span, as opposed to one that was made up to start the trace."""

    @property
    def traceparent(self) -> str:
        return f"00-{self.trace_id}-{self.span_id}-{self.flags}"


def read_trace(traceparent: str | None = None, state: str | None = None, baggage: str | None = None) -> Trace:
    """Continue the caller's trace, or start one if it sent none that is valid."""
    if traceparent and (match := _TRACEPARENT.match(traceparent)):
        return Trace(match[1], match[2], match[3], state, baggage, True)
    # The trace id is the default correlation id, so a time prefix keeps that index append-only. W3C asks only that
    # the last seven bytes be random. It is not marked as sampled: only a sampler decides that, where export is on.
    digits = (time.time_ns() // 1_000_000 << 148 | _random.getrandbits(148) | 1).to_bytes(24).hex()
    return Trace(digits[:32], digits[32:], "00", None, baggage)


def new_id() -> str:
    """A unique id in the form of a UUID, which sorts by time of creation."""
    digits = (time.time_ns() // 1_000_000 << 72 | _random.getrandbits(72)).to_bytes(15).hex()
    return f"{digits[:8]}-{digits[8:12]}-7{digits[12:15]}-8{digits[15:18]}-{digits[18:]}"


def is_name(text: str) -> bool:
    """Whether the text is safe as an id in a header, a log or a store."""
    return 0 < len(text) <= 256 and text.isprintable()
