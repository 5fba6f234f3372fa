"""What telemetry may say of a run: never its content, and no error's message, since that can quote the content."""

from gateway.core.codec import Json
from gateway.core.failure import Failure
from gateway.core.record import RunRecord
from gateway.core.registry import Agent
from gateway.core.request import SkillRequest
from gateway.dispatch.run import Run

MAX_TEXT = 256


def plain(text: str) -> str:
    """Someone else's text, bounded and fit for UTF-8: half a surrogate pair would spoil a whole scrape or export."""
    return text[:MAX_TEXT].encode(errors="backslashreplace").decode()


def delegates(agent: Agent) -> bool:
    return getattr(agent.endpoints[0].executor, "delegates", False)


def outcome_of(run: Run) -> str:
    """The result's state or the error's reason, as in a timeline."""
    return run.outcome.reason.name if isinstance(run.outcome, Failure) else run.record.state


def attempts_of(run: Run) -> list[Json]:
    """A resumed run has the attempts of its earlier life too, and those have been reported."""
    before = run.request.resumes.attempts if run.request.resumes else 0
    return [entry for entry in run.record.timeline if entry["kind"] == "attempt" and entry["attempt"] > before]


def seconds_of(run: Run) -> float:
    record = run.record
    seconds = (record.ended or record.started) - record.started
    if run.request.resumes:
        attempts = attempts_of(run)
        seconds = seconds - attempts[0]["at"] / 1000 if attempts else 0.0
    return max(seconds, 0.0)


def describe_run(run: Run, seconds: float) -> Json:
    record = run.record
    fields = describe_call(run.request, record)
    fields["state"] = record.state
    fields["attempts"] = record.attempts
    fields["ms"] = round(seconds * 1000, 2)
    if record.timeline and record.timeline[0]["kind"] == "passed":
        fields["passed"] = {entry["agent"]: entry["why"] for entry in record.timeline if entry["kind"] == "passed"}
    if record.attempts > 1:
        fields["tried"] = [{"agent": one["agent"], "outcome": one.get("outcome")} for one in attempts_of(run)]
    if isinstance(run.outcome, Failure):
        fields["reason"], fields["ran"] = run.outcome.reason.name, "perhaps" if run.outcome.ran else "no"
    return fields


def describe_call(request: SkillRequest, record: RunRecord) -> Json:
    fields: Json = {"correlation_id": request.correlation_id, "run_id": record.id}
    if request.trace.trace_id != request.correlation_id:
        fields["trace_id"] = request.trace.trace_id
    if request.parent_id:
        fields["parent_id"] = request.parent_id
    if record.caller:
        fields["caller"] = record.caller[:MAX_TEXT]
    if request.method:
        fields["method"] = request.method
    if record.skill:
        fields["skill"] = record.skill[:MAX_TEXT]
    if record.agent:
        fields["agent"] = record.agent
    if record.rule:
        fields["rule"] = record.rule
    if record.task_id:
        fields["task_id"] = record.task_id[:MAX_TEXT]
    if record.mode != "real":
        fields["mode"] = record.mode
    return fields
