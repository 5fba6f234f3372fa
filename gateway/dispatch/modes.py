"""The one place that decides what each run mode lets an agent do."""

from copy import deepcopy

from gateway.core.failure import Failure, Reason
from gateway.core.record import Mode
from gateway.core.request import SkillRequest
from gateway.core.result import SkillResult
from gateway.dispatch.ledger import Ledger
from gateway.dispatch.records import outcome_of
from gateway.dispatch.routing import Plan
from gateway.policy.failover import Choice


def stand_in(mode: Mode, plan: Plan) -> SkillResult | None:
    """The answer to give in place of calling anyone. Otherwise the plan is cut down to those who may be called."""
    agent = plan.choices[0][0]
    if mode == "simulate" and agent.mock:
        return deepcopy(agent.mock)
    # Passed on in another mode than its task began in, an answer would be skipped there and still move the task on.
    mixed = plan.task and plan.task.mode != mode and _passes_on(plan.choices[0])
    if _may_call(mode, plan.choices[0]) and not mixed:
        plan.choices = [choice for choice in plan.choices if _may_call(mode, choice)]
        return None
    return SkillResult(state="skipped")


async def replay(request: SkillRequest, ledger: Ledger) -> SkillResult:
    if request.replay_of is None:
        raise Failure(Reason.INVALID_PARAMS, "The replay mode needs replayOf: the id of a run made with record.")
    record = await ledger.run(request.caller, request.replay_of)
    if request.skill not in (None, record.skill):
        raise Failure(Reason.INVALID_PARAMS, f"replayOf is a run of the skill {record.skill!r}, not of this one.")
    outcome = outcome_of(record) if record.keeps else None
    if outcome is None:
        raise Failure(Reason.INVALID_PARAMS, "That run has no recorded answer. Make one with record set to true.")
    if isinstance(outcome, Failure):
        raise Failure(outcome.reason, outcome.message)
    return SkillResult(outcome.text, outcome.data, outcome.state, outcome.artifacts, outcome.error, record.agent)


def _may_call(mode: Mode, choice: Choice) -> bool:
    agent = choice[0]
    return _passes_on(choice) or (agent.read_only and (mode == "preview" or (mode == "deterministic" and agent.pinned)))


def _passes_on(choice: Choice) -> bool:
    """A workflow, a router and a chained gateway only pass the call on, and the mode goes with it."""
    agent, endpoint = choice
    return agent.via is not None or getattr(endpoint.executor, "delegates", False)
