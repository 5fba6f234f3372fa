import pytest

from gateway import Reason
from gateway.a2a.hints import MAX_HOPS
from tests.dispatch.scripted import call


@pytest.mark.parametrize(
    ("gateways", "skills", "reason"),
    [(MAX_HOPS - 1, 1, None), (MAX_HOPS - 1, 3, None), (MAX_HOPS, 1, Reason.LOOP_DETECTED)],
)
async def test_a_call_passes_only_so_many_gateways_however_many_skills_in_each(runtime, add, gateways, skills, reason):
    agent, plain = add("a"), call()
    path = tuple(f"outer@{number}/skill{skill}" for number in range(gateways) for skill in range(skills))
    run = await runtime.dispatcher.execute(plain._replace(origin=plain.origin._replace(path=path)))
    assert (getattr(run.outcome, "reason", None), len(agent.requests)) == (reason, 0 if reason else 1)


@pytest.mark.parametrize(("hops", "first"), [(16, 0), (17, 1)])
async def test_the_message_for_a_long_loop_names_only_its_last_hops(runtime, add, hops, first):
    add("a")
    plain, path = call(), tuple(f"outer@{number}/work" for number in range(hops - 1))
    run = await runtime.dispatcher.execute(plain._replace(origin=plain.origin._replace(path=path)))
    assert f"gateways: outer@{first}/work -> " in run.outcome.message
