"""Counting calls against a rate in this process's memory, by a clock that cannot be set back."""

import time
from collections import deque
from functools import lru_cache

_MIN_WINDOWS = 1000


@lru_cache(maxsize=256)
def parse_rate(rate: str) -> tuple[int, int]:
    """How many calls, in how many seconds."""
    from limits import parse

    limit = parse(rate)
    return limit.amount, limit.get_expiry()


class Rates:
    """A moving window for each caller and rate: the times at which its latest calls stop counting."""

    def __init__(self) -> None:
        self._windows: dict[tuple[str, str], deque[float]] = {}
        self._prune_at = _MIN_WINDOWS

    def spend(self, caller: str, rate: str, calls: int) -> float | None:
        (limit, seconds), now = parse_rate(rate), time.monotonic()
        if calls > limit:
            return seconds
        if len(self._windows) > self._prune_at:
            self._windows = {key: window for key, window in self._windows.items() if window and window[-1] > now}
            self._prune_at = max(2 * len(self._windows), _MIN_WINDOWS)
        window = self._windows.setdefault((caller, rate), deque())
        while window and window[0] <= now:
            window.popleft()
        if (excess := len(window) + calls - limit) > 0:
            return window[excess - 1] - now
        window.extend([now + seconds] * calls)
        return None
