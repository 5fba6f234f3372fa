"""A run in the background, as the program that started it sees it."""

import asyncio
import inspect
import logging
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Generator
from typing import Any, TypeAlias

from gateway.core.codec import Json, dumps
from gateway.core.failure import Failure, Reason
from gateway.core.request import SkillRequest
from gateway.core.result import SkillResult
from gateway.core.trace import new_id
from gateway.dispatch.listener import Listener
from gateway.dispatch.run import Run
from gateway.dispatch.tasks import cancel

log = logging.getLogger("gateway")
Observer: TypeAlias = Callable[[Json], object]
Begin: TypeAlias = Callable[[Listener], Awaitable[Run | SkillResult]]
UNREAD_BYTES = 8 * 1024 * 1024
_EVENT_BYTES = 256
"""About what an event occupies beside its content."""


class RunError(Exception):
    """The run did not complete. `result` says how it ended, and `failure` is set if no answer could be had."""

    def __init__(self, result: SkillResult, failure: Failure | None = None) -> None:
        super().__init__(result.error["message"] if result.error else f"The run ended as {result.state}.")
        self.result = result
        self.failure = failure


class Handle:
    """Iterate it for the run's events, and await it for the result. The run waits for neither."""

    def __init__(self, begin: Begin, request: SkillRequest, observer: Observer | None = None) -> None:
        request.run_id = new_id()
        self._request = request
        self._observer = observer
        self._run: Run | None = None
        self._canceled = False
        self._events: deque[tuple[Json, int]] = deque()
        self._unread = 0
        self._missed = 0
        self._changed = asyncio.Event()
        self._outcome = asyncio.create_task(self._follow(begin))
        self._outcome.add_done_callback(lambda _: self._changed.set())

    @property
    def id(self) -> str:
        """The run's id. A call that repeats an idempotency key takes on the first call's, once that is found."""
        return self._run.record.id if self._run else self._request.run_id

    def done(self) -> bool:
        return self._outcome.done()

    def on_done(self, callback: Callable[[], object]) -> None:
        self._outcome.add_done_callback(lambda _: callback())

    def cancel(self) -> "asyncio.Future[Any]":
        """Stop the run, unless it has ended. Await what this returns to know that it has stopped."""
        self._canceled = True
        if run := self._run or getattr(self._request, "run", None):
            cancel(run)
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
            if self._missed:
                count, self._missed = self._missed, 0
                yield {"type": "missed", "count": count}
            elif self._events:
                yield self._oldest()
            else:
                self._changed.clear()
                await self._changed.wait()

    async def _completed(self) -> SkillResult:
        try:
            result = await self.result()
        except Failure as failure:
            raise RunError(self._result_of(failure), failure) from failure
        if result.state != "completed":
            raise RunError(result)
        return result

    def _result_of(self, failure: Failure) -> SkillResult:
        facts = failure.metadata
        return SkillResult(
            state="canceled" if failure.reason is Reason.CANCELED else "failed",
            error={"message": failure.message, "code": failure.reason.value},
            agent=facts.get("agent"),
            run_id=self.id,
            correlation_id=facts.get("correlationId", ""),
            attempts=int(facts.get("attempts", 0)),
            task_id=facts.get("taskId"),
        )

    async def _follow(self, begin: Begin) -> SkillResult | Failure:
        if self._canceled:
            return Failure(Reason.CANCELED, "The run was canceled. Nothing ran.")
        listener = Listener()
        try:
            if isinstance(run := await begin(listener), SkillResult):
                return run
            self._run = run
            if self._canceled:
                cancel(run)
            while batch := await listener.take():
                for news in run.news_in(batch):
                    self._keep(news)
                    if self._observer and news["type"] == "step":
                        await _notify(self._observer, news)
            return run.result()
        except Failure as failure:
            return failure
        except asyncio.CancelledError:
            if self._run and self._run.outcome:
                return self._run.outcome
            raise
        finally:
            listener.close()

    def _keep(self, event: Json) -> None:
        size = _EVENT_BYTES + len(event.get("text", "")) + (len(dumps(event["parts"])) if "parts" in event else 0)
        while self._events and self._unread + size > UNREAD_BYTES:
            self._oldest()
            self._missed += 1
        self._events.append((event, size))
        self._unread += size
        self._changed.set()

    def _oldest(self) -> Json:
        event, size = self._events.popleft()
        self._unread -= size
        return event


async def _notify(observer: Observer, step: Json) -> None:
    try:
        if inspect.isawaitable(pending := observer(dict(step))):
            await pending
    except Exception:
        log.exception("an observer crashed")
