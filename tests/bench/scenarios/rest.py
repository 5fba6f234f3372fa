"""A call over A2A's HTTP+JSON binding."""

from collections.abc import AsyncIterator

from tests.bench import wire
from tests.bench.load import Call, execute
from tests.bench.report import Figure, ratio
from tests.bench.rig import Rig

SEND = Call(
    "/skills/plain/message:send",
    lambda n: wire.message(f"{n}:0"),
    lambda n, reply: wire.text_of(*reply["task"]["artifacts"]) == f"{n}:1",
)


async def rest(rig: Rig) -> AsyncIterator[Figure]:
    """CPU per A2A send over HTTP+JSON"""
    gateway = await rig.gateway("plain")
    plain, cost = await rig.rounds(rig.cost(execute("plain"), gateway), rig.cost(SEND, gateway))
    yield Figure("plain call", plain, "µs")
    yield Figure("HTTP+JSON send", cost, "µs")
    yield ratio("HTTP+JSON send: to a plain call", cost, plain, at_most=1.3)
