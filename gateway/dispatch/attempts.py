"""One try at one endpoint: its slot, its time-out, and the ids and hints that this agent may see."""

import asyncio
import logging
import time

from gateway.core.codec import Json
from gateway.core.failure import Again, Failure, Reason
from gateway.core.registry import Agent, Endpoint
from gateway.core.result import SkillResult
from gateway.core.trace import new_id
from gateway.dispatch.cutoff import Cutoff
from gateway.dispatch.ledger import Ledger
from gateway.dispatch.routing import Plan
from gateway.dispatch.run import Run
from gateway.policy.health import Health
from gateway.policy.limits import Limits

log = logging.getLogger("gateway")


class Attempts:
    __slots__ = ("_context_id", "_health", "_last", "_ledger", "_limits", "_plan", "_run", "_skill")

    def __init__(self, run: Run, plan: Plan, ledger: Ledger, health: Health, limits: Limits) -> None:
        self._run = run
        self._plan = plan
        self._ledger = ledger
        self._health = health
        self._limits = limits
        request = run.request
        self._skill = plan.task.skill if plan.task else request.skill
        self._context_id = request.context_id
        if request.caller.restricted:
            # The next gateway sees only this one's identity, and would honour any target.
            request.targets = ()
        for agent in plan.route.candidates:
            if agent is plan.choices[0][0]:
                break
            why = "full" if limits.full(agent) else "down"
            run.record.timeline.append({"kind": "passed", "at": run.elapsed(), "agent": agent.name, "why": why})
        if task := plan.task:
            run.continues = task
            run.ids.continue_task(task)
            request.task_id, request.question = task.remote_task or run.record.task_id, task.question

    async def sleep(self, seconds: float) -> None:
        run = self._run
        run.record.timeline.append({"kind": "wait", "at": run.elapsed(), "ms": round(seconds * 1000, 2)})
        with self._limits.aside(self._last, admitted=True):
            await asyncio.sleep(seconds)

    async def attempt(self, agent: Agent, endpoint: Endpoint) -> SkillResult:
        run, vitals, tracer = self._run, self._health[endpoint.holder], self._ledger.tracer
        entry: Json = {"kind": "attempt", "at": run.elapsed(), "agent": agent.name, "replica": endpoint.label}
        self._last = agent
        queued = self._limits.full(agent)
        await self._limits.enter(agent)
        if queued:
            run.record.timeline.append({"kind": "queue", "at": entry["at"], "ms": run.elapsed() - entry["at"]})
            entry["at"] = run.elapsed()
        vitals.in_flight += 1
        vitals.calls += 1
        ran_before, run.ran = run.ran, True
        began = time.monotonic()
        outcome = "canceled"
        try:
            self._prepare(agent, endpoint, began)
            entry["attempt"] = run.record.attempts
            run.record.timeline.append(entry)
            if tracer:
                tracer.attempt_began(run, entry)
            with Cutoff() as cutoff:
                cutoff.at(time.monotonic() + agent.timeout, self._timed_out)
                run.audience.silence = None if run.request.waits else (cutoff, agent.timeout)
                result = await endpoint.executor.execute(run.request)
            vitals.answered(time.monotonic() - began)
            outcome = result.state
            return result
        except Failure as failure:
            run.ran = ran_before or failure.ran
            if failure.reason is Reason.NO_ROUTE and run.remote and run.request.caller.restricted:
                # A chained gateway's hints are for this gateway's key, which may use more than the caller's.
                failure.message = f"Agent {agent.name!r} has no route for this call."
            outcome, entry["message"] = failure.reason.name, failure.message
            if getattr(endpoint.executor, "delegates", False):
                # Its steps have had their own retries, and their own agents take the blame.
                failure.again = Again.NOWHERE if failure.ran else Again.OTHER_AGENT
            elif not failure.healthy:
                vitals.failed(failure.message)
            raise
        except Exception:
            log.exception("an executor crashed", extra={"agent": agent.name, "run_id": run.record.id})
            outcome, message = "INTERNAL_ERROR", f"The executor for {agent.name!r} crashed. The log has the cause."
            vitals.failed(message)
            raise Failure(Reason.INTERNAL_ERROR, message, ran=True) from None
        finally:
            vitals.in_flight -= 1
            self._limits.leave(agent)
            entry["outcome"], entry["ms"] = outcome, round((time.monotonic() - began) * 1000, 2)
            if tracer:
                tracer.attempt_ended(run, entry)

    def _prepare(self, agent: Agent, endpoint: Endpoint, now: float) -> None:
        run, plan = self._run, self._plan
        request, record, caller = run.request, run.record, run.request.caller
        run.begin_attempt((agent, endpoint))
        record.attempts += 1
        record.agent, record.holder, request.attempt = agent.name, endpoint.holder, record.attempts

        skill = self._skill
        if skill is None and caller.restricted:
            allowed = agent.skills_for(caller)
            skill = plan.context.skill if plan.context and plan.context.skill in allowed else allowed[0]
        record.skill = request.skill = skill

        if plan.context:
            known_as, remote = plan.context.context_id, plan.context.remote_context
        elif known_as := self._context_id:
            remote = known_as if caller.anonymous else caller.scoped(known_as)
        else:
            known_as = remote = None if run.remote else record.context_id or new_id()
        run.ids.use_context(known_as, remote)
        request.context_id = known_as if getattr(endpoint.executor, "delegates", False) else remote

        if plan.references:
            # At any other holder, the same id could be some other caller's task.
            request.references = [
                held.remote_task or task_id if held else task_id
                for task_id, held in plan.references
                if held is None or caller.anonymous or held.holder == endpoint.holder
            ]

        limit = now + agent.timeout if request.waits else None
        request.attempt_deadline = (
            min(limit, request.deadline) if limit and request.deadline else limit or request.deadline
        )

    def _timed_out(self) -> Failure:
        run, agent = self._run, self._last
        late = "did not finish within" if run.request.waits else "was silent for"
        message = f"Agent {agent.name!r} {late} its timeout of {agent.timeout:g} s. {aftermath(run)}"
        # Work that was acknowledged is never sent again, idempotent or not.
        again = Again.NOWHERE if run.record.remote_task else Again.ANYWHERE
        return Failure(Reason.DEADLINE_EXCEEDED, message, ran=True, again=again)


def aftermath(run: Run) -> str:
    """What became of the work of a run that was cut short."""
    if not run.ran:
        return "Nothing ran."
    if run.record.remote_task:
        return "Its task is being canceled."
    return "It gave no task id to cancel, so it may still be running." if run.remote else "Some of it may have run."
