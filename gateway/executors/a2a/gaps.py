"""Whether a task that was fetched makes up for the part of its stream that was missed."""

from gateway.a2a.changes import state_of
from gateway.a2a.events import WAITING
from gateway.core.codec import Json


def fills_gap(task: Json, unfinished: set[str], unreadable: bool) -> bool:
    """Some agents keep no artifacts, and show a finished task with a stock sentence in place of its answer.

    `unfinished` are the artifacts whose last chunk never came. `unreadable` says that an event came and could not be
    read, so that there is known to be content to make up for.
    """
    state = state_of(task)
    if state != "completed" and state not in WAITING:
        return True
    kept = {artifact.get("artifactId", "") for artifact in task.get("artifacts", ()) if artifact["parts"]}
    if not unfinished <= kept:
        return False
    return not unreadable or bool(kept) or (state in WAITING and "message" in task["status"])
