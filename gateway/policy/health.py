"""What is known of each endpoint from the calls that it took. This outlives every reload."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from gateway.core.registry import Agent, Endpoint

FAILURES_UNTIL_DOWN = 5


@dataclass(slots=True)
class Vitals:
    in_flight: int = 0
    calls: int = 0
    failures: int = 0
    failing_probes: bool = False
    latency: float | None = None
    last_error: str | None = None

    @property
    def down(self) -> bool:
        return self.failures >= FAILURES_UNTIL_DOWN

    @property
    def healthy(self) -> bool:
        return not (self.down or self.failing_probes)

    def answered(self, seconds: float) -> None:
        self.failures, self.failing_probes = 0, False
        self.latency = seconds if self.latency is None else 0.8 * self.latency + 0.2 * seconds

    def failed(self, message: str) -> None:
        self.failures += 1
        self.last_error = message

    def probe_passed(self) -> None:
        """A probe proves less than a call does, so the next failure puts the endpoint straight back."""
        self.failures = min(self.failures, FAILURES_UNTIL_DOWN - 1)
        self.failing_probes = False

    def probe_failed(self, message: str) -> None:
        """Only calls change the order of candidates: an agent that cannot serve its card may still do its work."""
        self.failing_probes, self.last_error = True, message


class Health(defaultdict[str, Vitals]):
    """Vitals by holder."""

    def __init__(self) -> None:
        super().__init__(Vitals)

    def balanced(self, agent: Agent) -> Sequence[Endpoint]:
        """The agent's replicas, least busy first. Idle ones take turns."""
        if len(agent.endpoints) == 1:
            return agent.endpoints
        return sorted(agent.endpoints, key=lambda endpoint: ((v := self[endpoint.holder]).in_flight, v.calls))
