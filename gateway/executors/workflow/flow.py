"""One turn of a workflow or a router: a first call, an answer to its question, or a resume."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from copy import deepcopy
from typing import Any, Self

from gateway.a2a.events import WAITING
from gateway.core.codec import Json
from gateway.core.failure import Failure, Reason
from gateway.core.request import SkillRequest
from gateway.core.result import SkillResult
from gateway.core.trace import new_id
from gateway.executors.workflow.destination import Destination
from gateway.executors.workflow.journal import Entry, Journal
from gateway.store import Store, StoreUnavailable

_LAST_WORDS = 0.5
"""How long a slow reader can hold up a cancel, for the news that a step was canceled."""


class Flow:
    """Makes the steps' calls, so that none is made twice and each is reported.

    A Failure that leaves its `with` block says whether any step may have run.
    """

    def __init__(self, name: str, steps: Mapping[str, Destination], store: Store, request: SkillRequest) -> None:
        self.ran = request.resumes is not None
        self.settled: dict[str, SkillResult] = {}
        """The steps that finished in earlier turns, and those whose question this turn does not answer."""
        self._steps = steps
        self._request = request
        self._journal = Journal(store, f"flow/{request.caller.scoped(name, request.task_id or request.run_id)}")
        self._turns: dict[str, int] = {}
        self._prepared: dict[str, tuple[SkillRequest, str | None]] = {}
        """For a step that goes on where it was: its request, and the run whose question that answers."""
        self._unsent: set[str] = set()
        self._saved = False

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, _: object, error: BaseException | None, __: object) -> None:
        if self._unsent:
            # Left on record, these would look like steps that may have run.
            with suppress(StoreUnavailable):
                await self._journal.enter({name: self._journal.entries.get(name) for name in self._unsent})
        if isinstance(error, Failure):
            error.ran = error.ran or self.ran
            if error.ran and error.reason is Reason.OVERLOADED:
                # Its HTTP status would invite clients and proxies to send the whole flow again.
                error.reason, error.retry_after = Reason.AGENT_UNAVAILABLE, None

    async def open(self) -> Json:
        """Find out how far the flow has come, and return the `content`, `payload` and `parts` that began it."""
        request, journal = self._request, self._journal
        if request.task_id or (request.attempt > 1 and await journal.exists()):
            await journal.read()
            await self._recall()
        else:
            journal.opening = {"input": _input_of(request), "key": request.idempotency_key}
        opening: Json = journal.opening["input"]
        return opening

    async def begin(self, inputs: Mapping[str, Json]) -> dict[str, SkillRequest]:
        """Put these steps on record, and return the requests to `call` them with."""
        children, entries = {}, {}
        key = self._journal.opening["key"] or self._request.idempotency_key
        for name, fields in inputs.items():
            prepared = self._prepared.pop(name, None)
            child, asked_by = prepared or (self._child(name, new_id(), **fields), None)
            if child.payload or child.parts:
                # Other steps get the same input, and a function may change what it is given.
                child.payload, child.parts = deepcopy((child.payload, child.parts))
            turn = self._turns.get(name, 0)
            child.idempotency_key = key and f"{key}/{name}/{turn}"
            children[name], entries[name] = child, Entry(child.run_id, turn, asked_by)
        self._unsent.update(entries)
        if not await self._journal.enter(entries):
            self._unsent.clear()
            message = "Another call has taken this flow up. run.list shows how it is doing."
            raise Failure(Reason.UNSUPPORTED_OPERATION, message, ran=True)
        if not self._saved:
            await self._request.run.save()
            self._saved = True
        return children

    async def call(self, name: str, child: SkillRequest) -> SkillResult:
        await self._report(name, "working", child.run_id)
        self._unsent.discard(name)
        try:
            result = await self._request.run.call(child)
        except Failure as failure:
            self.ran = self.ran or failure.ran
            await self._report(name, "failed", child.run_id)
            raise _naming(name, failure) from None
        except asyncio.CancelledError:
            self.ran = True
            with suppress(TimeoutError):
                async with asyncio.timeout(_LAST_WORDS):
                    await self._report(name, "canceled", child.run_id)
            raise
        self.ran = True
        await self._ended(name, result)
        return result

    async def _recall(self) -> None:
        request, unknown = self._request, []
        for name in self._steps:
            if entry := self._journal.entries.get(name):
                try:
                    await self._recall_step(name, entry)
                except Failure as failure:
                    failure.ran = True
                    if failure.reason is not Reason.OUTCOME_UNKNOWN:
                        raise _naming(name, failure) from None
                    unknown.append(name)
        if unknown:
            message = (
                f"These steps may have run, and their outcome cannot be had: {', '.join(map(repr, unknown))}. "
                "They were not sent again. Check them; run.resume with repeat set to true sends them again."
            )
            raise Failure(Reason.OUTCOME_UNKNOWN, message, ran=True, metadata={"step": unknown[0]})
        waiting = [name for name, result in self.settled.items() if result.state in WAITING]
        if waiting and not request.resumes and request.attempt == 1:
            name = waiting.pop(0)
            asked = self.settled.pop(name)
            answer = self._child(name, new_id(), task_id=asked.task_id, **_input_of(request), **carried(request))
            self._prepared[name] = (answer, asked.run_id)
        for name in waiting:
            await self._ended(name, self.settled[name])

    async def _recall_step(self, name: str, entry: Entry) -> None:
        child = self._child(name, entry.run_id)
        result = await self._request.run.recall(child)
        # Whoever honours the old key would only repeat the old outcome, which the caller has chosen not to accept.
        self._turns[name] = entry.turn + (result is not None or child.repeat)
        if child.resumes:
            self._prepared[name] = (child, entry.asked_by)
        elif result is None and entry.asked_by:
            # The answer came to nothing, so the question stands.
            await self._recall_step(name, Entry(entry.asked_by, entry.turn, None))
        elif result and not result.is_error:
            self.settled[name] = result

    def _child(self, name: str, run_id: str, **fields: Any) -> SkillRequest:
        step = self._steps[name]
        return self._request.child(step.skill, targets=step.targets, run_id=run_id, record=True, **fields)

    async def _ended(self, name: str, result: SkillResult) -> None:
        task = {"taskId": result.task_id} if result.state in WAITING else {}
        await self._report(name, result.state, result.run_id, agent=result.agent, **task)

    async def _report(self, name: str, state: str, run_id: str, **facts: Any) -> None:
        step = {"id": name, "skill": self._steps[name].skill, "state": state, "runId": run_id, **facts}
        await self._request.run.step(step)


def carried(request: SkillRequest) -> Json:
    """What an A2A caller sent beside the content, for the one step that gets its message as it is."""
    return {"send": request.send, "extensions": request.extensions, "references": request.references}


def passed_on(name: str, result: SkillResult) -> SkillResult:
    """A step's result as the flow's own, without the ids of the step's run and task."""
    error = None
    if result.is_error:
        cause = result.error or {"message": "It gave no reason."}
        error = {**cause, "message": _blame(name, cause["message"]), "step": name}
    return SkillResult(result.text, result.data, result.state, result.artifacts, error)


def _naming(name: str, failure: Failure) -> Failure:
    # With `ran` among the facts, the message counts as complete and gets no second account of the attempts.
    facts = {"step": name, "ran": "perhaps" if failure.ran else "no"}
    message = _blame(name, failure.message)
    return Failure(
        failure.reason, message, ran=failure.ran, retry_after=failure.retry_after, detail=failure.detail, metadata=facts
    )


def _blame(name: str, cause: str) -> str:
    return f"Step {name!r} failed. {cause}"


def _input_of(request: SkillRequest) -> Json:
    return {"content": request.content, "payload": request.payload, "parts": request.parts}
