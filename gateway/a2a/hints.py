"""What the gateway puts into A2A's own extension points: routing hints in metadata, and routes on a card."""

from collections.abc import Mapping, Sequence

from gateway.core.codec import Json
from gateway.core.request import SkillRequest

CHAIN = "urn:a2a-gateway:chain:1"
MAX_HOPS = 8
_SKILL_KEYS = ("skillHint", "skill", "skillId")
_OURS = frozenset({*_SKILL_KEYS, "targets", "mode", "profile", "tenant"})


def read_hints(params: Json) -> Json:
    """`skill`, `targets`, `mode` and `profile`, where a send gives them. The request's metadata wins."""
    hints: Json = {}
    for metadata in (params["message"].get("metadata"), params.get("metadata")):
        if metadata:
            for key in (*reversed(_SKILL_KEYS), "targets", "mode", "profile"):
                if (value := metadata.get(key)) is not None:
                    hints["skill" if key in _SKILL_KEYS else key] = value
    return hints


def with_hints(metadata: Json | None, request: SkillRequest) -> Json:
    """Whatever the caller wrote under our keys is replaced, so that only what was authorised travels on."""
    hinted = {key: value for key, value in metadata.items() if key not in _OURS} if metadata else {}
    if request.skill is not None:
        hinted["skillHint"] = request.skill
        if metadata:
            hinted.update((key, request.skill) for key in _SKILL_KEYS if key in metadata)
    if request.targets:
        hinted["targets"] = list(request.targets)
    if request.mode != "real":
        hinted["mode"] = request.mode
    if request.profile:
        hinted["profile"] = request.profile
    return hinted


def chain_extension(via: Mapping[str, Sequence[str]]) -> Json:
    description = "This agent is a gateway. `via` gives, for each skill, the gateways that it is reached through."
    return {"uri": CHAIN, "description": description, "params": {"via": via}}


def read_via(extensions: Sequence[Json]) -> dict[str, list[str]] | None:
    """A chained gateway's routes, or None if the card is an ordinary agent's."""
    for extension in extensions:
        if extension.get("uri") == CHAIN:
            via = extension.get("params", {}).get("via")
            routes = via.items() if isinstance(via, dict) else ()
            return {skill: list(map(str, ids)) for skill, ids in routes if isinstance(ids, list)}
    return None
