"""One caller's webhook, and one request to it."""

import re
from hashlib import sha256

import aiohttp
from yarl import URL

from gateway.a2a.translate import V03, result_to_03
from gateway.core.codec import Json, dumps
from gateway.core.failure import Failure, Reason
from gateway.transport.guard import Guard

_TIMEOUT = aiohttp.ClientTimeout(total=15)


def read_webhook(config: Json, version: str, guard: Guard) -> Json:
    """A caller's push configuration with an id, and with nothing but the fields that A2A gives it."""
    authentication = config.get("authentication") or {}
    if not isinstance(authentication, dict):
        raise _invalid("authentication must be an object")
    webhook = {key: config[key] for key in ("id", "url", "token") if config.get(key)}
    credentials = {key: authentication[key] for key in ("scheme", "credentials") if authentication.get(key)}
    for key, value in (webhook | credentials).items():
        if not (isinstance(value, str) and value.isprintable() and len(value) <= (256 if key == "id" else 8192)):
            raise _invalid(f"{key} must be one line of text, and not too long")
    try:
        url = URL(webhook.get("url", ""))
        host = url.raw_host if url.scheme in ("http", "https") and url.port else None
    except ValueError:
        host = None
    if not host or re.search(r"\s", host):
        raise _invalid("url must start with http:// or https://")
    if url.user and credentials:
        raise _invalid("url must not hold a user name when authentication is given")
    if not guard.may_accept(host):
        raise _invalid("url is not a public address; the gateway's operator can list it under [push] allow")
    # In 0.3, a configuration with no id is the task's only one.
    webhook.setdefault("id", "default" if version == V03 else sha256(webhook["url"].encode()).hexdigest()[:16])
    return webhook | {"authentication": credentials} if credentials else webhook


async def post(session: aiohttp.ClientSession, webhook: Json, version: str, task: Json) -> str | None:
    """What went wrong, if anything."""
    body = result_to_03("GetTask", task) if version == V03 else {"task": task}
    headers = {"Content-Type": "application/json" if version == V03 else "application/a2a+json"}
    if token := webhook.get("token"):
        headers["X-A2A-Notification-Token"] = token
    if credentials := webhook.get("authentication", {}).get("credentials"):
        headers["Authorization"] = f"{webhook['authentication'].get('scheme', 'Bearer')} {credentials}"
    try:
        async with session.post(
            webhook["url"], data=dumps(body), headers=headers, allow_redirects=False, timeout=_TIMEOUT
        ) as response:
            return None if response.status < 300 else f"HTTP {response.status}"
    except (aiohttp.ClientError, OSError, ValueError) as error:
        return type(getattr(error, "os_error", error)).__name__


def _invalid(problem: str) -> Failure:
    return Failure(Reason.INVALID_PARAMS, f"Invalid params. In the push configuration, {problem}.")
