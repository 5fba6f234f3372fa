import asyncio
import json
import time

import jwt
import pytest
from aiohttp import web
from cryptography.hazmat.primitives.asymmetric import ec

from tests import fake_agent as fake
from tests.harness import RpcError, message

CARD = "/.well-known/agent-card.json"
CALLERS = {
    "alice": {"key": "alice-key"},
    "bob": {"key": "bob-key"},
    "root": {"key": "root-key", "admin": True},
    "web": {"key": "web-key", "skills": ["ech*"]},
    "slow": {"key": "slow-key", "rate": "3/minute"},
}


@pytest.fixture
async def worker(agent):
    return await agent(skills=["delete", "echo"], sequential_ids=True)


@pytest.fixture
async def gateway(serve, agent, worker):
    vault = await agent(skills=["vault"])
    agents = {"worker": {"url": worker.url}, "vault": {"url": vault.url}}
    return await serve(gateway={"default": "vault"}, agents=agents, callers=CALLERS)


@pytest.fixture
def alice(gateway):
    return gateway.with_key("alice-key")


@pytest.fixture
def bob(gateway):
    return gateway.with_key("bob-key")


async def test_a_key_goes_in_either_header_and_no_further(gateway, worker):
    for headers in ({}, {"Authorization": "Bearer wrong"}, {"X-API-Key": "alice-ke"}, {"Authorization": "alice-key"}):
        async with gateway.post("skill.list", headers=headers) as response:
            assert (response.status, (await response.json())["error"]["code"]) == (401, -31007)
    await gateway.execute(headers={"X-API-Key": "alice-key"})
    await gateway.execute(headers={"Authorization": "bearer alice-key"})
    assert "alice" not in str([call.headers for call in worker.sends])


async def test_what_a_caller_may_not_use_is_invisible(gateway):
    limited = gateway.with_key("web-key")
    async with limited.get(CARD) as response:
        shown = [await response.text(), await limited.call("skill.list"), await limited.call("agent.list")]
    assert response.headers["Cache-Control"].startswith("private")
    shown += [await limited.call("skill.resolve", skill="echo"), await limited.call("GetExtendedAgentCard")]
    for params in ({"skill": "delet"}, {"skill": "vaul"}, {"targets": ["vaul"]}, {"skill": "echoes"}):
        shown.append((await limited.error("skill.execute", **params)).message)
    assert "echo" in str(shown) and "delete" not in str(shown) and "vault" not in str(shown)
    async with limited.get(f"/agents/vault{CARD}") as response:
        assert response.status == 404


async def test_a_restricted_caller_always_travels_under_one_of_its_skills(gateway, worker):
    limited = gateway.with_key("web-key")
    assert (await limited.error("skill.execute", skill="delete", targets=["worker"])).reason == "NO_ROUTE"
    await limited.call("skill.execute", targets=["worker", "hidden"])
    sneaky = {"skill": "delete", "skillHint": "delete", "targets": ["hidden"], "tenant": "hidden"}
    await limited.call("SendMessage", message=message(metadata=sneaky), metadata=sneaky, path="/skills/echo/")
    for call in worker.sends:
        assert call.params["metadata"]["skillHint"] == "echo"
        assert "delete" not in json.dumps(call.params) and "hidden" not in json.dumps(call.params)


async def test_a_strangers_card_tells_only_how_to_authenticate_and_is_never_routed_to(gateway, serve):
    cards = []
    for address in ("/agents/worker", "/agents/nobody"):
        async with gateway.get(address + CARD) as response:
            cards.append((await response.text()).replace(address, ""))
    assert cards[0] == cards[1] and "securitySchemes" in cards[0] and "echo" not in cards[0]
    known = {"url": gateway.url, "headers": {"X-API-Key": "web-key"}}
    edge = await serve(agents={"stranger": {"url": gateway.url}, "known": known})
    assert [(skill["id"], skill["agents"]) for skill in (await edge.call("skill.list"))["skills"]] == [
        ("echo", ["known"])
    ]


async def test_runs_and_tasks_belong_to_their_caller(gateway, alice, bob, worker):
    worker.queue(fake.ask())
    asked = await alice.execute(idempotencyKey="k")
    task_id, run_id = asked["taskId"], asked["runId"]
    for method, params in [
        *((name, {"id": task_id}) for name in ("GetTask", "CancelTask", "SubscribeToTask")),
        *((name, {"runId": run_id}) for name in ("run.get", "run.cancel", "run.resume")),
        ("skill.execute", {"taskId": task_id}),
        ("skill.execute", {"replayOf": run_id}),
        ("SendMessage", {"message": message(taskId=task_id)}),
        ("SendMessage", {"message": message(referenceTaskIds=[task_id]), "tenant": "worker"}),
        ("ListTaskPushNotificationConfigs", {"taskId": task_id}),
    ]:
        assert (await bob.error(method, **params)).code == -32001, method
    assert len(worker.calls) == 1
    assert (await bob.call("ListTasks"))["tasks"] == []
    assert run_id not in str(await bob.call("run.list"))
    assert (await bob.execute(idempotencyKey="k"))["runId"] != run_id
    assert (await gateway.with_key("root-key").call("run.get", runId=run_id))["caller"] == "alice"


