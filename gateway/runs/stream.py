"""The one way to read a run's events."""

from collections.abc import AsyncGenerator, Awaitable, Callable

from gateway.a2a.changes import changes
from gateway.a2a.results import news_of
from gateway.core.codec import Json
from gateway.core.failure import Failure
from gateway.runs.events import Subscription
from gateway.runs.run import Run


class Stream:
    """Entering starts or joins the run. Leaving is the caller's hang-up, which cancels a run that is not detached."""

    def __init__(self, run: Run, start: Callable[[Run, Subscription], Awaitable[Run]] | None = None) -> None:
        self.run = run
        """From entering on, for a call that repeats an idempotency key, the run that first used the key."""
        self.subscription = Subscription()
        self._start = start

    async def __aenter__(self) -> "Stream":
        try:
            if self._start:
                self.run = await self._start(self.run, self.subscription)
            else:
                self.run.subscribe(self.subscription)
        except BaseException:
            self.close()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.subscription.close()
        if self._start and not self.run.detached:
            self.run.cancel("The caller gave up.")

    async def events(self) -> AsyncGenerator[list[Json], None]:
        """Batches of A2A events, to the run's end. Raises Failure or AgentError if that is no answer."""
        while batch := await self.subscription.take():
            yield batch
        reply = self.run.reply()
        if isinstance(self.run.outcome, Failure):
            yield changes(None, reply["task"])

    async def news(self) -> AsyncGenerator[list[Json], None]:
        """Batches, perhaps empty, of `progress` and `step` events. After them, `run.result()` has the outcome."""
        run = self.run
        while batch := await self.subscription.take():
            # The artifacts that the gateway makes of a result are not news.
            made = run.outcome is not None and not run.holds_tasks
            yield [news for event in batch if not (made and "artifactUpdate" in event) and (news := news_of(event))]
