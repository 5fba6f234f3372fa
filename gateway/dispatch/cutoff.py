"""Stops a run, or one attempt of it, on request or at a deadline."""

import asyncio
import math
import time
from collections.abc import Callable
from typing import Any, Self

from gateway.core.failure import Failure


class Cutoff:
    """The work inside its `with` block is cancelled, and the block raises the Failure that says why."""

    __slots__ = ("_task", "_timer", "deadline", "failure")

    def __init__(self) -> None:
        self.failure: Failure | None = None
        self.deadline = math.inf
        """May be put off at any time, at no cost: the timer looks at it again when it fires."""
        self._task: asyncio.Task[Any] | None = None
        self._timer: asyncio.TimerHandle | None = None

    def __enter__(self) -> Self:
        if self.failure:
            raise self.failure
        self._task = asyncio.current_task()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        task, self._task = self._task, None
        if self._timer:
            self._timer.cancel()
            self._timer = None
        # A cancellation that is left after this one has been taken back is the caller's own, and goes on its way.
        if task and self.failure and task.uncancel() == 0 and kind is asyncio.CancelledError:
            raise self.failure from None

    def at(self, deadline: float, failure: Callable[[], Failure]) -> None:
        self.deadline = deadline
        left = deadline - time.monotonic()
        if left <= 0:
            raise failure()
        self._timer = asyncio.get_running_loop().call_later(left, self._due, failure)

    def now(self, failure: Failure) -> None:
        if self.failure is None:
            self.failure = failure
            if self._task:
                self._task.cancel()

    def _due(self, failure: Callable[[], Failure]) -> None:
        left = self.deadline - time.monotonic()
        if left <= 0:
            self.now(failure())
        else:
            self._timer = asyncio.get_running_loop().call_later(min(left, 1), self._due, failure)
