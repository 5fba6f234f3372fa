"""Between the gateway's results and progress on one side, and A2A's tasks and events on the other."""

from datetime import UTC, datetime

from gateway.a2a.answer import answer_of, last_message
from gateway.a2a.changes import state_of
from gateway.a2a.events import WAITING, WIRE_STATES, ids_of
from gateway.a2a.parts import is_thought, text_of
from gateway.core.codec import Json
from gateway.core.result import ERROR_STATES, SkillResult
from gateway.core.trace import new_id

STEP = "a2a-gateway/step"
CHUNK = "a2a-gateway/chunk"
"""Marks a flow's progress as a chunk of a step's answer, which is no artifact of the flow's own."""
SKIPPED = "a2a-gateway/skipped"
"""A2A has no such state, so a skipped task is a completed one with this key in its metadata."""


def result_of(reply: Json) -> SkillResult:
    """The result in an agent's task, bare message or JSON-RPC error."""
    if error := reply.get("error"):
        return SkillResult(state="failed", error={"message": error["message"], "code": error["code"]}, reply=reply)
    text, data, artifacts = answer_of(reply)
    task = reply.get("task")
    state = state_of(task) if task else "completed"
    metadata, message = (task.get("metadata"), last_message(task)) if task else (None, reply["message"])
    if message:
        # The ids that a caller may use are the result's, which need not be the agent's.
        message = {name: value for name, value in message.items() if name != "taskId" and name != "contextId"}
    if task and state in ERROR_STATES:
        said = text_of(task["status"].get("message", {}).get("parts", []))
        text, error = "", {"message": said or f"The agent ended the task as {state}, and gave no reason."}
    elif metadata and metadata.get(SKIPPED):
        state = "skipped"
    return SkillResult(text, data, state, artifacts, error, metadata=metadata, message=message, reply=reply)


def status(state: str, parts: list[Json], ids: Json, at: float | None = None) -> Json:
    moment = datetime.fromtimestamp(at, UTC) if at else datetime.now(UTC)
    written: Json = {"state": WIRE_STATES[state], "timestamp": f"{moment.isoformat(timespec='milliseconds')[:-6]}Z"}
    if parts:
        written["message"] = {"messageId": f"{ids['taskId']}-{at}" if at else new_id(), "role": "ROLE_AGENT"}
        written["message"] |= {"parts": parts, **ids}
    return written


def task_of(result: SkillResult, task_id: str, context_id: str, at: float) -> Json:
    """The task that the gateway holds for an agent that has none of its own."""
    artifacts = list(result.artifacts)
    text = result.error["message"] if result.error else result.text
    parts: list[Json] = [{"text": text}] if text else []
    if result.data is not None and not any(p.get("data") == result.data for a in artifacts for p in a["parts"]):
        parts.append({"data": result.data})
    state = "completed" if result.state == "skipped" else result.state
    if state == "completed" and parts and not any("text" in part for a in artifacts for part in a["parts"]):
        artifacts.append({"artifactId": "result", "parts": parts})
        parts = []
    elif state == "completed":
        parts = [part for part in parts if "data" in part]
    task = {"id": task_id, "contextId": context_id}
    whole: Json = {**task, "status": status(state, parts, {"taskId": task_id, "contextId": context_id}, at)}
    if artifacts:
        whole["artifacts"] = artifacts
    if result.state == "skipped":
        whole["metadata"] = {SKIPPED: True}
    return whole


def news_of(event: Json) -> Json | None:
    """An event as the `progress` or `step` that `skill.stream` shows. None for what only the result need tell."""
    if update := event.get("artifactUpdate"):
        parts = update["artifact"]["parts"]
        news = {"artifactId": update["artifact"].get("artifactId"), "append": update.get("append", False)}
    elif update := event.get("statusUpdate") or event.get("task"):
        if "statusUpdate" in event and isinstance(step := update.get("metadata", {}).get(STEP), dict):
            return {**step, "type": "step"}
        state = state_of(update)
        if state in ERROR_STATES or state in WAITING or state == "completed" or "message" not in update["status"]:
            return None
        parts, news = update["status"]["message"]["parts"], {}
        match update.get("metadata", {}).get(CHUNK):
            case {"artifactId": str(artifact_id), "append": bool(append)}:
                news = {"artifactId": artifact_id, "append": append}
    else:
        return None
    if others := [part for part in parts if "text" not in part or is_thought(part)]:
        news["parts"] = others
    return {"type": "progress", "text": text_of(parts), **news}


def progress_of(event: Json) -> tuple[list[Json], Json | None] | None:
    """A step's event as its flow's progress: the parts and the metadata of a status update."""
    news = news_of(event)
    if news is None:
        return None
    if news.pop("type") == "step":
        return [], {STEP: news}
    parts = [{"text": news["text"]}, *news.get("parts", ())]
    if "append" not in news:
        return parts, None
    # Two steps may give their artifacts the same id.
    artifact_id = f"{ids_of(event)[0]}/{news['artifactId']}"
    return parts, {CHUNK: {"artifactId": artifact_id, "append": news["append"]}}
