"""A refusal from below admission says when to come back, however the JSON-RPC request was made."""

import pytest

from tests.harness import message

SEND = {"message": message()}


@pytest.mark.parametrize(
    "request_",
    [
        {"id": 1, "method": "skill.execute", "params": {"skill": "echo"}},
        {"method": "skill.execute", "params": {"skill": "echo"}},
        {"id": 1, "method": "SendMessage", "params": SEND},
        {"id": 1, "method": "SendStreamingMessage", "params": SEND},
    ],
    ids=["call", "notification", "send", "stream"],
)
async def test_a_refusal_keeps_its_retry_after(serve, worker, session, request_):
    callers, rule = {name: {"key": name} for name in ("shop", "finance")}, {"approvers": "finance", "max_waiting": 1}
    gateway = await serve(agents={"a": {"url": worker.url}}, callers=callers, approvals={"all": rule})
    await gateway.runtime.fleet.settled()
    shop = gateway.with_key("shop")
    await shop.call("skill.start", skill="echo")
    headers = shop.headers | {"A2A-Version": "1.0"}
    async with session.post(gateway.url, json={"jsonrpc": "2.0", **request_}, headers=headers) as response:
        assert (response.status, response.headers.get("Retry-After")) == (503, "60")
