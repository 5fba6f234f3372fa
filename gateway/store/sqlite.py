"""The default store: one SQLite file."""

import asyncio
import fcntl
import logging
import os
import sqlite3
import time
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, ExitStack, suppress
from functools import cached_property, partial
from glob import escape
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gateway.core.background import Background
from gateway.core.codec import Json, dumps, loads_own
from gateway.core.record import RunRecord
from gateway.store import Page, RunQuery, StoreUnavailable, TaskIdTaken
from gateway.store.channels import Channels
from gateway.store.futures import settle
from gateway.store.records import pack, position, unpack
from gateway.store.sqlite_schema import migrate
from gateway.store.sqlite_thread import SqliteThread

if TYPE_CHECKING:
    from gateway.store.rates import Rates

log = logging.getLogger("gateway")
Row = tuple[Any, ...]
_GROUP = 64
_BUSY = 10
_GATHER_SECONDS = 0.004
_SWEEP = 500
_SAVE = """INSERT INTO runs VALUES {} ON CONFLICT (id) DO UPDATE SET
    skill = excluded.skill, state = excluded.state, updated = excluded.updated, facts = excluded.facts,
    kept = excluded.kept, holder = coalesce(excluded.holder, holder), task = coalesce(excluded.task, task),
    context = coalesce(excluded.context, context)"""
_SAVES = [_SAVE.format(",".join(["(?,?,?,?,?,?,?,?,?,?,?)"] * count)) for count in range(_GROUP + 1)]


