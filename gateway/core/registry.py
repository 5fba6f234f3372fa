"""An immutable snapshot of the agents, and which of them may take a call. `policy.ordering` puts those in order."""

from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import Literal, NamedTuple, cast

from gateway.core.caller import ANONYMOUS, Caller
from gateway.core.codec import Json
from gateway.core.executor import Discovery, Executor, TaskHolder
from gateway.core.failure import Failure, Reason
from gateway.core.prices import Price
from gateway.core.result import SkillResult
from gateway.core.schema import Schema
from gateway.core.value import Value


class Backoff(NamedTuple):
    attempts: int = 3
    initial: float = 0.5
    max: float = 10.0


class Endpoint:
    """One replica of an agent, and what its executor has declared that it can do."""

    def __init__(self, holder: str, executor: Executor, label: str = "", address: str | None = None) -> None:
        self.holder = holder
        """A name for it that survives reloads and restarts. It has a digest of the address, so it is not shown."""
        self.executor = executor
        self.label = label
        """The name to show: the agent's and, among replicas, a number."""
        self.address = address
        self.delegates = bool(getattr(executor, "delegates", False))
        self.resumes = bool(getattr(executor, "resumes", False))
        self.holds_tasks = bool(getattr(executor, "holds_tasks", False))
        self.tasks = cast(TaskHolder, executor) if self.holds_tasks else None
        self.discovery = cast(Discovery, executor) if getattr(executor, "discovers", False) else None
        self.default_concurrency: int | None = getattr(executor, "default_concurrency", None)
        self.plan: Callable[[], Json] | None = getattr(executor, "plan", None)
        self.payload_of: Callable[[Json, str, Json], Json] | None = getattr(executor, "payload_of", None)
        self.probe: Callable[[], Awaitable[None]] | None = getattr(executor, "probe", None)
        self.close: Callable[[], Awaitable[None]] | None = getattr(executor, "aclose", None)


@dataclass(frozen=True, slots=True, eq=False)
class Agent:
    name: str
    endpoints: tuple[Endpoint, ...]
    skills: Mapping[str, Json]
    """Each skill's entry, by id, as in `Offer`. A card must leave out `inputSchema`."""
    priority: int = 0
    weight: float | None = None
    drain: bool = False
    shared_state: bool = False
    registered: bool = False
    """Whether it came by `agent.register`."""
    description: str = ""
    timeout: float = 300.0
    timeout_is_default: bool = False
    """Whether neither its entry nor `[defaults]` sets `timeout`."""
    idle_timeout: float | None = None
    retry: Backoff = field(default_factory=Backoff)
    idempotent: bool = False
    max_concurrency: int | None = None
    concurrency_is_default: bool = False
    """Whether that is its executor's bound, and not one from the file."""
    tier: str | None = None
    price: Price | None = None
    mock: SkillResult | None = None
    read_only: bool = False
    pinned: bool = False
    """Whether every replica's card shows the version that the file pins."""
    card_missing: bool = False
    skills_unknown: bool = False
    """Whether its card is missing, and its entry lists no skills either."""
    about: Json = field(default_factory=dict)
    """From its card: `protocol`, `version`, `extensions`, `inputModes` and `outputModes`."""
    via: Mapping[str, Sequence[str]] | None = None
    """For a chained gateway, the ids of the gateways that each skill is reached through."""
    schemas: Mapping[str, Schema] = field(default_factory=dict)
    """For each skill that has an `inputSchema`."""

    @property
    def type(self) -> str:
        return self.endpoints[0].executor.type

    def replica(self, holder: str | None) -> Endpoint | None:
        return next((endpoint for endpoint in self.endpoints if endpoint.holder == holder), None)

    def skills_for(self, caller: Caller) -> list[str]:
        return [skill for skill in self.skills if caller.may_use_skill(skill)]

    def visible_to(self, caller: Caller) -> bool:
        if not caller.restricted:
            return True
        return caller.may_use_agent(self.name) and any(map(caller.may_use_skill, self.skills))

    def takes(self, skill: str | None, caller: Caller) -> bool:
        """An agent may do anything with a skill that it does not have, so a caller with listed skills sends none."""
        return self.visible_to(caller) and (caller.skills is None or skill is None or skill in self.skills)


Choice = tuple[Agent, Endpoint]


class Profile(NamedTuple):
    default: str | None
    skills: Mapping[str, str]


class Route(Value):
    rule: Literal["target", "skill", "default", "task", "context"]
    candidates: Sequence[Agent]
    tier: str | None = None


