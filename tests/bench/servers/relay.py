"""The peer, a relay made of the official SDK's server and one cached SDK client: `PORT AGENT_URL`."""

import sys

import httpx
import uvicorn
import uvloop
from a2a.client import Client, ClientConfig, create_client
from a2a.server.agent_execution import AgentExecutor, RequestContext
from a2a.server.events import EventQueue
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.routes import create_jsonrpc_routes
from a2a.server.tasks import InMemoryTaskStore
from a2a.types import AgentCapabilities, AgentCard, Message, SendMessageRequest, Task
from a2a.utils.errors import UnsupportedOperationError
from starlette.applications import Starlette


class Forwarder(AgentExecutor):
    def __init__(self, client: Client) -> None:
        self.client = client

    async def execute(self, context: RequestContext, event_queue: EventQueue) -> None:
        inbound = context.message
        outbound = Message(message_id=inbound.message_id, role=inbound.role, parts=inbound.parts)
        async for reply in self.client.send_message(SendMessageRequest(message=outbound)):
            event = getattr(reply, reply.WhichOneof("payload"))
            # The SDK's server only accepts events under the ids that it issued itself.
            setattr(event, "id" if isinstance(event, Task) else "task_id", context.task_id)
            event.context_id = context.context_id
            await event_queue.enqueue_event(event)

    async def cancel(self, context: RequestContext, event_queue: EventQueue) -> None:
        raise UnsupportedOperationError


async def serve(port: int, agent: str) -> None:
    client = await create_client(agent, ClientConfig(httpx_client=httpx.AsyncClient(timeout=None)))
    card = AgentCard(name="relay", capabilities=AgentCapabilities(streaming=True))
    handler = DefaultRequestHandler(Forwarder(client), InMemoryTaskStore(), card)
    app = Starlette(routes=create_jsonrpc_routes(handler, "/"))
    await uvicorn.Server(uvicorn.Config(app, host="127.0.0.1", port=port, log_level="warning")).serve()


if __name__ == "__main__":
    uvloop.run(serve(int(sys.argv[1]), sys.argv[2]))
