"""The methods that tell what there is, and run nothing."""

from typing import Annotated

from pydantic import Field

from gateway.core.codec import Json
from gateway.fleet import listing
from gateway.inbound.jsonrpc.params import NoParams, Params, SkillParams
from gateway.inbound.jsonrpc.skills import call_of
from gateway.inbound.request import Invocation, Method


class SearchParams(Params):
    query: str
    """What is needed, in free text. Its first 32 significant words count."""
    limit: Annotated[int, Field(ge=1, le=100)] = 10
    """The most skills to answer with."""


async def resolve(call: Invocation, params: SkillParams) -> Json:
    """Tells where a call would go, and why."""
    return await listing.explain(call.runtime.dispatcher.routing, call_of(call, params))


async def list_skills(call: Invocation, params: NoParams) -> Json:
    """Lists the skills, each with its agents in the order in which they would be tried."""
    await call.runtime.fleet.settled()
    return listing.list_skills(call.runtime.fleet.registry, call.runtime.dispatcher.routing, call.caller)


async def search_skills(call: Invocation, params: SearchParams) -> Json:
    """Ranks the skills by how well their names, descriptions, tags and examples match a need."""
    return {"skills": await call.runtime.fleet.search(call.caller, params.query, params.limit)}


async def list_agents(call: Invocation, params: NoParams) -> Json:
    """Lists the agents, with their health."""
    await call.runtime.fleet.settled()
    runtime = call.runtime
    return await listing.list_agents(runtime.fleet.registry, runtime.health, runtime.store, call.caller)


METHODS = {
    "skill.resolve": Method(resolve, SkillParams),
    "skill.list": Method(list_skills, NoParams),
    "skill.search": Method(search_skills, SearchParams),
    "agent.list": Method(list_agents, NoParams),
}
