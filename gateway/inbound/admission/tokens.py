"""Checks JWTs against the keys that their issuer publishes."""

import asyncio
import logging
import time

import aiohttp
import jwt

from gateway.config.settings import JwtSettings
from gateway.core.codec import loads

log = logging.getLogger("gateway")
KEYS_LAST_SECONDS = 300
REFETCH_SECONDS = 1
"""Made-up key ids cannot make the gateway ask the issuer more often than this."""
_ALGORITHMS = ["RS256", "RS384", "RS512", "PS256", "PS384", "PS512", "ES256", "ES384", "ES512", "EdDSA"]


class Issuer:
    def __init__(self, settings: JwtSettings, session: aiohttp.ClientSession) -> None:
        self._settings = settings
        self._session = session
        self._keys: dict[str | None, jwt.PyJWK] = {}
        self._fetched = float("-inf")
        self._lock = asyncio.Lock()

    async def subject(self, token: str) -> str | None:
        """Whom the token stands for, if it is valid."""
        try:
            key = await self._key(jwt.get_unverified_header(token).get("kid"))
            if key is None:
                return None
            claims = jwt.decode(
                token,
                key,
                _ALGORITHMS,
                issuer=self._settings.issuer,
                audience=self._settings.audience,
                leeway=5,
                options={"require": ["exp", "sub"]},
            )
        except (jwt.PyJWTError, ValueError):
            return None
        subject: str = claims["sub"]
        return subject if subject.isprintable() else None

    async def _key(self, key_id: str | None) -> jwt.PyJWK | None:
        asked = time.monotonic()
        if key_id not in self._keys or (asked - self._fetched > KEYS_LAST_SECONDS and not self._lock.locked()):
            async with self._lock:
                if self._fetched < asked:
                    # Waiting, where refusing would be simpler, lets a key that was only just published work at once.
                    await asyncio.sleep(max(self._fetched + REFETCH_SECONDS - time.monotonic(), 0))
                    await self._fetch()
        return self._keys.get(key_id)

    async def _fetch(self) -> None:
        """On failure the last good keys stay."""
        try:
            async with self._session.get(
                self._settings.jwks_url, timeout=aiohttp.ClientTimeout(total=5), allow_redirects=False
            ) as response:
                keys = jwt.PyJWKSet.from_dict(loads(await response.read())).keys
            signing = [key for key in keys if key.public_key_use in (None, "sig")]
            self._keys = {key.key_id: key for key in signing} | ({None: signing[0]} if len(signing) == 1 else {})
        except (aiohttp.ClientError, OSError, ValueError, AttributeError, jwt.PyJWTError) as error:
            log.warning("the JWT issuer's keys could not be read", extra={"cause": type(error).__name__})
        self._fetched = time.monotonic()
