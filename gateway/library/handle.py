"""A run in the background, as the program that started it sees it."""

import asyncio
import inspect
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Generator
from contextlib import aclosing
from typing import Any, TypeAlias

from gateway.core.codec import Json
from gateway.core.failure import Failure, Reason
from gateway.core.handle import EventBuffer, completed
from gateway.core.result import SkillResult
from gateway.runs.stream import Stream

log = logging.getLogger("gateway")
Observer: TypeAlias = Callable[[Json], object]
Begin: TypeAlias = Callable[[], Awaitable[Stream | SkillResult]]


class Handle:
    """Iterate it for the run's events, and await it for the result. The run waits for neither."""

    def __init__(self, run_id: str, begin: Begin, observer: Observer | None = None) -> None:
        self._id = run_id
        self._observer = observer
        self._stream: Stream | None = None
        self._canceled = False
        self._events = EventBuffer()
        self._changed = asyncio.Event()
        self._outcome = asyncio.create_task(self._follow(begin))
        self._outcome.add_done_callback(lambda _: self._changed.set())

    @property
    def id(self) -> str:
        """The run's id. A call that repeats an idempotency key takes on the first call's, once that is found."""
        return self._stream.run.record.id if self._stream else self._id

    @property
    def detail(self) -> str | None:
        """What the log leaves out about a failure, such as the message of a function's exception."""
        return self._stream.run.record.detail if self._stream else None

    def done(self) -> bool:
        return self._outcome.done()

    def on_done(self, callback: Callable[[], object]) -> None:
        self._outcome.add_done_callback(lambda _: callback())

    def cancel(self) -> "asyncio.Future[Any]":
        """Stop the run, unless it has ended. Await what this returns to know that it has stopped."""
        self._canceled = True
        if self._stream:
            self._stream.run.cancel()
        return asyncio.shield(self._outcome)

    async def abandon(self) -> None:
        """Stop waiting for the observer. The gateway does this when it has closed."""
        self._outcome.cancel()
        await asyncio.wait([self._outcome])

    async def result(self) -> SkillResult:
        """The result in whatever state, as `Gateway.execute` gives it. Raises Failure if there is none."""
        outcome = await asyncio.shield(self._outcome)
        if isinstance(outcome, Failure):
            raise outcome
        return outcome

    def __await__(self) -> Generator[Any, None, SkillResult]:
        return self._completed().__await__()

    async def __aiter__(self) -> AsyncIterator[Json]:
        while self._events or not self.done():
            if self._events:
                yield self._events.take()
            else:
                self._changed.clear()
                await self._changed.wait()

    async def _completed(self) -> SkillResult:
        return completed(await asyncio.shield(self._outcome), self.id)

    async def _follow(self, begin: Begin) -> SkillResult | Failure:
        try:
            stream = None if self._canceled else await begin()
            if isinstance(stream, SkillResult):
                return stream
            if stream is None or self._canceled:
                return Failure(Reason.CANCELED, "The run was canceled. Nothing ran.")
            self._stream = stream
            try:
                await self._read(stream)
            except asyncio.CancelledError:
                if stream.run.outcome is None:
                    raise
            return stream.run.result()
        except Failure as failure:
            return failure

    async def _read(self, stream: Stream) -> None:
        async with stream, aclosing(stream.news()) as batches:
            if self._canceled:
                stream.run.cancel()
            async for batch in batches:
                for news in batch:
                    self._events.put(news)
                    self._changed.set()
                    if self._observer and news["type"] == "step":
                        await _notify(self._observer, news)


async def _notify(observer: Observer, step: Json) -> None:
    try:
        if inspect.isawaitable(pending := observer(dict(step))):
            await pending
    except Exception:
        log.exception("an observer crashed")
