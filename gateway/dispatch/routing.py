"""From a request to the endpoints that may take it, in order."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from gateway.a2a.events import WAITING
from gateway.core.failure import Failure, Reason, not_found
from gateway.core.record import RunRecord
from gateway.core.registry import Choice, Registry, Route
from gateway.core.request import SkillRequest
from gateway.dispatch.ledger import Ledger
from gateway.policy.health import Health
from gateway.policy.limits import Limits
from gateway.policy.ordering import Ordering


class Directory(Protocol):
    @property
    def registry(self) -> Registry: ...

    @property
    def settling(self) -> bool:
        """Whether first cards are still awaited."""

    async def settled(self) -> None: ...


@dataclass(slots=True)
class Plan:
    route: Route
    choices: Sequence[Choice]
    task: RunRecord | None = None
    """The run that had the task which this call continues."""
    context: RunRecord | None = None
    """The run that last had its conversation."""
    references: Sequence[tuple[str, RunRecord | None]] = ()


class Routing:
    def __init__(self, directory: Directory, ledger: Ledger, health: Health, limits: Limits) -> None:
        self._directory = directory
        self._ledger = ledger
        self.ordering = Ordering(health, limits)

    async def plan(self, request: SkillRequest) -> Plan:
        if self._directory.settling:
            await self._directory.settled()
        registry = self._directory.registry
        if request.task_id or request.resumes:
            plan = await self._follow_up(registry, request)
        else:
            route = _resolve(registry, request)
            if request.context_id and (held := await self._conversation(registry, request, route)):
                plan = held
            elif route:
                plan = Plan(*self.ordering.order(route))
            elif request.caller.restricted and request.method is None and request.parent_id:
                raise Failure(Reason.NO_ROUTE, "This caller may not use the step's skill or agents.")
            else:
                named = [request.agent] if request.agent else request.targets
                raise registry.no_route(request.skill, named, request.caller)
        if request.references:
            plan.references = [(task_id, await self._reference(request, task_id)) for task_id in request.references]
        return plan

    async def _follow_up(self, registry: Registry, request: SkillRequest) -> Plan:
        record = request.resumes or await self._ledger.task(request.caller, request.task_id or "")
        if not request.resumes:
            if request.context_id and request.context_id != record.context_id:
                raise Failure(Reason.INVALID_PARAMS, "contextId is not this task's. Leave it out, or send the task's.")
            if not record.remote_task and record.state not in WAITING:
                advice = "Start a new task with the same contextId."
                raise Failure(Reason.UNSUPPORTED_OPERATION, f"This task is {record.state}, not waiting. {advice}")
        choice = holder_of(registry, record)
        allowed = choice[0].visible_to(request.caller) and request.caller.may_use_skill(record.skill or "")
        if not allowed or request.agent not in (None, choice[0].name):
            raise not_found("Task")
        return Plan(Route("task", [choice[0]]), [choice], record, record)

    async def _conversation(self, registry: Registry, request: SkillRequest, route: Route | None) -> Plan | None:
        context_id, caller = request.context_id or "", request.caller
        records = await self._ledger.store.contexts(context_id, caller.scoped(context_id))
        held = [
            (choice, record)
            for record in sorted(records, key=lambda record: -record.started)
            if record.caller == caller.name and record.context_id == context_id
            if (choice := registry.holder(record.holder)) and choice[0].visible_to(caller)
        ]
        if request.skill is not None or request.targets or request.agent:
            held = [pair for agent in (route.candidates if route else ()) for pair in held if pair[0][0] is agent]
        else:
            # A router shares its conversation with its routes, and the next message is the router's to place.
            runs = {record.id for _, record in held}
            held = [pair for pair in held if pair[1].parent_id not in runs]
        for choice, record in held:
            if await self._ledger.still_has_context(record):
                return Plan(Route("context", [choice[0]]), [choice], None, record)
        return None

    async def _reference(self, request: SkillRequest, task_id: str) -> RunRecord | None:
        try:
            return await self._ledger.task(request.caller, task_id)
        except Failure as failure:
            # With no callers to keep apart, a task that the gateway never saw is the agent's business.
            if request.caller.anonymous and failure.reason is Reason.TASK_NOT_FOUND:
                return None
            raise


def holder_of(registry: Registry, record: RunRecord) -> Choice:
    choice = registry.holder(record.holder)
    if choice is None:
        gone = f"Agent {record.agent!r}, or the replica of it that holds this task, is no longer registered."
        raise Failure(Reason.AGENT_UNAVAILABLE, gone)
    return choice


def _resolve(registry: Registry, request: SkillRequest) -> Route | None:
    caller = request.caller
    if request.agent:
        route = registry.resolve(request.skill, [request.agent], caller)
        return route if route and route.rule == "target" else None
    route = registry.resolve(request.skill, request.targets, caller, request.profile)
    if route is None and request.skill is None and not request.targets:
        agents = registry.agents_for(caller)
        return Route("default", agents) if len(agents) == 1 else None
    return route
