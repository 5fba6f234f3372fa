"""Reads agent cards of either version."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from gateway.a2a.translate import V03, V1, version_of
from gateway.core.codec import Json

_JSONRPC = "JSONRPC"


@dataclass(frozen=True, slots=True)
class Card:
    """`url` and `tenant` belong to the JSON-RPC interface for `protocol`. `document` is the card as it came."""

    document: Json
    name: str
    description: str
    version: str
    skills: dict[str, Json]
    protocol: str
    url: str | None
    tenant: str | None
    streaming: bool
    extended: bool
    extensions: list[Json]
    input_modes: list[str]
    output_modes: list[str]


class _Interface(NamedTuple):
    binding: str
    protocol: str | None
    url: str
    tenant: str = ""


def read_card(document: object) -> Card:
    """Optional parts that are missing or malformed are left out. Raises ValueError if the agent cannot be called."""
    if not isinstance(document, dict):
        raise ValueError("This is not an agent card: it is not a JSON object.")
    if not _text(document, "name"):
        raise ValueError("This is not an agent card: it has no name.")
    if document.keys().isdisjoint(("supportedInterfaces", "url", "skills", "capabilities")):
        raise ValueError("This is not an agent card: it has no interfaces, skills or capabilities.")
    interface = _choose(list(_interfaces(document)))
    capabilities = document["capabilities"] if isinstance(document.get("capabilities"), dict) else {}
    skills: dict[str, Json] = {}
    for skill in _objects(document, "skills"):
        if skill_id := _text(skill, "id") or _text(skill, "name"):
            skills.setdefault(skill_id, read_skill(skill_id, skill))
    return Card(
        document=document,
        name=document["name"],
        description=_text(document, "description"),
        version=_text(document, "version"),
        skills=skills,
        protocol=V1 if interface.protocol == V1 else V03,
        url=interface.url or None,
        tenant=interface.tenant or None,
        streaming=capabilities.get("streaming") is True,
        extended=capabilities.get("extendedAgentCard") is True
        or document.get("supportsAuthenticatedExtendedCard") is True,
        extensions=[_extension(item) for item in _objects(capabilities, "extensions") if _text(item, "uri")],
        input_modes=_texts(document, "defaultInputModes") or ["text/plain"],
        output_modes=_texts(document, "defaultOutputModes") or ["text/plain"],
    )


def _interfaces(document: Json) -> Iterator[_Interface]:
    listed = _objects(document, "supportedInterfaces")
    for item in listed:
        protocol = version_of(_text(item, "protocolVersion") or _text(document, "protocolVersion") or V1)
        yield _Interface(
            _text(item, "protocolBinding") or _JSONRPC, protocol, _text(item, "url"), _text(item, "tenant")
        )
    # These fields do not exist in 1.0, so they mean 0.3 whatever `protocolVersion` the author typed beside them.
    if _text(document, "url") or not listed:
        yield _Interface(_text(document, "preferredTransport") or _JSONRPC, V03, _text(document, "url"))
    for item in _objects(document, "additionalInterfaces"):
        yield _Interface(_text(item, "transport"), V03, _text(item, "url"))


def _choose(interfaces: list[_Interface]) -> _Interface:
    usable = [interface for interface in interfaces if interface.binding.upper().replace("-", "") == _JSONRPC]
    if not usable:
        raise ValueError("The agent's card offers no JSON-RPC interface, and the gateway speaks no other.")
    for protocol in (V1, V03):
        for interface in usable:
            if interface.protocol == protocol:
                return interface
    raise ValueError("The agent's card offers no JSON-RPC interface for A2A 1.0 or 0.3.")


def read_skill(skill_id: str, source: Json) -> Json:
    optional = {name: texts for name in ("examples", "inputModes", "outputModes") if (texts := _texts(source, name))}
    return {
        "id": skill_id,
        "name": _text(source, "name") or skill_id,
        "description": _text(source, "description"),
        "tags": _texts(source, "tags"),
        **optional,
    }


def _extension(source: Json) -> Json:
    kinds = {"uri": str, "description": str, "required": bool, "params": dict}
    return {name: value for name, value in source.items() if isinstance(value, kinds.get(name, object))}


def _text(source: Json, name: str) -> str:
    value = source.get(name)
    return value if isinstance(value, str) else ""


def _texts(source: Json, name: str) -> list[str]:
    value = source.get(name)
    return [item for item in value if isinstance(item, str)] if isinstance(value, list) else []


def _objects(source: Json, name: str) -> list[Json]:
    value = source.get(name)
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []
