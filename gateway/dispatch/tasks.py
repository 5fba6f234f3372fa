"""A caller's tasks, whether an agent or the gateway holds them."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import suppress

from gateway.a2a.changes import SETTLED, changes, state_of
from gateway.a2a.events import TERMINAL, WAITING
from gateway.core.caller import Caller
from gateway.core.codec import Json
from gateway.core.failure import AgentError, Failure, Reason
from gateway.core.record import RunRecord
from gateway.core.request import SkillRequest
from gateway.dispatch.attempts import aftermath
from gateway.dispatch.ledger import Ledger
from gateway.dispatch.listener import Listener
from gateway.dispatch.records import conclude, held_task, outcome_of
from gateway.dispatch.recovery import Recovery
from gateway.dispatch.run import Run
from gateway.policy.retry import poll_delays


class Tasks:
    """Each method raises Failure, or AgentError with the agent's own answer."""

    def __init__(self, ledger: Ledger, recovery: Recovery) -> None:
        self._ledger = ledger
        self._recovery = recovery

    async def get(self, caller: Caller, task_id: str) -> Json:
        return await self.show(await self._ledger.task(caller, task_id))

    async def show(self, record: RunRecord) -> Json:
        if record.remote_task:
            task = await self._recovery.remote_task(record)
            await self._recovery.note(record, task)
            return task
        record = await self._recovery.refresh(record)
        return held_task(record, outcome_of(record))

    async def cancel(self, caller: Caller, task_id: str) -> Json:
        record = await self._ledger.task(caller, task_id)
        live = self._ledger.live.get(record.id)
        if record.remote_task:
            if not live:
                await self._recovery.confirm(record)
            task = await self._recovery.remote_task(record, cancel=True)
            if live and state_of(task) in TERMINAL:
                await self._see_out(live)
            await self._recovery.note(record, task)
            return task
        record = await self._recovery.refresh(record)
        if record.state in TERMINAL or record.state == "skipped":
            raise Failure(Reason.TASK_NOT_CANCELABLE, f"This task is already {record.state}.")
        record = await self.stop(record)
        return held_task(record, outcome_of(record))

    async def stop(self, record: RunRecord) -> RunRecord:
        """Cancel a run wherever it is under way, or one that waits for input with no task at any agent."""
        if live := self._ledger.live.get(record.id):
            cancel(live)
            await live.wait()
            return live.record
        if record.ended:
            record.kept = None
            conclude(record, Failure(Reason.CANCELED, "The run was canceled while it waited for input.", ran=True))
            await self._ledger.store.save(record)
            for step in {entry["id"]: entry for entry in record.timeline if entry["kind"] == "step"}.values():
                if step["state"] in WAITING:
                    with suppress(Failure, AgentError):
                        await self.cancel(Caller(record.caller), step["taskId"])
            return record
        await self._ledger.store.publish(f"cancel/{record.instance}", {"run": record.id})
        try:
            async with asyncio.timeout(5):
                return await self._recovery.ended(record)
        except TimeoutError:
            message = "Another gateway process has this run, and has not stopped it. Try again, or cancel it there."
            raise Failure(Reason.TASK_NOT_CANCELABLE, message) from None

    async def obey_replicas(self) -> None:
        """Cancel this process's runs when another replica is asked to."""
        store = self._ledger.store
        while True:
            with suppress(Failure):
                async with store.subscribe(f"cancel/{store.instance}") as messages:
                    async for message in messages:
                        if live := self._ledger.live.get(message["run"]):
                            cancel(live)
            await asyncio.sleep(0.5)

    async def follow(self, caller: Caller, task_id: str) -> AsyncGenerator[list[Json], None]:
        """The task as it stands, then its events, until it next ends or asks for input."""
        seen: Json | None = None
        delays = poll_delays()
        while True:
            record = await self._ledger.task(caller, task_id)
            live = self._ledger.live.get(record.id)
            if live and live.whole and live.outcome is None:
                break
            task = await self.show(record)
            if seen is None:
                if state_of(task) in TERMINAL:
                    raise Failure(Reason.UNSUPPORTED_OPERATION, f"This task is {state_of(task)}. Fetch it instead.")
                yield [{"task": task}]
            elif events := changes(seen, task):
                yield events
                if "statusUpdate" in events[-1] and state_of(task) in SETTLED:
                    return
            seen = task
            await asyncio.sleep(next(delays))
        listener = Listener()
        live.listen(listener)
        async for events in relay(live, listener):
            if seen and "task" in events[0]:
                events, seen = [*changes(seen, events[0]["task"]), *events[1:]], None
            yield events

    async def _see_out(self, run: Run) -> None:
        """An agent's stream normally reports the cancel by itself, and then its listeners get the agent's own words."""
        with suppress(TimeoutError):
            async with asyncio.timeout(0.25):
                await run.wait()
        run.stop(Failure(Reason.CANCELED, "The task was canceled."), leave_running=True)


async def relay(run: Run, listener: Listener) -> AsyncGenerator[list[Json], None]:
    """A run's events for an A2A caller. If the run ends with no answer, this raises."""
    try:
        while events := await listener.take():
            yield events
    finally:
        listener.close()
    reply = reply_of(run)
    if isinstance(run.outcome, Failure):
        yield changes(None, reply["task"])


def reply_of(run: Run) -> Json:
    """An ended run as the answer to an A2A send."""
    outcome = run.outcome
    # To A2A, being canceled is a state of a task and not an error.
    if isinstance(outcome, Failure) and outcome.reason is Reason.CANCELED and run.record.task_id:
        return {"task": held_task(run.record, outcome)}
    result = run.result()
    if result.reply and "error" in result.reply:
        raise AgentError(result.reply["error"])
    return result.reply or {"task": held_task(run.record, result)}


def cancel(run: Run) -> None:
    run.stop(Failure(Reason.CANCELED, f"The run was canceled. {aftermath(run)}"))


def hang_up(request: SkillRequest) -> None:
    """The caller of a stream has gone. Only a keyed run, which it can ask for again, goes on without it."""
    run = getattr(request, "run", None)
    if isinstance(run, Run) and not run.detached:
        run.stop(Failure(Reason.CANCELED, f"The caller gave up. {aftermath(run)}"))
