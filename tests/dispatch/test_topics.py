import asyncio
from contextlib import asynccontextmanager

import pytest

from tests import fake_agent as fake
from tests.harness import RpcError

KEYS = {"ann": "a" * 32, "bob": "b" * 32}


@pytest.fixture
async def gateway(serve, worker):
    agents = {"worker": {"url": worker.url}, "flow": {"type": "workflow", "steps": [{"skill": "echo"}] * 2}}
    return await serve(agents=agents, callers={name: {"key": key} for name, key in KEYS.items()})


@pytest.fixture
def ann(gateway):
    return gateway.with_key(KEYS["ann"])


@asynccontextmanager
async def subscription(client, topic="done"):
    async with asyncio.timeout(10), client.open("topic.subscribe", topic=topic) as events:
        assert await anext(events) == {"type": "started", "topic": topic}
        yield events


async def test_every_subscriber_gets_the_result(ann):
    async with subscription(ann) as first, subscription(ann) as second:
        result = await ann.execute(replyTopic="done")
        assert await anext(first) == await anext(second) == {"type": "result", **result}


async def test_a_notification_and_a_background_run_reply_there(ann):
    async with subscription(ann) as events:
        body = {"jsonrpc": "2.0", "method": "skill.execute", "params": {"skill": "echo", "replyTopic": "done"}}
        async with ann.session.post(ann.url, json=body, headers=ann.headers):
            assert (await anext(events))["state"] == "completed"
        run = await ann.call("skill.start", skill="echo", replyTopic="done")
        assert (await anext(events))["runId"] == run["runId"]


async def test_a_topic_has_nothing_from_earlier_other_topics_other_callers_or_steps(gateway, ann):
    await ann.execute(replyTopic="done")
    async with subscription(ann) as events:
        await gateway.with_key(KEYS["bob"]).execute(replyTopic="done")
        await ann.execute(replyTopic="other")
        result = await ann.execute("flow", replyTopic="done")
        assert (await anext(events))["runId"] == result["runId"]


async def test_a_call_with_no_answer_is_published_as_an_error_and_the_stream_goes_on(ann, worker):
    worker.queue(fake.fail("no"))
    async with subscription(ann) as events:
        await ann.error("skill.execute", skill="lost", replyTopic="done", correlationId="c1")
        await ann.execute(replyTopic="done")
        error = RpcError((await anext(events))["error"])
        assert (error.reason, error.metadata["correlationId"]) == ("NO_ROUTE", "c1")
        assert (await anext(events))["isError"]
