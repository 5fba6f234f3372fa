"""Looks after the remote tasks that nobody drives, whether or not their callers ask."""

import asyncio
from contextlib import suppress
from dataclasses import replace

from gateway.core.directory import Directory
from gateway.runs.records import UNCONFIRMED
from gateway.runs.recovery import Recovery, is_final
from gateway.store import RunQuery, Store, StoreUnavailable

SWEEP_INTERVAL = 10.0
_AT_ONCE = 100


async def keep_sweeping(directory: Directory, store: Store, recovery: Recovery) -> None:
    await directory.settled()
    while True:
        with suppress(StoreUnavailable):
            await _sweep_working(store, recovery)
            await _sweep_unconfirmed(store, recovery)
        await asyncio.sleep(SWEEP_INTERVAL)


async def _sweep_working(store: Store, recovery: Recovery) -> None:
    query: RunQuery | None = RunQuery(state="working", limit=_AT_ONCE)
    while query:
        page = await store.runs(query)
        driving = {run.instance for run in page.runs} - {"", store.instance}
        living = {instance for instance in driving if await store.alive(instance)}
        orphans = [run for run in page.runs if run.remote_task and run.instance not in living]
        await asyncio.gather(*[recovery.refresh(run) for run in orphans], return_exceptions=True)
        query = replace(query, cursor=page.cursor) if page.cursor else None


async def _sweep_unconfirmed(store: Store, recovery: Recovery) -> None:
    async def confirm(run_id: str) -> None:
        record = await store.run(run_id)
        if record is None or is_final(record := await recovery.refresh(record)) or not record.ended:
            await store.delete(f"{UNCONFIRMED}/{run_id}")

    run_ids = list(await store.scan(UNCONFIRMED))
    for start in range(0, len(run_ids), _AT_ONCE):
        await asyncio.gather(*map(confirm, run_ids[start : start + _AT_ONCE]), return_exceptions=True)
