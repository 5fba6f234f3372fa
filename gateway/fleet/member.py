"""One entry under `agents`: its executors, and the registration that it and its card add up to."""

from collections.abc import Callable, Mapping
from hashlib import sha256

from yarl import URL

from gateway.core.codec import Json
from gateway.core.executor import Executor, Offer
from gateway.core.registry import Agent, Backoff, Endpoint
from gateway.core.result import SkillResult
from gateway.core.trace import is_name
from gateway.executors import AgentSettings


class Member:
    def __init__(
        self,
        name: str,
        settings: AgentSettings,
        built: Executor | Mapping[str, Executor],
        gateway_id: Callable[[], str],
    ) -> None:
        self.name = name
        self.settings = settings
        self.endpoints = _endpoints(name, built)
        self._gateway_id = gateway_id
        self._offers, self._described_for = self._read_offers(), gateway_id()
        self.agent = self._describe()

    def update(self) -> bool:
        """Bring `agent` up to date with what the replicas offer, and say whether that had changed."""
        offers, gateway_id = self._read_offers(), self._gateway_id()
        if (offers, gateway_id) == (self._offers, self._described_for):
            return False
        self._offers, self._described_for = offers, gateway_id
        self.agent = self._describe()
        return True

    def _read_offers(self) -> list[Offer | None]:
        return [endpoint.discovery.offer for endpoint in self.endpoints if endpoint.discovery]

    def _describe(self) -> Agent:
        settings, offers = self.settings, self._offers
        missing = bool(offers) and not any(offers)
        offer = next(filter(None, offers), Offer({}))
        offered, via = offer.skills, offer.via
        if via is not None:
            # A skill that has come round from this gateway would only lead back here.
            via = {skill: path for skill, path in via.items() if self._described_for not in path}
            offered = {skill: entry for skill, entry in offered.items() if skill in via}
        description = settings.description or offer.description
        if settings.skills is None and offers:
            skills = {skill: entry for skill, entry in offered.items() if is_name(skill)}
        else:
            listed = [self.name] if settings.skills is None else settings.skills
            skills = {skill: offered.get(skill) or _entry(skill, description) for skill in listed}
        written = {"examples": settings.examples, "inputSchema": settings.input_schema}
        if written := {key: value for key, value in written.items() if value is not None}:
            skills = {skill: entry | written for skill, entry in skills.items()}
        versions = {offer.about.get("version") if offer else None for offer in offers}
        return Agent(
            name=self.name,
            endpoints=self.endpoints,
            skills=skills,
            priority=settings.priority,
            weight=settings.weight,
            drain=settings.drain,
            description=description,
            timeout=settings.timeout,
            timeout_is_default="timeout" not in settings.model_fields_set,
            idle_timeout=settings.idle_timeout,
            retry=Backoff(settings.retry.attempts, settings.retry.initial, settings.retry.max),
            idempotent=settings.idempotent,
            max_concurrency=settings.max_concurrency or self.endpoints[0].default_concurrency,
            concurrency_is_default=settings.max_concurrency is None,
            tier=settings.tier,
            mock=None if settings.mock is None else SkillResult.of(settings.mock),
            read_only=settings.read_only,
            pinned=settings.version is not None and versions <= {settings.version},
            card_missing=missing,
            skills_unknown=missing and settings.skills is None,
            about=offer.about,
            via=via,
        )


def _endpoints(name: str, built: Executor | Mapping[str, Executor]) -> tuple[Endpoint, ...]:
    if not isinstance(built, Mapping):
        return (Endpoint(name, built, name),)
    # Any other part of an address may hold a secret, and a secret may be changed while the replica stays the same.
    labels = [f"{name}#{number}" for number in range(1, len(built) + 1)] if len(built) > 1 else [name]
    return tuple(
        Endpoint(f"{name}#{_digest(URL(url))}", executor, label, str(URL(url).origin()))
        for (url, executor), label in zip(built.items(), labels, strict=True)
    )


def _digest(url: URL) -> str:
    return sha256(f"{url.origin()}{url.path.rstrip('/')}".encode()).hexdigest()[:8]


def _entry(skill: str, description: str) -> Json:
    return {"id": skill, "name": skill, "description": description or skill, "tags": [skill]}
