"""A Microsoft Agent Framework agent with a scripted model. Its executor has no input-required: it asks in an answer.

/plain/ has the executor's defaults, and /streaming/ sends the model's tokens.
"""

import os
import sys

os.environ.update(ENABLE_INSTRUMENTATION="false", AGENT_FRAMEWORK_USER_AGENT_DISABLED="true")

import uvicorn
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes
from a2a.server.tasks import InMemoryTaskStore
from a2a.types import AgentCapabilities, AgentCard, AgentInterface
from agent_framework import Agent, BaseChatClient, ChatResponseUpdate, Content
from agent_framework.a2a import A2AExecutor
from script import tokens
from starlette.applications import Starlette
from starlette.routing import Mount


class Model(BaseChatClient):
    def _inner_get_response(self, *, messages, stream, options, **kwargs):
        updates = self._build_response_stream(
            ChatResponseUpdate(role="assistant", contents=[Content.from_text(token)])
            async for token in tokens(messages[-1].text)
        )
        return updates if stream else updates.get_final_response()


def mount(kind, port):
    url = f"http://127.0.0.1:{port}/{kind}/"
    card = AgentCard(
        name="paint",
        description="An interop agent",
        version="1.0.0",
        supported_interfaces=[AgentInterface(url=url, protocol_binding="JSONRPC", protocol_version="1.0")],
        capabilities=AgentCapabilities(streaming=True),
        default_input_modes=["text"],
        default_output_modes=["text"],
    )
    executor = A2AExecutor(Agent(Model(), name="paint"), stream=kind == "streaming")
    handler = DefaultRequestHandler(executor, InMemoryTaskStore(), card)
    return Mount(f"/{kind}", routes=[*create_agent_card_routes(card), *create_jsonrpc_routes(handler, "/")])


if __name__ == "__main__":
    port = int(sys.argv[1])
    app = Starlette(routes=[mount("streaming", port), mount("plain", port)])
    uvicorn.run(app, host="127.0.0.1", port=port, log_level="warning")