class Registry:
    def __init__(
        self, agents: Iterable[Agent] = (), default: str | None = None, profiles: Mapping[str, Profile] | None = None
    ) -> None:
        self.agents = {agent.name: agent for agent in agents}
        self.default = self.agents.get(default) if default else None
        self.profiles = profiles or {}
        self._unknown = [agent for agent in self.agents.values() if agent.skills_unknown and agent is not self.default]
        self.skills: dict[str, list[Agent]] = {}
        """Each skill's agents. The first is the one whose entry describes the skill."""
        for agent in sorted(self.agents.values(), key=lambda agent: (agent.registered, -agent.priority)):
            for skill in agent.skills:
                self.skills.setdefault(skill, []).append(agent)

    def resolve(
        self, skill: str | None, targets: Sequence[str] = (), caller: Caller = ANONYMOUS, profile: str | None = None
    ) -> Route | None:
        """Targets, else the agents that have the skill, else the default, else nothing."""
        tier = self._tier(profile, skill) if profile else None
        if skill is not None and not caller.may_use_skill(skill):
            return None
        if targets:
            known = filter(None, map(self.agents.get, dict.fromkeys(targets)))
            if named := [agent for agent in known if agent.takes(skill, caller)]:
                return Route("target", named)
        if skill is not None and (claimants := self.claimants(skill, caller)):
            return Route("skill", claimants, tier)
        if self.default and self.default.takes(skill, caller) and not self._may_have(skill, caller):
            return Route("default", [self.default])
        return None

    def mocked(self, skill: str | None, caller: Caller) -> Route | None:
        """For `simulate`: the mocked agent that an unclaimed skill must be meant for, although it has no card."""
        unread = [agent for agent in self._unknown if agent.takes(skill, caller)]
        likely = [agent for agent in unread if agent.name == skill] or unread
        return Route("skill", likely) if skill is not None and len(likely) == 1 and likely[0].mock else None

    def agent(self, name: str, caller: Caller) -> Agent | None:
        agent = self.agents.get(name)
        return agent if agent and agent.visible_to(caller) else None

    def agents_for(self, caller: Caller) -> list[Agent]:
        return [agent for agent in self.agents.values() if agent.visible_to(caller)]

    def claimants(self, skill: str, caller: Caller) -> list[Agent]:
        agents = self.skills.get(skill, [])
        if not caller.restricted:
            return agents
        return [agent for agent in agents if caller.may_use_agent(agent.name)] if caller.may_use_skill(skill) else []

    def skills_for(self, caller: Caller) -> dict[str, list[Agent]]:
        return {skill: agents for skill in self.skills if (agents := self.claimants(skill, caller))}

    def no_route(self, skill: str | None, targets: Sequence[str], caller: Caller, found: Sequence[str] = ()) -> Failure:
        """Say why nothing resolved, from only what this caller may see. `found` has skills that a search suggests."""
        if self.default and self.default.takes(skill, caller) and (unread := self._may_have(skill, caller)):
            return Failure(
                Reason.AGENT_UNAVAILABLE,
                f"No agent is known to have the skill {skill!r}, but these agents' cards are missing, so it was not "
                f"given to the default agent: {', '.join(unread[:10])}. Listing `skills` in their entries settles it.",
            )
        agents = self.agents_for(caller)
        sentences = []
        if skill is not None:
            sentences.append(f"No agent has the skill {skill!r}.")
            # Comparing is the slow part, so among many skills only those that start or end alike are compared.
            known = list(self.skills_for(caller))
            if len(known) > 200:
                known = [name for name in known if name[:3] == skill[:3] or name[-3:] == skill[-3:]][:200]
            if near := list(dict.fromkeys([*get_close_matches(skill, known), *found])) or known[:5]:
                sentences.append(f"Nearest skills: {', '.join(near)}.")
        if targets:
            sentences.append(f"No agent is named {' or '.join(map(repr, targets[:5]))}.")
            if near := get_close_matches(targets[0], [agent.name for agent in agents]):
                sentences.append(f"Nearest agents: {', '.join(near)}.")
        if skill is None and not targets:
            addresses = [f"/skills/{name}/" for name in dict.fromkeys([*found, *self.skills_for(caller)])][:20]
            sentences.append("The message names no skill, and there is no default agent.")
            if addresses:
                sentences.append(f"Send it to one of these addresses: {', '.join(addresses)}.")
        if unknown := [agent.name for agent in agents if agent.skills_unknown]:
            sentences.append(f"These agents' cards are still unknown, so they may be down: {', '.join(unknown[:10])}.")
        sentences.append("skill.list shows every skill.")
        return Failure(Reason.NO_ROUTE, " ".join(sentences))

    def _may_have(self, skill: str | None, caller: Caller) -> list[str]:
        """The agents that could turn out to have a named skill, once their cards are read."""
        return [] if skill is None else [agent.name for agent in self._unknown if caller.may_use_agent(agent.name)]

    def _tier(self, name: str, skill: str | None) -> str | None:
        profile = self.profiles.get(name)
        # An unknown profile travels on like an unknown target, since the next gateway may know it.
        return profile.skills.get(skill or "", profile.default) if profile else None
