"""Counting calls against a rate, in whichever storage a store provides."""

import time
from functools import lru_cache

from limits import parse
from limits.aio.storage import Storage
from limits.aio.strategies import MovingWindowRateLimiter

parse_rate = lru_cache(maxsize=256)(parse)


class Rates:
    def __init__(self, storage: Storage) -> None:
        self._limiter = MovingWindowRateLimiter(storage)

    async def spend(self, caller: str, rate: str, calls: int) -> float | None:
        limit = parse_rate(rate)
        if await self._limiter.hit(limit, caller, cost=calls):
            return None
        window = await self._limiter.get_window_stats(limit, caller)
        return max(window.reset_time - time.time(), 0)
