"""An A2A agent that writes down each piece of work before it begins: `PORT NAME SKILL streaming|blocking LEDGER`.

A message reads `TOKEN SECONDS keep|cut`, where `cut` has its stream reset half way. Like real agents, this one runs a
repeated message again, works on when its caller leaves, and forgets its tasks when it is killed.
"""

import asyncio
import json
import socket
import struct
import sys
import time
from contextlib import suppress

import uvloop
from aiohttp import web

from tests.bench import wire
from tests.bench.wire import Json


class Agent:
    def __init__(self, name: str, skill: str, style: str, ledger: str) -> None:
        self.name, self.skill, self.streaming = name, skill, style == "streaming"
        self.ledger = open(ledger, "ab", buffering=0)  # noqa: SIM115 - stays open until the process is killed
        self.tasks: dict[str, Json] = {}

    def note(self, what: str, token: str) -> None:
        self.ledger.write(f"{what} {token} {self.name} {time.monotonic()}\n".encode())

    async def card(self, request: web.Request) -> web.Response:
        return web.json_response(wire.card(f"http://{request.host}/", [self.skill], streaming=self.streaming))

    async def rpc(self, request: web.Request) -> web.StreamResponse:
        call = json.loads(await request.read())
        if call["method"] in ("GetTask", "CancelTask"):
            return self.look_up(call)
        token, seconds, fate = call["params"]["message"]["parts"][0]["text"].split()
        self.note("ran", token)
        task = wire.new_task()
        self.tasks[task["id"]] = task
        work = asyncio.create_task(self.work(task, token, float(seconds)))
        if call["method"] == "SendMessage":
            if not call["params"].get("configuration", {}).get("returnImmediately"):
                await work
            return reply(call, {"task": task})

        stream = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        with suppress(ConnectionError):
            await stream.prepare(request)
            await stream.write(wire.event(call, {"task": task}))
            await stream.write(wire.event(call, wire.chunk(task, "did ")))
            if fate == "cut":
                await asyncio.sleep(float(seconds) / 2)
                self.reset(request, token)
            await work
            await stream.write(wire.event(call, wire.chunk(task, token, append=True)))
            await stream.write_eof(wire.event(call, wire.completion(task)))
        return stream

    async def work(self, task: Json, token: str, seconds: float) -> None:
        await asyncio.sleep(seconds)
        task |= wire.finished(task, {"text": f"did {token}"})

    def look_up(self, call: Json) -> web.Response:
        task = self.tasks.get(call["params"]["id"])
        if task and call["method"] == "GetTask":
            return reply(call, task)
        code, message = (-32002, "Task cannot be canceled") if task else (-32001, "Task not found")
        return web.json_response({"jsonrpc": "2.0", "id": call["id"], "error": {"code": code, "message": message}})

    def reset(self, request: web.Request, token: str) -> None:
        if request.transport and not request.transport.is_closing():
            no_linger = struct.pack("ii", 1, 0)
            request.transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, no_linger)
            request.transport.abort()
            self.note("reset", token)


def reply(call: Json, result: Json) -> web.Response:
    return web.Response(body=wire.response(call, result), content_type="application/json")


if __name__ == "__main__":
    agent, app = Agent(*sys.argv[2:]), web.Application()
    app.add_routes([web.get("/.well-known/agent-card.json", agent.card), web.post("/", agent.rpc)])
    web.run_app(app, host="127.0.0.1", port=int(sys.argv[1]), backlog=1024, loop=uvloop.new_event_loop())
