"""Looks after the remote tasks of processes that have died, whether or not their callers ask."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import replace

from gateway.core.record import RunRecord
from gateway.dispatch.recovery import AWAY, Recovery
from gateway.dispatch.routing import Directory
from gateway.store import RunQuery, Store, StoreUnavailable

SWEEP_SECONDS = 10.0
_AT_ONCE = 100


async def keep_sweeping(directory: Directory, store: Store, recovery: Recovery) -> None:
    await directory.settled()
    while True:
        with suppress(StoreUnavailable):
            async for runs in _orphans(store):
                await asyncio.gather(*map(recovery.refresh, runs), return_exceptions=True)
        await asyncio.sleep(SWEEP_SECONDS)


async def _orphans(store: Store) -> AsyncIterator[list[RunRecord]]:
    query: RunQuery | None = RunQuery(state="working", limit=_AT_ONCE)
    while query:
        page = await store.runs(query)
        others = {run.instance for run in page.runs} - {store.instance}
        dead = {instance for instance in others if not await store.alive(instance)}
        yield [run for run in page.runs if run.remote_task and run.instance in dead]
        query = replace(query, cursor=page.cursor) if page.cursor else None
    given_up = list(await store.scan(AWAY))
    for start in range(0, len(given_up), _AT_ONCE):
        yield [run for run_id in given_up[start : start + _AT_ONCE] if (run := await store.run(run_id))]
