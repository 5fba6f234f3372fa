"""Guards that are regular expressions. No I/O."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate

from gateway.guards.search import Search, compile_pattern

REDACTED = "[redacted]"
# An agent or a client may put chunks together in either way.
_JOINERS = ("", "\n")


class Patterns:
    def __init__(self, redact: Sequence[str], block: Sequence[str]) -> None:
        self._redact = [compile_pattern(pattern) for pattern in redact]
        self._block = [compile_pattern(pattern) for pattern in block]

    def apply(self, texts: list[str], passages: list[int], deadline: float, in_thread: bool) -> list[str] | None:
        """The texts with every match redacted, or None if they are blocked. Raises TimeoutError."""
        chunked = _chunked(passages)
        for compiled in self._block:
            pattern = Search(compiled, deadline, in_thread)
            wholes = [joiner.join([texts[place] for place in places]) for places in chunked for joiner in _JOINERS]
            if any(map(pattern.finds, set(texts))) or any(map(pattern.finds, wholes)):
                return None
        for compiled in self._redact:
            pattern, texts = Search(compiled, deadline, in_thread), list(texts)
            # Whole passages first, or a match within one chunk would break up a longer one around it.
            for places in chunked:
                for joiner in _JOINERS:
                    _redact_across(pattern, texts, places, joiner)
            # Rows of data repeat their keys, so each text is searched only once.
            if changed := {text: _redact(pattern, text) for text in filter(pattern.finds, set(texts))}:
                texts = [changed.get(text, text) for text in texts]
        return texts


def _chunked(passages: list[int]) -> list[list[int]]:
    """For each passage of several chunks, their places among the texts."""
    if len(set(passages)) == len(passages):
        return []
    places: dict[int, list[int]] = {}
    for place, passage in enumerate(passages):
        if passage > 0:
            places.setdefault(passage, []).append(place)
    return [found for found in places.values() if len(found) > 1]


def _redact(pattern: Search, text: str) -> str:
    """A pattern may match the mark itself, as one for any word does."""
    return REDACTED.join([pattern.replace(REDACTED, piece) for piece in text.split(REDACTED)])


def _redact_across(pattern: Search, texts: list[str], places: list[int], joiner: str) -> None:
    """Redact the matches that span chunks. The mark goes into the chunk where a match begins."""
    starts = [0, *accumulate(len(texts[place]) + len(joiner) for place in places)]
    cuts: dict[int, list[tuple[int, int, str]]] = {}
    for match in pattern.spans(joiner.join([texts[place] for place in places])):
        first, last = bisect_right(starts, match[0]) - 1, bisect_right(starts, match[1] - 1) - 1
        if first < last or (first == last and not pattern.fills(texts[places[first]], *_span(match, starts[first]))):
            for chunk in range(first, last + 1):
                begin, end = _span(match, starts[chunk])
                cuts.setdefault(chunk, []).append((begin, end, REDACTED if chunk == first else ""))
    for chunk, spans in cuts.items():
        text, pieces, done = texts[places[chunk]], [], 0
        for begin, end, mark in spans:
            pieces += [text[done:begin], mark]
            done = end
        texts[places[chunk]] = "".join(pieces) + text[done:]


def _span(match: tuple[int, int], start: int) -> tuple[int, int]:
    return max(match[0] - start, 0), match[1] - start
