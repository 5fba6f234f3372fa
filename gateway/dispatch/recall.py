"""What became of a step that a flow began in an earlier turn, or in a process that has died since."""

import asyncio
from contextlib import suppress

from gateway.a2a.changes import SETTLED, state_of
from gateway.a2a.results import result_of
from gateway.core.background import Background
from gateway.core.failure import AgentError, Failure, Reason, task_is_gone
from gateway.core.record import RunRecord
from gateway.core.request import SkillRequest
from gateway.core.result import SkillResult
from gateway.dispatch.records import conclude, outcome_of
from gateway.dispatch.recovery import Recovery
from gateway.dispatch.routing import Directory, Routing
from gateway.policy.retry import poll_delays
from gateway.store import Store


class Recall:
    def __init__(
        self, directory: Directory, store: Store, routing: Routing, recovery: Recovery, background: Background
    ) -> None:
        self._directory = directory
        self._store = store
        self._routing = routing
        self._recovery = recovery
        self._background = background

    async def step(self, step: SkillRequest) -> SkillResult | None:
        """See `RunLink.recall`."""
        record = await self._store.run(step.run_id)
        if record is None:
            # A flow is on record before any of its steps begins, so one with no record has done nothing.
            choices = (await self._routing.plan(step)).choices
            harmless = all(agent.idempotent or getattr(at.executor, "resumes", False) for agent, at in choices)
        else:
            outcome = outcome_of(record)
            if isinstance(outcome, Failure) and not outcome.ran:
                return None
            if isinstance(outcome, SkillResult) and not outcome.is_error:
                return outcome
            holder = self._directory.registry.holder(record.holder)
            if holder and getattr(holder[1].executor, "resumes", False):
                step.resumes = await self._stopped(record)
                return None
            if isinstance(outcome, SkillResult):
                # Its task may know better: one that refused an answer still waits, and a workflow can be resumed.
                with suppress(Failure):
                    outcome = await self._collect(record) or outcome
            else:
                outcome = await self._collect(record)
            # A chained gateway also shows a task as failed or canceled when it does not know what became of the work.
            chained = holder is not None and holder[0].via is not None
            if outcome and (not outcome.is_error or not chained or _answered(record)):
                return outcome
            harmless = bool(holder and holder[0].idempotent)
        if harmless or step.repeat:
            return None
        raise Failure(Reason.OUTCOME_UNKNOWN, "The step may have run.", ran=True)

    async def _stopped(self, record: RunRecord) -> RunRecord:
        """No turn is taken, as the step may never be called. Should two calls take it up, its journal stops one."""
        record = await self._recovery.refresh(record)
        if not record.ended:
            raise Failure(Reason.UNSUPPORTED_OPERATION, "Its run is under way. Resume when that has ended.", ran=True)
        return record

    async def _collect(self, record: RunRecord) -> SkillResult | None:
        """Follow the step's task to its end. None if there is none, or the agent will not show it."""
        if not record.remote_task:
            return None
        delays = poll_delays()
        try:
            while state_of(task := await self._recovery.remote_task(record)) not in SETTLED:
                await asyncio.sleep(next(delays))
        except (Failure, AgentError) as error:
            if isinstance(error, Failure) and not task_is_gone(error):
                raise
            return None
        except asyncio.CancelledError:
            self._background.spawn(self._cancel(record))
            raise
        result, record.error = result_of({"task": task}), None
        conclude(record, result)
        await self._store.save(record)
        return result

    async def _cancel(self, record: RunRecord) -> None:
        with suppress(Failure, AgentError):
            await self._recovery.remote_task(record, cancel=True)


def _answered(record: RunRecord) -> bool:
    """Whether the run itself was told of the failure, as opposed to its task showing one afterwards."""
    return any(entry.get("outcome") in ("failed", "rejected") for entry in record.timeline)