class SqliteStore:
    def __init__(self, path: str, retention: float) -> None:
        self.instance = os.urandom(8).hex()
        self._path = Path(path)
        self._retention = retention
        self._channels = Channels()
        self._background = Background()
        self._presence = ExitStack()
        self._threads: list[SqliteThread] = []
        self._pending: list[tuple[Row, asyncio.Future[None]]] = []
        self._writing = False

    async def open(self) -> None:
        self._loop = asyncio.get_running_loop()
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            # Closing any descriptor of a file drops this process's locks on it, so an existing file is not touched.
            with suppress(FileExistsError):
                self._path.touch(mode=0o600, exist_ok=False)
            # A slow listing must not hold up the look-ups that calls wait for, nor either of them a write.
            self._threads = [SqliteThread(str(self._path)) for _ in range(3)]
            self._writer, self._reader, self._lister = self._threads
            await self._writer.run(_prepare)
            self._announce()
        except (OSError, sqlite3.Error, StoreUnavailable) as error:
            await self.close()
            cause = error.detail if isinstance(error, StoreUnavailable) else getattr(error, "strerror", error)
            raise OSError(f"Cannot use the store {self._path}: {cause}. Set `store` under [gateway].") from None
        self._background.spawn(self._expire())
        self._background.spawn(self._checkpoint())

    async def close(self) -> None:
        await self._background.close()
        while self._writing:
            await asyncio.sleep(_GATHER_SECONDS)
        for thread in self._threads:
            await thread.close()
        self._presence.close()

    async def save(self, run: RunRecord, claim: bool = False) -> None:
        row = (
            *(run.id, run.caller, run.skill, run.state, run.correlation_id, time.time()),
            *((run.holder or "", run.task_id, run.context_key) if claim else (None, None, None)),
            *pack(run),
        )
        saved = self._loop.create_future()
        self._pending.append((row, saved))
        if not self._writing:
            self._writing = True
            self._loop.call_soon(self._write_group)
        await saved

    def _write_group(self) -> None:
        """Whatever gathered during the last commit goes into the next one."""
        group, self._pending = self._pending[:_GROUP], self._pending[_GROUP:]
        self._writing = bool(group)
        if not group:
            return
        rows, waiters = zip(*group, strict=True)
        self._writer.submit(partial(_insert, rows), partial(self._group_written, waiters))

    def _group_written(self, waiters: tuple[asyncio.Future[None], ...], outcomes: Any) -> None:
        for index, waiter in enumerate(waiters):
            settle(waiter, outcomes[index] if isinstance(outcomes, list) else outcomes)
        if len(waiters) >= _BUSY and len(self._pending) < _GROUP:
            # Many calls are ending together, so a moment's wait saves commits. A few are never kept waiting.
            self._loop.call_later(_GATHER_SECONDS, self._write_group)
        else:
            self._write_group()

    async def run(self, run_id: str) -> RunRecord | None:
        return await self._one("id", run_id)

    async def task(self, task_id: str) -> RunRecord | None:
        return await self._one("task", task_id)

    async def _one(self, column: str, value: str) -> RunRecord | None:
        sql = f"SELECT facts, kept FROM runs WHERE {column} = ? AND updated > ?"
        rows = await self._reader.rows(sql, (value, self._cutoff))
        return unpack(*rows[0]) if rows else None

    async def contexts(self, *keys: str) -> list[RunRecord]:
        sql = f"SELECT facts FROM runs WHERE context IN ({','.join('?' * len(keys))}) AND updated > ?"
        return [unpack(facts) for (facts,) in await self._reader.rows(sql, (*keys, self._cutoff))]

    async def runs(self, query: RunQuery) -> Page:
        # A leading `+` keeps SQLite from choosing the caller's index when a narrower one applies.
        narrow = query.skill or query.correlation_id or query.state not in (None, "completed")
        terms = {
            "+caller = ?" if narrow else "caller = ?": query.caller,
            "+skill = ?" if query.correlation_id else "skill = ?": query.skill,
            "state = ?" if query.state == "completed" else "state = ? AND state <> 'completed'": query.state,
            "correlation = ?": query.correlation_id,
            "json_extract(CAST(facts AS TEXT), '$.context_id') = ?": query.context_id,
            "json_extract(CAST(facts AS TEXT), '$.agent') = ?": query.agent,
            "updated > ?": max(query.updated_after or 0, self._cutoff),
        }
        where = " AND ".join(term for term, value in terms.items() if value is not None)
        values = [value for value in terms.values() if value is not None]
        total, before = None, position(query.cursor)
        if query.tasks:
            where += " AND +task IS NOT NULL"
            [(total,)] = await self._lister.rows(f"SELECT count(*) FROM runs WHERE {where}", values)
        rows = await self._lister.rows(
            f"SELECT rowid, facts FROM runs WHERE {where} AND rowid < ? ORDER BY rowid DESC LIMIT ?",
            (*values, before, query.limit + 1),
        )
        cursor = str(rows[-2][0]) if len(rows) > query.limit else None
        return Page([unpack(facts) for _, facts in rows[: query.limit]], cursor, total)

    async def put(self, key: str, note: Json, *, ttl: float | None = None, only_new: bool = False) -> bool:
        now = time.time()
        sql = """INSERT INTO notes VALUES (?, ?, ?) ON CONFLICT (key)
            DO UPDATE SET expires = excluded.expires, note = excluded.note WHERE ? OR expires <= ?"""
        values = (key, now + (ttl or self._retention), dumps(note), not only_new, now)
        return await self._writer.run(lambda db: db.execute(sql, values).rowcount == 1)

    async def get(self, key: str) -> Json | None:
        rows = await self._reader.rows("SELECT note FROM notes WHERE key = ? AND expires > ?", (key, time.time()))
        return loads_own(rows[0][0]) if rows else None

    async def delete(self, key: str) -> None:
        await self._writer.rows("DELETE FROM notes WHERE key = ?", (key,))

    async def scan(self, folder: str) -> dict[str, Json]:
        # "0" is the character after the slash.
        sql = "SELECT key, note FROM notes WHERE key >= ? AND key < ? AND +expires > ?"
        rows = await self._reader.rows(sql, (f"{folder}/", f"{folder}0", time.time()))
        return {name: loads_own(note) for key, note in rows if "/" not in (name := key[len(folder) + 1 :])}

    async def publish(self, channel: str, message: Json) -> None:
        self._channels.publish(channel, message)

    def subscribe(self, channel: str) -> AbstractAsyncContextManager[AsyncIterator[Json]]:
        return self._channels.subscribe(channel)

    async def spend(self, caller: str, rate: str, calls: int) -> float | None:
        return await self._rates.spend(caller, rate, calls)

    @cached_property
    def _rates(self) -> "Rates":
        from limits.aio.storage import MemoryStorage

        from gateway.store.rates import Rates

        return Rates(MemoryStorage())

    async def alive(self, instance: str) -> bool:
        return instance == self.instance or _locked(self._lock_file(instance))

    def _announce(self) -> None:
        """Hold a lock for as long as this process lives: the kernel lets go of it even after `kill -9`."""
        for other in self._path.parent.glob(f"{escape(self._path.name)}.*.lock"):
            with suppress(FileNotFoundError):
                # A file that has only just been created may not have been locked yet.
                if other.stat().st_mtime < time.time() - 1 and not _locked(other):
                    other.unlink()
        own = self._lock_file(self.instance)
        own.touch(mode=0o600)
        fcntl.flock(self._presence.enter_context(own.open()), fcntl.LOCK_EX)
        self._presence.callback(own.unlink, missing_ok=True)

    def _lock_file(self, instance: str) -> Path:
        return self._path.with_name(f"{self._path.name}.{instance}.lock")

    @property
    def _cutoff(self) -> float:
        return time.time() - self._retention

    async def _checkpoint(self) -> None:
        """Copy the log into the file on another thread than the writer's, so that calls do not wait for the disk."""
        while True:
            await asyncio.sleep(1)
            with suppress(StoreUnavailable):
                [(_, pages, _)] = await self._lister.rows("PRAGMA wal_checkpoint(PASSIVE)")
                if pages > 8000:
                    # The log starts over only once nothing is left in it, which under load takes a pause in writing.
                    await self._writer.rows("PRAGMA wal_checkpoint(PASSIVE)")

    async def _expire(self) -> None:
        while True:
            try:
                # Small bites leave room for calls' writes in between.
                while await self._writer.run(partial(_sweep, self._cutoff)):
                    await asyncio.sleep(0.01)
            except StoreUnavailable as error:
                log.warning("expired records were not removed", extra={"cause": error.detail})
            await asyncio.sleep(min(self._retention, 60))


