import json
import random

import pytest

from gateway import Failure, Reason
from gateway.a2a.rest import ROUTES
from tests import fake_agent as fake
from tests.harness import message

OLD = {"message": {"messageId": "m", "role": "ROLE_USER", "content": [{"text": "hello"}]}}


async def ask(gateway, verb, path, body=None, **options):
    async with gateway.session.request(verb, gateway.url + path, json=body, **options) as response:
        return response.status, await response.json()


def reason(body):
    return body["error"]["details"][0]["reason"]


@pytest.mark.parametrize("address", ["", "/agents/worker", "/skills/echo", "/worker"])
async def test_a_message_is_answered_at_each_address_and_under_a_tenant(gateway, address):
    status, body = await ask(gateway, "POST", f"{address}/message:send", {"message": message()})
    assert (status, body["task"]["artifacts"][0]["parts"]) == (200, [{"text": "hello"}])
    status, task = await ask(gateway, "GET", f"{address}/tasks/{body['task']['id']}?historyLength=0")
    assert (status, task["id"], "history" in task) == (200, body["task"]["id"], False)


async def test_the_address_and_the_tenant_choose_the_agent(serve, agent):
    a, b = await agent(skills=["x"]), await agent(skills=["y/z"])
    gateway = await serve(agents={"a": {"url": a.url}, "tasks": {"url": b.url}})
    for address in ("/agents/tasks", "/skills/y%2Fz", "/tasks"):
        assert (await ask(gateway, "POST", f"{address}/message:send", {"message": message()}))[0] == 200
    assert (len(a.sends), len(b.sends)) == (0, 3)


async def test_a_task_id_may_hold_a_slash_and_a_colon(gateway, worker):
    worker.new_id = lambda kind: f"{kind}/1:cancel"
    await ask(gateway, "POST", "/message:send", {"message": message()})
    assert (await ask(gateway, "GET", "/tasks/task%2F1%3Acancel"))[1]["id"] == "task/1:cancel"


async def test_the_old_version_has_its_own_dialect(gateway, worker):
    worker.queue(fake.ask("Which?"))
    _, body = await ask(gateway, "POST", "/v1/message:send", OLD | {"configuration": {"blocking": True}})
    assert body["task"]["status"]["message"]["content"] == [{"text": "Which?"}]
    _, task = await ask(gateway, "POST", f"/v1/tasks/{body['task']['id']}:cancel")
    assert task["status"]["state"] == "TASK_STATE_CANCELLED"
    status, body = await ask(gateway, "GET", "/v1/tasks/nothing")
    assert status == 404 and "not found" in body["message"]


async def test_a_stream_that_fails_early_gets_a_status_and_later_an_error_event(gateway, worker, slow_clock):
    status, body = await ask(gateway, "GET", "/tasks/nothing:subscribe")
    assert (status, reason(body)) == (404, "TASK_NOT_FOUND")
    worker.queue(fake.ack(), fake.hang())
    slow_clock.until(lambda: gateway.runtime.active.by_task)
    options = {"json": {"message": message()}, "headers": {"X-Gateway-Timeout-Ms": "1500"}}
    async with gateway.session.post(f"{gateway.url}/message:stream", **options) as response:
        first, *_, last = (await response.text()).strip().split("\n\n")
    assert "task" in json.loads(first.removeprefix("data: "))
    assert reason(json.loads(last.removeprefix("event: error\ndata: "))) == "DEADLINE_EXCEEDED"


async def test_callers_and_rates_hold(serve, worker):
    callers = {"ann": {"key": "a", "rate": "1/hour"}, "bob": {"key": "b"}}
    gateway = await serve(agents={"worker": {"url": worker.url}}, callers=callers)
    send = (gateway, "POST", "/message:send", {"message": message()})
    assert (await ask(*send))[0] == 401
    _, body = await ask(*send, headers={"X-API-Key": "a"})
    assert (await ask(*send, headers={"X-API-Key": "a"}))[0] == 429
    assert (await ask(gateway, "GET", f"/tasks/{body['task']['id']}", headers={"X-API-Key": "b"}))[0] == 404
    assert (await ask(gateway, "GET", "/extendedAgentCard", headers={"X-API-Key": "b"}))[1]["skills"][0]["id"] == "echo"
    assert len(worker.sends) == 1


