"""A call from a chat client."""

from collections.abc import AsyncIterator

from tests.bench.load import Call, execute
from tests.bench.report import Figure, ratio
from tests.bench.rig import Rig

COMPLETION = Call(
    "/v1/chat/completions",
    lambda n: {"model": "plain", "messages": [{"role": "user", "content": f"{n}:0"}]},
    lambda n, reply: reply["choices"][0]["message"]["content"] == f"{n}:1",
)


async def chat(rig: Rig) -> AsyncIterator[Figure]:
    """CPU per chat completion"""
    gateway = await rig.gateway("plain")
    plain, cost = await rig.rounds(rig.cost(execute("plain"), gateway), rig.cost(COMPLETION, gateway))
    yield Figure("plain call", plain, "µs")
    yield Figure("chat completion", cost, "µs")
    yield ratio("chat completion: to a plain call", cost, plain, at_most=1.3)
