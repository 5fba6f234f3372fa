import sys

import pytest
from aiohttp import web

from tests import fake_agent as fake

TYPES = ["a2a", "http", "function", "command"]


def touch(request):
    with open(request.content, "a") as file:
        file.write("x")
    return "real"


@pytest.fixture
async def entry_of(agent, aiohttp_server, tmp_path):
    """An entry of each type. It answers `real`, and marks the file `calls` each time."""
    calls = tmp_path / "calls"
    calls.touch()

    async def mark(_):
        calls.write_text(calls.read_text() + "x")
        return web.Response(text="real")

    async def entry_of(kind):
        if kind == "a2a":
            return {"url": (await agent()).always(mark, fake.artifact("real")).url}
        if kind == "http":
            app = web.Application()
            app.router.add_post("/", mark)
            return {"url": str((await aiohttp_server(app)).make_url("/"))}
        if kind == "function":
            return {"call": f"{__name__}:touch"}
        return {"command": [sys.executable, "-c", "open('calls', 'a').write('x'); print('real', end='')"]}

    return entry_of


@pytest.mark.parametrize("kind", TYPES)
async def test_each_mode_holds_for_each_type_directly_in_flows_and_behind_a_gateway(serve, entry_of, tmp_path, kind):
    entry = {"type": kind, **await entry_of(kind)}
    agents = {
        "writer": entry | {"skills": "writer", "mock": "mocked"},
        "reader": entry | {"skills": "reader", "read_only": True},
    }
    for name in ("writer", "reader"):
        agents[f"{name}-flow"] = {"type": "workflow", "steps": [{"skill": name}]}
    inner = await serve(agents=agents)
    edge = await serve(agents={"inner": {"url": inner.url}})
    calls = tmp_path / "calls"
    for mode, name, text in [
        ("real", "writer", "real"),
        ("dry_run", "writer", None),
        ("dry_run", "reader", None),
        ("simulate", "writer", "mocked"),
        ("simulate", "reader", None),
        ("preview", "writer", None),
        ("preview", "reader", "real"),
        ("deterministic", "reader", None),
    ]:
        for gateway in (inner, edge):
            for skill in (name, f"{name}-flow"):
                calls.write_text("")
                result = await gateway.execute(skill, str(calls), mode=mode)
                expected = ("completed" if text else "skipped", text or "", "x" * (text == "real"))
                assert (result["state"], result["text"], calls.read_text()) == expected, (mode, skill)


async def test_deterministic_calls_only_read_only_agents_whose_card_has_the_pinned_version(serve, agent):
    worker = await agent()
    entries = {
        "pinned": {"read_only": True, "version": "1.0.0"},
        "drifted": {"read_only": True, "version": "0.9.0"},
        "writer": {"version": "1.0.0"},
    }
    gateway = await serve(agents={name: {"url": worker.url, **entry} for name, entry in entries.items()})
    states = [(await gateway.execute(targets=name, mode="deterministic"))["state"] for name in entries]
    assert (states, len(worker.executions)) == (["completed", "skipped", "skipped"], 1)


async def test_a_preview_does_not_fail_over_to_an_agent_that_writes(serve, agent):
    reader, writer = (await agent()).always(fake.http(503)), await agent()
    agents = {"reader": {"url": reader.url, "read_only": True, "retry": 1}, "writer": {"url": writer.url}}
    error = await (await serve(agents=agents)).error("skill.execute", skill="echo", mode="preview")
    assert (error.reason, writer.sends) == ("AGENT_UNAVAILABLE", [])


@pytest.fixture
async def reader(agent):
    return await agent(skills=["read"])


@pytest.fixture
async def writer(agent):
    return await agent(skills=["write"])


@pytest.fixture
async def gateway(serve, reader, writer):
    router = {"type": "router", "router": {"skill": "read"}}
    steps = [{"skill": "read"}, {"skill": "write"}]
    agents = {
        "reader": {"url": reader.url, "read_only": True, "mock": {"route": "on"}},
        "writer": {"url": writer.url, "mock": "mocked"},
        "flow": {"type": "workflow", "steps": steps, "read_only": True},
        "quoting": {"type": "workflow", "steps": [steps[1], {"skill": "read", "content": "<{{write.data.id}}>"}]},
        "desk": {**router, "routes": {"on": {"skill": "write"}}},
        "broken": {**router, "routes": {"on": {"skill": "write"}, "off": {"skill": "lost"}}},
    }
    return await serve(agents=agents)


