"""Ends a process, brings it back, and notes when."""

import asyncio
import random
import signal
import time

from bench.lab import Process
from chaos.verdict import DRAIN, Fault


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
        self.faults.append(Fault(kind, name, start, dead, time.monotonic()))
        return code
