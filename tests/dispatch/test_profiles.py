import pytest

from tests import fake_agent as fake

PROFILES = {"thrifty": {"default": "minimum", "skills": {"review": "best"}}}


@pytest.fixture
async def agents(agent):
    return {name: await agent(name=name, skills=["draft", "review"]) for name in ("usual", "small", "large")}


@pytest.fixture
async def gateway(serve, agents):
    entries = {
        "usual": {"url": agents["usual"].url, "tier": "best-value", "priority": 9},
        "small": {"url": agents["small"].url, "tier": "minimum", "retry": 1},
        "large": {"url": agents["large"].url, "tier": "best"},
        "flow": {"type": "workflow", "steps": [{"skill": "draft"}, {"skill": "review"}]},
    }
    return await serve(agents=entries, profiles=PROFILES)


@pytest.mark.parametrize(
    ("params", "expected"),
    [
        ({"skill": "draft"}, "usual"),
        ({"skill": "draft", "profile": "thrifty"}, "small"),
        ({"skill": "review", "profile": "thrifty"}, "large"),
        ({"skill": "draft", "profile": "thrifty", "targets": ["large", "small"]}, "large"),
    ],
)
async def test_a_profile_puts_its_tier_first_but_not_before_targets(gateway, params, expected):
    assert (await gateway.execute(**params))["agent"] == expected


async def test_the_other_tiers_stand_by_in_their_usual_order(gateway, agents):
    agents["small"].queue(fake.http(503))
    assert (await gateway.execute("draft", profile="thrifty"))["agent"] == "usual"


async def test_resolve_gives_the_tier_type_skills_and_rationale(gateway):
    route = await gateway.call("skill.resolve", skill="draft", profile="thrifty")
    assert (route["tier"], route["type"], route["skills"]) == ("minimum", "a2a", ["draft", "review"])
    assert route["candidates"] == ["small", "usual", "large"]
    assert "'thrifty'" in route["rationale"]


async def test_steps_keep_the_profile_across_a_gateway_a_question_and_a_resume(gateway, serve, agents):
    agents["small"].queue(fake.ask("how long?"))
    agents["large"].queue(fake.fail("not now"))
    edge = await serve(agents={"inner": {"url": gateway.url}})
    asked = await edge.execute("flow", profile="thrifty")
    await edge.call("skill.execute", taskId=asked["taskId"], content="short")
    (failed,) = (await gateway.call("run.list", skill="flow", state="failed"))["runs"]
    assert (await gateway.call("run.resume", runId=failed["runId"]))["text"] == "short"
    assert [len(worker.executions) for worker in agents.values()] == [0, 2, 2]
