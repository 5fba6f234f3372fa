import pytest
from yarl import URL

from gateway.executors.a2a.location import card_locations, endpoint_of
from tests import fake_agent as fake
from tests.harness import eventually

FAST = {"refresh": "50ms"}


async def skills(gateway):
    return [skill["id"] for skill in (await gateway.call("skill.list"))["skills"]]


async def has_skills(gateway, expected):
    async def check():
        return await skills(gateway) == expected

    return await eventually(check)


@pytest.mark.parametrize(
    ("given", "card_path", "path"),
    [
        ("/", "/.well-known/agent-card.json", "/"),
        ("", "/.well-known/agent.json", "/rpc"),
        ("/a2a", "/.well-known/agent-card.json", "/a2a"),
        ("/team/x/", "/team/x/.well-known/agent-card.json", "/team/x/"),
        ("/.well-known/agent-card.json", "/.well-known/agent-card.json", "/"),
        ("/cards/mine.json", "/cards/mine.json", "/rpc"),
    ],
)
async def test_the_card_is_found_wherever_agents_put_it(serve, agent, given, card_path, path):
    worker = await agent(card_path=card_path, path=path)
    assert (await (await serve(agents={"a": {"url": worker.url + given}})).execute())["text"] == "hello"


@pytest.mark.parametrize(
    ("card", "advertised", "endpoint"),
    [
        ("https://proxy/.well-known/agent.json", "http://0.0.0.0:9/rpc", "https://proxy/rpc"),
        ("https://proxy/x/.well-known/agent.json", "http://localhost:9/", "https://proxy/x/"),
        ("https://proxy/x/.well-known/agent.json", "http://localhost:9/x", "https://proxy/x"),
        ("https://proxy/.well-known/agent.json?code=1", "http://[bad", "https://proxy/?code=1"),
    ],
)
def test_only_a_path_is_taken_from_the_card(card, advertised, endpoint):
    assert endpoint_of(URL(card), card_locations(URL(card), None, False)[0], advertised) == URL(endpoint)


async def test_calls_stay_at_the_files_origin_whatever_the_card_says(serve, agent):
    worker, other = await agent(), await agent()
    worker.card = other.card
    await (await serve(agents={"a": {"url": worker.url}})).execute()
    assert (len(worker.sends), other.calls) == (1, [])


async def test_an_agent_with_no_card_works_from_its_entry(serve, agent):
    worker = await agent(card_path=None, version="0.3", path="/rpc")
    entry = {"url": worker.url, "endpoint": "/rpc", "protocol": "0.3.0", "skills": "echo"}
    assert (await (await serve(agents={"a": entry})).execute())["text"] == "hello"


@pytest.mark.parametrize("version", ["1.0", "0.3"])
async def test_the_extended_card_is_read_with_the_agents_credentials(serve, agent, version):
    credentials = {"Authorization": "Bearer s3cret"}
    worker = await agent(version=version, extended_skills=["private"], require=credentials, private_card=True)
    assert await skills(await serve(agents={"a": {"url": worker.url, "headers": credentials}})) == ["echo", "private"]


async def test_a_refresh_follows_the_card_and_keeps_listed_skills(serve, agent):
    worker = await agent(etag=True, skills=["old"])
    gateway = await serve(gateway=FAST, agents={"a": {"url": worker.url}, "b": {"url": worker.url, "skills": ["mine"]}})
    await worker.until(lambda: any("If-None-Match" in fetch.headers for fetch in worker.card_fetches))
    assert await skills(gateway) == ["mine", "old"]
    worker.card["skills"] = [fake.skill("new")]
    assert await has_skills(gateway, ["mine", "new"])


@pytest.mark.parametrize("fault", [fake.http(500), fake.http(404), fake.http(200, body="<html>")])
async def test_the_last_good_card_is_kept(serve, agent, fault):
    worker = await agent()
    gateway = await serve(gateway=FAST, agents={"a": {"url": worker.url}})
    await skills(gateway)
    worker.always(fault, on="card")
    await worker.until(lambda: len(worker.card_fetches) > 5)
    assert (await gateway.execute())["agent"] == "a"


