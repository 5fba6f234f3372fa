"""The gateway as the client that the suite tests: it calls every tool of the server whose address is the argument."""

import asyncio
import json
import os
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from aiohttp.test_utils import TestClient, TestServer

from gateway import Gateway

SAMPLES = {"string": "text", "number": 2, "integer": 2, "boolean": True, "object": {}, "array": []}


def sample(schema, names):
    return {name: SAMPLES.get(schema["properties"][name].get("type")) for name in names}


async def listed(gateway):
    async with TestClient(TestServer(gateway.app())) as http:
        response = await http.post("/", json={"jsonrpc": "2.0", "id": 1, "method": "skill.list"})
        return (await response.json())["result"]["skills"]


async def main(config, given):
    async with Gateway.from_file(config) as gateway:
        skills = await listed(gateway)
        calls = [(one["id"], sample(one["inputSchema"], one["inputSchema"].get("required", ()))) for one in skills]
        for skill, payload in [(call["name"], call["arguments"]) for call in given] if given else calls:
            result = await gateway.execute(skill, payload=payload)
            if result.state == "input-required":
                (request,) = result.data["inputRequests"].values()
                form = request["params"]["requestedSchema"]
                await gateway.execute(skill, payload=sample(form, list(form["properties"])[:1]), task_id=result.task_id)


if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        path = Path(folder, "agents.toml")
        path.write_text(f'[agents.server]\ntype = "mcp"\nurl = "{sys.argv[1].replace("localhost", "127.0.0.1")}"\n')
        given = json.loads(os.environ.get("MCP_CONFORMANCE_CONTEXT", "{}")).get("toolCalls")
        if given:
            # One of these calls breaks its tool's schema, which the gateway would otherwise refuse to send.
            path.write_text(f"{path.read_text()}input_schema = {{}}\n")
        asyncio.run(main(path, given))
