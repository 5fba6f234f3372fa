"""Which runs are under way in this process, and getting each one into the store."""

import logging
import time
from collections.abc import Callable, Sequence
from hashlib import sha256
from typing import TYPE_CHECKING, Protocol

from gateway.core.caller import ANONYMOUS, Caller
from gateway.core.codec import Json
from gateway.core.failure import Failure, Reason, not_found
from gateway.core.record import RunRecord
from gateway.core.request import SkillRequest
from gateway.core.trace import is_name
from gateway.store import Store, StoreUnavailable, TaskIdTaken

if TYPE_CHECKING:
    from gateway.dispatch.run import Run

log = logging.getLogger("gateway")


class Tracer(Protocol):
    """Either beginning may replace `run.request.trace`, which is what travels on to agents and steps."""

    def run_began(self, run: "Run") -> None: ...

    def attempt_began(self, run: "Run", attempt: Json) -> None: ...

    def attempt_ended(self, run: "Run", attempt: Json) -> None: ...


class Ledger:
    def __init__(self, store: Store) -> None:
        self.store = store
        self.live: dict[str, Run] = {}
        self.by_task: dict[str, Run] = {}
        self.tracer: Tracer | None = None
        self.observers: list[Callable[[Run], None]] = []
        """Each is told of every run, steps included, once it has ended."""
        self.on_repeat: Callable[[SkillRequest, RunRecord], None] | None = None
        """Told of each call that repeats an idempotency key, and of the run that first used the key."""
        self._unclaimed: set[str] = set()
        """The live runs whose claim the store did not take."""

    async def write(self, run: "Run", claim: bool = False) -> None:
        """Never fails: an answer that an agent has given is delivered whether or not it could be recorded."""
        record = run.record
        claim = claim or (record.id in self._unclaimed and self.by_task.get(record.task_id or "") is run)
        try:
            try:
                await self.store.save(record, claim)
            except TaskIdTaken:
                record.task_id = _alias(record)
                await self.store.save(record, claim)
            if claim and record.caller and record.remote_task and record.task_id == record.id:
                await self._note_hidden_ids(record)
        except (StoreUnavailable, TaskIdTaken) as error:
            log.error("a run was not recorded", extra={"run_id": record.id, "cause": getattr(error, "detail", None)})
            if claim:
                self._unclaimed.add(record.id)
        if claim and record.task_id:
            earlier = self.by_task.get(record.task_id)
            if earlier and earlier is not run and not run.continues and earlier.record.holder == record.holder:
                restarted = f"Agent {record.agent!r} has restarted and given the task's id to another task."
                earlier.stop(Failure(Reason.OUTCOME_UNKNOWN, restarted, ran=True), leave_running=True)
            self.by_task[record.task_id] = run

    def ended(self, run: "Run") -> None:
        record = run.record
        self.live.pop(record.id, None)
        self._unclaimed.discard(record.id)
        if record.task_id and self.by_task.get(record.task_id) is run:
            del self.by_task[record.task_id]
        for observer in self.observers:
            try:
                observer(run)
            except Exception:
                log.exception("an observer crashed")

    async def run(self, caller: Caller, run_id: str, admin_may: bool = False) -> RunRecord:
        live = self.live.get(run_id)
        record = live.record if live else await self.store.run(run_id)
        if record is None or not (record.caller == caller.name or (admin_may and caller.admin)):
            raise not_found("Run")
        return record

    async def task(self, caller: Caller, task_id: str) -> RunRecord:
        """The record of the run that has this task now, if the task is this caller's."""
        live = self.by_task.get(task_id)
        record = live.record if live else await self.store.task(task_id) if task_id.isprintable() else None
        if record is None or record.caller != caller.name:
            raise not_found("Task")
        if (remote := record.remote_task) and is_name(remote):
            # Under an alias or an id of the gateway's, this record is not displaced when the real id is issued again.
            names = {remote, _alias(record)} - {task_id} if remote != task_id else ()
            if await self._reissued(record, remote, [await self.store.task(name) for name in names]):
                raise not_found("Task")
        return record

    async def still_has_context(self, record: RunRecord) -> bool:
        """Whether the agent's id for the record's conversation has not since been issued to another caller."""
        remote = record.remote_context
        if not (remote and is_name(remote)) or remote == record.context_key != record.context_id:
            return True  # the id was made for this caller
        others = await self.store.contexts(remote) if remote != record.context_id else []
        return not await self._reissued(record, remote, [other for other in others if other.caller != record.caller])

    async def _reissued(self, record: RunRecord, remote: str, claims: Sequence[RunRecord | None]) -> bool:
        if any(other and other.holder == record.holder and other.started > record.started for other in claims):
            return True
        note = await self.store.get(_issued(record, remote)) if record.caller else None
        return bool(note and note["caller"] != record.caller and note["at"] > record.started)

    async def _note_hidden_ids(self, record: RunRecord) -> None:
        """A run whose caller has ids of the gateway's does not claim the agent's, so their issue is noted instead."""
        for remote in filter(None, (record.remote_task, record.remote_context)):
            await self.store.put(_issued(record, remote), {"caller": record.caller, "at": time.time()})


def _issued(record: RunRecord, remote: str) -> str:
    return f"issued/{ANONYMOUS.scoped(record.holder or '', remote)}"


def _alias(record: RunRecord) -> str:
    """The same for every task that this holder gives this id, so that a later one displaces an earlier one."""
    return f"{record.remote_task}~{sha256((record.holder or '').encode()).hexdigest()[:8]}"
