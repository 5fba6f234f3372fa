"""The interop agent on a2a-sdk 0.3."""

import asyncio
import sys

import uvicorn
from a2a.server.agent_execution import AgentExecutor
from a2a.server.apps import A2ARESTFastAPIApplication, A2AStarletteApplication
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.tasks import InMemoryTaskStore, TaskUpdater
from a2a.types import AgentCapabilities, AgentCard, AgentSkill, TextPart
from a2a.utils import new_agent_text_message, new_task
from starlette.applications import Starlette
from starlette.routing import Mount


class Executor(AgentExecutor):
    async def execute(self, context, event_queue):
        text = context.message.parts[0].root.text
        print("ran", text, flush=True)
        behaviour = "answer" if context.current_task else text.split()[0]
        if behaviour == "message":
            await event_queue.enqueue_event(new_agent_text_message(text, context.context_id))
            return
        if behaviour != "answer":
            await event_queue.enqueue_event(new_task(context.message))
        task = TaskUpdater(event_queue, context.task_id, context.context_id)
        await task.start_work()
        match behaviour:
            case "ask":
                await task.requires_input(task.new_agent_message([TextPart(text="Which colour?")]), final=True)
                return
            case "fail":
                await task.failed(task.new_agent_message([TextPart(text="Out of paint.")]))
                return
            case "slow":
                await asyncio.sleep(60)
            case "chunks":
                for index, character in enumerate(text):
                    last = index == len(text) - 1
                    await task.add_artifact([TextPart(text=character)], "out", append=index > 0, last_chunk=last)
            case "answer":
                first = context.current_task.history[0].parts[0].root.text
                await task.add_artifact([TextPart(text=f"{first}: {text}")])
            case "echo":
                await task.add_artifact(context.message.parts)
        await task.complete()

    async def cancel(self, context, event_queue):
        print("canceled", context.current_task.history[0].parts[0].root.text, flush=True)
        await TaskUpdater(event_queue, context.task_id, context.context_id).cancel()


def mount(kind, port):
    card = AgentCard(
        name=f"py03-{kind}",
        description="An interop agent",
        version="1.0.0",
        url=f"http://127.0.0.1:{port}/{kind}/",
        capabilities=AgentCapabilities(streaming=kind != "plain"),
        preferred_transport="HTTP+JSON" if kind == "rest" else "JSONRPC",
        default_input_modes=["*/*"],
        default_output_modes=["*/*"],
        skills=[AgentSkill(id=f"try.py03-{kind}", name="Try", description="Does as it is told", tags=["test"])],
    )
    handler = DefaultRequestHandler(Executor(), InMemoryTaskStore())
    application = A2ARESTFastAPIApplication if kind == "rest" else A2AStarletteApplication
    return Mount(f"/{kind}", application(card, handler).build())


if __name__ == "__main__":
    port = int(sys.argv[1])
    app = Starlette(routes=[mount(kind, port) for kind in ("streaming", "plain", "rest")])
    uvicorn.run(app, host="127.0.0.1", port=port, log_level="warning")
