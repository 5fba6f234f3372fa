"""One guard, of any kind, and its verdict on one request or answer."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from functools import partial
from hashlib import sha256
from typing import Any

from multidict import CIMultiDict
from yarl import URL

from gateway.core.calling import ThreadsStuck, UserFunction
from gateway.core.codec import Json, loads
from gateway.core.failure import Failure, Reason
from gateway.core.memory import Lease
from gateway.core.pacing import HEAVY, dumps_large, is_heavy
from gateway.core.pieces import weight_of
from gateway.core.record import RunRecord
from gateway.core.request import copy_json
from gateway.executors import Host
from gateway.guards.content import ALONE, LITERAL, texts_in, with_texts
from gateway.guards.patterns import Patterns
from gateway.guards.search import BRIEF_SECONDS
from gateway.guards.settings import GuardSettings, Side
from gateway.transport.remote import Remote
from gateway.transport.settings import RemoteSettings

log = logging.getLogger("gateway")
_SEARCH_THREADS = 4


class Refusal(Exception):
    """`failed` says that the guard gave no verdict, so that asking again may give one."""

    def __init__(self, guard: str, side: Side, why: str = "", failed: bool = False) -> None:
        verb = "could not check" if failed else "refused"
        super().__init__(f"Guard {guard!r} {verb} the {side}.{' ' if why else ''}{why}")
        self.guard = guard
        self.failed = failed

    def failure(self, ran: bool) -> Failure:
        return Failure(Reason.REFUSED, str(self), ran=ran, healthy=True, metadata={"guard": self.guard})


class Guard:
    def __init__(self, name: str, settings: GuardSettings, host: Host) -> None:
        self.name = name
        self.settings = settings
        self.version = f"{name}@{_digest(settings)}"
        """What a run's record keeps, to tell later whether it passed the guard as that is then."""
        self._patterns = Patterns(settings.redact, settings.block)
        self._search_in_thread = UserFunction(self._search, _SEARCH_THREADS)
        self._queue = asyncio.Semaphore(_SEARCH_THREADS)
        self._ask: Callable[[Json], Awaitable[Any]] | None = None
        if settings.call:
            self._ask = partial(_call, UserFunction(settings.call))
        elif settings.url:
            service = RemoteSettings(url=[settings.url], headers=settings.headers, tls=settings.tls)
            self._ask = partial(_post, Remote(f"guard {name}", service, settings.timeout, host), URL(settings.url))

    async def check(self, side: Side, content: Json, record: RunRecord, lease: Lease | None) -> Json:
        """The content itself if it passes, or else a changed copy. Raises Refusal."""
        heavy = is_heavy(lease) if lease else weight_of(content, HEAVY) > HEAVY
        if self._ask:
            texts, passages = await asyncio.to_thread(texts_in, content) if heavy else texts_in(content)
            changed = await self._judged(self._ask, side, content, record, texts, passages)
            if changed == texts:
                return content
            return await asyncio.to_thread(with_texts, content, changed) if heavy else with_texts(content, changed)
        if not heavy:
            try:
                return self._search(side, content, time.monotonic() + BRIEF_SECONDS, False)
            except TimeoutError:
                pass
        try:
            async with asyncio.timeout(self.settings.timeout), self._queue:
                checked: Json = await self._search_in_thread(side, content, time.monotonic() + self.settings.timeout)
        except (TimeoutError, ThreadsStuck):
            log.error("a guard's patterns ran out of time", extra={"guard": self.name, "run_id": record.id})
            raise Refusal(self.name, side, "Its patterns took too long.", failed=True) from None
        return checked

    def _search(self, side: Side, content: Json, deadline: float, in_thread: bool = True) -> Json:
        texts, passages = texts_in(content)
        changed = self._patterns.apply(texts, passages, deadline, in_thread)
        if changed is None:
            raise Refusal(self.name, side)
        return content if changed == texts else with_texts(content, changed)

    async def _judged(
        self,
        ask: Callable[[Json], Awaitable[Any]],
        side: Side,
        content: Json,
        record: RunRecord,
        texts: list[str],
        passages: list[int],
    ) -> list[str]:
        """A function or a service sees each passage whole. One that it changes goes back into its first chunk."""
        places: dict[int, list[int]] = {}
        for place, passage in enumerate(passages):
            if passage != LITERAL:
                places.setdefault(-place - 1 if passage == ALONE else passage, []).append(place)
        wholes = ["".join([texts[place] for place in chunks]) for chunks in places.values()]
        case = {"on": side, "texts": wholes, "content": content, "skill": record.skill, "runId": record.id}
        try:
            async with asyncio.timeout(self.settings.timeout):
                verdict = await ask(case | {"caller": record.caller or None, "user": record.user})
        except Exception as error:
            cause = error.message if isinstance(error, Failure) and self.settings.url else None
            log.error("a guard failed", exc_info=error, extra={"guard": self.name, "run_id": record.id, "cause": cause})
            raise Refusal(self.name, side, failed=True) from None
        match verdict:
            case {"refuse": str(why)}:
                raise Refusal(self.name, side, why[:1000])
            case {"texts": list(given)} if len(verdict) == 1 and len(given) == len(wholes) and _all_text(given):
                changed = list(texts)
                for chunks, before, after in zip(places.values(), wholes, given, strict=True):
                    if after != before:
                        for place in chunks:
                            changed[place] = after if place == chunks[0] else ""
                return changed
        if verdict is None or verdict == {}:
            return texts
        log.error("a guard's verdict is none of the three forms", extra={"guard": self.name, "run_id": record.id})
        raise Refusal(self.name, side, failed=True)


def _digest(settings: GuardSettings) -> str:
    function = [getattr(settings.call, name, None) for name in ("__module__", "__qualname__")]
    checks = sorted(settings.on), settings.redact, settings.block, settings.url, function
    return sha256(ascii(checks).encode()).hexdigest()[:8]


def _all_text(values: list[Any]) -> bool:
    return all(isinstance(value, str) for value in values)


async def _call(function: UserFunction, case: Json) -> Any:
    return await function(copy_json(case))


async def _post(remote: Remote, url: URL, case: Json) -> Any:
    response = await remote.send(url, CIMultiDict({"Accept": "application/json"}), await dumps_large(case))
    body = await remote.read(response)
    if response.status not in (200, 204):
        raise Failure(Reason.REFUSED, f"Its service answered HTTP {response.status}.")
    return loads(body) if response.status == 200 else None
