"""JSON-RPC to a running gateway, on the standard library alone, since aiohttp takes longer to import than a call."""

from collections.abc import Iterator
from contextlib import contextmanager
from http.client import HTTPException, HTTPResponse
from ipaddress import ip_address
from urllib.error import URLError
from urllib.parse import urlsplit
from urllib.request import HTTPHandler, HTTPSHandler, OpenerDirector, ProxyHandler, Request, UnknownHandler

from gateway.a2a.sse import SseReader
from gateway.cli.exits import Exit, Stop
from gateway.cli.options import DEFAULT_URL
from gateway.core.codec import MAX_BYTES, Json, dumps, loads_own

SILENCE_SECONDS = 60.0
"""A gateway writes to an open stream every 2 s, so this never cuts off slow work."""
_MAX_EVENT = 16 * MAX_BYTES
"""A result repeats its text in its artifacts, and escaping makes it longer still."""


class Client:
    """Every method raises only Stop."""

    def __init__(self, url: str, key: str | None) -> None:
        self._url = _address(url.strip())
        self.place = [] if url == DEFAULT_URL else ["--url", url]
        """The options with which a later command reaches the same gateway."""
        parts = urlsplit(self._url)
        self._origin = f"{parts.scheme}://{parts.netloc}"
        self._headers = {"Content-Type": "application/json"}
        if key := (key or "").strip():
            if not (key.isascii() and key.isprintable()):
                raise Stop(Exit.MISTAKE, "--key: a key is printable ASCII.")
            self._headers["Authorization"] = f"Bearer {key}"
        # With no handler for redirects, the key goes nowhere but to this address.
        self._opener = OpenerDirector()
        self._opener.add_handler(UnknownHandler())
        self._opener.add_handler(HTTPHandler())
        if not _is_loopback(parts.hostname or ""):
            self._opener.add_handler(ProxyHandler())
        if parts.scheme == "https":
            self._opener.add_handler(HTTPSHandler())

    def ask(self, method: str, params: Json, seconds: float = SILENCE_SECONDS) -> Json:
        """A method that starts no work."""
        with self._post(method, params, seconds, Exit.NOTHING_RAN) as response:
            return self._result(response.read(), response.status, Exit.NOTHING_RAN)

    def stream(self, method: str, params: Json) -> Iterator[Json]:
        """The events up to and including the result."""
        with self._post(method, params, SILENCE_SECONDS, Exit.MAY_HAVE_RUN) as response:
            if response.headers.get_content_type() != "text/event-stream":
                code = Exit.NOTHING_RAN if 300 <= response.status < 500 else Exit.MAY_HAVE_RUN
                self._result(response.read(), response.status, code)
                raise self._stranger(response.status, code)
            reader = SseReader(_MAX_EVENT)
            while chunk := response.read1(1 << 16):
                for data in reader.feed(chunk):
                    yield (event := self._result(data, response.status, Exit.MAY_HAVE_RUN))
                    if event.get("type") == "result":
                        return
            raise ConnectionResetError

    @contextmanager
    def _post(self, method: str, params: Json, seconds: float, if_broken: Exit) -> Iterator[HTTPResponse]:
        body = dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": params})
        if len(body) > MAX_BYTES:
            raise Stop(Exit.MISTAKE, f"A request is at most {MAX_BYTES >> 20} MiB, and files grow by a third in it.")
        try:
            with self._opener.open(Request(self._url, body, self._headers), timeout=seconds) as response:
                yield response
        except URLError as error:  # raised only before the whole request has gone out
            cause = getattr(error.reason, "strerror", None) or error.reason
            advice = "Start one with `a2a-gateway serve`, or name another with --url."
            raise Stop(Exit.NOTHING_RAN, f"Cannot reach a gateway at {self._origin}: {cause}. {advice}") from None
        except (OSError, HTTPException, ValueError) as error:
            what = f"was silent for {seconds:g} s" if isinstance(error, TimeoutError) else "broke the connection"
            aftermath = " The work may have run." if if_broken is Exit.MAY_HAVE_RUN else ""
            raise Stop(if_broken, f"The gateway at {self._origin} {what} before it had answered.{aftermath}") from None

    def _result(self, body: bytes, status: int, if_strange: Exit) -> Json:
        try:
            answer = loads_own(body)
        except ValueError:
            answer = None
        match answer:
            case {"jsonrpc": "2.0", "result": dict(result)}:
                return result
            case {"jsonrpc": "2.0", "error": dict(error)}:
                raise Stop.from_error(error, self.place)
        raise self._stranger(status, if_strange)

    def _stranger(self, status: int, code: Exit) -> Stop:
        return Stop(code, f"{self._origin} answered HTTP {status}, but not as a gateway does. Check --url.")


def _address(url: str) -> str:
    """Only for this machine may the scheme be left out: elsewhere, a guess could send the key unencrypted."""
    whole = url if "://" in url else f"http://{url}"
    try:
        parts = urlsplit(whole)
        known = parts.scheme in ("http", "https") and (whole == url or _is_loopback(parts.hostname or ""))
        typable = whole.isascii() and whole.isprintable() and " " not in whole
        if known and typable and parts.hostname and parts.port != 0 and parts.username is None:
            return whole
    except ValueError:
        pass
    raise Stop(Exit.MISTAKE, "--url: expected an address such as http://127.0.0.1:8080, with no user or password.")


def _is_loopback(host: str) -> bool:
    try:
        address = ip_address(host)
    except ValueError:
        return host.rstrip(".").rpartition(".")[2] == "localhost"
    return address.is_loopback or address.is_unspecified
