"""A way for a test to reach some point before a short time limit passes, however busy the machine is."""

import asyncio
import time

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
