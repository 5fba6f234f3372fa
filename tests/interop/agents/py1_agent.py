"""The interop agent on a2a-sdk 1.x."""

import asyncio
import sys

import grpc
import uvicorn
from a2a.helpers import new_task_from_user_message, new_text_message
from a2a.server.agent_execution import AgentExecutor
from a2a.server.request_handlers import DefaultRequestHandler, GrpcHandler
from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes, create_rest_routes
from a2a.server.tasks import InMemoryTaskStore, TaskUpdater
from a2a.types import AgentCapabilities, AgentCard, AgentInterface, AgentSkill, Part
from a2a.types.a2a_pb2_grpc import add_A2AServiceServicer_to_server
from starlette.applications import Starlette
from starlette.routing import Mount


class Executor(AgentExecutor):
    async def execute(self, context, event_queue):
        text = context.message.parts[0].text
        print("ran", text, flush=True)
        behaviour = "answer" if context.current_task else text.split()[0]
        if behaviour == "message":
            await event_queue.enqueue_event(new_text_message(text, context_id=context.context_id))
            return
        if behaviour != "answer":
            await event_queue.enqueue_event(new_task_from_user_message(context.message))
        task = TaskUpdater(event_queue, context.task_id, context.context_id)
        await task.start_work()
        match behaviour:
            case "ask":
                await task.requires_input(task.new_agent_message([Part(text="Which colour?")]))
                return
            case "fail":
                await task.failed(task.new_agent_message([Part(text="Out of paint.")]))
                return
            case "slow":
                await asyncio.sleep(60)
            case "chunks":
                for index, character in enumerate(text):
                    last = index == len(text) - 1
                    await task.add_artifact([Part(text=character)], "out", append=index > 0, last_chunk=last)
            case "answer":
                await task.add_artifact([Part(text=f"{context.current_task.history[0].parts[0].text}: {text}")])
            case "echo":
                await task.add_artifact(list(context.message.parts))
        await task.complete()

    async def cancel(self, context, event_queue):
        print("canceled", context.current_task.history[0].parts[0].text, flush=True)
        await TaskUpdater(event_queue, context.task_id, context.context_id).cancel()


def agent(kind, url, binding):
    card = AgentCard(
        name=f"py1-{kind}",
        description="An interop agent",
        version="1.0.0",
        supported_interfaces=[AgentInterface(url=url, protocol_binding=binding, protocol_version="1.0")],
        capabilities=AgentCapabilities(streaming=kind != "plain"),
        default_input_modes=["*/*"],
        default_output_modes=["*/*"],
        skills=[AgentSkill(id=f"try.py1-{kind}", name="Try", description="Does as it is told", tags=["test"])],
    )
    return create_agent_card_routes(card), DefaultRequestHandler(Executor(), InMemoryTaskStore(), card)


async def main(port):
    mounts = []
    for kind, binding in {"streaming": "JSONRPC", "plain": "JSONRPC", "rest": "HTTP+JSON"}.items():
        routes, handler = agent(kind, f"http://127.0.0.1:{port}/{kind}/", binding)
        routes += create_rest_routes(handler) if kind == "rest" else create_jsonrpc_routes(handler, "/")
        mounts.append(Mount(f"/{kind}", routes=routes))

    server = grpc.aio.server()
    routes, handler = agent("grpc", f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}", "GRPC")
    mounts.append(Mount("/grpc", routes=routes))
    add_A2AServiceServicer_to_server(GrpcHandler(handler), server)
    await server.start()

    await uvicorn.Server(uvicorn.Config(Starlette(routes=mounts), "127.0.0.1", port, log_level="warning")).serve()


if __name__ == "__main__":
    asyncio.run(main(int(sys.argv[1])))
