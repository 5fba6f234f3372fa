"""An A2A agent that asks before it finishes, and keeps its tasks in a folder that replicas share: `PORT NAME FOLDER`.

A message is a token. It writes each one down before it works on it, and on SIGTERM it finishes its requests.
"""

import asyncio
import json
import os
import sys
from pathlib import Path

import uvloop
from aiohttp import web

from tests.bench import wire
from tests.bench.wire import Json

SKILL = "approve"


class Agent:
    def __init__(self, name: str, folder: str) -> None:
        self.name, self.tasks = name, Path(folder, name)
        self.tasks.mkdir(exist_ok=True)
        self.ledger = os.open(Path(folder, "ledger"), os.O_WRONLY | os.O_APPEND | os.O_CREAT)

    async def card(self, request: web.Request) -> web.Response:
        return web.json_response(wire.card(f"http://{request.host}/", [SKILL], streaming=False))

    async def rpc(self, request: web.Request) -> web.Response:
        call = json.loads(await request.read())
        message = call["params"].get("message", {})
        task_id = message.get("taskId") or call["params"].get("id")
        if task_id and not (self.tasks / task_id).exists():
            return web.json_response({"jsonrpc": "2.0", "id": call["id"], "error": {"code": -32001, "message": "None"}})
        task = json.loads((self.tasks / task_id).read_text()) if task_id else wire.new_task()
        if not message:
            return reply(call, task)
        token = message["parts"][0]["text"]
        os.write(self.ledger, f"{token}\n".encode())
        await asyncio.sleep(0.01)
        task["history"] = [*task.get("history", []), message]
        if task_id:
            task |= wire.finished(task, {"text": f"did {token}"})
        else:
            question = {"messageId": f"question-{token}", "role": "ROLE_AGENT", "parts": [{"text": "Sure?"}]}
            task["status"] = {"state": "TASK_STATE_INPUT_REQUIRED", "message": question}
        self.save(task)
        return reply(call, {"task": task})

    def save(self, task: Json) -> None:
        draft = self.tasks / f"{task['id']}.draft"
        draft.write_text(json.dumps(task))
        draft.replace(self.tasks / task["id"])


def reply(call: Json, result: Json) -> web.Response:
    return web.Response(body=wire.response(call, result), content_type="application/json")


if __name__ == "__main__":
    agent, app = Agent(*sys.argv[2:]), web.Application()
    app.add_routes([web.get("/.well-known/agent-card.json", agent.card), web.post("/", agent.rpc)])
    web.run_app(app, host="127.0.0.1", port=int(sys.argv[1]), backlog=1024, loop=uvloop.new_event_loop())
