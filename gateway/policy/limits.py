"""How many calls may be under way, for each agent and in all."""

import asyncio
from collections import defaultdict

from gateway.core.failure import Again, Failure, Reason
from gateway.core.registry import Agent
from gateway.policy.budget import RetryBudget

QUEUE_PER_SLOT = 10


class _Lane:
    def __init__(self) -> None:
        self.running = 0
        self.queue: dict[asyncio.Future[None], None] = {}
        self.budget = RetryBudget()


class Limits:
    def __init__(self, max_calls: int) -> None:
        self.max_calls = max_calls
        self._lanes: defaultdict[str, _Lane] = defaultdict(_Lane)
        self._total = 0

    def budget(self, agent: Agent) -> RetryBudget:
        return self._lanes[agent.name].budget

    def forget(self, name: str) -> None:
        """Drop what is kept for an agent that is gone, and has no calls left."""
        if name in self._lanes and not self._lanes[name].running:
            del self._lanes[name]

    def full(self, agent: Agent) -> bool:
        return agent.max_concurrency is not None and self._lanes[agent.name].running >= agent.max_concurrency

    async def enter(self, agent: Agent) -> None:
        """Take one of the agent's slots, waiting in its queue if need be."""
        lane = self._lanes[agent.name]
        # No agent gets more than four fifths of what the others leave, so a slow one cannot use up the global cap.
        if lane.running + len(lane.queue) >= 4 * (self.max_calls - self._total):
            raise _busy(agent)
        if agent.max_concurrency is None or lane.running < agent.max_concurrency:
            lane.running += 1
            self._total += 1
            return
        if len(lane.queue) >= QUEUE_PER_SLOT * agent.max_concurrency:
            raise _busy(agent)
        turn = asyncio.get_running_loop().create_future()
        lane.queue[turn] = None
        self._total += 1
        try:
            async with asyncio.timeout(agent.timeout):
                await turn
        except BaseException as error:
            if turn.cancelled():
                lane.queue.pop(turn, None)
                self._total -= 1
            else:
                self.leave(agent)
            if isinstance(error, TimeoutError):
                raise _busy(agent) from None
            raise

    def leave(self, agent: Agent) -> None:
        lane = self._lanes[agent.name]
        self._total -= 1
        while lane.queue:
            turn = next(iter(lane.queue))
            del lane.queue[turn]
            if not turn.done():
                turn.set_result(None)
                return
        lane.running -= 1


def _busy(agent: Agent) -> Failure:
    message = f"Agent {agent.name!r} has as many calls as it may take. Try again shortly."
    return Failure(Reason.OVERLOADED, message, again=Again.OTHER_AGENT, reached=False, retry_after=1)
