"""The interface between the dispatcher and whatever does the work."""

from abc import ABC, abstractmethod
from typing import Protocol

from gateway.core.codec import Json
from gateway.core.request import SkillRequest
from gateway.core.result import SkillResult


class Executor(Protocol):
    """Does the work for one agent, or for one replica of it.

    `execute` returns a result when the agent answered, even with a failure, and raises Failure when no answer could be
    had. A time-out or a cancel reaches it as an ordinary asyncio cancellation.

    An executor may also have:

    - `delegates = True`, if it does nothing but call other skills, so that it is safe to run in every mode;
    - `resumes = True`, if it can take up an interrupted run without repeating work;
    - `plan() -> dict`, what `skill.resolve` shows of it;
    - `async probe() -> None`, which raises Failure while it is down;
    - `async aclose() -> None`, called when the gateway closes.
    """

    @property
    def type(self) -> str: ...

    async def execute(self, request: SkillRequest) -> SkillResult: ...


class TaskHolder(ABC):
    """An executor whose agent keeps tasks of its own. The gateway keeps them for every other executor.

    Each method takes the agent's id for the task, and raises Failure or AgentError.
    """

    @abstractmethod
    async def get(self, task_id: str) -> Json: ...

    @abstractmethod
    async def cancel(self, task_id: str) -> Json: ...
