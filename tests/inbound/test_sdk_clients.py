"""The official Python client on each binding, found from the card."""

import grpc
import httpx
import pytest
from a2a.client import ClientConfig, ClientFactory
from a2a.client.card_resolver import A2ACardResolver
from a2a.types import a2a_pb2 as pb
from a2a.utils.errors import TaskNotFoundError

from tests import fake_agent as fake


@pytest.fixture(params=["JSONRPC", "HTTP+JSON", "GRPC"])
def connect(request, stack, serve_with_grpc, worker, agent):
    async def connect(address="/agents/worker/", streaming=False):
        other = await agent(skills=["other"])
        gateway = await serve_with_grpc(agents={"other": {"url": other.url}, "worker": {"url": worker.url}})
        http = await stack.enter_async_context(httpx.AsyncClient(trust_env=False, timeout=30))
        config = ClientConfig(
            streaming=streaming,
            httpx_client=http,
            supported_protocol_bindings=[request.param],
            grpc_channel_factory=lambda target: grpc.aio.insecure_channel(target, [("grpc.enable_http_proxy", 0)]),
        )
        client = ClientFactory(config).create(await A2ACardResolver(http, gateway.url + address).get_agent_card())
        stack.push_async_callback(client.close)
        return client

    return connect


async def send(client, text="hello", **fields):
    sent = pb.Message(message_id="m", role=pb.ROLE_USER, parts=[pb.Part(text=text)], **fields)
    return [event async for event in client.send_message(pb.SendMessageRequest(message=sent))]


@pytest.mark.parametrize("address", ["/agents/worker/", "/skills/echo/"])
async def test_a_question_is_asked_and_answered_and_the_task_is_listed(connect, worker, address):
    client = await connect(address)
    worker.queue(fake.ask("Which?"))
    (asked,) = await send(client)
    assert asked.task.status.message.parts[0].text == "Which?"
    (done,) = await send(client, "красный", task_id=asked.task.id)
    assert done.task.artifacts[0].parts[0].text == "красный"
    assert [task.id for task in (await client.list_tasks(pb.ListTasksRequest())).tasks] == [asked.task.id]


async def test_chunks_are_streamed(connect, worker):
    worker.queue(fake.chunks("a", "b"))
    events = await send(await connect(streaming=True))
    assert [part.text for event in events for part in event.artifact_update.artifact.parts] == ["a", "b"]
    assert events[-1].status_update.status.state == pb.TASK_STATE_COMPLETED


async def test_a_cancel_reaches_the_agent(connect, worker):
    client = await connect()
    worker.queue(fake.ask())
    (asked,) = await send(client)
    task = await client.cancel_task(pb.CancelTaskRequest(id=asked.task.id))
    assert (task.status.state, worker.cancels) == (pb.TASK_STATE_CANCELED, [asked.task.id])


async def test_an_error_is_raised_as_its_own_type_from_a_stream_too(connect):
    client = await connect(streaming=True)
    with pytest.raises(TaskNotFoundError):
        await client.get_task(pb.GetTaskRequest(id="nothing"))
    with pytest.raises(TaskNotFoundError):
        await send(client, task_id="nothing")
