"""Server-sent events, as bytes: text would be split at U+2028, or inside a character."""

KEEP_ALIVE = b": keep-alive\n\n"

_BOM = b"\xef\xbb\xbf"


def frame(data: bytes) -> bytes:
    return b"data: %b\n\n" % b"\ndata: ".join(data.splitlines())


class SseReader:
    """Turns the chunks of one stream into the data of its events. `limit` bounds one event, in bytes."""

    __slots__ = ("_after_cr", "_data", "_first_line", "_limit", "_partial", "_ping", "_size")

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._partial = bytearray()
        self._data: list[bytes] = []
        self._size = 0
        self._ping = False
        self._after_cr = False
        self._first_line = True

    def feed(self, chunk: bytes) -> list[bytes]:
        """The data of each event that this chunk completes. Raises ValueError past the limit."""
        events = []
        for line in self._lines(chunk):
            if not line:
                data = b"\n".join(self._data)
                if data and not self._ping and not data.isspace():
                    events.append(data)
                self._data, self._size, self._ping = [], 0, False
                continue
            self._check_room(len(line))
            name, _, value = line.partition(b":")
            if name == b"data":
                self._data.append(value.removeprefix(b" "))
                self._size += len(line)
            elif name == b"event":
                self._ping = value.strip() == b"ping"
        self._check_room(len(self._partial))
        return events

    def _lines(self, chunk: bytes) -> list[bytes]:
        if not chunk:
            return []
        if self._after_cr:
            chunk = chunk.removeprefix(b"\n")
        self._after_cr = chunk.endswith(b"\r")
        if b"\r" in chunk:
            chunk = chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        lines = chunk.split(b"\n")
        rest = lines.pop()
        if lines:
            if self._partial:
                lines[0] = b"".join((self._partial, lines[0]))
                self._partial.clear()
            if self._first_line:
                lines[0] = lines[0].removeprefix(_BOM)
                self._first_line = False
        self._partial += rest
        return lines

    def _check_room(self, length: int) -> None:
        if self._size + length > self._limit:
            raise ValueError(f"an event is larger than {self._limit} bytes")
