"""Ways in and out that carry content although they are no message and no answer."""

import pytest

from gateway import Gateway
from tests import fake_agent as fake
from tests.guards.test_guards import SECRET, SSN, clean
from tests.harness import Client, message

FLOW = {"type": "workflow", "steps": [{"skill": "echo"}]}


async def test_the_conversation_of_a_guarded_flows_step_stays_guarded(serve, worker):
    worker.always(fake.artifact(SECRET))
    agents = {"a": {"url": worker.url}, "inner": FLOW, "hr": {"type": "workflow", "steps": [{"skill": "inner"}]}}
    guards = {"pii": {"skills": "hr", "redact": SSN}, "other": {"skills": "other", "block": "redacted"}}
    gateway = await serve(agents=agents, guards=guards)
    await gateway.execute("hr")
    step = next(run for run in (await gateway.call("run.list"))["runs"] if run["skill"] == "echo")
    for _ in range(2):
        assert (await gateway.execute("echo", contextId=step["contextId"]))["text"] == "[redacted]"


@pytest.mark.parametrize("skill", ["crash", "flow"])
async def test_an_exceptions_message_is_guarded(aiohttp_server, session, skill):
    def crash(request):
        raise KeyError(SECRET)

    flow = {"type": "workflow", "steps": [{"skill": "crash"}]}
    async with Gateway({"agents": {"flow": flow}, "guards": {"pii": {"skills": skill, "redact": SSN}}}) as gateway:
        gateway.register("crash", crash)
        client = Client(session, str((await aiohttp_server(gateway.app())).make_url("/")))
        assert (await gateway.execute(skill)).is_error
        runs = [await client.call("run.get", runId=run["runId"]) for run in (await client.call("run.list"))["runs"]]
        assert clean(runs) and "KeyError" in runs[-1]["detail"]


@pytest.mark.parametrize("rule", ["redact", "block"])
async def test_the_metadata_of_a_cancel_is_guarded_and_never_stops_the_cancel(serve, worker, rule):
    worker.queue(fake.ask())
    gateway = await serve(agents={"a": {"url": worker.url}}, guards={"pii": {rule: SSN}})
    task_id = (await gateway.execute())["taskId"]
    await gateway.call("CancelTask", id=task_id, metadata={"why": SECRET})
    assert worker.cancels == [task_id] and clean([call.params for call in worker.calls])


@pytest.mark.parametrize("name", ["id", "code", "state", "timestamp"])
async def test_a_field_that_is_only_named_like_an_id_is_guarded(serve, worker, name):
    gateway = await serve(agents={"a": {"url": worker.url}}, guards={"pii": {"redact": SSN}})
    await gateway.call("SendMessage", message=message(**{name: SECRET}))
    assert clean(worker.sends[0].params)


@pytest.mark.parametrize("via", ["step", "jsonrpc", "http+json"])
@pytest.mark.parametrize("reason", ["REFUSED", "BUDGET_EXCEEDED"])
async def test_a_refusal_by_a_step_or_an_inner_gateway_goes_to_no_other_agent(serve, worker, agent, via, reason):
    spare = await agent(skills=["job"])
    rules = {"agents": {"worker": {"url": worker.url, "price": {"call": 2}}}, "callers": {"ann": {"key": "ann"}}}
    if reason == "REFUSED":
        rules["guards"] = {"strict": {"agents": "worker", "block": "hello"}}
    else:
        rules["callers"]["ann"]["budget"] = "1/day"
    rules["agents"]["flow"] = {"type": "workflow", "skills": "job", "steps": [{"skill": "echo"}]}
    first = "flow" if via == "step" else "inner"
    if first == "inner":
        inner = {
            "url": (await serve(**rules)).url,
            "binding": via,
            "stream": False,
            "headers": {"Authorization": "Bearer ann"},
        }
        rules = {"agents": {"inner": inner}}
    rules["agents"]["spare"] = {"url": spare.url}
    ann = (await serve(**rules)).with_key("ann")
    error = await ann.error("skill.execute", skill="job", content="hello", targets=[first, "spare"])
    assert (error.reason, error.ran, spare.sends) == (reason, "no", [])
