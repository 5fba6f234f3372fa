"""OpenAI's Python client, with its default retries."""

import uuid

import openai
from lines import serve

clients = {}


async def call(url, skill, streaming, text, ids):
    if url not in clients:
        clients[url] = openai.AsyncOpenAI(base_url=url, api_key="unused")
    ids = ids or {"X-Conversation-Id": str(uuid.uuid4())}
    request = {"model": skill, "messages": [{"role": "user", "content": text}], "extra_headers": ids}
    try:
        if streaming:
            async with await clients[url].chat.completions.create(**request, stream=True) as stream:
                replies = [chunk async for chunk in stream]
            text = "".join(chunk.choices[0].delta.content or "" for chunk in replies)
        else:
            replies = [await clients[url].chat.completions.create(**request)]
            text = replies[0].choices[0].message.content
    except openai.APIError as error:
        if error.code != "agent_failed":
            raise
        return {"state": error.body["state"], "text": error.body["message"]}
    return {"state": replies[-1].gateway["state"], "text": text, "ids": ids, "events": len(replies)}


serve(call)
