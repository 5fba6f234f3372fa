"""Reads and cancels a recorded run's task at its agent, and makes sure that it still is that run's."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from gateway.core.call import Call, Origin, local_origin
from gateway.core.caller import Caller
from gateway.core.codec import Json
from gateway.core.directory import Directory
from gateway.core.failure import Failure, Reason, not_found
from gateway.core.message import Message
from gateway.core.record import RunRecord
from gateway.core.registry import Choice, Registry
from gateway.core.request import AgentRequest, Attempt
from gateway.policy.limits import Limits
from gateway.policy.retry import with_retries
from gateway.runs.active import ActiveRuns
from gateway.runs.ownership import contradicts, is_unique, needs_proof, proves
from gateway.runs.records import public

READ_TIMEOUT = 30.0
WHOLE_HISTORY = 10_000
CallerOf = Callable[[RunRecord], Caller]


class Asker(NamedTuple):
    """What a caller sends with a read or a cancel. The agent may need all of it, as it did for the work."""

    origin: Origin
    metadata: Json | None = None
    history_length: int | None = None


class RemoteTasks:
    """Each method gives the task with the caller's ids, or raises Failure or AgentError."""

    def __init__(self, directory: Directory, active: ActiveRuns, limits: Limits, caller_of: CallerOf) -> None:
        self._caller_of = caller_of
        self._directory = directory
        self._active = active
        self._limits = limits

    async def get(self, record: RunRecord, asker: Asker | None = None) -> Json:
        return _public(await self._checked(record, asker), record)

    async def cancel(self, record: RunRecord, asker: Asker | None = None) -> Json:
        if needs_proof(record, record.remote_task):
            await self._checked(record, asker)
        task = await self._ask(record, asker, cancel=True)
        if contradicts(record, task):
            raise not_found("Task")
        return _public(task, record)

    def owner(self, record: RunRecord) -> Asker:
        """For the gateway's own reads, which are made in the name of the run's caller."""
        run = self._active.by_id.get(record.id)
        return Asker(run.call.origin if run else local_origin(self._caller_of(record)))

    async def _checked(self, record: RunRecord, asker: Asker | None) -> Json:
        doubtful = needs_proof(record, record.remote_task)
        task = await self._ask(record, asker, whole_history=doubtful and not is_unique(record.remote_context))
        if contradicts(record, task):
            raise not_found("Task")
        if doubtful and not proves(record, task):
            why = "counts its ids and shows no history, so the gateway cannot tell that this task is still yours."
            raise Failure(Reason.TASK_NOT_FOUND, f"Agent {record.agent!r} {why}")
        return task

    async def _ask(
        self, record: RunRecord, asker: Asker | None, cancel: bool = False, whole_history: bool = False
    ) -> Json:
        run = self._active.by_id.get(record.id)
        if run and run.remote:
            agent, endpoint = run.remote.agent, run.remote.endpoint  # which a reload may since have removed
        else:
            agent, endpoint = holder_of(self._directory.registry, record)
        holder = endpoint.tasks
        if holder is None or not record.remote_task:
            raise not_found("Task")
        origin, metadata, length = asker or self.owner(record)
        length = WHOLE_HISTORY if whole_history else length
        ids = Attempt(
            record.id, record.correlation_id, origin.trace, 1, record.skill, record.remote_context, record.remote_task
        )
        request = AgentRequest(Call(origin, Message(metadata=metadata)), ids)
        seconds = min(agent.timeout, READ_TIMEOUT)
        try:
            # A cancel is never turned away: it is what makes room.
            with self._limits.aside(agent, admitted=cancel):
                async with asyncio.timeout(seconds):
                    return await with_retries(
                        lambda *_: holder.cancel(request) if cancel else holder.get(request, length),
                        [(replace(agent, idempotent=True), endpoint)],
                        self._limits,
                        time.monotonic() + seconds,
                        asyncio.sleep,
                    )
        except TimeoutError:
            raise Failure(Reason.DEADLINE_EXCEEDED, f"Agent {agent.name!r} did not answer. Try again.") from None


def _public(task: Json, record: RunRecord) -> Json:
    shown: Json = public({"task": task}, record)["task"]
    return shown


def holder_of(registry: Registry, record: RunRecord) -> Choice:
    choice = registry.holder(record.holder)
    if choice is None:
        gone = f"Agent {record.agent!r}, or the replica of it that holds this task, is no longer registered."
        raise Failure(Reason.AGENT_UNAVAILABLE, gone)
    return choice