async def test_work_that_may_have_run_never_gets_a_status_that_invites_a_retry(gateway, worker):
    worker.queue(fake.work(), fake.reset())
    status, body = await ask(gateway, "POST", "/message:send", {"message": message()})
    assert (status, reason(body)) == (500, "OUTCOME_UNKNOWN")


async def test_a_wrong_path_is_not_taken_for_a_lost_task(gateway):
    status, body = await ask(gateway, "GET", "/tasks/a/b/c")
    assert (status, body["error"]["details"]) == (404, [])


async def test_webhooks_are_added_listed_and_removed(serve, worker, agent):
    gateway = await serve(agents={"worker": {"url": worker.url}}, push={"allow": ["127.0.0.1"]})
    worker.queue(fake.ask())
    path = f"/tasks/{(await gateway.execute())['taskId']}/pushNotificationConfigs"
    _, config = await ask(gateway, "POST", path, {"id": "w", "url": f"{(await agent()).url}/hook"})
    assert (await ask(gateway, "GET", path))[1]["configs"] == [config] == [(await ask(gateway, "GET", f"{path}/w"))[1]]
    await ask(gateway, "DELETE", f"{path}/w")
    assert (await ask(gateway, "GET", path))[1]["configs"] == []


async def test_no_odd_request_crashes(gateway, caplog):
    rng = random.Random(1)
    odd = [
        None,
        True,
        -1,
        1.5,
        "",
        "x",
        "\ud83d",
        [],
        [[]],
        [{}],
        {},
        {"a": []},
        [{"file": 1}],
        [{"data": {"data": 1}}],
    ]
    keys = ["message", "configuration", "metadata", "tenant", "config", "url", "id", "request", "parent"]
    inner = ["parts", "content", "role", "taskId", "contextId", "metadata", "messageId"]
    queries = [
        "",
        "?pageSize=x",
        "?historyLength=-1",
        "?status=3",
        "?pageToken=%ff",
        "?statusTimestampAfter=1",
        "?id=%00",
    ]
    for _ in range(400):
        route = rng.choice(ROUTES)
        sent = message(content=[{"text": "a"}]) | {rng.choice(inner): rng.choice(odd)}
        body = rng.choice(
            [rng.choice(odd), {"message": sent}, {"message": message(), rng.choice(keys): rng.choice(odd)}]
        )
        path = route.path.format(id=rng.choice(["a", "%00", "%ff"]), taskId="t") + rng.choice(queries)
        async with gateway.session.request(route.verb, gateway.url + path, json=body) as response:
            assert response.status < 500, (path, body, await response.text())
    assert not [record for record in caplog.records if record.levelname == "ERROR"]


async def refuse_the_user(request):
    raise Failure(Reason.UNAUTHENTICATED, "The user's token has expired.")


async def test_a_flow_that_has_done_work_is_not_answered_with_401_which_clients_send_again(serve, worker):
    flow = {"type": "workflow", "steps": [{"skill": "echo"}, {"skill": "late"}]}
    late = {"type": "function", "call": f"{__name__}:refuse_the_user"}
    gateway = await serve(
        agents={"worker": {"url": worker.url}, "late": late, "flow": flow}, gateway={"default": "flow"}
    )
    body = {"message": message(), "tenant": "flow"}
    async with gateway.session.post(
        f"{gateway.url}/message:send", json=body, headers={"A2A-Version": "1.0"}
    ) as response:
        (info,) = (await response.json())["error"]["details"]
    assert (response.status, info["reason"], info["metadata"]["ran"]) == (500, "UNAUTHENTICATED", "perhaps")
