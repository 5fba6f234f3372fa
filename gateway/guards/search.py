"""Regular expressions that stop at a deadline. A caller's text can make one backtrack for years."""

import re
import time
from collections.abc import Iterator
from typing import Any

SHORT = 8 * 1024
"""A longer text is searched only in a thread: `regex` checks its time-out too rarely to be stopped promptly."""
BRIEF_SECONDS = 0.002
"""The longest that a search may keep other calls waiting."""
_ESCAPE_OR_LITERAL_BRACE = re.compile(r"(\\[NpP]\{|\\.)|\{(?!\d*,?\d*\})", re.DOTALL)


def compile_pattern(text: str) -> Any:
    """Raises ValueError."""
    import regex  # type: ignore[import-untyped]

    try:
        # As in `re`, a brace that begins no count is text. The library would read `key{s}` as a fuzzy match.
        return regex.compile(_ESCAPE_OR_LITERAL_BRACE.sub(lambda found: found[1] or r"\{", text))
    except regex.error as error:
        raise ValueError(f"not a regular expression: {error}") from None


class Search:
    """One pattern, for one check. Every method raises TimeoutError.

    In a thread, a search that is not brief releases the GIL. On the event loop it times out instead.
    """

    __slots__ = ("_deadline", "_in_thread", "_pattern")

    def __init__(self, pattern: Any, deadline: float, in_thread: bool) -> None:
        self._pattern = pattern
        self._deadline = deadline
        self._in_thread = in_thread

    def finds(self, text: str) -> bool:
        return self._run(self._pattern.search, text) is not None

    def fills(self, text: str, begin: int, end: int) -> bool:
        return self._run(lambda text, **limits: self._pattern.fullmatch(text, begin, end, **limits), text) is not None

    def replace(self, mark: str, text: str) -> str:
        replaced: str = self._run(lambda text, **limits: self._pattern.sub(mark, text, **limits), text)
        return replaced

    def spans(self, text: str) -> Iterator[tuple[int, int]]:
        for match in self._pattern.finditer(text, concurrent=self._in_thread, timeout=self._left(text)):
            yield match.span()

    def _run(self, method: Any, text: str) -> Any:
        # Releasing and retaking the GIL for each of many short texts would cost far more than searching them.
        if self._in_thread and len(text) <= SHORT:
            try:
                return method(text, concurrent=False, timeout=min(self._left(text), BRIEF_SECONDS))
            except TimeoutError:
                pass
        return method(text, concurrent=self._in_thread, timeout=self._left(text))

    def _left(self, text: str) -> float:
        left = self._deadline - time.monotonic()
        if left <= 0 or (len(text) > SHORT and not self._in_thread):
            raise TimeoutError
        return left
