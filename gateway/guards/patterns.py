"""Guards that are regular expressions. No I/O."""

import re
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate

REDACTED = "[redacted]"
# An agent or a client may put chunks together in either way.
_JOINERS = ("", "\n")


class Patterns:
    def __init__(self, redact: Sequence[str], block: Sequence[str]) -> None:
        self._redact = [re.compile(pattern) for pattern in redact]
        self._block = [re.compile(pattern) for pattern in block]

    def apply(self, texts: list[str], passages: list[int]) -> list[str] | None:
        """The texts with every match redacted, or None if they are blocked."""
        chunked = _chunked(passages)
        for pattern in self._block:
            wholes = [joiner.join([texts[place] for place in places]) for places in chunked for joiner in _JOINERS]
            if any(map(pattern.search, set(texts))) or any(map(pattern.search, wholes)):
                return None
        for pattern in self._redact:
            texts = list(texts)
            # Whole passages first, or a match within one chunk would break up a longer one around it.
            for places in chunked:
                for joiner in _JOINERS:
                    _redact_across(pattern, texts, places, joiner)
            # Rows of data repeat their keys, so each text is searched only once.
            if changed := {text: _redact(pattern, text) for text in filter(pattern.search, set(texts))}:
                texts = [changed.get(text, text) for text in texts]
        return texts


def _chunked(passages: list[int]) -> list[list[int]]:
    """For each passage of several chunks, their places among the texts."""
    places: dict[int, list[int]] = {}
    for place, passage in enumerate(passages):
        if passage > 0:
            places.setdefault(passage, []).append(place)
    return [found for found in places.values() if len(found) > 1]


def _redact(pattern: re.Pattern[str], text: str) -> str:
    """A pattern may match the mark itself, as one for any word does."""
    return REDACTED.join([pattern.sub(REDACTED, piece) for piece in text.split(REDACTED)])


def _redact_across(pattern: re.Pattern[str], texts: list[str], places: list[int], joiner: str) -> None:
    """Redact the matches that span chunks. The mark goes into the chunk where a match begins."""
    starts = [0, *accumulate(len(texts[place]) + len(joiner) for place in places)]
    cuts: dict[int, list[tuple[int, int, str]]] = {}
    for match in pattern.finditer(joiner.join([texts[place] for place in places])):
        first, last = bisect_right(starts, match.start()) - 1, bisect_right(starts, match.end() - 1) - 1
        if first < last or (
            first == last and not pattern.fullmatch(texts[places[first]], *_span(match, starts[first]))
        ):
            for chunk in range(first, last + 1):
                begin, end = _span(match, starts[chunk])
                cuts.setdefault(chunk, []).append((begin, end, REDACTED if chunk == first else ""))
    for chunk, spans in cuts.items():
        text, pieces, done = texts[places[chunk]], [], 0
        for begin, end, mark in spans:
            pieces += [text[done:begin], mark]
            done = end
        texts[places[chunk]] = "".join(pieces) + text[done:]


def _span(match: re.Match[str], start: int) -> tuple[int, int]:
    return max(match.start() - start, 0), match.end() - start
