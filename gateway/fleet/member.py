"""One entry under `agents`: its executors, and the registration that it and its card add up to."""

from collections.abc import Callable, Mapping
from hashlib import sha256

from yarl import URL

from gateway.a2a.card import Card
from gateway.a2a.hints import CHAIN, read_via
from gateway.core.codec import Json
from gateway.core.executor import Executor
from gateway.core.registry import Agent, Backoff, Endpoint
from gateway.core.result import SkillResult
from gateway.core.trace import is_name
from gateway.executors import AgentSettings
from gateway.executors.a2a.executor import A2AExecutor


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
        self._cards, self._described_for = self._read_cards(), gateway_id()
        self.agent = self._describe()

    def update(self) -> bool:
        """Bring the registration up to date with the cards, and say whether any had changed."""
        cards, gateway_id = self._read_cards(), self._gateway_id()
        if gateway_id == self._described_for and all(new is old for new, old in zip(cards, self._cards, strict=True)):
            return False
        self._cards, self._described_for = cards, gateway_id
        self.agent = self._describe()
        return True

    def _read_cards(self) -> list[Card | None]:
        return [endpoint.executor.card for endpoint in self.endpoints if isinstance(endpoint.executor, A2AExecutor)]

    def _describe(self) -> Agent:
        settings, cards = self.settings, self._cards
        card = next(filter(None, cards), None)
        offered = card.skills if card else {}
        via = read_via(card.extensions) if card else None
        if via is not None:
            # A skill that has come round from this gateway would only lead back here.
            via = {skill: path for skill, path in via.items() if self._described_for not in path}
            offered = {skill: entry for skill, entry in offered.items() if skill in via}
        if settings.skills is None and cards:
            skills = {skill: entry for skill, entry in offered.items() if is_name(skill)}
        else:
            listed = [self.name] if settings.skills is None else settings.skills
            skills = {skill: offered.get(skill) or _entry(skill, settings.description) for skill in listed}
        about: Json = {}
        if card:
            about = {"protocol": card.protocol, "version": card.version}
            about |= {"inputModes": card.input_modes, "outputModes": card.output_modes}
            about["extensions"] = [extension for extension in card.extensions if extension["uri"] != CHAIN]
        return Agent(
            name=self.name,
            endpoints=self.endpoints,
            skills=skills,
            priority=settings.priority,
            description=settings.description or (card.description if card else ""),
            timeout=settings.timeout,
            retry=Backoff(settings.retry.attempts, settings.retry.initial, settings.retry.max),
            idempotent=settings.idempotent,
            max_concurrency=settings.max_concurrency
            or getattr(self.endpoints[0].executor, "default_concurrency", None),
            tier=settings.tier,
            mock=None if settings.mock is None else SkillResult.of(settings.mock),
            read_only=settings.read_only,
            pinned=settings.version is not None and all(c and c.version == settings.version for c in cards),
            card_missing=bool(cards) and card is None,
            about=about,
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
