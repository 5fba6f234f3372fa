"""The store that replicas share: Redis or Valkey."""

import asyncio
import logging
import math
import os
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from redis.asyncio.connection import AbstractConnection

from gateway.core.background import Background
from gateway.core.codec import Json, dumps, loads_own
from gateway.core.record import RunRecord
from gateway.store import Page, RunQuery, StoreUnavailable, TaskIdTaken
from gateway.store import redis_scripts as scripts
from gateway.store.channels import Channels
from gateway.store.records import LAST, pack, position, unpack
from gateway.store.redis_arrears import Arrears
from gateway.store.redis_link import Address, Link, Unusable
from gateway.store.redis_presence import Presence
from gateway.store.redis_scripts import FORMAT, MARK, quote, row

log = logging.getLogger("gateway")


class RedisStore:
    def __init__(self, location: str, retention: float) -> None:
        self.instance = os.urandom(8).hex()
        try:
            address = Address(location)
        except Unusable as error:
            raise _refusal(error) from None
        self._retention_ms = _milliseconds(retention)
        # Unlike keys, channels are common to all of a server's databases.
        self._prefix = f"a2a:{address.database}:"
        self._channels = Channels()
        self._background = Background()
        self._link = Link(address, _prepare, lost=lambda: self._presence.interrupted())
        self._listening = Link(address, self._show_presence, self._hear, self._channels.interrupt)
        self._presence: Presence = Presence(self._link, self.instance, self._prefix, retention)
        self._arrears = Arrears(self._link)

    async def open(self) -> None:
        for outcome in await asyncio.gather(self._link.open(), self._listening.open(), return_exceptions=True):
            if outcome:
                await self._disconnect()
                raise _refusal(outcome) from None
        await self._presence.beat()
        await self._check_settings()
        self._background.spawn(self._presence.keep_beating())
        self._background.spawn(self._arrears.keep_paying())

    async def close(self) -> None:
        await self._background.close()
        await self._arrears.pay()
        await self._presence.leave()
        await self._disconnect()

    async def save(self, run: RunRecord, claim: bool = False) -> None:
        facts, kept = pack(run)
        command = (
            *scripts.SAVE.call,
            row(run.id, run.holder or "", run.task_id, run.context_key) if claim else row(run.id, None, None, None),
            row(run.caller, run.skill, run.agent, run.state, run.correlation_id, run.context_id),
            *(self._retention_ms, time.time_ns() // 1000, facts, kept or b""),
        )
        about = (run.id, run.task_id, run.context_key)

        def owe() -> None:
            self._arrears.add((run.id, claim), (*command, "late"), run.started, about)

        try:
            saved = await asyncio.shield(reply := self._link.send(*command))
        except StoreUnavailable:
            owe()
            raise
        except asyncio.CancelledError:
            reply.add_done_callback(lambda _: owe() if reply.exception() else None)
            raise
        if not saved:
            raise TaskIdTaken

    async def run(self, run_id: str) -> RunRecord | None:
        self._arrears.check(run_id)
        facts, kept = await self._link.send("HMGET", f"a2a:run:{quote(run_id)}", "facts", "kept")
        return unpack(facts, kept) if facts else None

    async def task(self, task_id: str) -> RunRecord | None:
        self._arrears.check(task_id)
        facts, kept = await self._link.send(*scripts.TASK.call, quote(task_id))
        return unpack(facts, kept) if facts else None

    async def contexts(self, *keys: str) -> list[RunRecord]:
        self._arrears.check(*keys)
        return [unpack(facts) for facts in await self._link.send(*scripts.CONTEXTS.call, *map(quote, set(keys)))]

    async def runs(self, query: RunQuery) -> Page:
        cursor = position(query.cursor)
        script = scripts.MERGE if query.correlation_id is None and query.context_id is None else scripts.WALK
        narrowed = (query.caller, query.skill, query.agent, query.state, query.correlation_id, query.context_id)
        filters = row(*narrowed, "tasks" if query.tasks else None)
        oldest = int(min(max(query.updated_after or 0, 0) * 1e6, LAST))
        found: list[tuple[bytes, bytes | None]] = []
        # The count is of every page, so it starts from the top.
        total, rest = 0, LAST if query.tasks else cursor
        while rest and (query.tasks or len(found) <= query.limit):
            wanted = query.limit + 1 - len(found)
            count, rest, page = await self._link.send(
                *script.call, filters, self._retention_ms, oldest, cursor, wanted, rest
            )
            total += count
            found += zip(page[::2], page[1::2], strict=True)
        following = found[-2][0].decode() if len(found) > query.limit else None
        runs = [unpack(facts) for _, facts in found[: query.limit] if facts]
        return Page(runs, following, total if query.tasks else None)

    async def put(self, key: str, note: Json, *, ttl: float | None = None, only_new: bool = False) -> bool:
        place, mark = row(*_place(key)), os.urandom(MARK)
        command = (*scripts.PUT.call, place, mark + dumps(note), _milliseconds(ttl) if ttl else self._retention_ms)
        if not only_new:
            return bool(await self._link.send(*command))
        reply = self._link.send(*command, "new")
        try:
            return bool(await reply)
        except StoreUnavailable:
            # If the write landed after all, it holds the key for a caller who was told that it failed.
            self._arrears.add(mark, (*scripts.DELETE.call, place, mark))
            raise

    async def get(self, key: str) -> Json | None:
        folder, name = _place(key)
        note = await self._link.send("GET", f"a2a:note:{quote(folder)}{quote(name)}")
        return loads_own(note[MARK:]) if note else None

    async def delete(self, key: str) -> None:
        await self._link.send(*scripts.DELETE.call, row(*_place(key)))

    async def scan(self, folder: str) -> dict[str, Json]:
        notes: dict[str, Json] = loads_own(await self._link.send(*scripts.SCAN.call, quote(folder)))
        return notes

    async def publish(self, channel: str, message: Json) -> None:
        await self._link.send("PUBLISH", self._prefix + quote(channel), dumps(message))

    @asynccontextmanager
    async def subscribe(self, channel: str) -> AsyncIterator[AsyncIterator[Json]]:
        name = self._prefix + quote(channel)
        try:
            async with self._channels.subscribe(name) as messages:
                await self._listening.send("SUBSCRIBE", name)
                yield messages
        finally:
            if name not in self._channels:
                self._listening.tell("UNSUBSCRIBE", name)

    async def alive(self, instance: str) -> bool:
        return await self._presence.alive(instance)

    async def spend(self, caller: str, rate: str, calls: int) -> float | None:
        from gateway.store.rates import parse_rate

        limit = parse_rate(rate)
        window = limit.get_expiry()
        wait = await self._link.send(
            *scripts.SPEND.call, f"{quote(caller)}{limit.amount}/{window}", limit.amount, window, calls
        )
        return None if wait is None else wait / 1e6

    async def _show_presence(self, connection: AbstractConnection) -> None:
        await connection.send_command("SUBSCRIBE", self._presence.channel(self.instance))
        await connection.read_response()

    def _hear(self, channel: bytes, message: bytes) -> None:
        self._channels.publish(channel.decode(), loads_own(message))

    async def _check_settings(self) -> None:
        with suppress(StoreUnavailable):
            info = (await self._link.send("INFO")).split()
            if b"maxmemory_policy:noeviction" not in info and b"maxmemory:0" not in info:
                log.warning("Redis may evict idempotency keys and owners of tasks: set maxmemory-policy to noeviction")
            if b"aof_enabled:0" in info:
                log.warning("a restart of Redis will lose idempotency keys and owners of tasks: set appendonly to yes")

    async def _disconnect(self) -> None:
        await self._link.close()
        await self._listening.close()


async def _prepare(connection: AbstractConnection) -> None:
    commands = [("GET", "a2a:format"), *(("SCRIPT", "LOAD", script.source) for script in scripts.ALL)]
    await connection.send_packed_command(connection.pack_commands(commands))
    found, *_ = [await connection.read_response() for _ in commands]
    if found not in (None, b"%d" % FORMAT):
        if found.isdigit():
            raise Unusable(f"it has format {int(found)}, from a newer release; upgrade a2a-gateway")
        raise Unusable("it holds another program's keys")


def _refusal(cause: BaseException) -> OSError:
    return OSError(f"Cannot use the Redis store: {cause}. Check `store` under [gateway].")


def _place(key: str) -> tuple[str | None, str]:
    folder, slash, name = key.rpartition("/")
    return folder if slash else None, name


def _milliseconds(seconds: float) -> int:
    return max(math.ceil(seconds * 1000), 1)
