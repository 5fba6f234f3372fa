"""Calling a user's Python function, and making sure of what it returns."""

import asyncio
import contextvars
import inspect
import logging
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from pydantic_core import to_jsonable_python

from gateway.a2a.events import WAITING, read_event
from gateway.core.codec import MAX_BYTES, Json, dumps, loads
from gateway.core.request import SkillRequest
from gateway.core.result import ERROR_STATES, SkillResult

log = logging.getLogger("gateway")
THREADS = 32
MAX_DETAIL = 4000
_STATES = frozenset({"completed", "skipped", *WAITING, *ERROR_STATES})


class ThreadsStuck(Exception):
    """The function was not called: each of its threads is still held by a call that timed out or was canceled."""


class UserFunction:
    """A plain function runs on threads of its own, so that a slow one holds up nobody else's, nor DNS look-ups."""

    def __init__(self, function: Callable[[Any], Any], threads: int | None = None) -> None:
        self.plain = not (inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__))
        self._function = function
        self._threads = threads or THREADS
        # One for each thread. A thread cannot be stopped, so one whose call was cancelled stays until it returns.
        self._busy: set[asyncio.Future[Any]] = set()
        self._changed = asyncio.Event()

    async def __call__(self, argument: Any) -> Any:
        """Raises only an Exception, unless the call itself is cancelled."""
        try:
            value = await self._on_thread(argument) if self.plain else self._function(argument)
            return await value if inspect.isawaitable(value) else value
        except (SystemExit, asyncio.CancelledError) as error:
            if isinstance(error, asyncio.CancelledError) and (task := asyncio.current_task()) and task.cancelling():
                raise
            raise RuntimeError(f"the function raised {error!r}") from error

    async def _on_thread(self, argument: Any) -> Any:
        loop = asyncio.get_running_loop()
        outcome: asyncio.Future[tuple[Any, BaseException | None]] = loop.create_future()

        def deliver(value: Any, error: BaseException | None) -> None:
            self._busy.discard(outcome)
            self._changed.set()
            if not outcome.done():
                outcome.set_result((value, error))

        def work() -> None:
            value = error = None
            try:
                value = self._function(argument)
            except BaseException as raised:
                error = raised
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(deliver, value, error)

        while len(self._busy) >= self._threads:
            if all(other.cancelled() for other in self._busy):
                raise ThreadsStuck
            self._changed.clear()
            await self._changed.wait()
        # Not a pool's thread: the interpreter waits for those, and so one stuck call would keep it from exiting.
        threading.Thread(target=contextvars.copy_context().run, args=(work,), daemon=True).start()
        self._busy.add(outcome)
        try:
            value, error = await outcome
        finally:
            self._changed.set()
        if error is not None:
            raise error
        return value


def report_crash(event: str, agent: str, request: SkillRequest, error: Exception) -> None:
    """Log the exception's type and frames. Its message may quote the caller's content, so only admins get that."""
    log.error(event, exc_info=error, extra={"agent": agent, "run_id": request.run_id})
    keep_for_admins(request, "".join(traceback.format_exception_only(error)).strip())


def keep_for_admins(request: SkillRequest, detail: str | None) -> None:
    if detail:
        request.run.record.detail = detail[:MAX_DETAIL]  # type: ignore[attr-defined]


def json_bytes(value: Any) -> bytes:
    """A value as JSON, models, dataclasses and dates included. Raises ValueError."""
    return dumps(to_jsonable_python(value))


def checked_result(value: Any) -> SkillResult:
    """A result of its own, fit to be stored and sent, from whatever a function returned. Raises ValueError."""
    given = SkillResult.of(value)
    text, state, data, artifacts, error = given.text, given.state, given.data, given.artifacts, given.error
    if not isinstance(text, str) or state not in _STATES:
        raise ValueError(f"a result's text is a string, and its state one of {', '.join(sorted(_STATES))}")
    rest = json_bytes([data, artifacts, error]) if data is not None or artifacts or error else b""
    if len(text) + len(rest) > MAX_BYTES:
        raise ValueError(f"the result is larger than {MAX_BYTES >> 20} MiB")
    if rest:
        data, artifacts, error = loads(rest)
    artifacts = [_artifact(artifact, number) for number, artifact in enumerate(artifacts, 1)]
    if state not in ERROR_STATES:
        return SkillResult(text, data, state, artifacts)
    error = dict(error or {})
    error["message"] = str(error.get("message") or text or f"The agent ended the task as {state}, and gave no reason.")
    return SkillResult("", data, state, artifacts, error)


def _artifact(artifact: Json, number: int) -> Json:
    update = {"taskId": "-", "contextId": "-", "artifact": {"artifactId": f"artifact-{number}", **artifact}}
    checked: Json = read_event({"artifactUpdate": update})["artifactUpdate"]["artifact"]
    return checked