async def test_agents_that_are_down_or_hang_do_not_stop_the_others_and_join_later(serve, agent):
    up, down, hanging = await agent(), await agent(skills=["late"]), await agent()
    await down.stop()
    hanging.always(fake.hang(), on="card")
    gateway = await serve(agents={"hanging": {"url": hanging.url}, "down": {"url": down.url}, "up": {"url": up.url}})
    assert (await gateway.execute())["agent"] == "up"
    assert "hanging, down" in (await gateway.error("skill.execute", skill="late")).message
    await down.start()
    assert await has_skills(gateway, ["echo", "late"])


async def test_the_first_call_waits_for_a_slow_card(serve, agent):
    best, other = await agent(), await agent()
    best.queue(fake.sleep(0.3), on="card")
    gateway = await serve(agents={"other": {"url": other.url}, "best": {"url": best.url, "priority": 1}})
    route = await gateway.call("skill.resolve", skill="echo")
    assert (route["rule"], route["candidates"]) == ("skill", ["best", "other"])
    assert "highest priority (1)" in route["rationale"]


async def test_a_restart_during_an_outage_does_not_change_routing(spawn, agent):
    owner, general = await agent(skills=["refund"]), await agent()
    agents = {"owner": {"url": owner.url, "retry": 1}, "general": {"url": general.url}}
    gateway = await spawn(gateway={"default": "general"}, agents=agents)
    await gateway.execute("refund")
    await owner.stop()
    await gateway.stop()
    await gateway.start()
    assert (await gateway.error("skill.execute", skill="refund")).reason == "AGENT_UNAVAILABLE"
    assert general.sends == []


async def test_the_default_agent_does_not_get_the_work_of_one_whose_card_was_never_read(serve, agent):
    billing, hr = await agent(skills=["refund"]), await agent(skills=["leave"])
    await billing.stop()
    gateway = await serve(
        gateway=FAST | {"default": "hr"}, agents={"billing": {"url": billing.url}, "hr": {"url": hr.url}}
    )
    error = await gateway.error("skill.execute", skill="refund")
    assert (error.reason, error.ran, hr.sends) == ("AGENT_UNAVAILABLE", "no", [])
    await billing.start()
    await has_skills(gateway, ["leave", "refund"])
    assert [(await gateway.execute(skill))["agent"] for skill in ("refund", "poetry")] == ["billing", "hr"]


async def test_an_entry_adds_examples_and_a_schema_to_the_skills_of_its_card(serve, agent):
    worker = await agent(skills=[fake.skill("refund") | {"description": "Pays back.", "examples": ["old"]}])
    entry = {"url": worker.url, "skills": ["refund"], "examples": "Refund 17", "input_schema": {"required": ["order"]}}
    gateway = await serve(agents={"a": entry})

    async def described():
        (skill,) = (await gateway.call("skill.list"))["skills"]
        return skill["description"] == "Pays back." and skill

    skill = await eventually(described)
    assert (skill["examples"], skill["inputSchema"]) == (["Refund 17"], {"required": ["order"]})


@pytest.mark.parametrize(("mocked", "skill", "text"), [("a", "refund", "a"), ("ab", "b", "b"), ("ab", "refund", None)])
async def test_simulate_answers_for_a_mocked_agent_that_is_offline(serve, worker, mocked, skill, text):
    await worker.stop()
    gateway = await serve(agents={name: {"url": worker.url, "mock": name} for name in mocked})
    assert (await gateway.error("skill.execute", skill=skill)).reason == "NO_ROUTE"
    if text:
        assert (await gateway.execute(skill, mode="simulate"))["text"] == text
    else:
        assert (await gateway.error("skill.execute", skill=skill, mode="simulate")).reason == "NO_ROUTE"
