"""Folds a stream of events into the task that they describe, and reads the answer out of it."""

from itertools import pairwise, takewhile
from typing import Any

from gateway.a2a.events import STATES, WAITING, kind_of, text_of
from gateway.core.codec import Json


class TaskFold:
    """Takes events as `read_event` returns them. `task` changes in place; `reply` takes a snapshot."""

    __slots__ = ("_envelope", "_positions", "_streamed", "message", "state", "task")

    def __init__(self) -> None:
        self.task: Json | None = None
        self.message: Json | None = None
        self.state = "submitted"
        self._envelope: Json = {}
        self._positions: dict[str, int] = {}
        self._streamed: set[str] = set()

    def apply(self, event: Json) -> None:
        kind = kind_of(event)
        body = event[kind]
        if len(event) > 1:
            self._envelope |= {name: value for name, value in event.items() if name != kind}
        if kind == "message":
            self._add_message(body)
            return
        if self.task is None:
            self.task = {"id": body["id" if kind == "task" else "taskId"], "status": {"state": "TASK_STATE_WORKING"}}
        task = self.task
        if self.message is not None:
            task.setdefault("history", []).append(self.message)
            self.message = None
        if body.get("contextId"):
            task["contextId"] = body["contextId"]
        if kind == "task":
            self._replace(task, body)
        elif kind == "artifactUpdate":
            self._add_chunk(task, body["artifact"], body.get("append", False))
        else:
            _retire_status_message(task)
            task["status"] = body["status"]
            if "metadata" in body:
                task.setdefault("metadata", {}).update(body["metadata"])
        self.state = STATES[task["status"]["state"]]

    def reply(self) -> Json:
        """What a blocking send would answer now. Raises ValueError before the first event."""
        if self.message is not None:
            return {**self._envelope, "message": self.message}
        if self.task is None:
            raise ValueError("the agent sent neither a task nor a message")
        return {**self._envelope, "task": _copy_task(self.task)}

    def _add_message(self, message: Json) -> None:
        # A task that waits is not under way: an agent may answer the follow-up with a bare message.
        if self.task is None or self.message is not None or self.state in WAITING:
            self.message, self.state = message, "completed"
            return
        if self.state in ("submitted", "working"):
            _retire_status_message(self.task)
        self.task.setdefault("history", []).append(message)

    def _replace(self, task: Json, whole: Json) -> None:
        if task["status"].get("message") != whole["status"].get("message"):
            _retire_status_message(task)
        earlier = task.get("artifacts", ())
        carried = _copy_task(whole)
        for name in ("artifacts", "history", "contextId"):
            if name in task and not carried.get(name):
                carried.pop(name, None)
        task.update(carried)
        if not (artifacts := carried.get("artifacts")):
            return
        if self._streamed and (omitted := self._streamed - {_id_of(artifact) for artifact in artifacts}):
            artifacts += [artifact for artifact in earlier if _id_of(artifact) in omitted]
            artifacts.sort(key=lambda artifact: self._positions.get(_id_of(artifact), len(earlier)))
        self._positions = {_id_of(artifact): position for position, artifact in enumerate(artifacts)}

    def _add_chunk(self, task: Json, chunk: Json, append: bool) -> None:
        artifacts = task.setdefault("artifacts", [])
        artifact_id = _id_of(chunk)
        self._streamed.add(artifact_id)
        position = self._positions.get(artifact_id)
        if position is None or not (append or artifact_id):  # an artifact with no id replaces nothing
            self._positions[artifact_id] = len(artifacts)
            artifacts.append(_copy_artifact(chunk))
        elif not append:
            artifacts[position] = _copy_artifact(chunk)
        else:
            artifact = artifacts[position]
            for name, value in chunk.items():
                if name == "parts":
                    artifact["parts"] += value
                elif name == "metadata":
                    artifact.setdefault("metadata", {}).update(value)
                elif value or name not in artifact:
                    artifact[name] = value


def _id_of(artifact: Json) -> str:
    artifact_id: str = artifact.get("artifactId", "")
    return artifact_id


def _copy_artifact(artifact: Json) -> Json:
    copy = {**artifact, "parts": artifact["parts"].copy()}
    if "metadata" in copy:
        copy["metadata"] = copy["metadata"].copy()
    return copy


def _copy_task(task: Json) -> Json:
    """Copies just the containers that a fold changes."""
    copy = task.copy()
    if "artifacts" in copy:
        copy["artifacts"] = [_copy_artifact(artifact) for artifact in copy["artifacts"]]
    for name in ("history", "metadata"):
        if name in copy:
            copy[name] = copy[name].copy()
    return copy


def _retire_status_message(task: Json) -> None:
    if "message" not in task["status"]:
        return
    task["status"] = status = task["status"].copy()
    message = status.pop("message")
    history = task.setdefault("history", [])
    # A continuation may repeat the old question, which by then stands just before the caller's answer.
    if STATES[status["state"]] not in WAITING or message not in history[-2:]:
        history.append(message)


def answer_of(reply: Json) -> tuple[str, Any, list[Json]]:
    """The text, the last data part (or None) and the artifacts of a task or a bare message.

    A completed task speaks through its artifacts first, any other through its status message. History counts only
    where neither has anything, since beside a result it is mere progress.
    """
    if "message" in reply:
        message = reply["message"]
        return text_of(message["parts"]), _last_data(message["parts"]), _files_of(message)
    task = reply["task"]
    artifacts = task.get("artifacts", [])
    produced = [part for artifact in artifacts for part in artifact["parts"]]
    message = task["status"].get("message", {"parts": []})
    if not produced and not message["parts"]:
        message = _streamed_answer(task.get("history", []))
    said = message["parts"]
    if task["status"]["state"] == "TASK_STATE_COMPLETED":
        text, data = _text_of_all(artifacts) or text_of(said), _last_data(said + produced)
    else:
        text, data = text_of(said) or _text_of_all(artifacts), _last_data(produced + said)
    return text, data, artifacts + _files_of(message)


def _text_of_all(artifacts: list[Json]) -> str:
    return "\n".join([text for artifact in artifacts if (text := text_of(artifact["parts"]))])


def _last_data(parts: list[Json]) -> Any:
    for part in reversed(parts):
        if "data" in part:
            return part["data"]
    return None


def _files_of(message: Json) -> list[Json]:
    files = [part for part in message["parts"] if "raw" in part or "url" in part]
    return [{"artifactId": message.get("messageId") or "message", "parts": files}] if files else []


def _streamed_answer(history: list[Json]) -> Json:
    """What the agent said since the caller last spoke, as one message."""
    messages = list(takewhile(lambda message: message.get("role") != "ROLE_USER", reversed(history)))[::-1]
    if not messages:
        return {"parts": []}
    parts = [part for message in messages for part in message["parts"]]
    if _ends_with_whole_text(messages):
        parts = [part for message in messages[:-1] for part in message["parts"] if "text" not in part]
        parts += messages[-1]["parts"]
    return {**messages[-1], "parts": parts}


def _ends_with_whole_text(messages: list[Json]) -> bool:
    """Some agents repeat their chunks as one last message, and some send all the text so far every time."""
    if len(messages) < 3:  # two chunks may well be alike by chance
        return False
    texts = [text_of(message["parts"]) for message in messages]
    return texts[-1] == text_of([{"text": text} for text in texts[:-1]]) or (
        texts[0] != texts[-1] and all(later.startswith(earlier) for earlier, later in pairwise(texts))
    )
