"""How an outcome is written into a run's record, and read back as a result or as an A2A task."""

import time
from typing import TypeAlias

from gateway.a2a.changes import question_of
from gateway.a2a.events import WAITING, with_ids
from gateway.a2a.results import result_of, status, task_of
from gateway.core.codec import Json
from gateway.core.failure import Failure, Reason
from gateway.core.record import RunRecord
from gateway.core.result import SkillResult

Outcome: TypeAlias = SkillResult | Failure


def conclude(record: RunRecord, outcome: Outcome) -> None:
    """End the record with this outcome, and give the outcome the record's ids."""
    record.ended, record.away = time.time(), None
    if isinstance(outcome, Failure):
        record.state = "canceled" if outcome.reason is Reason.CANCELED else "failed"
        facts = outcome.metadata
        # An inner gateway's or a step's ids mean nothing to this caller.
        facts.pop("taskId", None)
        facts |= {"correlationId": record.correlation_id, "runId": record.id}
        if record.agent and record.attempts:
            facts["attempts"] = str(record.attempts)
            facts.setdefault("agent", record.agent)
        if record.task_id:
            facts["taskId"] = record.task_id
        record.error = outcome.to_json()
        return
    record.state = outcome.state
    if outcome.state in WAITING and outcome.reply:
        record.question = question_of(outcome.reply["task"]["status"])
    _stamp(outcome, record)
    if record.keeps:
        record.kept = {"reply": outcome.reply} if outcome.reply else {"result": outcome.to_json()}


def outcome_of(record: RunRecord) -> Outcome | None:
    """What an ended run came to, if that was kept."""
    if record.error:
        return Failure.from_json(record.error)
    if record.kept is None:
        return None
    if "result" in record.kept:
        return SkillResult.from_json(record.kept["result"])
    return _stamp(result_of(record.kept["reply"]), record)


def public(event: Json, record: RunRecord) -> Json:
    """An agent's event with the ids that the caller knows."""
    if record.context_id == record.remote_context and record.task_id == record.remote_task:
        return event
    return with_ids(event, record.task_id, record.context_id)


def held_task(record: RunRecord, outcome: Outcome | None) -> Json:
    """The task as far as the gateway itself knows it."""
    task_id, context_id, at = record.task_id or record.id, record.context_id or record.id, record.ended
    if isinstance(outcome, SkillResult) and at:
        return task_of(outcome, task_id, context_id, at)
    parts = [{"text": outcome.message}] if isinstance(outcome, Failure) else []
    state = "completed" if record.state == "skipped" else record.state
    ids = {"taskId": task_id, "contextId": context_id}
    return {"id": task_id, "contextId": context_id, "status": status(state, parts, ids, at or record.started)}


def _stamp(result: SkillResult, record: RunRecord) -> SkillResult:
    result.agent, result.run_id, result.attempts = record.agent, record.id, record.attempts
    result.correlation_id, result.task_id, result.context_id = record.correlation_id, record.task_id, record.context_id
    return result
