"""A guard covers what was stored before the file had it, or had it as it is now."""

import json

import pytest

from tests import fake_agent as fake
from tests.harness import RpcError
from tests.issuer import Issuer

SECRET, SSN = "123-45-6789", r"\d{3}-\d{2}-\d{4}"
FLOW = {"type": "workflow", "steps": [{"skill": "echo"}]}


@pytest.fixture
def restart(serve, worker, tmp_path):
    """Starts a gateway on the same store each time."""

    def restart(agents=None, **guard):
        agents = agents or {"a": {"url": worker.url}, "flow": FLOW}
        settings = {"store": str(tmp_path / "db"), "capture": "all"}
        return serve(agents=agents, gateway=settings, guards={"pii": guard} if guard else {})

    return restart


async def said(call):
    try:
        return json.dumps(await call)
    except RpcError as error:
        return str(error)


async def every_read(gateway, run):
    ids = {"runId": run["runId"]}
    return {
        "get": await said(gateway.call("run.get", **ids)),
        "list": await said(gateway.call("run.list")),
        "task": await said(gateway.call("GetTask", id=run.get("taskId", "none"))),
        "tasks": await said(gateway.call("ListTasks", includeArtifacts=True, historyLength=9)),
        "replay": await said(gateway.execute(run["skill"], mode="replay", replayOf=run["runId"])),
        "repeat": await said(gateway.execute(run["skill"], SECRET, idempotencyKey="k")),
        "resume": await said(gateway.call("run.resume", **ids)) if run["state"] == "completed" else "",
    }


@pytest.mark.parametrize("skill", ["echo", "flow"])
@pytest.mark.parametrize("script", [fake.echo(), fake.fail(SECRET), fake.rpc_error(-32602, SECRET)])
@pytest.mark.parametrize("change", ["added", "blocks", "edited"])
async def test_no_read_of_an_earlier_run_goes_round_the_guard(restart, worker, skill, script, change):
    before = await restart(**{"skills": skill, "redact": "other"} if change == "edited" else {})
    worker.queue(script)
    assert SECRET in await said(before.execute(skill, SECRET, idempotencyKey="k"))
    runs = (await before.call("run.list"))["runs"]
    await before.runtime.close()
    gateway = await restart(skills=skill, **{"block" if change == "blocks" else "redact": SSN})
    for run in runs:
        reads = await every_read(gateway, run) if run["skill"] == skill else await step_reads(gateway, run)
        assert [name for name, text in reads.items() if SECRET in text] == []
        if run["skill"] == skill:
            assert ("refused" if change == "blocks" else "[redacted]") in reads["get"]
            assert ("refused" if change == "blocks" else "[redacted]") in reads["repeat"]
    assert len(worker.sends) == 1


async def step_reads(gateway, step):
    return {
        "get": await said(gateway.call("run.get", runId=step["runId"])),
        "task": await said(gateway.call("GetTask", id=step.get("taskId", "none"))),
        "replay": await said(gateway.execute(mode="replay", replayOf=step["runId"])),
    }


async def test_the_guard_covers_the_answers_of_an_agent_that_is_gone(restart, worker):
    before = await restart()
    run = await before.execute("echo", SECRET, record=True)
    await before.runtime.close()
    gateway = await restart({"b": {"url": worker.url}}, skills="ech*", redact=SSN)
    assert (await gateway.call("run.get", runId=run["runId"]))["result"]["text"] == "[redacted]"


async def test_a_guard_for_a_group_covers_its_members_earlier_answers_and_nobody_elses(serve, worker, aiohttp_server):
    issuer = await Issuer().start(aiohttp_server)
    callers = {group: {"group": group} for group in ("staff", "hr")}
    gateway = await serve(agents={"a": {"url": worker.url}}, callers=callers, jwt=issuer.jwt)
    people = [gateway.with_key(issuer.token(f"one of {group}", groups=[group])) for group in callers]
    runs = [await one.execute("echo", SECRET, record=True) for one in people]
    await gateway.reload("[agents.a]", f"[guards.pii]\ncallers = 'staff'\nredact = '{SSN}'\n[agents.a]")
    shown = [await one.call("run.get", runId=run["runId"]) for one, run in zip(people, runs, strict=True)]
    assert [run["result"]["text"] for run in shown] == ["[redacted]", SECRET]


async def test_a_guard_sees_a_stored_answer_only_once(restart):
    gateway = await restart(on="answer", call="tests.guards.test_earlier_runs:mark")
    run = await gateway.execute("echo", SECRET, record=True)
    replayed = await gateway.execute("echo", mode="replay", replayOf=run["runId"], record=True)
    for one in (run, replayed):
        assert (await gateway.call("run.get", runId=one["runId"]))["result"]["text"] == f"{SECRET}!"


@pytest.mark.parametrize(("guarded", "sent"), [("echo", "[redacted]"), ("flow", SECRET)])
async def test_a_resumed_flow_gets_its_earlier_steps_answers_as_their_own_guards_leave_them(
    restart, worker, agent, guarded, sent
):
    last = (await agent(skills=["last"])).queue(fake.http(400))
    flow = {"type": "workflow", "steps": [{"skill": "echo"}, {"skill": "last"}]}
    agents = {"a": {"url": worker.url}, "b": {"url": last.url}, "flow": flow}
    before = await restart(agents)
    run_id = (await before.error("skill.execute", skill="flow", content=SECRET)).metadata["runId"]
    await before.runtime.close()
    gateway = await restart(agents, skills=guarded, redact=SSN)
    assert (await gateway.call("run.resume", runId=run_id, repeat=True))["text"] == "[redacted]"
    assert (last.sends[-1].text, len(worker.sends)) == (sent, 1)
