"""What each way for an HTTP exchange to go wrong says about whether the work ran."""

import re
import ssl
import time
from contextlib import suppress
from email.utils import parsedate_to_datetime

import aiohttp

from gateway.core.failure import Again, Failure, Reason
from gateway.transport.connection import Response

_BUSY = frozenset({408, 429, 503})
_ADVICE = {
    401: " Check the credentials in its entry.",
    403: " Check the credentials in its entry.",
    404: " Check the address in its entry.",
    413: " The request is larger than it accepts.",
}
# Envoy answers 503 both when it never got through and when the agent broke off after reading the request.
_PROXY_RESET = re.compile(
    rb"latest reset reason"
    rb"|reset reason: (?!(?:remote |local )?connection (?:failure|timeout)|overflow)"
    rb"|reset before headers\W*$"
)


def unreachable(agent: str, why: str, detail: str | None = None, again: Again = Again.ANYWHERE) -> Failure:
    return Failure(Reason.AGENT_UNAVAILABLE, f"Agent {agent!r} {why}", again=again, reached=False, detail=detail)


def interrupted(agent: str, why: str, detail: str | None = None) -> Failure:
    return Failure(Reason.OUTCOME_UNKNOWN, f"Agent {agent!r} {why}", ran=True, again=Again.ANYWHERE, detail=detail)


def invalid(agent: str, why: str, detail: str | None = None) -> Failure:
    message = f"Agent {agent!r} {why} The work may have run; the gateway's log has more."
    return Failure(Reason.INVALID_AGENT_RESPONSE, message, ran=True, detail=detail)


def from_exception(agent: str, error: BaseException) -> Failure:
    cause = getattr(error, "os_error", None) or error.__cause__ or error
    # The text of an aiohttp exception can hold the whole address, and so a secret.
    detail = f"{type(error).__name__}: {getattr(cause, 'strerror', None) or type(cause).__name__}"
    alert = isinstance(cause, ssl.SSLError) and re.search("ALERT_.*(CERTIFICATE|UNKNOWN_CA)", str(cause))
    if alert or isinstance(error, aiohttp.ClientSSLError):
        return unreachable(agent, "failed the TLS handshake. Check `tls` in its entry.", detail, Again.OTHER_REPLICA)
    if isinstance(error, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError):
        return unreachable(agent, "could not be reached.", detail)
    return interrupted(agent, "broke the connection before it had answered.", detail)


def from_status(agent: str, response: Response, body: bytes | bytearray) -> Failure:
    status = response.status
    if (status >= 500 and status not in (501, 503, 505)) or (status == 503 and _PROXY_RESET.search(body[:1000])):
        return interrupted(agent, f"answered HTTP {status}.")
    if status == 303 or status < 300:
        return invalid(agent, f"answered HTTP {status}, which is no result.")
    advice = " Redirects are followed only within the origin that its entry names." if status < 400 else ""
    return Failure(
        Reason.AGENT_UNAVAILABLE,
        f"Agent {agent!r} turned the call away with HTTP {status}.{_ADVICE.get(status, advice)}",
        again=Again.ANYWHERE if status in _BUSY else Again.OTHER_REPLICA,
        healthy=status in (400, 413, 422, 431),
        retry_after=_retry_after(response.headers.get("Retry-After", "")),
    )


def _retry_after(text: str) -> float | None:
    if re.fullmatch(r"[0-9]{1,9}(\.[0-9]+)?", text):
        return float(text)
    with suppress(ValueError, OverflowError):
        return max(parsedate_to_datetime(text).timestamp() - time.time(), 0)
    return None
