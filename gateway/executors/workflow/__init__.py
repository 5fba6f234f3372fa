"""The `workflow` type: other skills as steps, in a row or as a graph."""

from collections.abc import Mapping
from typing import Annotated

from pydantic import AfterValidator, Field

from gateway.executors import Host
from gateway.executors.workflow.destination import DelegatingSettings, Destination
from gateway.executors.workflow.executor import Workflow
from gateway.executors.workflow.graph import Step, graph_of

__all__ = ["Settings", "Step"]


def _sound(steps: list[Step]) -> list[Step]:
    graph_of(steps)
    return steps


class Settings(DelegatingSettings):
    type: str = "workflow"
    """The kind of executor."""
    steps: Annotated[list[Step], Field(min_length=1), AfterValidator(_sound)]
    """The calls to make. Each follows the one before it, unless it has `needs`."""

    def destinations(self) -> Mapping[str, Destination]:
        return {f"steps[{index}]": step for index, step in enumerate(self.steps)}

    def build(self, name: str, host: Host) -> Workflow:
        return Workflow(name, graph_of(self.steps), host.store)
