"""A stub agent that does as little as it can: `PORT`.

It answers the text `LABEL:N` with `LABEL:N+1`, so a reply shows which call it belongs to and how often that ran.
The first segment of the path picks the kind of agent, and is its skill.
"""

import asyncio
import json
import sys

import uvloop
from aiohttp import web

from tests.bench import wire
from tests.bench.wire import Json

STREAMING = {"stream", "chunks", "hold"}
SKILLS_EACH = 10


def answer(text: str) -> str:
    label, _, count = text.rpartition(":")
    return f"{label}:{int(count) + 1}"


async def function(request) -> str:
    """The same work, as an executor of the `function` type."""
    return answer(request.content)


async def choose(request) -> str:
    """A router's first step."""
    return "plain"


class Agent:
    def __init__(self) -> None:
        self.released = asyncio.Event()
        self.exports = 0

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        kind = request.path.split("/")[1]
        if request.method == "GET":
            return web.json_response(self.exports if kind == "exports" else card(request.host, kind))
        body = await request.content.read()
        if kind == "otlp":
            self.exports += 1
            return web.Response(content_type="application/x-protobuf")
        if kind == "release":
            self.released.set()
            self.released = asyncio.Event()
            return web.Response()
        call = json.loads(body)
        if kind == "http":
            return web.json_response({"position": "yes", "reasoning": answer(call["item"]["title"])})
        if kind == "rest":
            text = answer(call["message"]["parts"][0]["text"])
            return web.json_response({"task": wire.finished(wire.new_task(), {"text": text})})
        first, *files = call["params"]["message"]["parts"]
        if call["method"] == "SendStreamingMessage":
            return await self.stream(request, call, kind, first["text"])
        task, text = wire.new_task(), answer(first["text"])
        if call["method"] == "message/send":
            result = wire.finished(task, {"kind": "text", "text": text})
            result |= {"kind": "task", "status": {"state": "completed"}}
        else:
            result = {"task": wire.finished(task, {"text": text}, *files)}
        return web.Response(body=wire.response(call, result), content_type="application/json")

    async def stream(self, request: web.BaseRequest, call: Json, kind: str, text: str) -> web.StreamResponse:
        task, released = wire.new_task(), self.released
        stream = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await stream.prepare(request)
        await stream.write(wire.event(call, {"task": task}))
        if kind == "hold":
            await released.wait()
        pieces = [f"{n} " for n in range(int(text))] if kind == "chunks" else [answer(text)]
        for position, piece in enumerate(pieces):
            await stream.write(wire.event(call, wire.chunk(task, piece, append=position > 0)))
        await stream.write_eof(wire.event(call, wire.completion(task)))
        return stream


def card(host: str, kind: str) -> Json:
    skills = [f"{kind}.{n}" for n in range(SKILLS_EACH)] if kind.startswith("member") else [kind]
    version = "0.3.0" if kind == "old" else "1.0"
    binding = {"rest": "HTTP+JSON", "grpc": "GRPC"}.get(kind, "JSONRPC")
    return wire.card(f"http://{host}/{kind}/", skills, streaming=kind in STREAMING, version=version, binding=binding)


async def serve(port: int) -> None:
    runner = web.ServerRunner(web.Server(Agent().handle, access_log=None))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", port, backlog=4096).start()
    await asyncio.Event().wait()


if __name__ == "__main__":
    uvloop.run(serve(int(sys.argv[1])))
