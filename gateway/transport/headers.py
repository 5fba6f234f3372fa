"""The headers that carry a flow from hop to hop, in both directions."""

import time
from collections.abc import Mapping

from multidict import MultiMapping

from gateway.core.failure import Failure, Reason
from gateway.core.request import SkillRequest
from gateway.core.trace import is_name, read_trace

ON_BEHALF_OF = "X-On-Behalf-Of"
IDENTITY = "X-Gateway-Identity"


def read_flow(headers: Mapping[str, str], arrived: float) -> SkillRequest:
    """A request with everything that the caller's headers say, and no content yet."""
    get = headers.get
    request = SkillRequest(
        trace=read_trace(get("traceparent"), read_list(headers, "tracestate"), read_list(headers, "baggage")),
        correlation_id=_id(headers, "X-Correlation-Id") or "",
        parent_id=_id(headers, "X-Parent-Id"),
        idempotency_key=_id(headers, "Idempotency-Key"),
        extensions=read_list(headers, "A2A-Extensions") or read_list(headers, "X-A2A-Extensions"),
        headers=headers,
    )
    if left := get("X-Gateway-Timeout-Ms"):
        if not (left.isascii() and left.isdecimal() and len(left) < 13):
            raise Failure(Reason.INVALID_PARAMS, "X-Gateway-Timeout-Ms must be a whole number of milliseconds.")
        request.deadline = arrived + int(left) / 1000
    if path := read_list(headers, "X-Gateway-Path"):
        request.path = tuple(path.replace(" ", "").split(","))
    return request


def write_flow(request: SkillRequest, work: bool) -> dict[str, str]:
    """The key and the deadline belong to the `work` itself. An agent must not apply them to a read or a cancel."""
    trace = request.trace
    headers = {
        "traceparent": trace.traceparent,
        "X-Correlation-Id": request.correlation_id,
        "X-Parent-Id": request.run_id,
        "X-Gateway-Path": ",".join(request.path),
        "X-Gateway-Attempt": str(request.attempt),
    }
    if trace.state:
        headers["tracestate"] = trace.state
    if trace.baggage:
        headers["baggage"] = trace.baggage
    if work and request.attempt_deadline is not None:
        headers["X-Gateway-Timeout-Ms"] = str(max(int((request.attempt_deadline - time.monotonic()) * 1000), 1))
    if work and request.idempotency_key:
        headers["Idempotency-Key"] = request.caller.scoped("key", request.idempotency_key, *request.path)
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
