"""A graph with a scripted model, on LangGraph's own server, at /a2a/paint. It asks by `interrupt`."""

import os
import sys

from langchain_core.language_models import BaseChatModel
from langchain_core.language_models.chat_models import agenerate_from_stream
from langchain_core.messages import AIMessageChunk
from langchain_core.outputs import ChatGenerationChunk
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import interrupt
from script import tokens


class Model(BaseChatModel):
    _llm_type = property(lambda self: "scripted")

    def _generate(self, messages, **options):
        raise NotImplementedError("The graph is asynchronous.")

    async def _agenerate(self, messages, **options):
        return await agenerate_from_stream(self._astream(messages))

    async def _astream(self, messages, **options):
        async for token in tokens(messages[-1].text):
            yield ChatGenerationChunk(message=AIMessageChunk(token))


async def paint(state):
    text = state["messages"][-1].text
    if text.startswith("ask"):
        text = f"{interrupt('Which colour?')} it is"
    return {"messages": [await Model().ainvoke(text)]}


graph = StateGraph(MessagesState).add_node(paint).add_edge(START, "paint").compile()

if __name__ == "__main__":
    # The server asks PyPI for a newer version unless told not to, and reports usage if it finds a key.
    for name in [name for name in os.environ if name.startswith(("LANG", "LSD_", "DD_", "OTEL_")) and name != "LANG"]:
        del os.environ[name]
    os.environ.update(LANGGRAPH_NO_VERSION_CHECK="true", LANGSMITH_TRACING="false", LOG_LEVEL="WARNING")

    from langgraph_api.cli import run_server

    graphs = {"paint": f"{__file__}:graph"}
    run_server("127.0.0.1", int(sys.argv[1]), graphs=graphs, n_jobs_per_worker=32, disable_persistence=True)
