"""OpenAI's clients send a request again by themselves, even after a time-out or a lost connection.

They number the attempts. The store notes each request before it may run, and each attempt in which nothing ran. So a
repeat runs only if no attempt before it arrived, if the last one was refused, or if running twice does no harm.
"""

import asyncio
from contextlib import suppress
from hashlib import sha256

from gateway.core.codec import dumps
from gateway.core.failure import Failure, Reason
from gateway.inbound.chat.request import ChatRequest
from gateway.inbound.request import Invocation
from gateway.policy.retry import poll_delays
from gateway.runtime import Runtime
from gateway.store import StoreUnavailable

ATTEMPT_HEADER = "X-Stainless-Retry-Count"
NOTE_TIMEOUT = 0.5
_REFUSED_TTL = 300.0
_ARRIVED_TTL = 6 * 3600.0
"""Far longer than a client waits for one attempt."""
_GAP = "chat-retry/gap"
"""Says that some request ran without its note, so that a missing note proves nothing."""


class Retries:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._store = runtime.store
        self._gap_unwritten = False

    async def check(self, call: Invocation, chat: ChatRequest) -> None:
        """Raises Failure for a repeat of an attempt that may have run."""
        attempt = self._attempt(call, chat)
        if not attempt:
            return
        with suppress(StoreUnavailable):
            if await self._store.get(_refused_key(call, chat, attempt - 1)) is not None:
                return
            unsure = self._gap_unwritten or await self._store.get(_GAP) is not None
            if not unsure and await self._store.get(_key(call, chat)) is None:
                return
        message = (
            "This is the client's own retry of a request that got no answer. The work may have run, so it was not "
            "sent again. Check before you repeat it, or send an Idempotency-Key header."
        )
        raise Failure(Reason.OUTCOME_UNKNOWN, message, ran=True)

    async def note_arrival(self, call: Invocation, chat: ChatRequest) -> None:
        """A store that is away stops no call, and delays only those that find it out."""
        if self._attempt(call, chat) is None or self._gap_unwritten:
            return
        try:
            async with asyncio.timeout(NOTE_TIMEOUT):
                await self._store.put(_key(call, chat), {}, ttl=_ARRIVED_TTL)
        except (StoreUnavailable, TimeoutError):
            if not self._gap_unwritten:
                self._gap_unwritten = True
                self._runtime.background.supervise(self._note_gap)

    async def allow(self, call: Invocation, chat: ChatRequest) -> bool:
        """Note that nothing ran in an attempt that passed `check`. Whether the next one will be let through."""
        if (attempt := self._attempt(call, chat)) is not None:
            try:
                await self._store.put(_refused_key(call, chat, attempt), {}, ttl=_REFUSED_TTL)
            except StoreUnavailable:
                return False
        return True

    async def _note_gap(self) -> None:
        for delay in poll_delays():
            with suppress(StoreUnavailable):
                await self._store.put(_GAP, {}, ttl=_ARRIVED_TTL)
                self._gap_unwritten = False
                return
            await asyncio.sleep(delay)

    def _attempt(self, call: Invocation, chat: ChatRequest) -> int | None:
        """None if the client does not number them, or if a repeat is safe anyway."""
        count = call.http.headers.get(ATTEMPT_HEADER, "")
        if not (count.isdecimal() and len(count) < 6) or call.http.headers.get("Idempotency-Key"):
            return None
        agents = self._runtime.fleet.registry.skills.get(chat.model)
        return None if agents and all(agent.idempotent for agent in agents) else int(count)


def _key(call: Invocation, chat: ChatRequest) -> str:
    """From a sample, to cost little at any size. Requests that share a key only lose a retry."""
    sample = (chat.model, chat.conversation or "", str(len(chat.text)), chat.text[-1000:])
    return f"chat-arrived/{call.caller.scoped(*sample)}"


def _refused_key(call: Invocation, chat: ChatRequest, attempt: int) -> str:
    return f"chat-retry/{call.caller.scoped(sha256(dumps(list(chat))).hexdigest(), str(attempt))}"
