"""Idempotency keys: the first call with a key runs, and every other gets its outcome."""

import asyncio
import json
import logging
from hashlib import sha256

from gateway.core.failure import Failure, Reason
from gateway.core.record import RunRecord
from gateway.core.request import SkillRequest
from gateway.store import Store, StoreUnavailable

log = logging.getLogger("gateway")


class Keys:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._unreleased: dict[str, str] = {}

    async def claim(self, request: SkillRequest, record: RunRecord) -> RunRecord | None:
        """None if this run now has the key. Otherwise the record of the run that does, as it was at its start."""
        key = _key(request)
        note = {"digest": _digest(request), "run": record.__dict__}
        if key in self._unreleased:
            await self._free(key, self._unreleased.pop(key))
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
            self._unreleased[key] = request.run_id
            log.error("an idempotency key was not freed", extra={"run_id": request.run_id, "cause": error.detail})

    async def _free(self, key: str, run_id: str) -> None:
        """The release that failed may have landed after all, and another replica's run may have the key by now."""
        try:
            if (note := await self._store.get(key)) and note["run"]["id"] == run_id:
                await self._store.delete(key)
        except StoreUnavailable:
            self._unreleased[key] = run_id
            raise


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
