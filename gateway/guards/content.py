"""Every text in a request or an answer, read out in order and put back. No I/O.

The content is A2A 1.0: a send's params, or `{"task": ...}`, `{"message": ...}` or `{"error": ...}`.
"""

import base64
import time
from collections.abc import Callable, Iterator, Sequence
from itertools import count, groupby
from typing import Any, Final

from gateway.a2a.answer import answer_of, joined, since_caller
from gateway.a2a.parts import is_thought
from gateway.core.codec import Json

ALONE: Final = 0
"""The passage of a text that is no chunk of a longer one."""
LITERAL: Final = -1
"""The passage of a key or a number, which patterns read and other guards do not."""
Visit = Callable[[str, int], str]

_AT_A_STRETCH: Final = 4096
"""So many texts are read in a thread, which then lets the event loop run. Compiled code never does that by itself."""
_MESSAGE_IDS: Final = ("messageId", "taskId", "contextId", "referenceTaskIds", "role")
_SHAPES: Final[dict[str, tuple[tuple[str, ...], tuple[str, ...]]]] = {
    "send": ((), ("message",)),
    "reply": ((), ("task", "error")),
    "task": (("id", "contextId"), ("status", "history", "artifacts")),
    "status": (("state", "timestamp"), ("message",)),
    "message": (_MESSAGE_IDS, ("parts",)),
    "history": (_MESSAGE_IDS, ("parts",)),
    "artifacts": (("artifactId",), ("parts",)),
    "error": (("code",), ()),
}
"""For each A2A object, the fields that are not read and those that hold other objects. Any other field is data."""
_FIELDS: Final = frozenset({"message", "metadata", "configuration", "name", "description", "extensions", "data"})


def texts_in(content: Json) -> tuple[list[str], list[int]]:
    """The texts and, for each, its passage: chunks that read as one text have the same positive number."""
    texts: list[str] = []
    passages: list[int] = []

    def collect(text: str, passage: int) -> str:
        texts.append(text)
        passages.append(passage)
        if not len(texts) % _AT_A_STRETCH:
            time.sleep(0)
        return text

    _structure(content, _shape_of(content), collect, count(1))
    return texts, passages


def with_texts(content: Json, texts: Sequence[str]) -> Json:
    """A copy with these in place of what `texts_in` gave."""
    remaining = enumerate(texts, 1)

    def replace(text: str, passage: int) -> str:
        number, replacement = next(remaining)
        if not number % _AT_A_STRETCH:
            time.sleep(0)
        return replacement

    changed: Json = _structure(content, _shape_of(content), replace, count(1))
    return changed


def without_progress(reply: Json) -> Json:
    """A task whose history has one message for each row of the agent's, and no progress toward its present answer.

    Chunks of one text can lie in several messages there, where no guard would see them together.
    """
    task = reply.get("task")
    if not task or not any(message["role"] != "ROLE_USER" for message in task.get("history", ())):
        return reply
    latest = since_caller(task)
    history: list[Json] = []
    for from_user, row in groupby(task["history"][: len(task["history"]) - len(latest)], _is_users):
        messages = list(row)
        history += messages if from_user else [joined(messages)]
    answer = answer_of(reply)
    for kept in ([], latest[-1:]):
        if answer_of(shorter := {**reply, "task": {**task, "history": history + kept}}) == answer:
            return shorter
    return {**reply, "task": {**task, "history": [*history, joined(latest)]}}


def _is_users(message: Json) -> bool:
    return bool(message["role"] == "ROLE_USER")


def _shape_of(content: Json) -> str:
    return "send" if "message" in content else "reply"


def _structure(value: Any, shape: str, visit: Visit, numbers: Iterator[int], passage: int = ALONE) -> Any:
    if not isinstance(value, dict):
        if isinstance(value, list):
            return [_structure(item, shape, visit, numbers, passage) for item in value]
        return _data(value, visit)
    copy: Json = {}
    ids, children = _SHAPES[shape]
    for key, item in value.items():
        if key in ids:
            copy[key] = item
        elif key not in children:
            copy[key if key in _FIELDS else visit(key, LITERAL)] = _data(item, visit)
        elif key == "parts":
            spoken, thought = passage or next(numbers), next(numbers)
            copy[key] = [_part(part, visit, thought if is_thought(part) else spoken) for part in item]
        else:
            # Some agents give each chunk an artifact of its own.
            copy[key] = _structure(item, key, visit, numbers, next(numbers) if key == "artifacts" else ALONE)
    return copy


def _part(part: Json, visit: Visit, passage: int) -> Json:
    copy: Json = {}
    for key, item in part.items():
        if key == "text" and isinstance(item, str):
            copy[key] = visit(item, passage)
        elif key == "raw" and isinstance(item, str):
            copy[key] = _file(item, visit)
        else:
            copy[key if key in ("url", "data", "filename", "mediaType", "metadata") else visit(key, LITERAL)] = _data(
                item, visit
            )
    return copy


def _file(raw: str, visit: Visit) -> str:
    """Only a file that is UTF-8 text is read."""
    try:
        text = base64.b64decode(raw.replace("-", "+").replace("_", "/") + "==").decode()
    except ValueError:
        return raw
    changed = visit(text, ALONE)
    return raw if changed == text else base64.b64encode(changed.encode(errors="replace")).decode()


def _data(value: Any, visit: Visit) -> Any:
    if isinstance(value, str):
        return visit(value, ALONE)
    if isinstance(value, dict):
        copy: Json = {}
        for key, item in value.items():
            name = visit(key, LITERAL)
            # Two keys may be redacted alike, and neither's value is to be lost.
            copy[name if name not in copy else f"{name} {len(copy)}"] = _data(item, visit)
        return copy
    if isinstance(value, list | tuple):
        return [_data(item, visit) for item in value]
    if value is None or isinstance(value, bool):
        return value
    written = str(value)
    changed = visit(written, LITERAL)
    return value if changed == written else changed
