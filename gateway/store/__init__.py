"""Where the gateway keeps who owns which run, task and context, and which replica of which agent has it."""

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from gateway.core.codec import Json
from gateway.core.failure import Failure, Reason
from gateway.core.record import RunRecord


class StoreUnavailable(Failure):
    def __init__(self, detail: str) -> None:
        message = "The gateway cannot reach its store, so it cannot do this safely. Try again shortly."
        super().__init__(Reason.STORE_UNAVAILABLE, message, detail=detail)


class TaskIdTaken(Exception):
    """Another holder's task already has this id."""


@dataclass(frozen=True, slots=True)
class RunQuery:
    """Each field that is not None narrows the listing."""

    caller: str | None = None
    skill: str | None = None
    agent: str | None = None
    state: str | None = None
    correlation_id: str | None = None
    context_id: str | None = None
    updated_after: float | None = None
    tasks: bool = False
    """Lists only the run that now holds each task, and counts them."""
    limit: int = 50
    cursor: str | None = None


class Page(NamedTuple):
    runs: list[RunRecord]
    cursor: str | None
    total: int | None


class Store(Protocol):
    """Everything in a store expires. Any method may raise StoreUnavailable.

    Beside runs it holds notes: small JSON objects under a key, for cards, idempotency keys, checkpoints and the like.
    """

    instance: str
    """This process's name among those that share the store."""

    async def open(self) -> None: ...

    async def close(self) -> None:
        """Finish pending writes, then let go."""

    async def save(self, run: RunRecord, claim: bool = False) -> None:
        """Write the run as it is at the moment of the call. Writes of one run land in order.

        With `claim`, it also takes its `task_id`, and the pair of its `context_key` and `holder`, from any run that
        had them. If a different run with a different holder has the task id, nothing is written and TaskIdTaken is
        raised. Without `claim`, who has what stays as it is.

        After StoreUnavailable the write may still land, though never over a later one.
        """

    async def run(self, run_id: str) -> RunRecord | None: ...

    async def task(self, task_id: str) -> RunRecord | None:
        """The run that last claimed this task id."""

    async def contexts(self, *keys: str) -> list[RunRecord]:
        """For each key and holder, the run that last claimed them, without `kept`."""

    async def runs(self, query: RunQuery) -> Page:
        """Newest first, without `kept`. A cursor that this store did not issue raises ValueError.

        A run that is written again may move to the front.
        """

    async def put(self, key: str, note: Json, *, ttl: float | None = None, only_new: bool = False) -> bool:
        """Keep a note for `ttl` seconds, by default the retention period. False if `only_new` found one there."""

    async def get(self, key: str) -> Json | None: ...

    async def delete(self, key: str) -> None: ...

    async def scan(self, folder: str) -> dict[str, Json]:
        """The notes whose keys are `folder`, a slash and a name with no slash in it, by that name."""

    async def publish(self, channel: str, message: Json) -> None:
        """Tell those who are subscribed now."""

    def subscribe(self, channel: str) -> AbstractAsyncContextManager[AsyncIterator[Json]]:
        """Every message from entering on. If any is missed, iterating raises a Failure."""

    async def alive(self, instance: str) -> bool:
        """False only when that process has certainly stopped, which can take some seconds to establish."""

    async def spend(self, caller: str, rate: str, calls: int) -> float | None:
        """Count calls against a rate such as "50/second". If they exceed it, return the seconds to wait."""


def is_redis(location: str) -> bool:
    return location.startswith(("redis://", "rediss://", "unix://"))


def create_store(location: str, retention: float) -> Store:
    if is_redis(location):
        from gateway.store.redis import RedisStore

        return RedisStore(location, retention)
    from gateway.store.sqlite import SqliteStore

    return SqliteStore(location, retention)
