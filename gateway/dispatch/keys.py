"""Idempotency keys: the first call with a key runs, and every other gets its outcome."""

import asyncio
import json
import logging
from contextlib import suppress
from hashlib import sha256

from gateway.core.background import Background
from gateway.core.failure import Failure, Reason
from gateway.core.record import RunRecord
from gateway.core.request import SkillRequest
from gateway.policy.retry import poll_delays
from gateway.store import Store, StoreUnavailable

log = logging.getLogger("gateway")


class Keys:
    def __init__(self, store: Store, background: Background) -> None:
        self._store = store
        self._background = background

    async def claim(self, request: SkillRequest, record: RunRecord) -> RunRecord | None:
        """None if this run now has the key. Otherwise the record of the run that does, as it was at its start."""
        key = _key(request)
        note = {"digest": _digest(request), "run": record.__dict__}
        while not await self._store.put(key, note, only_new=True):
            if first := await self._store.get(key):
                if first["digest"] != note["digest"]:
                    message = "This idempotency key was used for a call with other params. Use a new key."
                    raise Failure(Reason.IDEMPOTENCY_CONFLICT, message)
                return RunRecord(**first["run"])
            await asyncio.sleep(0)
        return None

    async def release(self, request: SkillRequest) -> None:
        """Free the key of a call that came to nothing."""
        key = _key(request)
        try:
            await self._store.delete(key)
        except StoreUnavailable as error:
            log.error("an idempotency key is not free yet", extra={"run_id": request.run_id, "cause": error.detail})
            self._background.spawn(self._release_later(key, request.run_id))

    async def _release_later(self, key: str, run_id: str) -> None:
        """The release that failed may have landed after all, and another run may have the key by now."""
        for delay in poll_delays():
            await asyncio.sleep(delay)
            with suppress(StoreUnavailable):
                if (note := await self._store.get(key)) and note["run"]["id"] == run_id:
                    await self._store.delete(key)
                return


def _key(request: SkillRequest) -> str:
    return f"key/{request.caller.scoped('key', request.idempotency_key or '')}"


def _digest(request: SkillRequest) -> str:
    """Covers what decides the work. A repeat may have another time-out, trace, method or message id."""
    send = request.send or {"message": {}}
    work = (
        *(request.skill, request.content, request.payload, request.parts, request.targets, request.agent),
        *(request.task_id, request.context_id, request.references, request.mode, request.profile, request.replay_of),
        *(send.get("metadata"), send["message"].get("metadata"), send["message"].get("parts")),
    )
    return sha256(json.dumps(work, sort_keys=True).encode()).hexdigest()
