"""OpenAI's clients send a request again by themselves, even after a time-out or a lost connection.

They number the attempts. So a repeat runs only if the gateway noted that it refused the attempt before it, or if
running twice does no harm.
"""

from hashlib import sha256

from gateway.core.codec import dumps
from gateway.core.failure import Failure, Reason
from gateway.inbound.chat.request import ChatRequest
from gateway.inbound.request import Invocation
from gateway.store import StoreUnavailable

ATTEMPT_HEADER = "X-Stainless-Retry-Count"
_NOTE_TTL = 300.0


async def check_retry(call: Invocation, chat: ChatRequest) -> None:
    """Raises Failure for a repeat of an attempt that may have run."""
    attempt = _attempt(call)
    if attempt and not _safe_to_repeat(call, chat) and await call.runtime.store.get(_key(call, chat, attempt)) is None:
        message = (
            "This is the client's own retry of a request that got no answer. The work may have run, so it was not "
            "sent again. Check before you repeat it, or send an Idempotency-Key header."
        )
        raise Failure(Reason.OUTCOME_UNKNOWN, message, ran=True)


async def allow_retry(call: Invocation, chat: ChatRequest) -> bool:
    """Note that nothing ran in this attempt. Whether the next one will be let through."""
    attempt = _attempt(call)
    if attempt is not None and not _safe_to_repeat(call, chat):
        try:
            await call.runtime.store.put(_key(call, chat, attempt + 1), {}, ttl=_NOTE_TTL)
        except StoreUnavailable:
            return False
    return True


def _attempt(call: Invocation) -> int | None:
    count = call.http.headers.get(ATTEMPT_HEADER, "")
    return int(count) if count.isdecimal() and len(count) < 6 else None


def _safe_to_repeat(call: Invocation, chat: ChatRequest) -> bool:
    agents = call.runtime.fleet.registry.skills.get(chat.model)
    return bool(call.http.headers.get("Idempotency-Key") or (agents and all(agent.idempotent for agent in agents)))


def _key(call: Invocation, chat: ChatRequest, attempt: int) -> str:
    return f"chat-retry/{call.caller.scoped(sha256(dumps(list(chat))).hexdigest(), str(attempt))}"
