"""Between a tool's result and the gateway's, in both directions. Files are A2A parts on the gateway's side."""

from base64 import b64decode, b64encode
from contextlib import suppress
from typing import Any
from urllib.parse import quote

from gateway.core.codec import Json, dumps, loads
from gateway.core.result import SkillResult
from gateway.mcp.messages import STATELESS, text_at

_URI = "mcp/uri"
"""In a part's metadata: the address that an embedded resource had."""


def read_result(result: Json) -> SkillResult:
    """Raises ValueError for what is no tool's result."""
    blocks, data = result.get("content"), result.get("structuredContent")
    if blocks is None and data is not None:
        blocks = []
    if not isinstance(blocks, list):
        raise ValueError("content is not a list")
    parts = [_part(block) for block in blocks]
    text = "\n".join([part["text"] for part in parts if "text" in part])
    files = [part for part in parts if "text" not in part]
    artifacts = [{"artifactId": "files", "parts": files}] if files else []
    if result.get("isError"):
        return SkillResult("", data, "failed", artifacts, {"message": text or "The tool failed, and gave no reason."})
    return SkillResult(text, data, artifacts=artifacts)


def write_result(result: SkillResult, version: str) -> Json:
    text, data = result.error["message"] if result.error else result.text, result.data
    blocks = [text_block(text)] if text else []
    written: Json = {"content": blocks, "isError": result.is_error}
    if data is not None:
        written["structuredContent"] = data if version == STATELESS or isinstance(data, dict) else {"result": data}
        if not _repeats(text, data):
            blocks.append(text_block(dumps(data).decode()))
    for artifact in result.artifacts:
        for part in artifact["parts"]:
            if "raw" in part or "url" in part:
                blocks.append(_file_block(part, version))
            elif "data" in part and part["data"] != data:
                blocks.append(text_block(dumps(part["data"]).decode()))
    return written


def text_block(text: str) -> Json:
    return {"type": "text", "text": text}


def _part(block: Any) -> Json:
    match block:
        case {"type": "text", "text": str(text)}:
            return {"text": text}
        case {"type": "image" | "audio", "data": str(raw), "mimeType": str(kind)}:
            return {"raw": raw, "mediaType": kind}
        case {"type": "resource_link", "uri": str(uri)}:
            return _described({"url": uri}, text_at(block, "name"), text_at(block, "mimeType"))
        case {"type": "resource", "resource": {"uri": str(uri), "blob": str(raw)} as resource}:
            return _embedded(uri, raw, text_at(resource, "mimeType"))
        case {"type": "resource", "resource": {"uri": str(uri), "text": str(text)} as resource}:
            raw = b64encode(text.encode(errors="replace")).decode()
            return _embedded(uri, raw, text_at(resource, "mimeType") or "text/plain")
        case {"type": str(kind)} if kind not in ("text", "image", "audio", "resource", "resource_link"):
            return {"data": block}  # from a later version
    raise ValueError("a content block lacks a field")


def _embedded(uri: str, raw: str, kind: str) -> Json:
    return _described({"raw": raw, "metadata": {_URI: uri}}, uri.rpartition("/")[2], kind)


def _described(part: Json, name: str, kind: str) -> Json:
    return part | {key: value for key, value in (("filename", name), ("mediaType", kind)) if value}


def _repeats(text: str, data: Any) -> bool:
    """Whether the text says all that the data does, as that of an MCP server usually will."""
    if data == {"result": text}:
        return True
    with suppress(ValueError):
        return text.startswith(("{", "[")) and loads(text.encode()) == data
    return False


def _file_block(part: Json, version: str) -> Json:
    name, kind = part.get("filename") or "file", part.get("mediaType") or "application/octet-stream"
    if "url" in part:
        if version < "2025-06-18":
            return text_block(f"{name}: {part['url']}")
        link = {"type": "resource_link", "uri": part["url"], "name": name}
        return link | {"mimeType": kind} if "mediaType" in part else link
    # A2A also allows the URL-safe alphabet, and no padding.
    raw = part["raw"].replace("-", "+").replace("_", "/").replace("\n", "").replace("\r", "")
    raw += "=" * (-len(raw) % 4)
    if kind.startswith(("image/", "audio/")):
        return {"type": kind.partition("/")[0], "data": raw, "mimeType": kind}
    uri = text_at(part.get("metadata", {}), _URI) or f"attachment:///{quote(name, safe='', errors='replace')}"
    content = {"blob": raw}
    if kind.startswith("text/") or kind.endswith(("json", "xml")):
        with suppress(ValueError):
            content = {"text": b64decode(raw, validate=True).decode()}
    return {"type": "resource", "resource": {"uri": uri, "mimeType": kind, **content}}
