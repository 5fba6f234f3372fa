"""What passes through the dispatcher's layers."""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import NamedTuple, Protocol, TypeAlias

from gateway.core.call import Call
from gateway.core.record import RunRecord
from gateway.core.registry import Choice, Route
from gateway.core.result import Answer
from gateway.runs.run import Run


class Plan(NamedTuple):
    route: Route
    choices: Sequence[Choice]
    """The endpoints that may take the call, in order."""
    task: RunRecord | None = None
    """The run that had the task which this call continues."""
    context: RunRecord | None = None
    """The run that last had its conversation."""
    references: Sequence[tuple[str, RunRecord | None]] = ()


UNROUTED = Plan(Route("default", ()), ())


class Job(NamedTuple):
    """A layer hands on a changed copy. The run is the same all the way."""

    call: Call
    run: Run
    path: tuple[str, ...] = ()
    """The call's path with this gateway on it. Set for the layers below loop detection."""
    plan: Plan = UNROUTED
    """Set for the layers below routing."""


Next: TypeAlias = Callable[[Job], Awaitable[Answer]]


class Layer(Protocol):
    def __call__(self, job: Job, proceed: Next) -> Awaitable[Answer]:
        """Answer, raise Failure, or pass the job on."""


def stack(layers: Sequence[Layer], last: Next) -> Next:
    """The layers, outermost first, around `last`."""
    for layer in reversed(layers):
        last = partial(layer, proceed=last)
    return last
