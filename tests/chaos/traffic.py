"""Callers that behave as the manual tells them to, and keep a record of everything they hear."""

import asyncio
import json
import random
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

import aiohttp

from tests.bench import wire
from tests.bench.lab import until
from tests.bench.wire import Json
from tests.chaos.fleet import KEYS, ONCE, REPEATABLE

CALLERS = 64
PATIENCE = 60

# The ways to get no JSON-RPC reply: nobody listened, the connection broke, or patience ran out.
REFUSED, LOST, HUNG = "connection refused", "connection lost", "no reply in time"


@dataclass(frozen=True)
class Answer:
    """`outcome` is a result's state, an error's reason, or one of the three above. `typed` marks the first two."""

    start: float
    end: float
    outcome: str
    typed: bool = False
    text: str = ""
    ran: str | None = None
    task: str | None = None


@dataclass
class Call:
    token: str
    caller: str
    skill: str
    method: str
    seconds: float
    cut: bool
    keyed: bool
    duplicated: bool
    answers: list[Answer] = field(default_factory=list)

    @property
    def content(self) -> str:
        return f"{self.token} {self.seconds:.3f} {'cut' if self.cut else 'keep'}"

    @property
    def expected(self) -> str:
        return f"did {self.token}"


class Traffic:
    def __init__(self, http: aiohttp.ClientSession, url: str, seed: int) -> None:
        self.http, self.url, self.random = http, url, random.Random(seed)
        self.calls: list[Call] = []

    @asynccontextmanager
    async def flowing(self, place: Callable[[Call], Awaitable[None]]) -> AsyncIterator[None]:
        """Keeps calls coming for the length of the block, then waits for those under way."""
        ending = asyncio.Event()

        async def keep_calling() -> None:
            while not ending.is_set():
                await place(self.draw())

        async with asyncio.TaskGroup() as group:
            for _ in range(CALLERS):
                group.create_task(keep_calling())
            yield
            ending.set()

    async def advance(self, calls: int) -> None:
        goal = len(self.calls) + calls

        async def reached() -> bool:
            return len(self.calls) >= goal

        await until(reached, f"{calls} more calls", seconds=2 * PATIENCE + calls / 50, every=0.01)

    def draw(self) -> Call:
        chance = self.random.random
        cut, keyed = chance() < 0.01, chance() < 0.4
        call = Call(
            token=f"call-{len(self.calls)}",
            caller=self.random.choice(list(KEYS)),
            skill=ONCE if cut or chance() < 0.75 else REPEATABLE,
            method=self.random.choice(["skill.execute", "skill.execute", "skill.stream", "SendMessage"]),
            # A stream is cut well after its first event, which the gateway must have read to be able to recover.
            seconds=1 if cut else chance() * 0.05,
            cut=cut,
            keyed=keyed,
            duplicated=keyed and chance() < 0.1,
        )
        self.calls.append(call)
        return call

    async def place(self, call: Call) -> None:
        sending = call.method == "SendMessage"
        params = wire.message(call.content) if sending else {"skill": call.skill, "content": call.content}
        await asyncio.gather(*(self.persist(call, params) for _ in range(1 + call.duplicated)))
        if call.duplicated:
            await self.persist(call, params)

    async def persist(self, call: Call, params: Json) -> Answer:
        """Repeats a call while that is safe: it never arrived, it was shed, or it has a key and the line broke."""
        path = f"/skills/{call.skill}/" if call.method == "SendMessage" else "/"
        key = {"Idempotency-Key": call.token} if call.keyed else {}
        deadline = time.monotonic() + PATIENCE
        while True:
            answer = await self.ask(call.caller, call.method, params, path, key)
            call.answers.append(answer)
            again = answer.outcome in (REFUSED, "OVERLOADED") or (answer.outcome == LOST and call.keyed)
            if not again or answer.end > deadline:
                return answer
            await asyncio.sleep(0.2)

    async def ask(self, caller: str, method: str, params: Json, path: str = "/", headers: Json | None = None) -> Answer:
        start, headers = time.monotonic(), wire.headers(KEYS[caller]) | (headers or {})
        request, patience = wire.request(method, params), aiohttp.ClientTimeout(total=PATIENCE)
        try:
            async with self.http.post(self.url + path, json=request, headers=headers, timeout=patience) as reply:
                heard = understand(reply, await reply.read())
        except TimeoutError:
            heard = {"outcome": HUNG}
        except aiohttp.ClientConnectorError:
            heard = {"outcome": REFUSED}
        except aiohttp.ClientError:
            heard = {"outcome": LOST}
        return Answer(start, time.monotonic(), **heard)


def understand(reply: aiohttp.ClientResponse, body: bytes) -> Json:
    """The fields of an answer."""
    if reply.status == 502 and reply.content_type == "text/html":
        return {"outcome": LOST}  # how nginx says so
    try:
        last = wire.results(body)[-1] if reply.content_type == "text/event-stream" else json.loads(body)
        if "jsonrpc" in last and "error" in last:
            info = last["error"]["data"][0]
            ran = info.get("metadata", {}).get("ran")
            return {"outcome": info["reason"], "typed": True, "text": last["error"]["message"], "ran": ran}
        result = last.get("result", last)
        if "isError" in result:
            return {"outcome": result["state"], "typed": True, "text": result["text"]}
        task = result.get("task", result)
        state = task["status"]["state"].removeprefix("TASK_STATE_").lower()
        return {"outcome": state, "typed": True, "text": wire.text_of(*task.get("artifacts", [])), "task": task["id"]}
    except (ValueError, LookupError, TypeError, AttributeError):
        return {"outcome": f"an unreadable HTTP {reply.status}", "text": repr(body[-300:])}
