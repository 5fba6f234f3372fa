"""Checks A2A 1.0 events and messages, and reads and rewrites their ids, history and text."""

import re

from gateway.a2a.rules import Malformed, Rules, boolean, each, fields, named, one_of, record, string, strings, struct
from gateway.core.codec import Json

STATES: dict[str, str] = {
    "TASK_STATE_SUBMITTED": "submitted",
    "TASK_STATE_WORKING": "working",
    "TASK_STATE_INPUT_REQUIRED": "input-required",
    "TASK_STATE_AUTH_REQUIRED": "auth-required",
    "TASK_STATE_COMPLETED": "completed",
    "TASK_STATE_FAILED": "failed",
    "TASK_STATE_CANCELED": "canceled",
    "TASK_STATE_REJECTED": "rejected",
    "TASK_STATE_UNSPECIFIED": "unknown",
}
WIRE_STATES: dict[str, str] = {short: wire for wire, short in STATES.items()}
TERMINAL = frozenset({"completed", "failed", "canceled", "rejected"})
WAITING = frozenset({"input-required", "auth-required"})
ROLES: dict[str, str] = {"ROLE_USER": "user", "ROLE_AGENT": "agent"}
KINDS = ("task", "statusUpdate", "artifactUpdate", "message")

_ZONELESS = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(\.\d+)?")
_CONTENTS = frozenset({"text", "raw", "url", "data"})
_PART: Rules = {**dict.fromkeys(("text", "raw", "url", "filename", "mediaType"), string), "metadata": struct}
# Agents' parsers accept these spellings too, so carrying them as unknown fields would get past ownership checks.
_SNAKE_CASE_IDS = {"task_id": "taskId", "context_id": "contextId", "reference_task_ids": "referenceTaskIds"}


def read_part(value: object) -> Json:
    """A copy of a 1.0 part that has exactly one of text, raw, url and data."""
    part = fields(value, _PART)
    contents = len(_CONTENTS.intersection(part))
    if contents == 2 and part.get("data", False) is None:  # null is data only where nothing else is there
        del part["data"]
    elif contents != 1:
        raise Malformed("must have exactly one of text, raw, url and data")
    return part


_MESSAGE: Rules = {
    **dict.fromkeys(("messageId", "taskId", "contextId"), string),
    "role": one_of({role: role for role in ROLES}),
    "parts": each(read_part),
    "metadata": struct,
    "extensions": strings,
    "referenceTaskIds": strings,
}
_ARTIFACT: Rules = {
    **dict.fromkeys(("artifactId", "name", "description"), string),
    "parts": each(read_part),
    "metadata": struct,
    "extensions": strings,
}


def _message(value: object) -> Json:
    message = fields(value, _MESSAGE)
    message.setdefault("role", "ROLE_AGENT")
    message.setdefault("parts", [])
    return message


def _artifact(value: object) -> Json:
    artifact = fields(value, _ARTIFACT)
    artifact.setdefault("parts", [])
    return artifact


def _timestamp(value: object) -> str:
    text: str = string(value)
    return text.replace(" ", "T") + "Z" if not text.endswith("Z") and _ZONELESS.fullmatch(text) else text


_STATUS: Rules = {"state": one_of({state: state for state in STATES}), "message": _message, "timestamp": _timestamp}


def _status(value: object) -> Json:
    status = fields(value, _STATUS)
    status.setdefault("state", "TASK_STATE_UNSPECIFIED")
    return status


_SCOPE: Rules = {"contextId": string, "metadata": struct}
_task = record(
    {**_SCOPE, "id": string, "status": _status, "artifacts": each(_artifact), "history": each(_message)}, "id", "status"
)
_EVENT: Rules = {
    "task": _task,
    "message": _message,
    "statusUpdate": record({**_SCOPE, "taskId": string, "status": _status}, "taskId", "status"),
    "artifactUpdate": record(
        {**_SCOPE, "taskId": string, "artifact": _artifact, "append": boolean, "lastChunk": boolean},
        "taskId",
        "artifact",
    ),
}


def read_event(result: object) -> Json:
    """An agent's 1.0 result, which may be a bare task, as an event. Raises ValueError if it is none.

    In what is returned no known field is null, every status has a state, every message a role, and every message
    and artifact a list of parts.
    """
    if not isinstance(result, dict):
        raise Malformed("must be an object", "result")
    if "id" in result and "status" in result:
        return {"task": named("task", _task, result)}
    event = fields(result, _EVENT)
    if len(event.keys() & KINDS) != 1:
        raise Malformed(f"must have exactly one of {', '.join(KINDS)}", "result")
    return event


def check_message(message: object) -> None:
    """Raises ValueError, naming the field, unless this is a 1.0 message that a caller may send."""
    named("message", _check_sent, message)


def _check_sent(value: object) -> None:
    message = fields(value, _MESSAGE, ("messageId", "role", "parts"))
    if not message["parts"]:
        raise Malformed("must not be empty", "parts")
    for name, spelling in _SNAKE_CASE_IDS.items():
        if name in message:
            raise Malformed(f"must be spelled {spelling}", name)


def kind_of(event: Json) -> str:
    for kind in KINDS:
        if kind in event:
            return kind
    raise Malformed(f"must have one of {', '.join(KINDS)}", "event")


def ids_of(event: Json) -> tuple[str | None, str | None]:
    """The event's task id and context id."""
    kind = kind_of(event)
    body = event[kind]
    return body.get("id" if kind == "task" else "taskId") or None, body.get("contextId") or None


def with_ids(event: Json, task_id: str | None, context_id: str | None) -> Json:
    """A copy with the ids replaced wherever they stand. None leaves that id as it is."""

    def rename(message: Json) -> Json:
        copy = message.copy()
        if task_id is not None and message.get("taskId"):
            copy["taskId"] = task_id
        if context_id is not None and message.get("contextId"):
            copy["contextId"] = context_id
        return copy

    kind = kind_of(event)
    body = rename(event[kind])
    if context_id is not None:
        body["contextId"] = context_id
    if kind == "task":
        if task_id is not None:
            body["id"] = task_id
        if "history" in body:
            body["history"] = [rename(message) for message in body["history"]]
    if kind in ("task", "statusUpdate") and "message" in body["status"]:
        body["status"] = {**body["status"], "message": rename(body["status"]["message"])}
    return {**event, kind: body}


def with_history(task: Json, length: int | None) -> Json:
    """The task with at most its last `length` messages. None keeps them all."""
    if length is None or "history" not in task:
        return task
    if length > 0:
        return {**task, "history": task["history"][-length:]}
    return {name: value for name, value in task.items() if name != "history"}


def text_of(parts: list[Json]) -> str:
    text = "".join([part.get("text") or "" for part in parts])
    if len(parts) < 2 or text.isascii():
        return text
    # A JavaScript agent may cut its chunks between the halves of a surrogate pair.
    return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "surrogatepass")
