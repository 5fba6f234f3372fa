"""The interop client on a2a-sdk, in whichever version is installed."""

import asyncio
import json
import sys
from contextlib import aclosing
from importlib.metadata import version

from a2a import client as sdk
from a2a import types
from google.protobuf.json_format import MessageToDict, ParseDict


async def call_1(client, method, params):
    if method == "send":
        async with aclosing(client.send_message(ParseDict(params, types.SendMessageRequest()))) as events:
            async for event in events:
                yield MessageToDict(event)
    elif method == "get":
        yield {"task": MessageToDict(await client.get_task(types.GetTaskRequest(**params)))}
    else:
        yield {"task": MessageToDict(await client.cancel_task(types.CancelTaskRequest(**params)))}


async def call_03(client, method, params):
    def dump(model):
        return model.model_dump(mode="json", exclude_none=True)

    if method == "send":
        request = types.MessageSendParams(**params)
        async with aclosing(client.send_message(request.message, configuration=request.configuration)) as events:
            async for event in events:
                yield dump(event if isinstance(event, types.Message) else event[1] or event[0])
    elif method == "get":
        yield dump(await client.get_task(types.TaskQueryParams(**params)))
    else:
        yield dump(await client.cancel_task(types.TaskIdParams(**params)))


async def main():
    old = version("a2a-sdk").startswith("0.3")
    connect, call = (sdk.ClientFactory.connect, call_03) if old else (sdk.create_client, call_1)
    clients = {}
    while line := await asyncio.to_thread(sys.stdin.readline):
        command = json.loads(line)
        key = url, streaming = command["url"], command["streaming"]
        reply = {"events": []}
        try:
            if key not in clients:
                clients[key] = await connect(url, sdk.ClientConfig(streaming=streaming))
            async with aclosing(call(clients[key], command["method"], command["params"])) as events:
                async for event in events:
                    reply["events"].append(event)
                    if command["firstOnly"]:
                        break
        except Exception as error:
            reply = {"error": f"{type(error).__name__}: {error}"}
        print(json.dumps(reply), flush=True)


if __name__ == "__main__":
    asyncio.run(main())
