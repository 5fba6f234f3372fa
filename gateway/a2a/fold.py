"""Folds a stream of events into the task that they describe."""

from gateway.a2a.answer import add_message
from gateway.a2a.events import STATES, WAITING, kind_of
from gateway.core.codec import Json


class TaskFold:
    """Takes events as `read_event` returns them. The task is copied on write, so no event or reply ever changes."""

    __slots__ = ("_envelope", "_positions", "_shared", "_streamed", "message", "state", "task")

    def __init__(self) -> None:
        self.task: Json | None = None
        self.message: Json | None = None
        self.state = "submitted"
        self._envelope: Json = {}
        self._positions: dict[str, int] = {}
        self._streamed: set[str] = set()
        self._shared = False
        """Whether an event or a reply has `task` too."""

    def apply(self, event: Json) -> None:
        kind = kind_of(event)
        body = event[kind]
        if len(event) > 1:
            self._envelope |= {name: value for name, value in event.items() if name != kind}
        if kind == "task" and self.task is None and self.message is None:
            self.task, self._shared, self.state = body, True, STATES[body["status"]["state"]]
            return
        if self._shared and self.task is not None:
            self.task, self._shared = _copy_task(self.task), False
            self._positions = _positions(self.task.get("artifacts", []))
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
        self._shared = True
        return {**self._envelope, "task": self.task}

    def _add_message(self, message: Json) -> None:
        # A task that waits is not under way: an agent may answer the follow-up with a bare message.
        if self.task is None or self.message is not None or self.state in WAITING:
            self.message, self.state = message, "completed"
            return
        if self.state in ("submitted", "working"):
            _retire_status_message(self.task)
        add_message(self.task.setdefault("history", []), message)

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
        self._positions = _positions(artifacts)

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


def _positions(artifacts: list[Json]) -> dict[str, int]:
    return {_id_of(artifact): position for position, artifact in enumerate(artifacts)}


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
        add_message(history, message)
