"""An SQLite connection on a thread of its own, so that the event loop never waits for a disk or a lock."""

import asyncio
import sqlite3
import threading
from collections.abc import Callable, Sequence
from queue import SimpleQueue
from typing import Any, TypeVar

from gateway.store import StoreUnavailable
from gateway.store.futures import settle

T = TypeVar("T")
Job = Callable[[sqlite3.Connection], Any]
Done = Callable[[Any], None]


class SqliteThread:
    def __init__(self, path: str) -> None:
        self._loop = asyncio.get_running_loop()
        self._db = sqlite3.connect(path, timeout=2, isolation_level=None, check_same_thread=False)
        self._jobs: SimpleQueue[tuple[Job, Done] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._work, name="sqlite", daemon=True)
        self._thread.start()

    def submit(self, job: Job, done: Done) -> None:
        """`done` is called on the event loop, with the job's value or with the exception to raise."""
        if self._thread.is_alive():
            self._jobs.put((job, done))
        else:
            done(StoreUnavailable("the store is closed"))

    def run(self, job: Callable[[sqlite3.Connection], T]) -> asyncio.Future[T]:
        future: asyncio.Future[T] = self._loop.create_future()
        self.submit(job, lambda outcome: settle(future, outcome))
        return future

    def rows(self, sql: str, values: Sequence[Any] = ()) -> asyncio.Future[list[Any]]:
        return self.run(lambda db: db.execute(sql, values).fetchall())

    async def close(self) -> None:
        self._jobs.put(None)
        await asyncio.to_thread(self._thread.join)

    def _work(self) -> None:
        while item := self._jobs.get():
            job, done = item
            try:
                outcome = job(self._db)
            except Exception as error:
                outcome = StoreUnavailable(str(error))
            self._loop.call_soon_threadsafe(done, outcome)
            del item, job, done, outcome  # or the last rows stay in memory for as long as the thread is idle
        self._db.close()
