"""Reads the answer out of a task or a message, wherever the agent put it."""

from itertools import pairwise, takewhile
from typing import Any

from gateway.a2a.parts import is_thought, text_of
from gateway.core.codec import Json

# LangGraph's server keeps no artifacts. It shows a finished task with this, and the answer at the end of the history.
_STOCK_SENTENCE = [{"text": "Task completed successfully"}]
_LONG_TEXT = 256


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
    produced: list[Json] = []
    for artifact in artifacts:
        for part in artifact["parts"]:
            if "metadata" not in part or not is_thought(part):
                produced.append(part)
    message = _status_message(task)
    if not produced and (message is None or all(map(is_thought, message["parts"]))):
        message = joined(since_caller(task))
    said = message["parts"] if message else []
    if task["status"]["state"] == "TASK_STATE_COMPLETED":
        text, data = _text_of_all(artifacts) or text_of(said), _last_data(said + produced)
    else:
        text, data = text_of(said) or _text_of_all(artifacts), _last_data(produced + said)
        if (question := _interrupt(artifacts)) not in text:
            text = f"{text}\n{question}" if text else question
    return text, data, artifacts + (_files_of(message) if message else [])


def last_message(task: Json) -> Json | None:
    """The agent's last message since the caller spoke."""
    return _status_message(task) or (said[-1] if (said := since_caller(task)) else None)


def _status_message(task: Json) -> Json | None:
    message: Json | None = task["status"].get("message")
    if message and message["parts"] == _STOCK_SENTENCE and not task.get("artifacts"):
        return next((said for said in reversed(since_caller(task)) if text_of(said["parts"])), message)
    return message


def _interrupt(artifacts: list[Json]) -> str:
    """A LangGraph graph's question, which is in an artifact and not in the status."""
    match artifacts:
        case [*_, {"name": "Interrupt", "parts": [*_, {"data": {"value": str(question)}}]}]:
            return question
    return ""


def _text_of_all(artifacts: list[Json]) -> str:
    texts = []
    for artifact in artifacts:
        if text := text_of(artifact["parts"]):
            texts.append(text)
    return "\n".join(texts)


def _last_data(parts: list[Json]) -> Any:
    for part in reversed(parts):
        if "data" in part:
            return part["data"]
    return None


def _files_of(message: Json) -> list[Json]:
    files = [part for part in message["parts"] if "raw" in part or "url" in part]
    return [{"artifactId": message.get("messageId") or "message", "parts": files}] if files else []


def since_caller(task: Json) -> list[Json]:
    """The history after the caller's last message."""
    if "history" not in task:
        return []
    return list(takewhile(lambda message: message.get("role") != "ROLE_USER", reversed(task["history"])))[::-1]


def add_message(messages: list[Json], message: Json) -> None:
    """Append, but of a row of growing snapshots keep only enough to recognise it, or its size would be quadratic."""
    messages.append(message)
    if len(messages) > 3 and len(_only_text(messages[-2])) > _LONG_TEXT:
        texts = [_only_text(earlier) for earlier in messages[-4:]]
        if texts[0] and texts[0] != texts[-1] and _growing(texts):
            del messages[-2]


def _only_text(message: Json) -> str:
    parts = message["parts"]
    plain = message["role"] == "ROLE_AGENT" and all("text" in part for part in parts)
    return "".join([part["text"] for part in parts]) if plain else ""


def _growing(texts: list[str]) -> bool:
    return all(later.startswith(earlier) for earlier, later in pairwise(texts))


def joined(messages: list[Json]) -> Json:
    """An answer that came as a row of messages, as one message."""
    if not messages:
        return {"parts": []}
    parts = [part for message in messages for part in message["parts"]]
    spoken = [message for message in messages if text_of(message["parts"])]
    if _ends_with_whole_text([text_of(message["parts"]) for message in spoken]):
        parts = [
            part
            for message in messages
            for part in message["parts"]
            if message is spoken[-1] or "text" not in part or is_thought(part)
        ]
    return {**messages[-1], "parts": parts}


def _ends_with_whole_text(texts: list[str]) -> bool:
    """Some agents repeat their chunks as one last message, and some send all the text so far every time."""
    if len(texts) < 3:  # two chunks may well be alike by chance
        return False
    return texts[-1] == text_of([{"text": text} for text in texts[:-1]]) or (texts[0] != texts[-1] and _growing(texts))
