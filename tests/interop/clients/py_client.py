"""The interop client on a2a-sdk, in whichever version is installed. Its argument, if any, is the binding."""

import asyncio
import sys
from contextlib import aclosing
from importlib.metadata import version

from a2a import client as sdk
from a2a import types
from google.protobuf.json_format import MessageToDict, ParseDict
from lines import serve

BINDINGS = sys.argv[1:]
OLD = version("a2a-sdk").startswith("0.3")
clients = {}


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


async def connect_1(url, streaming):
    config = sdk.ClientConfig(streaming=streaming, supported_protocol_bindings=BINDINGS)
    if "GRPC" in BINDINGS:
        import grpc

        config.grpc_channel_factory = grpc.aio.insecure_channel
    return await sdk.create_client(url, config)


async def connect_03(url, streaming):
    return await sdk.ClientFactory.connect(url, sdk.ClientConfig(streaming=streaming, supported_transports=BINDINGS))


async def call(url, streaming, method, params, first_only):
    connect, send = (connect_03, call_03) if OLD else (connect_1, call_1)
    if (url, streaming) not in clients:
        clients[url, streaming] = asyncio.create_task(connect(url, streaming))
    seen = []
    async with aclosing(send(await clients[url, streaming], method, params)) as events:
        async for event in events:
            seen.append(event)
            if first_only:
                break
    return seen


if __name__ == "__main__":
    serve(call)