async def test_ids_that_an_agent_issues_again_change_hands(alice, bob, worker):
    worker.always(fake.ask())
    old = await alice.execute()
    worker.tasks.clear()
    new = await bob.execute(content="bob's secret")
    assert old["taskId"] == new["taskId"]
    for method in ("GetTask", "CancelTask"):
        assert (await alice.error(method, id=old["taskId"])).code == -32001
    assert (await alice.error("run.cancel", runId=old["runId"])).code == -32001
    await alice.execute(contextId=old["contextId"])
    assert worker.executions[-1]["contextId"] != new["contextId"]
    assert worker.cancels == [] and (await bob.call("GetTask", id=new["taskId"]))["id"] == new["taskId"]


async def test_two_callers_can_both_say_default(alice, bob, worker):
    for caller in (alice, bob, alice):
        task = (await caller.call("SendMessage", message=message(contextId="default"), tenant="worker"))["task"]
        assert task["contextId"] == task["history"][0]["contextId"] == "default"
    first, second, third = (sent["contextId"] for sent in worker.executions)
    assert first == third != second and "default" not in (first, second)
    await bob.execute(contextId=first)
    assert worker.executions[-1]["contextId"] != first


async def test_a_conversation_that_the_agent_began_is_its_callers_alone_and_only_until_it_expires(
    serve, worker, slow_clock
):
    gateway = await serve(gateway={"retention": 1}, agents={"worker": {"url": worker.url}}, callers=CALLERS)
    slow_clock.until(lambda: len(worker.executions) == 3)
    context_id = (await gateway.with_key("alice-key").execute())["contextId"]
    await gateway.with_key("alice-key").execute(contextId=context_id)
    await gateway.with_key("bob-key").execute(contextId=context_id)
    await asyncio.sleep(1.1)
    await gateway.with_key("alice-key").execute(contextId=context_id)
    assert [sent["contextId"] == context_id for sent in worker.executions[1:]] == [True, False, False]


async def test_a_rate_counts_the_members_of_a_batch(gateway, alice):
    slow = gateway.with_key("slow-key")
    batch = [{"jsonrpc": "2.0", "id": number, "method": "skill.list"} for number in range(3)]
    async with slow.session.post(slow.url, json=batch, headers=slow.headers) as response:
        assert response.status == 200
    async with slow.post("skill.list") as response:
        assert (response.status, (await response.json())["error"]["code"]) == (429, -31006)
        assert 0 < int(response.headers["Retry-After"]) <= 60
    assert (await alice.execute())["state"] == "completed"


async def test_jwts_are_checked_and_their_keys_can_rotate(serve, aiohttp_server, worker):
    keys = {name: ec.generate_private_key(ec.SECP256R1()) for name in ("old", "new")}
    published = ["old"]

    async def key_set(request):
        jwk = jwt.algorithms.ECAlgorithm.to_jwk
        return web.json_response({"keys": [jwk(keys[kid].public_key(), True) | {"kid": kid} for kid in published]})

    def token(kid="old", signer=None, **claims):
        claims = {"iss": "issuer", "aud": "gateway", "sub": "someone", "exp": time.time() + 60} | claims
        return jwt.encode(claims, keys[signer or kid], "ES256", {"kid": kid})

    app = web.Application()
    app.router.add_get("/", key_set)
    table = {"issuer": "issuer", "audience": "gateway", "skills": "echo"}
    table["jwks_url"] = str((await aiohttp_server(app)).make_url("/"))
    gateway = await serve(agents={"w": {"url": worker.url}}, jwt=table, callers={"ops": {"subject": "svc-1"}})

    unsigned = jwt.encode({"iss": "issuer", "aud": "gateway", "sub": "a", "exp": 2**40}, None, "none", {"kid": "old"})
    for bad in (token(iss="x"), token(aud="x"), token(exp=1), token(signer="new"), token("new"), unsigned, "a.b.c"):
        assert (await gateway.with_key(bad).error("skill.list")).reason == "UNAUTHENTICATED"
    assert (await gateway.with_key(token(sub="ops")).error("skill.execute", skill="delete")).reason == "NO_ROUTE"
    assert (await gateway.with_key(token(sub="svc-1")).execute("delete"))["state"] == "completed"
    published[:] = ["new"]
    assert (await gateway.with_key(token("new")).execute())["state"] == "completed"
    assert (await gateway.with_key(token("old")).error("skill.list")).reason == "UNAUTHENTICATED"


async def test_a_chained_gateways_hints_do_not_show_skills_that_the_caller_may_not_use(serve, worker):
    inner = await serve(agents={"a": {"url": worker.url}})
    edge = await serve(agents={"inner": {"url": inner.url, "skills": ["echoes"]}}, callers=CALLERS)
    error = await edge.with_key("web-key").error("skill.execute", skill="echoes")
    assert (error.reason, error.message) == ("NO_ROUTE", "Agent 'inner' has no route for this call.")


async def test_a_removed_key_ends_its_subscription_to_a_task(serve, worker):
    release = asyncio.Event()
    worker.queue(fake.ack(), fake.wait(release))
    gateway = await serve(agents={"a": {"url": worker.url}}, callers=CALLERS)
    alice = gateway.with_key("alice-key")
    task = (await alice.call("SendMessage", message=message(), configuration={"returnImmediately": True}))["task"]
    async with alice.open("SubscribeToTask", id=task["id"]) as events:
        await anext(events)
        await gateway.reload("alice-key", "another-key")
        release.set()
        with pytest.raises(RpcError, match="UNAUTHENTICATED"):
            await anext(events)
