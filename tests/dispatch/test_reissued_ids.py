"""An agent that counts its ids from 1 gives Bob the ids that Alice had before it restarted."""

import asyncio

import pytest

from gateway.config.load import load_settings
from gateway.inbound.a2a import methods as a2a_methods
from tests import fake_agent as fake
from tests.harness import eventually, message

CALLERS = {"alice": {"key": "alice"}, "bob": {"key": "bob"}}


@pytest.fixture
async def worker(agent):
    return (await agent(sequential_ids=True, streaming=False)).always(fake.ask())


@pytest.fixture
async def gateway(serve, worker):
    return await serve(agents={"worker": {"url": worker.url}}, callers=CALLERS)


async def begin(gateway, worker, key, slow):
    """A slow agent leaves the caller with ids of the gateway's."""
    if slow:
        worker.queue(fake.sleep(0.3), fake.ask())
    params = {"message": message(messageId="same"), "configuration": {"returnImmediately": slow}}
    task = (await gateway.with_key(key).call("SendMessage", **params))["task"]
    await eventually(lambda: not gateway.runtime.ledger.live)
    assert (task["id"] != "task-1") == slow
    return task


@pytest.mark.parametrize(("alice_slow", "bob_slow"), [(True, False), (False, True), (True, True)])
async def test_ids_of_the_gateways_do_not_hide_the_change_of_hands(gateway, worker, monkeypatch, alice_slow, bob_slow):
    monkeypatch.setattr(a2a_methods, "PATIENCE", 0.05)
    old = await begin(gateway, worker, "alice", alice_slow)
    worker.tasks.clear()
    new = await begin(gateway, worker, "bob", bob_slow)
    alice = gateway.with_key("alice")
    assert (await alice.error("GetTask", id=old["id"])).code == -32001
    await alice.execute(contextId=old["contextId"])
    await gateway.with_key("bob").execute(contextId=new["contextId"])
    assert [sent["contextId"] == "context-1" for sent in worker.executions[-2:]] == [False, True]


async def test_the_old_owner_is_kept_out_before_the_gateway_has_heard_of_the_new_task(gateway, worker):
    alice, release = gateway.with_key("alice"), asyncio.Event()
    task_id = (await alice.execute())["taskId"]
    worker.tasks.clear()
    worker.queue(fake.work(), fake.wait(release))
    bobs = asyncio.create_task(gateway.with_key("bob").execute())
    await worker.until(lambda: task_id in worker.tasks)
    for method, params in (
        ("GetTask", {"id": task_id}),
        ("CancelTask", {"id": task_id}),
        ("skill.execute", {"taskId": task_id}),
    ):
        assert (await alice.error(method, **params)).code == -32001
    release.set()
    assert ((await bobs)["state"], len(worker.sends)) == ("completed", 2)


async def test_a_task_is_never_looked_for_at_another_address(gateway, worker, agent):
    task_id = (await gateway.with_key("alice").execute())["taskId"]
    moved = await agent(sequential_ids=True)
    gateway.config.write_text(gateway.config.read_text().replace(worker.url, moved.url))
    await gateway.runtime.reload(load_settings(gateway.config))
    await gateway.with_key("bob").execute()
    assert (await gateway.with_key("alice").error("GetTask", id=task_id)).reason == "AGENT_UNAVAILABLE"
