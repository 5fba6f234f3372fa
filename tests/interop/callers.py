"""The two ways to call an agent, each reduced to one Outcome so that a scenario is written once.

The gateway's own translation is not used here: it is what is being checked.
"""

import asyncio
import json
import uuid
from dataclasses import dataclass, field

import aiohttp


class CallError(Exception):
    """The call got no result. The argument is the JSON-RPC error, or what the SDK raised."""


@dataclass
class Outcome:
    state: str = ""
    text: str = ""
    data: dict | None = None
    files: list[dict] = field(default_factory=list)
    ids: dict[str, str] = field(default_factory=dict)
    events: int = 0


def file_of(part: dict) -> dict | None:
    if "file" in part:
        return {"raw": part["file"]["bytes"], "filename": part["file"]["name"], "mediaType": part["file"]["mimeType"]}
    return part if "raw" in part else None


def fold(events: list[dict]) -> Outcome:
    """Reads events of either version of A2A."""
    outcome = Outcome(events=len(events))
    artifacts, said = {}, []
    for wrapped in events:
        (event,) = [wrapped] if "kind" in wrapped else wrapped.values()
        if "parts" in event:
            outcome.state, said = "completed", event["parts"]
            continue
        outcome.ids = {"taskId": event.get("taskId") or event["id"], "contextId": event["contextId"]}
        if status := event.get("status"):
            outcome.state = status["state"].removeprefix("TASK_STATE_").lower().replace("_", "-")
            said = status.get("message", {}).get("parts", [])
        for artifact in [event["artifact"]] if "artifact" in event else event.get("artifacts", []):
            before = artifacts[artifact["artifactId"]] if event.get("append") else []
            artifacts[artifact["artifactId"]] = before + artifact["parts"]
    parts = [part for parts in artifacts.values() for part in parts] or said
    outcome.text = "".join(part.get("text", "") for part in parts)
    outcome.data = next((part["data"] for part in parts if "data" in part), None)
    outcome.files = list(filter(None, map(file_of, parts)))
    return outcome


@dataclass
class SdkCaller:
    """An official client, in a process of its own."""

    process: asyncio.subprocess.Process
    version: str
    url: str
    streaming: bool

    async def send(self, text, *, data=None, file=None, ids=None, wait=True) -> Outcome:
        message = {"messageId": str(uuid.uuid4()), **(ids or {})}
        parts = [{"text": text}, *([{"data": data}] if data else [])]
        if self.version == "1.0":
            message |= {"role": "ROLE_USER", "parts": parts + ([file] if file else [])}
            at_once = {"returnImmediately": True}
        else:
            if file:
                parts.append({"file": {"bytes": file["raw"], "name": file["filename"], "mimeType": file["mediaType"]}})
            message |= {"kind": "message", "role": "user", "parts": [{"kind": next(iter(p)), **p} for p in parts]}
            at_once = {"blocking": False}
        params = {"message": message} if wait else {"message": message, "configuration": at_once}
        return await self._call("send", params, first_only=not wait)

    async def get(self, task: Outcome) -> Outcome:
        return await self._call("get", {"id": task.ids["taskId"]})

    async def cancel(self, task: Outcome) -> Outcome:
        return await self._call("cancel", {"id": task.ids["taskId"]})

    async def _call(self, method, params, first_only=False) -> Outcome:
        command = {"url": self.url, "streaming": self.streaming, "method": method, "params": params}
        self.process.stdin.write(json.dumps(command | {"firstOnly": first_only}).encode() + b"\n")
        try:
            reply = json.loads(await self.process.stdout.readline())
        except asyncio.CancelledError:
            # Its late reply would be taken for the next command's.
            self.process.kill()
            raise
        if "error" in reply:
            raise CallError(reply["error"])
        return fold(reply["events"])


@dataclass
class SkillCaller:
    """skill.execute, or skill.stream."""

    session: aiohttp.ClientSession
    url: str
    skill: str
    streaming: bool

    async def send(self, text, *, data=None, file=None, ids=None, timeout=None) -> Outcome:
        optional = {"payload": data, "parts": file and [file], "timeout": timeout}
        params = {"skill": self.skill, "content": text, **(ids or {}), **{k: v for k, v in optional.items() if v}}
        method = "skill.stream" if self.streaming else "skill.execute"
        request = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        async with self.session.post(self.url, json=request) as response:
            lines = (await response.read()).splitlines()
        if response.content_type == "text/event-stream":
            lines = [line.removeprefix(b"data:") for line in lines if line.startswith(b"data:")]
        reply = json.loads(lines[-1])
        if "error" in reply:
            raise CallError(reply["error"])
        result = reply["result"]
        parts = [part for artifact in result.get("artifacts", []) for part in artifact["parts"]]
        return Outcome(
            state=result["state"],
            text=result["error"]["message"] if result["isError"] else result["text"],
            data=result.get("data"),
            files=list(filter(None, map(file_of, parts))),
            ids={key: result[key] for key in ("taskId", "contextId") if key in result},
            events=len(lines),
        )
