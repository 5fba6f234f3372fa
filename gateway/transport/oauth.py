"""OAuth2 client credentials toward an agent."""

import asyncio
import time
from base64 import b64encode
from urllib.parse import quote_plus

import aiohttp

from gateway.core.codec import loads
from gateway.core.failure import Again, Failure
from gateway.transport.failures import unreachable
from gateway.transport.settings import OAuthSettings, TlsSettings


class Tokens:
    def __init__(
        self,
        agent: str,
        settings: OAuthSettings,
        tls: TlsSettings | None,
        session: aiohttp.ClientSession,
        patience: float,
    ) -> None:
        self._agent = agent
        self._settings = settings
        self._session = session
        self._timeout = aiohttp.ClientTimeout(total=patience)
        self._ssl = tls.context() if tls else None
        if self._ssl:
            # An agent behind a private authority often has a public issuer.
            self._ssl.load_default_certs()
        self._lock = asyncio.Lock()
        self._token: str | None = None
        self._expires = 0.0
        self._failed: tuple[float, str, Again] = (0, "", Again.ANYWHERE)

    async def get(self) -> str:
        asked = time.monotonic()
        if self._token and asked < self._expires:
            return self._token
        async with self._lock:
            # Those who queued behind a refresh share its outcome, good or bad.
            if self._failed[0] > asked:
                raise self._failure()
            if not self._token or asked >= self._expires:
                self._token = await self._fetch()
            return self._token

    def refused(self, token: str | None) -> None:
        if token == self._token:
            self._token = None

    async def _fetch(self) -> str:
        settings = self._settings
        form = {"grant_type": "client_credentials", "scope": " ".join(settings.scopes), "audience": settings.audience}
        pair = f"{quote_plus(settings.client_id)}:{quote_plus(settings.client_secret.get_secret_value())}"
        again = Again.ANYWHERE
        try:
            async with self._session.post(
                settings.token_url,
                data={name: value for name, value in form.items() if value},
                headers={"Authorization": f"Basic {b64encode(pair.encode()).decode()}", "Accept": "application/json"},
                ssl=self._ssl or True,
                timeout=self._timeout,
                allow_redirects=False,
            ) as response:
                grant = loads(await response.read()) if response.status == 200 else {}
            match grant:
                case {"access_token": str(token)} if token and token.isprintable():
                    lifetime = float(grant.get("expires_in") or 300)
                    self._expires = time.monotonic() + lifetime - min(30, lifetime / 5)
                    return token
            detail = f"the token endpoint answered HTTP {response.status} with no token"
            if response.status < 500 and response.status != 429:
                again = Again.OTHER_AGENT
        except (aiohttp.ClientError, OSError, ValueError, TypeError) as error:
            detail = f"the token request failed: {type(error).__name__}"
        self._failed = (time.monotonic(), detail, again)
        raise self._failure()

    def _failure(self) -> Failure:
        why = "needs a token, and none could be had. Check `oauth` in its entry."
        return unreachable(self._agent, why, *self._failed[1:])
