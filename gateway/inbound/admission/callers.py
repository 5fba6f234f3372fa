"""From a request's credentials to a caller."""

from hashlib import sha256
from typing import TYPE_CHECKING

from aiohttp import web

from gateway.config.settings import Permissions, Settings
from gateway.core.caller import ANONYMOUS, Caller
from gateway.core.failure import Failure, Reason
from gateway.runtime import Runtime

if TYPE_CHECKING:
    from gateway.inbound.admission.tokens import Issuer


class Callers:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._settings: Settings | None = None
        self._by_key: dict[bytes, Caller] = {}
        self._by_subject: dict[str, Caller] = {}
        self._issuer: Issuer | None = None

    async def identify(self, http: web.Request) -> Caller:
        settings = self._runtime.settings
        if settings is not self._settings:
            self._load(settings)
        if not settings.secured:
            return ANONYMOUS
        scheme, _, token = http.headers.get("Authorization", "").partition(" ")
        token = token.strip() if scheme.lower() == "bearer" else ""
        key = http.headers.get("X-API-Key")
        # Digests are compared, never keys, so the time taken tells nothing of how much of a key was right.
        if caller := self._by_key.get(_digest(key or token)):
            return caller
        if token and self._issuer and settings.jwt and (subject := await self._issuer.subject(token)):
            # No name under `callers` has a colon, so no token can pose as one of them.
            return self._by_subject.get(subject) or _caller(f"jwt:{subject}", settings.jwt)
        problem = "These credentials are not valid" if key or token else "This gateway needs credentials"
        raise Failure(Reason.UNAUTHENTICATED, f"{problem}. Send your key as `Authorization: Bearer` or `X-API-Key`.")

    def _load(self, settings: Settings) -> None:
        callers = [(entry, _caller(name, entry, entry.admin)) for name, entry in settings.callers.items()]
        self._by_key = {_digest(entry.key.get_secret_value()): caller for entry, caller in callers if entry.key}
        self._by_subject = {entry.subject: caller for entry, caller in callers if entry.subject}
        if settings.jwt is None:
            self._issuer = None
        elif self._settings is None or self._settings.jwt != settings.jwt:
            from gateway.inbound.admission.tokens import Issuer

            self._issuer = Issuer(settings.jwt, self._runtime.session)
        self._settings = settings


def has_credentials(http: web.Request) -> bool:
    return "Authorization" in http.headers or "X-API-Key" in http.headers


def _caller(name: str, permissions: Permissions, admin: bool = False) -> Caller:
    skills, agents = (
        None if names is None or "*" in names else tuple(names) for names in (permissions.skills, permissions.agents)
    )
    return Caller(name, skills, agents, permissions.rate, admin)


def _digest(key: str) -> bytes:
    return sha256(key.encode(errors="replace")).digest()