async def test_a_dry_run_resolves_every_step_and_route(gateway, reader, writer):
    events = await gateway.stream("skill.stream", skill="desk", mode="dry_run")
    resolved = {event["id"]: event["agent"] for event in events if event["type"] == "step" and "agent" in event}
    assert (resolved, events[-1]["state"]) == ({"router": "reader", "routes.on": "writer"}, "skipped")
    error = await gateway.error("skill.execute", skill="broken", mode="dry_run")
    assert (error.reason, error.metadata["step"], reader.sends + writer.sends) == ("NO_ROUTE", "routes.off", [])


async def test_a_router_follows_its_mock_and_previews_up_to_the_first_writer(gateway, reader, writer):
    assert (await gateway.execute("desk", mode="simulate"))["text"] == "mocked"
    assert (await gateway.execute("desk", "on", mode="preview"))["state"] == "skipped"
    assert (len(reader.sends), writer.sends) == (1, [])


async def test_a_skipped_step_fills_a_template_with_nothing(gateway):
    assert (await gateway.execute("quoting", mode="preview"))["text"] == "<>"


async def test_a_preview_stays_one_through_an_answer_and_a_resume(gateway, reader, writer):
    reader.queue(fake.ask("which?")).queue(fake.fail("not now"))
    asked = await gateway.execute("flow", mode="preview")
    failed = await gateway.call("skill.execute", taskId=asked["taskId"], content="this")
    assert (await gateway.call("run.resume", runId=failed["runId"]))["state"] == "skipped"
    assert (len(reader.executions), writer.sends) == (3, [])


@pytest.mark.parametrize("mode", ["dry_run", "simulate", "preview"])
async def test_a_rehearsed_answer_does_not_move_a_real_flow_on(gateway, writer, mode):
    writer.queue(fake.ask("sure?"))
    task_id = (await gateway.execute("flow"))["taskId"]
    assert (await gateway.call("skill.execute", taskId=task_id, content="no", mode=mode))["state"] == "skipped"
    assert (await gateway.call("skill.execute", taskId=task_id, content="yes"))["text"] == "yes"


@pytest.mark.parametrize("skill", ["write", "flow"])
@pytest.mark.parametrize("chained", [False, True])
async def test_a_replay_gives_the_recorded_answer_and_calls_nothing(gateway, serve, writer, skill, chained):
    if chained:
        gateway = await serve(agents={"inner": {"url": gateway.url}})
    recorded = await gateway.execute(skill, "first", payload={"n": 1}, record=True)
    replayed = await gateway.execute(skill, "second", mode="replay", replayOf=recorded["runId"])
    same = ("text", "data", "state", "artifacts", "agent")
    assert [replayed[key] for key in same] == [recorded[key] for key in same]
    assert (replayed["text"], len(writer.sends)) == ("first", 1)


async def test_a_replay_needs_a_recording_of_the_same_skill(gateway, reader, writer):
    plain, other = await gateway.execute("write"), await gateway.execute("read", record=True)
    for params, words in [
        ({}, "needs replayOf"),
        ({"replayOf": plain["runId"]}, "no recorded answer"),
        ({"replayOf": other["runId"]}, "of the skill 'read'"),
        ({"replayOf": "nothing"}, "not found"),
    ]:
        assert words in (await gateway.error("skill.execute", skill="write", mode="replay", **params)).message
    assert len(writer.sends) == 1


async def test_one_caller_cannot_replay_anothers_run(serve, writer):
    gateway = await serve(agents={"w": {"url": writer.url}}, callers={name: {"key": name * 32} for name in "ab"})
    recorded = await gateway.with_key("a" * 32).execute("write", record=True)
    error = await gateway.with_key("b" * 32).error("skill.execute", replayOf=recorded["runId"])
    assert error.reason == "TASK_NOT_FOUND"
