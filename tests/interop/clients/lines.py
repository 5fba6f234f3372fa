"""A client's side of the pipe to the driver: a line of JSON for each command, and one for each reply."""

import asyncio
import json
import sys


def serve(call):
    """Runs `await call(**command)` for each command, side by side. An abort from the driver cancels it."""
    tasks = {}

    async def answer(number, command):
        try:
            reply = {"result": await call(**command)}
        except Exception as error:
            reply = {"error": repr(error)}
        finally:
            del tasks[number]
        print(json.dumps({"id": number, **reply}), flush=True)

    async def read():
        while line := await asyncio.to_thread(sys.stdin.readline):
            order = json.loads(line)
            if "command" in order:
                tasks[order["id"]] = asyncio.create_task(answer(order["id"], order["command"]))
            elif task := tasks.get(order["abort"]):
                task.cancel()

    print(json.dumps({"id": "ready", "result": None}), flush=True)
    asyncio.run(read())
