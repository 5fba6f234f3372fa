"""The digest that tells a large call's repeat from another call."""

from gateway.core.message import message_of
from gateway.core.pacing import HEAVY
from gateway.dispatch.layers import idempotency
from tests.dispatch.scripted import call

ROWS = {f"row {number}": "x" * 100 for number in range(20_000)}


async def test_a_large_repeat_may_order_its_keys_differently_and_is_digested_in_steps(runtime, add, monkeypatch):
    async def execute(rows):
        plain, lease = call(), runtime.memory.lease()
        lease.charge(2 * HEAVY)
        origin = plain.origin._replace(idempotency_key="k", lease=lease)
        try:
            return await runtime.dispatcher.execute(plain._replace(origin=origin, message=message_of("", rows)))
        finally:
            lease.release()

    paced, passes = idempotency.paced, []
    monkeypatch.setattr(idempotency, "paced", lambda steps, take: passes.append(take) or paced(steps, take))
    agent = add("a")
    first, again = await execute(ROWS), await execute(dict(reversed(ROWS.items())))
    assert (again.record.id, len(agent.requests), len(passes)) == (first.record.id, 1, 2)
