"""One call, in the form that every entrance hands to the dispatcher and the dispatcher hands to an executor."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from gateway.core.caller import ANONYMOUS, Caller
from gateway.core.codec import Json
from gateway.core.record import Mode, RunRecord
from gateway.core.result import SkillResult
from gateway.core.trace import Trace, read_trace


class RunLink(Protocol):
    """What an executor can do with the run that it is working for."""

    leave_running: bool
    """Set when the run is being stopped but its remote task must not be."""

    async def progress(self, text: str) -> None:
        """Tell whoever is watching. Waits while they are behind."""

    async def step(self, step: Json) -> None:
        """Report that a step began or ended: `id`, `skill`, `runId` and `state`."""

    async def call(self, request: "SkillRequest") -> SkillResult:
        """Run another skill as a step of this one. Raises Failure."""

    async def recall(self, step: "SkillRequest") -> SkillResult | None:
        """The answer that the step with this `run_id` got in an earlier turn, waiting for it if its task goes on.

        None if the step may be called again; if it is a flow, it now has `resumes` set. If neither holds, this raises
        OUTCOME_UNKNOWN.
        """

    async def save(self) -> None:
        """Put the run on record now, so that it can be found if the gateway dies."""

    async def emit(self, event: Json) -> None:
        """Pass on an A2A event of the remote task."""

    def forget(self) -> None:
        """Drop the content that was emitted so far, and note that the events do not add up to the whole task."""

    def restore(self, task: Json) -> None:
        """Make up for that with the whole task, which nobody is told of."""

    def assembled(self) -> SkillResult:
        """The result that the emitted events add up to."""


@dataclass(slots=True)
class SkillRequest:
    skill: str | None = None
    content: str = ""
    payload: Json = field(default_factory=dict)
    parts: Sequence[Json] = ()
    """Further A2A parts, such as files."""

    targets: Sequence[str] = ()
    agent: str | None = None
    """The strict form of a target: this agent or none."""
    context_id: str | None = None
    task_id: str | None = None
    """The task that this call continues. An executor sees both ids as its own agent knows them."""
    references: Sequence[str] = ()

    correlation_id: str = ""
    parent_id: str | None = None
    reply_topic: str | None = None
    idempotency_key: str | None = None
    profile: str | None = None
    mode: Mode = "real"
    record: bool = False
    replay_of: str | None = None

    caller: Caller = ANONYMOUS
    method: str | None = None
    """The JSON-RPC method that the call came by, if it came by one."""
    trace: Trace = field(default_factory=read_trace)
    deadline: float | None = None
    """When the whole call must have ended, on the clock of `time.monotonic`."""
    path: tuple[str, ...] = ()
    headers: Mapping[str, str] = field(default_factory=dict)
    """The caller's HTTP headers, for an agent whose entry lists some to pass on."""
    extensions: str | None = None
    activated: str | None = None
    """The A2A extensions that the caller asked for, and those that the agent then said it was using."""
    send: Json | None = None
    """An A2A caller's own params, which are carried to an A2A agent as they are."""
    waits: bool = True
    """False for a stream or a background run, where a time-out bounds the silence between events."""
    resumes: RunRecord | None = None
    """The interrupted run that this call takes up. Such a call brings no input of its own."""
    repeat: bool = False
    """Lets a resumed flow send a step again although it may have run."""

    # The dispatcher sets the rest.
    run_id: str = ""
    attempt: int = 0
    attempt_deadline: float | None = None
    question: str | None = None
    """A digest of what the continued task last asked, to tell it from the next question."""
    run: RunLink = field(init=False, repr=False, compare=False)
    """Set only while the run is under way."""

    @property
    def message_id(self) -> str:
        """The same on every attempt."""
        return str(self.send["message"]["messageId"]) if self.send else self.run_id

    async def progress(self, text: str) -> None:
        if hasattr(self, "run"):
            await self.run.progress(text)

    def child(self, skill: str | None, **fields: Any) -> "SkillRequest":
        """A request for one step: the same caller, flow, deadline and mode, with no content or ids of its own yet."""
        return SkillRequest(
            skill,
            correlation_id=self.correlation_id,
            parent_id=self.run_id,
            profile=self.profile,
            mode=self.mode,
            caller=self.caller,
            trace=self.trace,
            deadline=self.attempt_deadline,
            path=self.path,
            headers=self.headers,
            waits=self.waits,
            repeat=self.repeat,
            **fields,
        )

    def all_parts(self) -> list[Json]:
        """The text, the payload and any further parts, as A2A parts."""
        parts: list[Json] = [{"text": self.content}] if self.content or not (self.payload or self.parts) else []
        if self.payload:
            parts.append({"data": self.payload})
        parts.extend(self.parts)
        return parts
