import time
import uuid

from gateway.core.record import RunRecord
from gateway.store import RunQuery, StoreUnavailable
from tests.harness import eventually


def record(id=None, **fields):
    usual = {"caller": "ann", "instance": "i", "skill": "echo", "correlation_id": "flow", "trace_id": "trace"}
    return RunRecord(id or uuid.uuid4().hex, **{**usual, "started": time.time(), "holder": "a", **fields})


async def listed(store, **query):
    return [run.id for run in (await store.runs(RunQuery(**query))).runs]


async def recovered(store):
    async def works():
        try:
            async with store.subscribe("probe"):
                return await store.put("probe", {})
        except StoreUnavailable:
            return False

    await eventually(works)
