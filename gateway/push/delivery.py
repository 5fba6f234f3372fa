"""Follows one task for one webhook, and posts each new state of it until the last has been taken."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from hashlib import sha256

from gateway.a2a.answer import answer_of
from gateway.a2a.changes import SETTLED, state_of
from gateway.a2a.events import TERMINAL, WAITING
from gateway.a2a.results import status
from gateway.core.caller import Caller
from gateway.core.codec import Json, dumps_ascii
from gateway.core.failure import AgentError, Failure, Reason, not_found, task_is_gone
from gateway.core.record import RunRecord
from gateway.runs.records import held_task, outcome_of
from gateway.runs.services import RunServices
from gateway.runs.tasks import Tasks
from gateway.store import StoreUnavailable

log = logging.getLogger("gateway")
GIVE_UP_SECONDS = 24 * 3600
AGENT_AWAY_SECONDS = 15 * 60
LONGEST_PAUSE = 60.0
Post = Callable[[Json, str, Json], Awaitable[str | None]]


class Delivery:
    """`job` is its note under `push/`: `caller`, `task`, `context`, `webhook` (that note's key), `instance`, `sent`."""

    def __init__(self, name: str, job: Json, services: RunServices, tasks: Tasks, post: Post) -> None:
        self.job = job
        self.webhook: Json | None = None
        """Held in memory only while the store could not take it."""
        self._name = name
        self._services = services
        self._store = services.store
        self._tasks = tasks
        self._post = post
        self._known: Json | None = None
        self._news = asyncio.Event()

    def tell(self, task: Json | None) -> None:
        """Look again now. `task` is how a run of it has just ended, if that is known."""
        self._known = task
        self._news.set()

    async def run(self) -> None:
        owed = None
        with suppress(StoreUnavailable):
            owed = await self._store.get(f"owed/{self._name}")
        changed, failing = time.monotonic(), None
        while True:
            with suppress(Failure, AgentError):  # the store or the agent is away, and will be asked again
                webhook = self.webhook or await self._store.get(self.job["webhook"])
                if webhook is None:
                    break
                task = owed or await self._current()
                if (digest := _digest(webhook, task)) != self.job.get("sent"):
                    if owed is None and state_of(task) in SETTLED:
                        # The agent may have forgotten the task by the time that the webhook is back.
                        await self._keep(f"owed/{self._name}", owed := task)
                    if problem := await self._post(webhook["config"], webhook["version"], task):
                        if failing is None:
                            log.warning("a webhook failed", extra={"task_id": task["id"], "cause": problem})
                        failing = failing or time.monotonic()
                        if time.monotonic() - failing > GIVE_UP_SECONDS:
                            log.error("a webhook was given up", extra={"task_id": task["id"], "cause": problem})
                            break
                        await asyncio.sleep(min(0.25 + (time.monotonic() - failing) / 2, LONGEST_PAUSE))
                        continue
                    changed, failing = time.monotonic(), None
                if state_of(task) in TERMINAL:
                    break
                if digest != self.job.get("sent"):
                    self.job["sent"] = digest
                    await self._keep(f"push/{self._name}", self.job)
                if owed:
                    owed = None
                    await self._store.delete(f"owed/{self._name}")
            # The longer a task has been still, the less often it is looked at.
            with suppress(TimeoutError):
                async with asyncio.timeout(min(0.1 + (time.monotonic() - changed) / 10, LONGEST_PAUSE)):
                    await self._news.wait()
            self._news.clear()
        with suppress(StoreUnavailable):
            await self._store.delete(f"push/{self._name}")
            await self._store.delete(f"owed/{self._name}")

    async def _keep(self, key: str, note: Json) -> None:
        with suppress(StoreUnavailable):
            await self._store.put(key, note)

    async def _current(self) -> Json:
        if task := self._known:
            self._known = None
            return task
        record, ids = None, {"taskId": self.job["task"], "contextId": self.job["context"]}
        try:
            record = await self._tasks.record(Caller(self.job["caller"], user=self.job.get("user")), ids["taskId"])
            if record.context_id != ids["contextId"]:
                record = None
                raise not_found("Task")
            if (live := self._services.active.by_id.get(record.id)) and live.whole:
                return live.snapshot().get("task") or held_task(record, None)
            return await self._tasks.show(record)
        except (Failure, AgentError) as error:
            # With no word from the agent, the gateway's own is the last that there will be.
            if record and record.state in TERMINAL and (task_is_gone(error) or _given_up(record)):
                return held_task(record, outcome_of(record))
            if not task_is_gone(error):
                raise
        lost = status("failed", [{"text": "The task has expired, or its agent no longer has it."}], ids)
        return {"id": ids["taskId"], "contextId": ids["contextId"], "status": lost}


def _given_up(record: RunRecord) -> bool:
    """An agent that is merely away may come back with the task done, and a last state cannot be taken back."""
    if not record.error:
        return False
    unknown = record.remote_task and record.error["code"] == Reason.OUTCOME_UNKNOWN
    return not unknown or time.time() - (record.ended or 0) > AGENT_AWAY_SECONDS


def _digest(webhook: Json, task: Json) -> str:
    """Changes when there is something new to post, or a new address to post it to."""
    status = task["status"]
    question = answer_of({"task": task})[:2] if state_of(task) in WAITING else None
    return sha256(
        dumps_ascii((webhook["config"]["url"], status["state"], status.get("message"), question))
    ).hexdigest()[:16]
