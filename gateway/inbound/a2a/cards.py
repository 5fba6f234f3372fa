"""The cards of the gateway, of each agent and of each skill, as each caller may see them."""

from collections.abc import Iterable
from functools import cache
from hashlib import sha256
from importlib.metadata import version
from urllib.parse import quote

from aiohttp import web

from gateway.a2a.card import write_card
from gateway.a2a.hints import chain_extension
from gateway.core.caller import Caller
from gateway.core.codec import Json, dumps
from gateway.core.registry import Agent
from gateway.runtime import Runtime

_ANY = ["text/plain", "application/json"]
# A2A wants at least one skill on a card. This one is absent from the card's routes, so no gateway routes to it.
_AUTHENTICATE = {
    "id": "authenticate",
    "name": "Authenticate",
    "description": "Ask for this card again with your credentials, to see the skills that you may use.",
    "tags": ["authentication"],
}


def card_for(runtime: Runtime, http: web.Request, caller: Caller | None) -> Json | None:
    """None if there is nothing at this address. A stranger gets the same card everywhere."""
    settings, registry = runtime.settings.gateway, runtime.fleet.registry
    name, description, about = settings.name, settings.description, {}
    agent_name, skill = http.match_info.get("agent"), http.match_info.get("skill")
    if caller is None:
        offered: dict[str, list[Agent]] = {}
        description = "A gateway to A2A agents. It shows its skills to callers who authenticate."
    elif agent_name is not None:
        if (agent := registry.agent(agent_name, caller)) is None:
            return None
        name, description, about = agent.name, agent.description or agent.name, agent.about
        offered = {skill: [agent] for skill in agent.skills_for(caller)}
    elif skill is not None:
        if not (claimants := registry.claimants(skill, caller)):
            return None
        name, description = claimants[0].skills[skill]["name"], claimants[0].skills[skill]["description"]
        offered = {skill: claimants}
    else:
        offered = registry.skills_for(caller)

    agents = list(dict.fromkeys(agent for claimants in offered.values() for agent in claimants))
    via = {
        skill: [runtime.id, *min(((agent.via or {}).get(skill, ()) for agent in claimants), key=len)]
        for skill, claimants in offered.items()
    }
    path = (
        f"agents/{quote(agent_name, safe='')}/" if agent_name else f"skills/{quote(skill, safe='')}/" if skill else ""
    )
    return write_card(
        name=name,
        description=description,
        version=about.get("version") or _version(),
        url=f"{_base_url(settings.public_url, http)}/{path}",
        skills=[claimants[0].skills[skill] for skill, claimants in offered.items()] if caller else [_AUTHENTICATE],
        extensions=[*_shared_extensions(agents), chain_extension(via)],
        input_modes=_modes(agents, "inputModes"),
        output_modes=_modes(agents, "outputModes"),
        secured=runtime.settings.secured,
        extended=runtime.settings.secured,
        push=True,
    )


def card_response(card: Json, http: web.Request, secured: bool, private: bool) -> web.Response:
    body = dumps(card)
    etag = sha256(body).hexdigest()[:32]
    headers = {"ETag": f'"{etag}"', "Cache-Control": f"{'private' if private else 'public'}, max-age=30"}
    if secured:
        headers["Vary"] = "Authorization, X-API-Key"
    if any(tag.value in (etag, "*") for tag in http.if_none_match or ()):
        return web.Response(status=304, headers=headers)
    return web.Response(body=body, content_type="application/json", headers=headers)


def _base_url(public_url: str | None, http: web.Request) -> str:
    if public_url:
        return public_url.rstrip("/")
    behind_tls = http.headers.get("X-Forwarded-Proto") == "https"
    return f"{'https' if behind_tls else http.scheme}://{http.host}"


def _modes(agents: Iterable[Agent], key: str) -> list[str]:
    return list(dict.fromkeys(mode for agent in agents for mode in agent.about.get(key, _ANY))) or _ANY


def _shared_extensions(agents: list[Agent]) -> list[Json]:
    """Only what every agent behind this address supports is true of the address."""
    lists = [agent.about.get("extensions", []) for agent in agents] or [[]]
    return [one for one in lists[0] if all(any(one["uri"] == other["uri"] for other in each) for each in lists)]


@cache
def _version() -> str:
    return version("a2a-gateway")
