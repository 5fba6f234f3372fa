"""The few A2A 1.0 and JSON-RPC shapes that stub agents and callers need, written apart from the gateway's own."""

import json
import uuid
from typing import Any

Json = dict[str, Any]

WORKING = "TASK_STATE_WORKING"
COMPLETED = "TASK_STATE_COMPLETED"


def headers(key: str) -> dict[str, str]:
    return {"Authorization": f"Bearer {key}", "Content-Type": "application/json", "A2A-Version": "1.0"}


def request(method: str, params: Json, request_id: int = 1) -> Json:
    return {"jsonrpc": "2.0", "id": request_id, "method": method, "params": params}


def response(call: Json, result: Json) -> bytes:
    return json.dumps({"jsonrpc": "2.0", "id": call["id"], "result": result}).encode()


def event(call: Json, result: Json) -> bytes:
    return b"data: " + response(call, result) + b"\n\n"


def results(stream: bytes) -> list[Json]:
    """What a finished SSE stream carried. An error comes back whole."""
    replies = (json.loads(line[5:]) for line in stream.splitlines() if line.startswith(b"data:"))
    return [reply.get("result", reply) for reply in replies]


def message(text: str, *parts: Json) -> Json:
    return {"message": {"messageId": str(uuid.uuid4()), "role": "ROLE_USER", "parts": [{"text": text}, *parts]}}


def new_task() -> Json:
    return {"id": str(uuid.uuid4()), "contextId": str(uuid.uuid4()), "status": {"state": WORKING}}


def artifact(*parts: Json) -> Json:
    return {"artifactId": "answer", "parts": parts}


def finished(task: Json, *parts: Json) -> Json:
    return task | {"status": {"state": COMPLETED}, "artifacts": [artifact(*parts)]}


def chunk(task: Json, text: str, *, append: bool = False) -> Json:
    update = {"artifact": artifact({"text": text}), "append": append}
    return {"artifactUpdate": {"taskId": task["id"], "contextId": task["contextId"], **update}}


def completion(task: Json) -> Json:
    return {"statusUpdate": {"taskId": task["id"], "contextId": task["contextId"], "status": {"state": COMPLETED}}}


def text_of(*artifacts: Json) -> str:
    return "".join(part.get("text", "") for artifact in artifacts for part in artifact["parts"])


def card(url: str, skills: list[str], *, streaming: bool, version: str = "1.0", binding: str = "JSONRPC") -> Json:
    if version == "1.0":
        address = {"supportedInterfaces": [{"url": url, "protocolBinding": binding, "protocolVersion": version}]}
    else:
        address = {"url": url, "preferredTransport": "JSONRPC", "protocolVersion": version}
    return address | {
        "name": "stub",
        "description": "A stub agent",
        "version": "1",
        "capabilities": {"streaming": streaming},
        "defaultInputModes": ["text/plain"],
        "defaultOutputModes": ["text/plain"],
        "skills": [{"id": skill, "name": skill, "description": "A stub skill", "tags": ["stub"]} for skill in skills],
    }
