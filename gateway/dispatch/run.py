"""One call while it is under way: the task that its events add up to, when that goes on record, and its end."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Any

from gateway.a2a.changes import SETTLED, changes, sent_messages
from gateway.a2a.events import WAITING, ids_of
from gateway.a2a.fold import TaskFold
from gateway.a2a.results import STEP, news_of, progress_of, result_of, status
from gateway.core.codec import Json
from gateway.core.executor import TaskHolder
from gateway.core.failure import Failure
from gateway.core.record import RunRecord
from gateway.core.request import SkillRequest
from gateway.core.result import SkillResult
from gateway.dispatch.audience import Audience
from gateway.dispatch.cutoff import Cutoff
from gateway.dispatch.ids import Ids
from gateway.dispatch.ledger import Ledger
from gateway.dispatch.listener import Listener
from gateway.dispatch.records import Outcome, conclude, held_task, public
from gateway.policy.failover import Choice

UNWATCHED_SECONDS = 0.05
TIMELINE_SECONDS = 0.25
CallStep = Callable[[SkillRequest, "Run"], Awaitable[SkillResult]]
RecallStep = Callable[[SkillRequest], Awaitable[SkillResult | None]]


class Run:
    """The record has the ids that the caller knows. The request has those that the current executor knows."""

    def __init__(
        self,
        request: SkillRequest,
        record: RunRecord,
        ledger: Ledger,
        call: CallStep,
        recall: RecallStep,
        parent: "Run | None" = None,
    ) -> None:
        self.request = request
        self.record = record
        self.parent = parent
        self.ids = Ids(record, request.caller)
        self.outcome: Outcome | None = None
        self.continues: RunRecord | None = None
        """The record of the task that this run follows up."""
        self.choice: Choice | None = None
        """Where the current attempt went, which a reload may since have removed."""
        self.remote = False
        """Whether the current executor's agent holds tasks of its own."""
        self.ran = request.resumes is not None
        self.detached = False
        """Whether the run goes on when its caller has gone."""
        self.leave_running = False
        self.whole = True
        """Whether the events that it has kept add up to the whole task."""
        self.first_event: float | None = None
        self.span: Any = None
        self.cutoff = Cutoff()
        self.task: asyncio.Task[None] | None = None
        """What drives it, if that is not its caller's own task."""
        self.audience = Audience(parent._relay if parent else None)
        self._ledger = ledger
        self._call = call
        self._recall = recall
        self._fold = TaskFold()
        self._holding: asyncio.Lock | None = None
        self._claiming: asyncio.TimerHandle | asyncio.Task[None] | None = None
        self._saving: asyncio.Task[None] | None = None
        self._waiters: list[asyncio.Future[None]] = []

    # What the dispatcher does with it

    def begin_attempt(self, choice: Choice) -> None:
        self.choice, self.remote = choice, isinstance(choice[1].executor, TaskHolder)
        if self._fold.task:
            self._fold, self.ids.claimed = TaskFold(), False
            if self._claiming:
                self._claiming.cancel()
            self._claiming = None
        if self.record.attempts and not self.continues:
            if not self.ids.shown:
                self._ledger.by_task.pop(self.record.task_id or "", None)
            self.ids.drop_task()

    def stop(self, failure: Failure, leave_running: bool = False) -> None:
        if self.cutoff.failure is None and self.outcome is None:
            self.leave_running = leave_running
            self.cutoff.now(failure)

    async def finish(self, outcome: Outcome) -> None:
        record, ids = self.record, self.ids
        self.outcome = outcome
        try:
            for pending in (self._claiming, self._saving):
                if pending:
                    pending.cancel()  # the write below takes over
            claim = not ids.claimed and (self._fold.task or self._fold.message) is not None
            if isinstance(outcome, SkillResult):
                if not outcome.reply or (ids.shown and not record.remote_task):
                    # The gateway holds this task, and so must be able to show its result.
                    claim, outcome.reply = True, None
                    record.keeps = record.keeps or self.parent is None or outcome.state in WAITING
                    ids.use_own(self.request.context_id)
                    ids.acknowledge(None, None)
                elif not (claim or ids.claimed):
                    record.context_id = None  # an error, before any conversation began
            self._conclude(outcome)
            if self.leave_running and isinstance(outcome, Failure) and "running" in outcome.metadata:
                return  # the stored record stays open, for the next process to collect
            task_id = record.task_id
            await self._ledger.write(self, claim)
            if record.task_id != task_id:
                self._conclude(outcome)
                await self._ledger.write(self)
        finally:
            self._ledger.ended(self)
            self._release(outcome)
            # Without this cycle a call's memory is reused at once, while it is still in the processor's cache.
            del self.request.run

    def repeat(self, outcome: Outcome) -> None:
        """End a duplicate call, which has no record of its own, with the first call's outcome."""
        self.outcome = outcome
        if isinstance(outcome, SkillResult) and (reply := outcome.reply) and "error" not in reply:
            self.audience.put(changes(None, reply["task"]) if self.ids.shown and "task" in reply else [reply])
        self._release(outcome)

    def _release(self, outcome: Outcome) -> None:
        if self.audience.listeners and isinstance(outcome, SkillResult) and not outcome.reply:
            task = held_task(self.record, outcome)
            self.audience.put(changes(None, task) if self.ids.shown else [{"task": task}])
        self.audience.close()
        for waiter in self._waiters:
            if not waiter.done():
                waiter.set_result(None)

    # What those who wait for it do

    def listen(self, listener: Listener) -> None:
        if self.ids.shown or self.ids.claimed:
            self.ids.shown = True
            listener.put([self.snapshot()])
        self.audience.add(listener)

    def snapshot(self) -> Json:
        if self._fold.task is not None or (self._fold.message is not None and not self.ids.shown):
            return public(self._fold.reply(), self.record)
        return {"task": held_task(self.record, self.outcome)}

    def news_in(self, events: list[Json]) -> list[Json]:
        """The progress and the steps among its events. The artifacts that the gateway makes of a result are neither."""
        if self.outcome is not None and not self.remote:
            events = [event for event in events if "artifactUpdate" not in event]
        return [news for event in events if (news := news_of(event))]

    async def wait(self) -> None:
        if self._ledger.live.get(self.record.id) is self or self.outcome is None:
            self._waiters.append(waiter := asyncio.get_running_loop().create_future())
            await waiter

    def result(self) -> SkillResult:
        assert self.outcome is not None
        if isinstance(self.outcome, Failure):
            raise self.outcome
        return self.outcome

    async def hold(self) -> None:
        """Give the run a task of the gateway's own, for a caller who needs one before the agent has named any."""
        self._holding = self._holding or asyncio.Lock()
        async with self._holding:
            if self.ids.shown or self.outcome is not None or self._fold.task or self._fold.message:
                return
            if self._ledger.live.get(self.record.id) is not self or (self.request.task_id and not self.continues):
                return  # the task is another run's, or has yet to be looked up
            self.ids.shown = True
            self.ids.use_own(self.request.context_id)
            # A remote task that is being continued is on record already, along with what it asked.
            if not self.record.remote_task:
                await self._ledger.write(self, claim=True)
            self.show()

    def show(self) -> None:
        """Tell the listeners that the record's task exists."""
        self.ids.shown = True
        self.audience.put([{"task": held_task(self.record, None)}])

    # What its executor does

    async def emit(self, event: Json) -> None:
        fold = self._fold
        earlier = fold.reply().get("task") if "task" in event and fold.task is not None else None
        fold.apply(event)
        if "task" in event and self.request.message_id in sent_messages(event["task"]):
            self.record.message_id = self.request.message_id
        if not self.ids.claimed:
            self.first_event = self.first_event or self.elapsed()
            self.ids.acknowledge(*ids_of(event))
            if self.audience.listeners or (fold.state not in SETTLED and (self.parent or self.record.keeps)):
                await self._claim()
            elif fold.state not in SETTLED and self._claiming is None:
                # Nobody has the id or will come back for it, so a quick task is claimed by its run's only write.
                self._claiming = asyncio.get_running_loop().call_later(UNWATCHED_SECONDS, self._claim_soon)
        if not (self.audience or self.audience.silence):
            return
        events = [public(event, self.record)]
        if "task" in event and (earlier or self.ids.shown):
            events = [public(change, self.record) for change in changes(earlier, event["task"])]
        elif "message" in event and self.ids.shown and not self.record.remote_task:
            events = []
        self.ids.shown = self.ids.shown or (bool(self.audience.listeners) and fold.task is not None)
        if events:
            await self.audience.tell(events)
        elif earlier and fold.reply().get("task") != earlier:
            self.audience.heard()

    def forget(self) -> None:
        task = self._fold.task
        self._fold, self.whole = TaskFold(), False
        if task is not None:
            self._fold.apply({"task": {key: task[key] for key in task.keys() - {"artifacts", "history"}}})

    def restore(self, task: Json) -> None:
        self._fold.apply({"task": task})
        self.whole = True

    def assembled(self) -> SkillResult:
        return result_of(self._fold.reply())

    async def progress(self, text: str) -> None:
        await self._report([{"text": text}], None)

    async def step(self, step: Json) -> None:
        self.record.timeline.append({"kind": "step", "at": self.elapsed(), **step})
        if self._saving is None and self.outcome is None:
            self._saving = asyncio.create_task(self._save_timeline())
        await self._report([], {STEP: step})

    async def call(self, request: SkillRequest) -> SkillResult:
        return await self._call(request, self)

    async def recall(self, step: SkillRequest) -> SkillResult | None:
        return await self._recall(step)

    async def save(self) -> None:
        await self._ledger.store.save(self.record)

    def elapsed(self) -> float:
        """Milliseconds since the run began."""
        return round((time.time() - self.record.started) * 1000, 2)

    async def _claim(self) -> None:
        if self._holding:
            await self.hold()  # which returns once a hold that is under way has been shown
        await self._ledger.write(self, claim=True)
        self.ids.claimed = True

    def _claim_soon(self) -> None:
        self._claiming = asyncio.create_task(self._claim())

    async def _save_timeline(self) -> None:
        """So that a flow whose gateway dies shows the step that it had reached. Quick steps share one write."""
        saved = 0
        while saved < len(self.record.timeline):
            await asyncio.sleep(TIMELINE_SECONDS)
            saved = len(self.record.timeline)
            await self._ledger.write(self)
        self._saving = None

    def _conclude(self, outcome: Outcome) -> None:
        if isinstance(outcome, SkillResult) and outcome.reply and "error" not in outcome.reply:
            outcome.reply = public(outcome.reply, self.record)
        conclude(self.record, outcome)

    async def _report(self, parts: list[Json], metadata: Json | None) -> None:
        if self.outcome is not None:
            return
        self.first_event = self.first_event or self.elapsed()
        if not self.audience:
            self.audience.heard()
            return
        if self.audience.listeners and (not self.ids.shown or self._holding):
            await self.hold()
        ids = {"taskId": self.record.task_id, "contextId": self.record.context_id}
        update = {**ids, "status": status("working", parts, ids)}
        if metadata:
            update["metadata"] = metadata
        await self.audience.tell([{"statusUpdate": update}])

    async def _relay(self, events: list[Json]) -> None:
        """A step's events, as this run's progress."""
        if self.audience:
            for progress in filter(None, map(progress_of, events)):
                await self._report(*progress)
        self.audience.heard()
