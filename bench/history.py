"""Fills a store with finished runs, through the interface that the gateway itself uses."""

import asyncio
import os
import time
from pathlib import Path

from gateway.core.record import RunRecord
from gateway.store import create_store

OLDEST = "oldest"
AT_ONCE = 1000


async def fill(path: Path, caller: str, count: int) -> None:
    """Each run holds a task and a context. The first has the correlation id `OLDEST`."""
    store = create_store(str(path), retention=3600)
    await store.open()

    def finished(number: int) -> RunRecord:
        now = time.time()
        trace, task, context = (os.urandom(16).hex() for _ in range(3))
        return RunRecord(
            id=os.urandom(16).hex(),
            caller=caller,
            instance=store.instance,
            skill="plain",
            correlation_id=trace if number else OLDEST,
            trace_id=trace,
            started=now,
            ended=now,
            state="completed",
            agent="plain",
            rule="skill",
            attempts=1,
            holder="plain",
            task_id=task,
            remote_task=task,
            context_id=context,
            remote_context=context,
            context_key=context,
        )

    try:
        for first in range(0, count, AT_ONCE):
            numbers = range(first, min(first + AT_ONCE, count))
            await asyncio.gather(*(store.save(finished(number), claim=True) for number in numbers))
    finally:
        await store.close()
