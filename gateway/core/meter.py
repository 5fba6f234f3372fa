"""The limits on one JSON document, checked on its bytes before any of it is parsed."""

MAX_BYTES = 32 * 1024 * 1024
"""Of content: a `\\u` escape counts as the bytes that its character has in UTF-8."""
MAX_ENCODED_BYTES = 3 * MAX_BYTES
"""What that much content can come to with every character escaped."""
MAX_VALUES = 1_000_000
"""Keys count too."""

_SLICE = 256 * 1024
_BYTES_PER_VALUE = 64
_SHAPES = bytes.maketrans(b":{E123456789", b",[e000000000")
_LONG_NUMBER, _LONG_EXPONENT = b"0" * 25, b"e000"


class TooLarge(ValueError):
    """Its message follows the document's name, as in "The request has more than ..."."""

    @classmethod
    def in_size(cls) -> "TooLarge":
        return cls(f"more than {MAX_BYTES >> 20} MiB")

    @classmethod
    def in_values(cls) -> "TooLarge":
        return cls(f"more than {MAX_VALUES:,} JSON values")


class Meter:
    """Measures a document piece by piece, in time that grows only with its length."""

    __slots__ = ("_encoded", "_in_string", "_plain", "_strings", "_tail", "containers", "size", "values")

    def __init__(self) -> None:
        self.size = 0
        self.values = 1
        self.containers = 0
        self._encoded = 0
        self._strings = 0
        self._plain = True
        self._in_string = False
        self._tail = b""

    @property
    def weight(self) -> int:
        """About how much memory the parsed document takes, with one encoded copy beside it."""
        # One wide character makes Python keep a whole string in up to four bytes for each.
        return self.size * (2 if self._plain else 5) + self.values * _BYTES_PER_VALUE

    def feed(self, data: bytes | bytearray) -> None:
        """Raises TooLarge."""
        for start in range(0, len(data), _SLICE):
            self._measure(bytes(data[start : start + _SLICE]))
            if self.size > MAX_BYTES or self._encoded > MAX_ENCODED_BYTES:
                raise TooLarge.in_size()
            if self.values > MAX_VALUES or self._strings > 2 * MAX_VALUES:
                raise TooLarge.in_values()

    def _measure(self, piece: bytes) -> None:
        self._encoded += len(piece)
        self.size += len(piece)
        self._plain = self._plain and piece.isascii()
        piece, self._tail = self._tail + piece, b""
        if b"\\" in piece:
            piece = self._without_escapes(piece)
        if b'"' in piece:
            parts = piece.split(b'"')
            piece = b"".join(parts[self._in_string :: 2])
            self._in_string ^= len(parts) % 2 == 0
            self._strings += len(parts) - 1
        elif self._in_string:
            return
        shape = piece.translate(_SHAPES, b"+-")
        containers = shape.count(b"[")
        self.containers += containers
        self.values += containers + shape.count(b",")
        # A number with many digits, or a long exponent, takes as long to convert as several plain ones.
        self.values += 24 * shape.count(_LONG_NUMBER) + 6 * shape.count(_LONG_EXPONENT)

    def _without_escapes(self, piece: bytes) -> bytes:
        """What is left has no quote that belongs to a string's text. An escape that is cut off waits for its rest."""
        piece = piece.replace(b"\\\\", b"__")
        if piece.endswith((b"\\", b"\\u")):
            cut = piece.rindex(b"\\")
            piece, self._tail = piece[:cut], piece[cut:]
        if escapes := piece.count(b"\\u"):
            self.size -= 3 * escapes + piece.count(b"\\u0")
            self._plain = False
        return piece.replace(b'\\"', b"") if b'"' in piece else piece
