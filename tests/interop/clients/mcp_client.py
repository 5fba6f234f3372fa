"""The official Python MCP client, 1.x or 2.x. It answers a question by elicitation, within the call that raised it."""

import asyncio
from contextlib import asynccontextmanager
from importlib.metadata import version

import mcp
from lines import serve
from mcp.client.streamable_http import streamable_http_client
from mcp.types import ElicitResult

waiting = {}


@asynccontextmanager
async def connect(url, on_question):
    if version("mcp").startswith("1."):
        async with (
            streamable_http_client(url) as (read, write, _),
            mcp.ClientSession(read, write, elicitation_callback=on_question) as session,
        ):
            await session.initialize()
            yield session
    else:
        async with mcp.Client(url, elicitation_callback=on_question) as client:
            assert client.protocol_version == "2026-07-28"
            yield client


async def converse(url, skill, streaming, text, outcomes, answers):
    progress = []

    async def on_progress(*report):
        progress.append(report)

    async def on_question(context, params):
        outcomes.put_nowait({"state": "input-required", "text": params.message, "ids": {"call": text}})
        (field,) = params.model_dump(by_alias=True)["requestedSchema"]["properties"]
        return ElicitResult(action="accept", content={field: await answers.get()})

    try:
        async with connect(url, on_question) as client:
            result = await client.call_tool(skill, {"text": text}, progress_callback=on_progress if streaming else None)
    except Exception as error:
        return outcomes.put_nowait({"state": "error", "text": repr(error)})
    result = result.model_dump(by_alias=True)
    state = "failed" if result["isError"] else "completed"
    outcome = {"text": result["content"][0]["text"], "data": result["structuredContent"], "events": len(progress)}
    return outcomes.put_nowait({"state": state, **outcome})


async def call(url, skill, streaming, text, ids):
    if ids:
        task, outcomes, answers = waiting.pop(ids["call"])
        answers.put_nowait(text)
    else:
        outcomes, answers = asyncio.Queue(), asyncio.Queue()
        task = asyncio.create_task(converse(url, skill, streaming, text, outcomes, answers))
    try:
        outcome = await outcomes.get()
    except asyncio.CancelledError:
        task.cancel()
        raise
    if "ids" in outcome:
        waiting[outcome["ids"]["call"]] = task, outcomes, answers
    return outcome


serve(call)
