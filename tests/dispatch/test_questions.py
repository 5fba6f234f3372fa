"""A message with a conversation but no task id answers the question that waits there, and nothing else."""

import asyncio
from dataclasses import replace

import pytest

from gateway import Failure, Reason
from tests.dispatch.scripted import Keeper, call, settle


@pytest.fixture
async def asked(runtime, add):
    """The record of a run whose task t1 waits in the conversation c1, its agent, and the agent's side of the task."""
    keeper = Keeper("input_required")
    agent = add("a", keeper.report, traits=keeper.traits, skills=["work", "other"], retry=1)
    return (await runtime.dispatcher.execute(call(context_id="c1"))).record, agent, keeper


def reply(runtime, skill="work"):
    return runtime.dispatcher.execute(call(skill=skill, context_id="c1", answers_question=True))


@pytest.mark.parametrize(("skill", "task_id"), [("work", "t1"), ("other", None)])
async def test_a_message_answers_only_its_own_skills_question(runtime, asked, skill, task_id):
    _, agent, _ = asked
    await reply(runtime, skill)
    assert agent.requests[1].task_id == task_id


@pytest.mark.parametrize(
    "fields",
    [
        {"state": "failed", "error": Failure(Reason.AGENT_UNAVAILABLE, "Lost.").to_json()},
        {"state": "answered", "answered_by": "lost"},
    ],
)
async def test_a_question_whose_answer_did_not_get_through_can_be_answered_again(runtime, asked, fields):
    record, agent, _ = asked
    await runtime.store.save(replace(record, **fields))
    await reply(runtime)
    assert agent.requests[1].task_id == "t1"


async def test_nothing_is_sent_while_it_is_unknown_whether_a_question_waits(runtime, asked):
    _, agent, keeper = asked
    keeper.fault = Failure(Reason.OUTCOME_UNKNOWN, "Lost.", ran=True)
    failure = (await reply(runtime)).outcome
    assert (len(agent.requests), failure.ran) == (1, False)


async def test_an_answer_waits_for_an_agent_that_is_not_known_yet_after_a_start(runtime, add, asked):
    async def settled():
        waiting.set()
        await known.wait()

    (_, _, keeper), waiting, known = asked, asyncio.Event(), asyncio.Event()
    runtime.fleet.unregister("a")
    runtime.fleet.settling, runtime.fleet.settled = True, settled
    replying = asyncio.create_task(reply(runtime))
    await waiting.wait()
    await settle()
    agent = add("a", keeper.report, traits=keeper.traits)
    known.set()
    await replying
    assert agent.requests[0].task_id == "t1"
