"""The headers that carry a call's trace, ids and deadline from hop to hop, in both directions."""

import time
from collections.abc import Callable, Mapping

from multidict import MultiMapping

from gateway.core.call import Origin
from gateway.core.caller import Caller
from gateway.core.failure import Failure, Reason
from gateway.core.memory import Lease
from gateway.core.request import AgentRequest
from gateway.core.trace import is_name, read_trace

ON_BEHALF_OF = "X-On-Behalf-Of"
IDENTITY = "X-Gateway-Identity"


def read_origin(
    headers: Mapping[str, str],
    arrived: float,
    caller: Caller,
    method: str | None = None,
    acknowledge: Callable[[], None] | None = None,
    lease: Lease | None = None,
) -> Origin:
    """Everything that the caller's headers say. Raises Failure."""
    deadline = None
    if left := headers.get("X-Gateway-Timeout-Ms"):
        if not (left.isascii() and left.isdecimal() and len(left) < 13):
            raise Failure(Reason.INVALID_PARAMS, "X-Gateway-Timeout-Ms must be a whole number of milliseconds.")
        deadline = arrived + int(left) / 1000
    path = read_list(headers, "X-Gateway-Path")
    return Origin(
        caller,
        read_trace(headers.get("traceparent"), read_list(headers, "tracestate"), read_list(headers, "baggage")),
        method,
        _id(headers, "X-Correlation-Id"),
        _id(headers, "X-Parent-Id"),
        _id(headers, "Idempotency-Key"),
        deadline,
        tuple(path.replace(" ", "").split(",")) if path else (),
        headers,
        read_list(headers, "A2A-Extensions") or read_list(headers, "X-A2A-Extensions"),
        acknowledge,
        lease,
    )


def hop_headers(request: AgentRequest, work: bool) -> dict[str, str]:
    """The key and the deadline belong to the `work` itself. An agent must not apply them to a read or a cancel."""
    details, key = request.details, request.call.origin.idempotency_key
    trace = details.trace
    headers = {
        "traceparent": trace.traceparent,
        "X-Correlation-Id": details.correlation_id,
        "X-Parent-Id": details.run_id,
        "X-Gateway-Path": ",".join(details.path),
        "X-Gateway-Attempt": str(details.number),
    }
    if trace.state:
        headers["tracestate"] = trace.state
    if trace.baggage:
        headers["baggage"] = trace.baggage
    if work and details.deadline is not None:
        headers["X-Gateway-Timeout-Ms"] = str(max(int((details.deadline - time.monotonic()) * 1000), 1))
    if work and key:
        headers["Idempotency-Key"] = request.caller.scoped("key", key, *details.path)
    return headers


def _id(headers: Mapping[str, str], name: str) -> str | None:
    value = headers.get(name)
    if value and not is_name(value):
        raise Failure(Reason.INVALID_PARAMS, f"{name} must be at most 256 printable characters.")
    return value or None


def read_lines(headers: Mapping[str, str], name: str) -> list[str]:
    """Each line of this header that has a value which can be sent on."""
    if name not in headers:
        return []
    lines = headers.getall(name) if isinstance(headers, MultiMapping) else [headers[name]]
    return [line for line in lines if line and line.replace("\t", " ").isprintable()]


def read_list(headers: Mapping[str, str], name: str) -> str | None:
    """A header whose value is a list with commas, which a client may spread over several lines."""
    return (",".join(read_lines(headers, name)) or None) if name in headers else None
