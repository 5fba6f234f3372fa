"""Calls, their checks, and a client that is cheap enough not to be the bottleneck."""

import asyncio
import itertools
import json
import re
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

from tests.bench import wire
from tests.bench.lab import Failure
from tests.bench.wire import Json

CALLER = "bench"
KEY = "sk-bench-0123456789abcdef0123456789"
HEADERS = wire.headers(KEY)
CONNECTIONS = 32
CONTENT_LENGTH = re.compile(rb"content-length: *(\d+)", re.IGNORECASE)


@dataclass(frozen=True)
class Call:
    """A kind of request: `write` makes the one with a given number, and `right` judges the reply to it."""

    path: str
    write: Callable[[int], Any]
    right: Callable[[int, Any], bool]
    headers: dict[str, str] = field(default_factory=dict)


def execute(*skills: str, steps: int = 1, label: str = "") -> Call:
    """`skill.execute` on each skill in turn, where the answer has to pass through the agent `steps` times."""

    def write(n: int) -> Json:
        return wire.request("skill.execute", {"skill": skills[n % len(skills)], "content": f"{label}{n}:0"}, n)

    def right(n: int, reply: Json) -> bool:
        result = reply["result"]
        return (reply["id"], result["state"], result["text"]) == (n, "completed", f"{label}{n}:{steps}")

    return Call("/", write, right)


def send(path: str = "/", *files: Json, label: str = "") -> Call:
    """A2A's `SendMessage`, with file parts that have to come back unchanged."""

    def right(n: int, reply: Json) -> bool:
        task = reply["result"]["task"]
        parts = [{"text": f"{label}{n}:1"}, *files]
        return (reply["id"], task["status"]["state"], task["artifacts"][0]["parts"]) == (n, wire.COMPLETED, parts)

    return Call(path, lambda n: wire.request("SendMessage", wire.message(f"{label}{n}:0", *files), n), right)


def batch(call: Call, size: int) -> Call:
    def members(n: int) -> range:
        return range(n * size, (n + 1) * size)

    def right(n: int, replies: list[Json]) -> bool:
        return all(map(call.right, members(n), sorted(replies, key=lambda r: r["id"]))) and len(replies) == size

    return Call(call.path, lambda n: [call.write(member) for member in members(n)], right)


async def drive(port: int, call: Call, seconds: float = 0, connections: int = 1) -> list[float]:
    """Each connection calls once, then again until the time is up. Gives every call's duration, or fails.

    Calls under way at the end are waited for, so that all the work that the server did is counted.
    """
    fields = "".join(f"{name}: {value}\r\n" for name, value in (HEADERS | call.headers).items())
    head = f"POST {call.path} HTTP/1.1\r\nHost: 127.0.0.1:{port}\r\n{fields}Content-Length: ".encode()
    numbers, durations = itertools.count(), []
    deadline = time.perf_counter() + seconds

    async def keep_calling() -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        with closing(writer):
            for number in numbers:
                body = json.dumps(call.write(number), ensure_ascii=False).encode()
                sent = time.perf_counter()
                writer.write(b"%b%d\r\n\r\n%b" % (head, len(body), body))
                reply = await reader.readuntil(b"\r\n\r\n")
                if length := CONTENT_LENGTH.search(reply):
                    reply = await reader.readexactly(int(length[1]))
                durations.append(time.perf_counter() - sent)
                check(call, number, reply)
                if time.perf_counter() > deadline:
                    return

    async with asyncio.timeout(seconds + 60), asyncio.TaskGroup() as group:
        for _ in range(connections):
            group.create_task(keep_calling())
    return durations


def check(call: Call, number: int, reply: bytes) -> None:
    try:
        right = call.right(number, json.loads(reply))
    except (ValueError, LookupError, TypeError):
        right = False
    if not right:
        raise Failure(f"wrong reply to call {number}: {reply[:500]!r}")
