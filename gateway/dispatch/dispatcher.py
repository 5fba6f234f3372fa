"""Every call, from any entrance, goes through `_work`."""

import asyncio
import logging
import time
from contextlib import suppress
from dataclasses import replace
from functools import partial

from gateway.core.background import Background
from gateway.core.caller import Caller
from gateway.core.failure import Failure, Reason
from gateway.core.record import RunRecord
from gateway.core.request import SkillRequest
from gateway.core.result import SkillResult
from gateway.core.trace import new_id
from gateway.dispatch import modes
from gateway.dispatch.attempts import Attempts, aftermath
from gateway.dispatch.keys import Keys
from gateway.dispatch.ledger import Ledger
from gateway.dispatch.listener import Listener
from gateway.dispatch.path import extend_path
from gateway.dispatch.recall import Recall
from gateway.dispatch.records import Outcome
from gateway.dispatch.recovery import Recovery
from gateway.dispatch.routing import Directory, Routing
from gateway.dispatch.run import Run
from gateway.policy.health import Health
from gateway.policy.limits import Limits
from gateway.policy.retry import with_retries
from gateway.store import StoreUnavailable
from gateway.store.identity import Identity

log = logging.getLogger("gateway")


class Dispatcher:
    def __init__(
        self, identity: Identity, directory: Directory, ledger: Ledger, health: Health, limits: Limits
    ) -> None:
        self.routing = Routing(directory, ledger, health, limits)
        self.recovery = Recovery(directory, ledger, limits)
        self.draining = False
        self._identity = identity
        self._ledger = ledger
        self._health = health
        self._limits = limits
        self._background = Background()
        self._keys = Keys(ledger.store, self._background)
        self._recall = Recall(directory, ledger.store, self.routing, self.recovery, self._background)

    async def execute(self, request: SkillRequest, parent: Run | None = None) -> SkillResult:
        """Run a call in the caller's own task, so that cancelling the caller cancels it. A keyed call outlives that."""
        if request.idempotency_key and parent is None:
            run = await self.start(request)
            await self.wait(run, request)
        else:
            run = self._admit(request, parent)
            await self._drive(run)
        return run.result()

    async def start(
        self, request: SkillRequest, listener: Listener | None = None, announce: bool = False, keep: bool = False
    ) -> Run:
        """Run a call in the background.

        With `announce` the run is on record when this returns, so that its id can be given out. With `keep` its
        result is stored. For a key that has been used, this is the run that used it.
        """
        run = self._admit(request, None)
        run.detached = bool(keep or request.send or request.idempotency_key)
        run.record.keeps = run.record.keeps or keep
        if listener:
            run.listen(listener)
        if not (request.idempotency_key or announce):
            run.task = asyncio.create_task(self._drive(run))
            return run
        # A caller who hangs up half-way must not leave a key claimed for a run that never began.
        started = await asyncio.shield(self._background.spawn(self._enrol(run, listener, announce, keep)))
        if isinstance(started, Failure):
            raise started
        return started

    async def wait(self, run: Run, request: SkillRequest) -> None:
        """Wait for the end of what `start` returned. A repeat has a deadline of its own, which stops only the wait."""
        if run.request is request or request.deadline is None:
            return await run.wait()
        try:
            async with asyncio.timeout(request.deadline - time.monotonic()):
                await run.wait()
        except TimeoutError:
            message = "The first call with this key is still running. Ask again later."
            facts = {"correlationId": run.record.correlation_id, "runId": run.record.id}
            raise Failure(Reason.DEADLINE_EXCEEDED, message, ran=True, metadata=facts) from None

    async def close(self, grace: float) -> None:
        """Take no more calls, give the running ones time to finish, and stop the rest."""
        self.draining = True
        with suppress(TimeoutError):
            async with asyncio.timeout(grace):
                while self._ledger.live:
                    await next(iter(self._ledger.live.values())).wait()
        left = list(self._ledger.live.values())
        for run in left:
            if run.detached and run.ids.claimed:
                message = "The gateway is shutting down. The task goes on at the agent: fetch it again shortly."
                run.stop(Failure(Reason.OUTCOME_UNKNOWN, message, ran=True, metadata={"running": "yes"}), True)
            elif run.parent is None:
                run.stop(Failure(Reason.CANCELED, f"The gateway shut down. {aftermath(run)}"))
        with suppress(TimeoutError):
            async with asyncio.timeout(5):
                for run in left:
                    await run.wait()
        await self._background.close()

    def refusal(self) -> Failure | None:
        """What a new call would be turned away with now."""
        if not self.draining and len(self._ledger.live) < self._limits.max_calls:
            return None
        state = "is shutting down" if self.draining else "has as many calls as it may take"
        return Failure(Reason.OVERLOADED, f"The gateway {state}. Try again shortly.", retry_after=1)

    def _admit(self, request: SkillRequest, parent: Run | None) -> Run:
        request.run_id = request.run_id or new_id()
        request.correlation_id = request.correlation_id or request.trace.trace_id
        # A step belongs to a call that was admitted already.
        if parent is None and (refusal := self.refusal()):
            refusal.metadata["correlationId"] = request.correlation_id
            raise refusal
        record = RunRecord(
            request.run_id,
            request.caller.name,
            self._ledger.store.instance,
            request.skill,
            request.correlation_id,
            request.trace.trace_id,
            time.time(),
            request.parent_id,
            request.mode,
            request.profile,
            keeps=request.record or bool(request.idempotency_key and parent is None),
        )
        if request.deadline is not None and parent is None:
            record.deadline = record.started + request.deadline - time.monotonic()
        if earlier := request.resumes:
            record = replace(earlier, instance=record.instance, state="working", ended=None, error=None, kept=None)
        run = Run(request, record, self._ledger, self.execute, self._recall.step, parent)
        request.run = self._ledger.live[record.id] = run
        return run

    async def _enrol(self, run: Run, listener: Listener | None, announce: bool, keep: bool) -> Run | Failure:
        request, first = run.request, None
        try:
            if request.idempotency_key:
                first = await self._keys.claim(request, run.record)
            if announce and first is None:
                await self._announce(run, must=keep)
        except Failure as failure:
            await run.finish(failure)
            return failure
        if first is None:
            run.task = asyncio.create_task(self._drive(run))
            return run
        del self._ledger.live[run.record.id]
        if self._ledger.on_repeat:
            self._ledger.on_repeat(request, first)
        original = self._ledger.live.get(first.id)
        if original and original.outcome is None:
            if listener:
                original.listen(listener)
            return original
        run.record = first
        self._background.spawn(self.recovery.adopt_outcome(run, original))
        return run

    async def _announce(self, run: Run, must: bool) -> None:
        """A stream still brings its answer if the store is down. A background run would be lost."""
        try:
            await run.save()
        except StoreUnavailable:
            if must:
                if run.request.idempotency_key:
                    await self._keys.release(run.request)
                raise

    async def _drive(self, run: Run) -> None:
        """Whatever happens to the work, the run ends with an outcome that is on record."""
        request = run.request
        if self._ledger.tracer:
            self._ledger.tracer.run_began(run)
        outcome: Outcome
        cancellation = None
        try:
            with run.cutoff:
                if request.deadline is not None:
                    run.cutoff.at(request.deadline, lambda: _out_of_time(run))
                outcome = await self._work(run)
        except Failure as failure:
            outcome = failure
        except asyncio.CancelledError as error:
            cancellation, outcome = error, Failure(Reason.CANCELED, f"The caller gave up. {aftermath(run)}")
        except Exception:
            log.exception("a call crashed", extra={"run_id": run.record.id})
            outcome = Failure(Reason.INTERNAL_ERROR, "The gateway failed. Its log has the cause.")
        if isinstance(outcome, Failure):
            outcome.ran = outcome.ran or run.ran
            if not outcome.ran and request.idempotency_key and run.parent is None:
                await self._keys.release(request)
        try:
            await run.finish(outcome)
        finally:
            if request.reply_topic:
                await self._publish(run, request.reply_topic, outcome)
        if cancellation:
            raise cancellation

    async def _work(self, run: Run) -> SkillResult:
        request, record = run.request, run.record
        extend_path(request, f"{self._identity.name}@{self._identity.id}")
        if request.mode == "replay":
            result = await modes.replay(request, self._ledger)
            record.agent = result.agent
            return result

        plan = await self.routing.plan(request)
        record.rule = plan.route.rule
        if plan.task and request.mode == "real":
            # A task that began as a rehearsal stays one.
            request.mode = record.mode = plan.task.mode
        if plan.task and not plan.task.remote_task:
            # An answer to a task that the gateway holds is a further turn of the same flow.
            request.correlation_id = record.correlation_id = plan.task.correlation_id
            request.profile = record.profile = request.profile or plan.task.profile
        if request.mode != "real" and (stand_in := modes.stand_in(request.mode, plan)):
            record.agent = plan.choices[0][0].name
            return stand_in

        if plan.task and plan.task.remote_task:
            await self.recovery.confirm(plan.task, to_answer=True)
        attempts = Attempts(run, plan, self._ledger, self._health, self._limits)
        calling = partial(with_retries, attempts.attempt, plan.choices, self._limits, request.deadline, attempts.sleep)
        if plan.task and not plan.task.remote_task:
            return await self.recovery.alone(run, plan.task, calling)
        return await calling()

    async def _publish(self, run: Run, topic: str, outcome: Outcome) -> None:
        message = {"error": outcome.to_json()} if isinstance(outcome, Failure) else {"result": outcome.to_json()}
        try:
            await self._ledger.store.publish(topic_channel(run.request.caller, topic), message)
        except StoreUnavailable as error:
            log.error("a result was not published", extra={"run_id": run.record.id, "cause": error.detail})


def topic_channel(caller: Caller, topic: str) -> str:
    return f"topic/{caller.scoped('topic', topic)}"


def _out_of_time(run: Run) -> Failure:
    return Failure(Reason.DEADLINE_EXCEEDED, f"The call ran out of time. {aftermath(run)} Allow a longer timeout.")
