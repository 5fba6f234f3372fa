"""Large content is read and written a piece at a time."""

import asyncio
import json
import tracemalloc

import pytest
import ujson

from gateway.a2a.sse import SseReader
from gateway.core.pacing import loads_paced, paced
from gateway.core.pieces import PIECE
from tests.harness import RpcError, message

MIB = 1 << 20
TEXT = "x" * MIB + "😀"


@pytest.fixture
def written(monkeypatch):
    """The length of all that the gateway has encoded in one go."""
    lengths, dumps = [], ujson.dumps

    def measured(*arguments, **options):
        lengths.append(len(text := dumps(*arguments, **options)))
        return text

    monkeypatch.setattr(ujson, "dumps", measured)
    return lengths


def rpc(method, **params):
    return {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("", rpc("skill.execute", skill="echo", content=TEXT)),
        ("", rpc("skill.execute", skill="echo", content=TEXT, record=True)),
        ("", [rpc("skill.execute", skill="echo", content=TEXT)] * 2),
        ("", rpc("skill.stream", skill="echo", content=TEXT)),
        ("skills/echo/message:send", {"message": message(TEXT)}),
        ("skills/echo/message:stream", {"message": message(TEXT)}),
        ("v1/chat/completions", {"model": "echo", "messages": [{"role": "user", "content": TEXT}]}),
    ],
    ids=["call", "stored", "batch", "stream", "rest", "rest stream", "chat"],
)
async def test_large_content_is_never_encoded_in_one_go(gateway, written, path, body):
    async with gateway.session.post(f"{gateway.url}/{path}", json=body, headers={"A2A-Version": "1.0"}) as response:
        assert TEXT in await response.text()
    assert sum(written) > 2 * MIB and max(written) <= 2 * PIECE


async def test_a_large_call_has_the_same_key_digest_in_pieces_as_whole(gateway, worker):
    """Padding makes the first request large and changes nothing of its work."""
    call = {"skill": "echo", "payload": {"b": [1.5] * 9, "a": "я" * 9}, "idempotencyKey": "k"}
    padded = json.dumps(rpc("skill.execute", **call)) + " " * MIB
    async with gateway.session.post(gateway.url, data=padded) as response:
        first = (await response.json())["result"]
    assert (await gateway.call("skill.execute", **call))["runId"] == first["runId"] and len(worker.sends) == 1
    with pytest.raises(RpcError):
        await gateway.call("skill.execute", **call | {"content": TEXT})


async def test_passes_run_one_at_a_time_and_a_cancelled_one_lets_the_next_go():
    taken = []
    endless = asyncio.create_task(paced(iter(int, 1), id))
    others = [asyncio.create_task(paced([name] * 20_000, taken.append)) for name in "ab"]
    for _ in range(5):
        await asyncio.sleep(0)
    assert not taken
    endless.cancel()
    await asyncio.gather(*others)
    assert taken == ["a"] * 20_000 + ["b"] * 20_000


async def test_a_large_event_is_never_in_memory_three_times():
    reader, events, chunk = SseReader(32 * MIB), [], b"x" * 65536
    tracemalloc.start()
    try:
        for data in (b'data: "', *[chunk] * 64, b'"\n\n'):
            events += reader.feed(data)
        text = await loads_paced(events.pop())
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(text) == 4 * MIB and peak < 2.5 * len(text)
