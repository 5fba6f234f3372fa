"""A caller's runs: looking at them, cancelling them, and taking them up again."""

import asyncio
from contextlib import suppress

from gateway.a2a.events import TERMINAL, WAITING
from gateway.core.caller import Caller
from gateway.core.codec import Json
from gateway.core.failure import AgentError, Failure, Reason
from gateway.core.record import RunRecord
from gateway.core.request import SkillRequest
from gateway.core.result import SkillResult
from gateway.dispatch.dispatcher import Dispatcher
from gateway.dispatch.ledger import Ledger
from gateway.dispatch.listener import Listener
from gateway.dispatch.records import outcome_of
from gateway.dispatch.routing import Directory, holder_of
from gateway.dispatch.run import Run
from gateway.dispatch.tasks import Tasks
from gateway.store import Page, RunQuery, StoreUnavailable


class Runs:
    def __init__(self, directory: Directory, ledger: Ledger, dispatcher: Dispatcher, tasks: Tasks) -> None:
        self._directory = directory
        self._ledger = ledger
        self._dispatcher = dispatcher
        self._recovery = dispatcher.recovery
        self._tasks = tasks

    async def get(self, caller: Caller, run_id: str) -> Json:
        return _shown(await self._current(await self._ledger.run(caller, run_id, admin_may=True)))

    async def page(self, query: RunQuery) -> Page:
        """The first page also has this process's calls that are under way, which are not on record until they end."""
        try:
            page = await self._ledger.store.runs(query)
        except ValueError:
            raise Failure(Reason.INVALID_PARAMS, "That page token is not one from an earlier listing.") from None
        records = {record.id: record for record in page.runs}
        unended = [record for record in page.runs if not record.ended]
        records |= {record.id: record for record in await asyncio.gather(*map(self._current, unended))}
        if query.cursor is None and not query.tasks:
            live = [run.record for run in self._ledger.live.values() if _matches(run.record, query)]
            records |= {record.id: record for record in live[-query.limit :]}
        runs = [record for record in records.values() if query.state in (None, record.state)]
        return page._replace(runs=sorted(runs, key=lambda record: -record.started))

    async def cancel(self, caller: Caller, run_id: str) -> Json:
        """Cancelling a run that has ended changes nothing, and shows how it ended."""
        record = await self._current(await self._ledger.run(caller, run_id))
        if record.state in WAITING or (record.remote_task and await self._recovery.undriven(record)):
            # Its task may be in other hands by now: answered, or its id issued again.
            with suppress(AgentError):
                holder = await self._ledger.task(caller, record.task_id or "")
                if (record.away or record.state not in TERMINAL) and holder.context_id == record.context_id:
                    await self._tasks.cancel(caller, record.task_id or "")
            record = await self._ledger.run(caller, run_id)
        elif not record.ended:
            record = await self._tasks.stop(record)
        return _shown(record)

    async def resume(self, request: SkillRequest, run_id: str, listener: Listener | None = None) -> Run | SkillResult:
        """Start a workflow that failed or was interrupted again, as the same run. A completed one gives its result."""
        record = await self._recovery.refresh(await self._ledger.run(request.caller, run_id))
        if record.state == "completed" and isinstance(result := outcome_of(record), SkillResult):
            return result
        if record.ended and not record.holder:
            raise Failure(Reason.UNSUPPORTED_OPERATION, "This run ended before any work began. Make a new call.")
        if record.holder and not getattr(holder_of(self._directory.registry, record)[1].executor, "resumes", False):
            raise Failure(Reason.UNSUPPORTED_OPERATION, "Only a workflow's run can be resumed. Make a new call.")
        if record.state in WAITING:
            raise Failure(Reason.UNSUPPORTED_OPERATION, "This run waits for input. Answer it, with its taskId.")
        turn = f"turn/{record.id}/{record.ended}"
        if not record.ended or not await self._ledger.store.put(turn, {}, only_new=True):
            raise Failure(Reason.UNSUPPORTED_OPERATION, "This run is under way. run.get shows how it is doing.")
        request.idempotency_key = None  # the turn does that job here
        request.resumes, request.run_id, request.skill = record, record.id, record.skill
        request.correlation_id, request.parent_id = record.correlation_id, record.parent_id
        request.profile = record.profile
        try:
            return await self._dispatcher.start(request, listener, announce=True, keep=True)
        except Failure:
            with suppress(StoreUnavailable):
                await self._ledger.store.delete(turn)
            raise

    async def _current(self, record: RunRecord) -> RunRecord:
        """As current as can be had: a run whose agent cannot be asked now is shown as it was last known."""
        if live := self._ledger.live.get(record.id):
            return live.record
        with suppress(Failure, AgentError, TimeoutError):
            async with asyncio.timeout(3):
                return await self._recovery.refresh(record)
        return record


def _shown(record: RunRecord) -> Json:
    run = record.to_json()
    if isinstance(result := outcome_of(record), SkillResult):
        run["result"] = result.to_json()
    return run


def _matches(record: RunRecord, query: RunQuery) -> bool:
    return (
        query.caller in (None, record.caller)
        and query.skill in (None, record.skill)
        and query.agent in (None, record.agent)
        and query.correlation_id in (None, record.correlation_id)
    )
