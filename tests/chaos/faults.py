"""Ends a process, brings it back, and notes when."""

import asyncio
import random
import signal
import time
from contextlib import closing
from functools import partial

from tests.bench.lab import Process, until
from tests.chaos.verdict import DRAIN, REDIS_DOWN, Fault


class Saboteur:
    def __init__(self, seed: int) -> None:
        self.random = random.Random(seed)
        self.faults: list[Fault] = []

    async def strike(self, kind: str, name: str, victim: Process) -> int:
        """Gives the victim's exit code."""
        start = time.monotonic()
        code = await victim.stop(signal.SIGTERM if kind == DRAIN else signal.SIGKILL)
        dead = time.monotonic()
        await asyncio.sleep(self.random.uniform(0.3, 1.2))
        await victim.restart()
        if kind == REDIS_DOWN:
            await until(partial(has_loaded, victim), "Redis to load its data")
        self.faults.append(Fault(kind, name, start, dead, time.monotonic()))
        return code


async def has_loaded(redis: Process) -> bool:
    """Redis listens while it reads its log back, but refuses commands."""
    reader, writer = await asyncio.open_connection("127.0.0.1", redis.port)
    with closing(writer):
        writer.write(b"PING\r\n")
        return await reader.readline() == b"+PONG\r\n"
