"""Clocks for tests of time limits, which give the same result however busy the machine is."""

import asyncio
import time

from gateway.store.sqlite.thread import SqliteThread

RATE = 1 / 20


class SlowClock:
    """The clocks of this process, which can be made to run slowly.

        slow_clock.until(lambda: worker.sends)
        await gateway.error("skill.execute", skill="echo", timeout=0.3)     # the agent has 6 s to get the message

    The clocks do not stop, so that timers still fire, and in their usual order. Other processes keep the
    real time, and so does code that has imported a clock by name, such as aiohttp's pool.
    """

    def __init__(self, monkeypatch):
        self._monotonic, wall = time.monotonic, time.time_ns
        self._lost = lambda now: 0.0
        self._watch = None
        monkeypatch.setattr(time, "monotonic", lambda: (now := self._monotonic()) - self._lost(now))
        monkeypatch.setattr(time, "time_ns", lambda: wall() - int(self._lost(self._monotonic()) * 1e9))
        monkeypatch.setattr(time, "time", lambda: time.time_ns() / 1e9)

    def until(self, condition):
        """Returns at once. Time runs slowly from now until the condition holds."""
        self.resume()
        began = self._monotonic()
        before = self._lost(began)
        self._lost = lambda now: before + max(now - began, 0) * (1 - RATE)
        self._look(condition)

    def resume(self):
        if self._watch:
            self._watch.cancel()
        lost = self._lost(self._monotonic())
        self._lost = lambda now: lost

    def _look(self, condition):
        if condition():
            self.resume()
        else:
            self._watch = asyncio.get_running_loop().call_later(0.002 * RATE, self._look, condition)


class VirtualClock:
    """The clocks of this process, which stand still while there is work, and then jump to the next timer.

    So work takes no time, and `asyncio.sleep(30)` is exact and over at once. Work is whatever runs in the event loop,
    its executor or an SQLite store. The clocks do not wait for sockets or other processes.
    """

    def __init__(self, monkeypatch):
        loop, monotonic, wall = asyncio.get_running_loop(), time.monotonic(), time.time()
        self._passed, self._jobs, self._select = 0.0, set(), loop._selector.select
        monkeypatch.setattr(time, "monotonic", lambda: monotonic + self._passed)
        monkeypatch.setattr(time, "time", lambda: wall + self._passed)
        monkeypatch.setattr(time, "time_ns", lambda: int(time.time() * 1e9))
        monkeypatch.setattr(loop._selector, "select", self._wait)
        monkeypatch.setattr(loop, "run_in_executor", self._watched(loop.run_in_executor))
        monkeypatch.setattr(SqliteThread, "run", self._watched(SqliteThread.run))

    async def skip(self, seconds):
        """For hours, which have too many timers to stop at. Those that are due by then fire once, at the end."""
        await asyncio.sleep(0.001)
        self._passed += seconds
        await asyncio.sleep(0.001)

    def _watched(self, submit):
        def watched(*args, **keywords):
            self._jobs.add(job := submit(*args, **keywords))
            job.add_done_callback(self._jobs.discard)
            return job

        return watched

    def _wait(self, seconds):
        if not seconds or self._jobs:
            return self._select(seconds)
        if not (ready := self._select(0)):
            self._passed += seconds + 1e-6  # or rounding could leave the timer just ahead for ever
        return ready
