"""Each task's webhooks, and the deliveries to them that this process has taken on."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from weakref import WeakValueDictionary

import aiohttp
from yarl import URL

from gateway.core.background import Background
from gateway.core.caller import Caller
from gateway.core.codec import Json
from gateway.core.failure import AgentError, Failure, Reason
from gateway.core.record import RunRecord
from gateway.core.result import Answer
from gateway.push.delivery import Delivery
from gateway.push.webhook import post, read_webhook
from gateway.runs.run import Run
from gateway.runs.services import RunServices
from gateway.runs.tasks import Tasks
from gateway.store import StoreUnavailable
from gateway.transport.guard import Guard

log = logging.getLogger("gateway")
MAX_WEBHOOKS = 10


class Pushes:
    def __init__(self, services: RunServices, tasks: Tasks, allow: Callable[[], Sequence[str]]) -> None:
        self._services = services
        self._store = services.store
        self._tasks = tasks
        self._allow = allow
        self._background = Background()
        self._running: dict[str, asyncio.Task[None]] = {}
        self._by_task: dict[str, set[Delivery]] = {}
        self._adding: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        services.observers.on_end.append(self._run_ended)
        self._background.spawn(self._adopt_orphans())

    async def close(self) -> None:
        """What has not been delivered stays in the store, for the next process."""
        await self._background.close()

    def check(self, config: Json, version: str) -> Json:
        return read_webhook(config, version, Guard(self._allow()))

    async def add(self, record: RunRecord, config: Json, version: str, inline: bool = False) -> Json:
        """Follow the record's task for a checked configuration. One that came with a send does without the store."""
        config = {**config, "taskId": record.task_id}
        name, key = _names(record, config["id"])
        job = {"caller": record.caller, "task": record.task_id, "context": record.context_id, "webhook": key}
        job["user"] = record.user
        delivery = self._delivery(name, job)
        try:
            async with self._adding.setdefault(_folder(record), asyncio.Lock()):
                others = await self._store.scan(_folder(record))
                if len(others) >= MAX_WEBHOOKS and name not in others:
                    full = f"A task has at most {MAX_WEBHOOKS} webhooks. Delete one first."
                    raise Failure(Reason.INVALID_PARAMS, full, ran=inline, metadata={"taskId": config["taskId"]})
                await self._store.put(key, {"config": config, "version": version})
            # A delivery that is under way, here or on a replica, reads the webhook afresh for each request.
            if not await self._store.put(f"push/{name}", delivery.job, only_new=True):
                self._rouse(record)
                return config
        except StoreUnavailable as error:
            if not inline:
                raise
            log.error("a webhook will not survive a restart", extra={"run_id": record.id, "cause": error.detail})
            delivery.webhook = {"config": config, "version": version}
        self._begin(name, delivery)
        return config

    async def add_inline(self, run: Run, config: Json, version: str) -> None:
        await self.add(run.record, config, version, inline=True)
        # A short run is over by now, and if the store is down then nothing but the run knows how it ended.
        if run.outcome is not None:
            self._run_ended(run)

    async def configs(self, record: RunRecord) -> list[Json]:
        return [note["config"] for note in (await self._store.scan(_folder(record))).values()]

    async def remove(self, record: RunRecord, config_id: str) -> None:
        await self._store.delete(_names(record, config_id)[1])
        self._rouse(record)

    def _rouse(self, record: RunRecord) -> None:
        for delivery in self._by_task.get(record.task_id or "", ()):
            delivery.tell(None)

    def _delivery(self, name: str, job: Json) -> Delivery:
        return Delivery(name, {**job, "instance": self._store.instance}, self._services, self._tasks, self._post)

    def _begin(self, name: str, delivery: Delivery) -> None:
        async def deliver() -> None:
            try:
                await delivery.run()
            finally:
                del self._running[name]
                deliveries.discard(delivery)
                if not deliveries:
                    del self._by_task[delivery.job["task"]]

        if name not in self._running:
            deliveries = self._by_task.setdefault(delivery.job["task"], set())
            deliveries.add(delivery)
            self._running[name] = self._background.spawn(deliver())

    def _run_ended(self, run: Run) -> None:
        record = run.record
        for delivery in self._by_task.get(record.task_id or "", ()):
            task, job = None, delivery.job
            if (job["caller"], job.get("user"), job["context"]) == (record.caller, record.user, record.context_id):
                with suppress(AgentError):
                    task = run.reply().get("task") if isinstance(run.outcome, Answer) and run.whole else None
            delivery.tell(task)

    async def _adopt_orphans(self) -> None:
        """Take over the deliveries of processes that have died."""
        store = self._store
        while True:
            with suppress(StoreUnavailable):
                jobs = {name: job for name, job in (await store.scan("push")).items() if name not in self._running}
                others = {job["instance"] for job in jobs.values()} - {store.instance}
                living = {instance for instance in others if await store.alive(instance)}
                for name, job in jobs.items():
                    lease = f"lease/{name}/{job['instance']}"
                    if job["instance"] in living or not await store.put(lease, {}, ttl=30, only_new=True):
                        continue
                    if await store.get(f"push/{name}"):  # it may have been finished since the scan
                        delivery = self._delivery(name, job)
                        await store.put(f"push/{name}", delivery.job)
                        self._begin(name, delivery)
            await asyncio.sleep(2)

    async def _post(self, config: Json, version: str, task: Json) -> str | None:
        # A connection of its own each time means that each is checked against the file as it is now.
        guard = Guard(self._allow())
        factory = None if guard.trusts(URL(config["url"]).raw_host or "") else guard.open_socket
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(socket_factory=factory)) as session:
            return await post(session, config, version, task)


def _folder(record: RunRecord) -> str:
    """A task id that an agent issues again does not inherit the old task's webhooks."""
    return f"webhook/{Caller(record.caller, user=record.user).scoped(record.task_id or '', record.context_id or '')}"


def _names(record: RunRecord, config_id: str) -> tuple[str, str]:
    """The name of a webhook's delivery, and the key of its note."""
    name = Caller(record.caller, user=record.user).scoped(_folder(record), config_id)
    return name, f"{_folder(record)}/{name}"