def _prepare(db: sqlite3.Connection) -> None:
    migrate(db)
    db.execute("PRAGMA journal_mode = WAL")
    db.execute("PRAGMA synchronous = NORMAL")
    db.execute("PRAGMA temp_store = MEMORY")
    db.execute("PRAGMA wal_autocheckpoint = 32000")  # only for when `_checkpoint` falls behind


def _insert(rows: tuple[Row, ...], db: sqlite3.Connection) -> list[Exception | None] | None:
    """One statement for the whole group, since each further one would have to win the interpreter lock back."""
    try:
        db.execute(_SAVES[len(rows)], tuple(chain.from_iterable(rows)))
    except (sqlite3.IntegrityError, UnicodeError) as error:
        if len(rows) == 1:
            return [TaskIdTaken() if isinstance(error, sqlite3.IntegrityError) else StoreUnavailable("unstorable id")]
        return [(_insert((row,), db) or [None])[0] for row in rows]
    return None


def _sweep(cutoff: float, db: sqlite3.Connection) -> bool:
    """Remove some of what has expired, and say whether there may be more. Rows are in order of age, nearly."""
    runs = "DELETE FROM runs WHERE rowid IN (SELECT rowid FROM runs ORDER BY rowid LIMIT ?) AND updated <= ?"
    notes = "DELETE FROM notes WHERE rowid IN (SELECT rowid FROM notes WHERE expires <= ? LIMIT ?)"
    return bool(db.execute(runs, (_SWEEP, cutoff)).rowcount + db.execute(notes, (time.time(), _SWEEP)).rowcount)


def _locked(path: Path) -> bool:
    try:
        with path.open() as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False
