"""How long a caller waits for a silent agent's task id. The waits are added up, and take no time."""

import asyncio

import pytest

from gateway.runs.stream import Stream
from tests.dispatch.scripted import HOLDER, call, hang
from tests.dispatch.test_sends import chained


@pytest.fixture
def waits(monkeypatch):
    async def ready(stream, seconds):
        while not stream.run.remote:
            await asyncio.sleep(0)
        if stream.run.record.task_id:
            return True
        waits.append(seconds)
        return False

    waits = []
    monkeypatch.setattr(Stream, "ready", ready)
    return waits


@pytest.mark.parametrize(("traits", "least", "most"), [({}, 0.05, 0.05), (HOLDER, 1, 1.25)])
async def test_a_caller_who_asked_for_no_waiting_gets_a_task_on_time(runtime, add, waits, traits, least, most):
    add("a", hang, traits=traits)
    await runtime.sends.send(call(waits=False, detached=True))
    assert least <= sum(waits) <= most


async def test_an_outer_gateway_gets_a_task_on_time_with_few_looks(runtime, add, waits):
    add("a", hang, traits=HOLDER)
    await runtime.sends.stream(chained())
    assert 5 <= sum(waits) <= 6
    assert len(waits) < 15
