"""A call from an MCP client."""

from collections.abc import AsyncIterator

from tests.bench import wire
from tests.bench.lab import ROOT
from tests.bench.load import Call, execute
from tests.bench.report import Figure, ratio
from tests.bench.rig import Rig

VERSION = "2026-07-28"
META = {"io.modelcontextprotocol/protocolVersion": VERSION, "io.modelcontextprotocol/clientCapabilities": {}}


def tool_call(name: str, stateless: bool = True, label: str = "") -> Call:
    if stateless:
        meta, headers = META, {"MCP-Protocol-Version": VERSION, "Mcp-Method": "tools/call", "Mcp-Name": name}
    else:
        meta, headers = {}, {"MCP-Protocol-Version": "2025-11-25", "Mcp-Session-Id": f"2025-11-25.f.{'x' * 22}"}
    return Call(
        "/mcp",
        lambda n: wire.request("tools/call", {"name": name, "arguments": {"text": f"{label}{n}:0"}, "_meta": meta}, n),
        lambda n, reply: (reply["id"], reply["result"]["content"][0]["text"]) == (n, f"{label}{n}:1"),
        headers | {"Accept": "application/json, text/event-stream"},
    )


async def mcp(rig: Rig) -> AsyncIterator[Figure]:
    """CPU per MCP tool call"""
    url = f"{(await rig.lab.module('tests.bench.servers.mcp_server')).url}/mcp"
    gateway = await rig.lab.gateway(rig.config(rig.agents(["plain"]) | {"tools": {"type": "mcp", "url": url}}))
    trials = {
        "plain call": rig.cost(execute("plain"), gateway),
        "tool call": rig.cost(tool_call("plain"), gateway),
        "tool call in a session": rig.cost(tool_call("plain", stateless=False), gateway),
        "tool call to an MCP server": rig.cost(tool_call("tool"), gateway),
    }
    if rig.fastmcp:
        port = rig.lab.port()
        proxy = await rig.lab.start("fastmcp", port, rig.fastmcp, ROOT / "tests/bench/servers/mcp_proxy.py", port, url)
        trials["FastMCP's proxy"] = rig.cost(tool_call("tool"), proxy)
    costs = dict(zip(trials, await rig.rounds(*trials.values()), strict=True))
    for name, cost in costs.items():
        yield Figure(name, cost, "µs")
    for name in ("tool call", "tool call in a session"):
        yield ratio(f"{name}: to a plain call", costs[name], costs["plain call"], at_most=1.3)
    if rig.fastmcp:
        ours = costs["tool call to an MCP server"]
        yield ratio("tool call to an MCP server: to FastMCP's", ours, costs["FastMCP's proxy"], at_most=0.2)
