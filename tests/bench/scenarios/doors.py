"""The same call by each protocol that callers may speak, and to each type of agent."""

import asyncio
import itertools
import time
import uuid
from collections.abc import AsyncIterator

from tests.bench import load, wire
from tests.bench.lab import Failure, Process
from tests.bench.load import Call, execute, send
from tests.bench.report import Figure
from tests.bench.rig import Rig, Trial, cpu_per_unit
from tests.bench.scenarios.mcp import tool_call
from tests.bench.texts import CONNECTIONS, LABELS


def rest_send(label: str) -> Call:
    return Call(
        "/skills/plain/message:send",
        lambda n: wire.message(f"{label}{n}:0"),
        lambda n, reply: reply["task"]["artifacts"][0]["parts"] == [{"text": f"{label}{n}:1"}],
    )


def completion(label: str) -> Call:
    return Call(
        "/v1/chat/completions",
        lambda n: {"model": "plain", "messages": [{"role": "user", "content": f"{label}{n}:0"}]},
        lambda n, reply: reply["choices"][0]["message"]["content"] == f"{label}{n}:1",
    )


def grpc_send(rig: Rig, gateway: Process, port: int, label: str, connections: int) -> Trial[float]:
    import grpc
    from a2a.types import a2a_pb2 as a2a
    from a2a.types.a2a_pb2_grpc import A2AServiceStub

    async def work() -> int:
        numbers, deadline = itertools.count(), time.monotonic() + rig.effort.seconds

        async def keep_calling(stub: A2AServiceStub) -> None:
            while time.monotonic() < deadline:
                text = f"{label}{next(numbers)}:"
                message = a2a.Message(message_id=str(uuid.uuid4()), role=a2a.ROLE_USER, parts=[{"text": f"{text}0"}])
                request = a2a.SendMessageRequest(tenant="skills/plain", message=message)
                reply = await stub.SendMessage(request, metadata=[("x-api-key", load.KEY)])
                if reply.task.artifacts[0].parts[0].text != f"{text}1":
                    raise Failure(f"wrong reply over gRPC: {str(reply)[:500]}")

        async with grpc.aio.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]) as channel:
            await asyncio.gather(*(keep_calling(A2AServiceStub(channel)) for _ in range(connections)))
        return next(numbers)

    return cpu_per_unit(work, gateway)


async def doors(rig: Rig) -> AsyncIterator[Figure]:
    """CPU per call by each of the gateway's protocols"""
    port = rig.lab.unused_port()
    gateway = await rig.lab.gateway(rig.config(rig.agents(["plain"]), grpc=f"127.0.0.1:{port}"))
    for size, label in LABELS.items():
        connections = CONNECTIONS[size]
        calls = {
            "plain call": execute("plain", label=label),
            "A2A, JSON-RPC": send("/skills/plain/", label=label),
            "A2A, HTTP+JSON": rest_send(label),
            "MCP tool call": tool_call("plain", label=label),
            "chat completion": completion(label),
        }
        trials = {name: rig.cost(call, gateway, connections=connections) for name, call in calls.items()}
        trials["A2A, gRPC"] = grpc_send(rig, gateway, port, label, connections)
        for figure in await rig.beside_first(trials, f"{size}, "):
            yield figure


async def executors(rig: Rig) -> AsyncIterator[Figure]:
    """CPU per call to each type of agent, without that of a command's own process"""
    over_grpc = await rig.lab.module("tests.bench.servers.grpc_agent")
    tools = await rig.lab.module("tests.bench.servers.mcp_server")
    agents = rig.agents(["plain", "rest", "grpc"]) | {
        "tools": {"type": "mcp", "url": f"{tools.url}/mcp"},
        "http": {"type": "http", "url": rig.url("http")},
        "function": {"type": "function", "call": "tests.bench.servers.agent:function"},
        "command": {"type": "command", "command": ["sed", "$s/0$/1/"]},
        "choose": {"type": "function", "call": "tests.bench.servers.agent:choose"},
        "router": {"type": "router", "router": {"skill": "choose"}, "routes": {"plain": {"skill": "plain"}}},
    }
    agents["grpc"]["endpoint"] = f"127.0.0.1:{over_grpc.port}"
    skills = {
        "plain call": "plain",
        "A2A, HTTP+JSON": "rest",
        "A2A, gRPC": "grpc",
        "MCP server": "tool",
        "http": "http",
        "function": "function",
        "command": "command",
        "router, with its two steps": "router",
    }
    gateway = await rig.lab.gateway(rig.config(agents))
    for size, label in LABELS.items():
        trials = {
            name: rig.cost(execute(skill, label=label), gateway, connections=CONNECTIONS[size])
            for name, skill in skills.items()
        }
        for figure in await rig.beside_first(trials, f"{size}, "):
            yield figure
