"""Runs that are not under way in this process: those of another replica, and those whose gateway has died."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace

from gateway.a2a.changes import SETTLED, question_of, sent_messages, state_of
from gateway.a2a.events import WAITING
from gateway.a2a.results import result_of
from gateway.core.codec import Json
from gateway.core.executor import TaskHolder
from gateway.core.failure import AgentError, Failure, Reason, not_found, task_is_gone
from gateway.core.record import RunRecord
from gateway.core.result import SkillResult
from gateway.dispatch.ledger import Ledger
from gateway.dispatch.records import Outcome, conclude, outcome_of, public
from gateway.dispatch.routing import Directory, holder_of
from gateway.dispatch.run import Run
from gateway.policy.limits import Limits
from gateway.policy.retry import poll_delays, with_retries
from gateway.store import StoreUnavailable

READ_SECONDS = 30.0
AWAY_SECONDS = 30.0
AWAY = "away"
HOPE_SECONDS = 3600.0
"""How long a run whose agent is away stays in the store's folder `AWAY`, and so in the sweep."""


class Recovery:
    def __init__(self, directory: Directory, ledger: Ledger, limits: Limits) -> None:
        self._limits = limits
        self._directory = directory
        self._ledger = ledger
        self._store = ledger.store

    async def remote_task(self, record: RunRecord, cancel: bool = False) -> Json:
        """Ask the record's agent for its task, or to cancel it. Raises Failure or AgentError."""
        live = self._ledger.live.get(record.id)
        agent, endpoint = (live and live.choice) or holder_of(self._directory.registry, record)
        holder, task_id = endpoint.executor, record.remote_task
        if not isinstance(holder, TaskHolder) or not task_id:
            raise not_found("Task")
        seconds = min(agent.timeout, READ_SECONDS)
        try:
            # A cancel is never turned away: it is what makes room.
            with self._limits.aside(agent, admitted=cancel):
                async with asyncio.timeout(seconds):
                    task = await with_retries(
                        lambda *_: holder.cancel(task_id) if cancel else holder.get(task_id),
                        [(replace(agent, idempotent=True), endpoint)],
                        self._limits,
                        time.monotonic() + seconds,
                        asyncio.sleep,
                    )
        except TimeoutError:
            raise Failure(Reason.DEADLINE_EXCEEDED, f"Agent {agent.name!r} did not answer. Try again.") from None
        # An agent that has restarted may have issued this id again, to someone the gateway has yet to hear of.
        if record.remote_context and task.get("contextId", record.remote_context) != record.remote_context:
            raise not_found("Task")
        if record.message_id and (sent := sent_messages(task)) and record.message_id not in sent:
            raise not_found("Task")
        shown: Json = public({"task": task}, record)["task"]
        return shown

    async def confirm(self, record: RunRecord, to_answer: bool = False) -> None:
        """Make sure, before acting on a task, that its id has not come to mean another caller's.

        An answer also needs the task's question, which a run that was cut off has not recorded.
        """
        if record.caller or (to_answer and not record.question):
            try:
                task = await self.remote_task(record)
                if state_of(task) in WAITING:
                    record.question = question_of(task["status"])
                await self.note(record, task)
            except AgentError:
                pass  # then the agent will say the same to what follows
            except Failure as failure:
                failure.ran = False
                raise

    async def note(self, record: RunRecord, task: Json) -> None:
        """Bring the record of a run that nobody is driving up to date with its task."""
        if state_of(task) in SETTLED and state_of(task) != record.state and await self.undriven(record):
            record.error = None
            conclude(record, result_of({"task": task}))
            with suppress(StoreUnavailable):
                await self._store.save(record)

    async def undriven(self, record: RunRecord) -> bool:
        if record.id in self._ledger.live:
            return False
        return bool(record.ended) or not await self._store.alive(record.instance) or self._own(record)

    async def refresh(self, record: RunRecord) -> RunRecord:
        """The record, unless its gateway has died: then what can still be learned of its end."""
        if _final(record) or not await self.undriven(record):
            return record
        # The run may have ended properly, or been resumed, since this record was read.
        instance, record = record.instance, await self._store.run(record.id) or record
        if _final(record) or record.instance != instance:
            return record
        if not await self._catch_up(record):
            return record
        # The agent may have taken a while, in which another look at the run has learned more.
        latest = await self._store.run(record.id)
        if latest and (_final(latest) or latest.instance != instance):
            return latest
        await self._store.save(record)
        return record

    async def _catch_up(self, record: RunRecord) -> bool:
        """Change the record to what can be learned now, and say whether there was anything."""
        holder = await self._store.task(record.task_id or "") if record.remote_task else None
        if holder and (holder.caller, holder.context_id) == (record.caller, record.context_id):
            try:
                return await self._ask_agent(record, followed_up=holder.id != record.id)
            except (Failure, AgentError) as error:
                if not task_is_gone(error):
                    return await self._unheard(record)
        lost = "The gateway stopped while this call was running. The work may have run, so it was not sent again."
        conclude(record, Failure(Reason.OUTCOME_UNKNOWN, lost, ran=True))
        return True

    async def _ask_agent(self, record: RunRecord, followed_up: bool) -> bool:
        task = await self.remote_task(record)
        if state_of(task) in SETTLED:
            record.error = None
            conclude(record, result_of({"task": task}))
        elif record.deadline and record.deadline < time.time() and not followed_up:
            with suppress(AgentError):
                await self.remote_task(record, cancel=True)
            late = "The call ran out of time. Its task is being canceled. Allow a longer timeout."
            conclude(record, Failure(Reason.DEADLINE_EXCEEDED, late, ran=True))
        elif record.away:
            record.state, record.ended, record.error, record.away = "working", None, None, None
        else:
            return False
        return True

    async def _unheard(self, record: RunRecord) -> bool:
        """`away` stays on the record even when that ends, so that the agent is still asked."""
        away = record.away or time.time()
        if not record.ended and time.time() - away > AWAY_SECONDS:
            why = f"The gateway stopped while this call was running, and agent {record.agent!r} has not answered since."
            conclude(record, Failure(Reason.OUTCOME_UNKNOWN, f"{why} Ask again when it is back.", ran=True))
            await self._store.put(f"{AWAY}/{record.id}", {}, ttl=HOPE_SECONDS)
        elif record.away:
            return False
        record.away = away
        return True

    async def ended(self, record: RunRecord, meanwhile: Callable[[RunRecord], None] | None = None) -> RunRecord:
        delays = poll_delays()
        while not (record := await self.refresh(await self._store.run(record.id) or record)).ended:
            if meanwhile:
                meanwhile(record)
            await asyncio.sleep(next(delays))
        return record

    async def adopt_outcome(self, run: Run, ending: Run | None) -> None:
        """End a duplicate call with the outcome of the run whose record it has been given, which may be `ending`."""

        def show_task(record: RunRecord) -> None:
            if record.task_id and not run.ids.shown:
                run.record = record
                run.show()

        outcome: Outcome | None = None
        unknown = "The first call with this key may have run, but its outcome cannot be had now. Ask again later."
        try:
            if ending:
                await ending.wait()
                run.record, outcome = ending.record, ending.outcome
                return
            with suppress(Failure, AgentError, TimeoutError):
                async with asyncio.timeout_at(run.request.deadline):
                    run.record = await self.ended(run.record, show_task)
                outcome = outcome_of(run.record)
        finally:
            facts = {"correlationId": run.record.correlation_id, "runId": run.record.id}
            run.repeat(outcome or Failure(Reason.OUTCOME_UNKNOWN, unknown, ran=True, metadata=facts))

    async def alone(self, run: Run, task: RunRecord, calling: Callable[[], Awaitable[SkillResult]]) -> SkillResult:
        """Let only one call take up a task that the gateway holds: two at once would each do the rest of its work."""
        turn = f"turn/{task.id}/{task.ended}"
        if not run.request.resumes and not await self._store.put(turn, {}, only_new=True):
            raise Failure(Reason.UNSUPPORTED_OPERATION, "This task has been answered already. Fetch it to see.")
        try:
            await run.hold()
            return await calling()
        except Failure as failure:
            if not failure.ran and not run.request.resumes:
                # Nothing came of the answer, so the task is left waiting for another.
                with suppress(StoreUnavailable):
                    await self._store.save(task, claim=True)
                    await self._store.delete(turn)
            raise

    def _own(self, record: RunRecord) -> bool:
        """This process's own run is not live, so its last write must have failed."""
        return record.instance == self._store.instance


def _final(record: RunRecord) -> bool:
    return bool(record.ended and not record.away)
