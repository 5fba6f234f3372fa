"""How every store writes down a run, and a place in a listing."""

from gateway.core.codec import dumps, loads_own
from gateway.core.record import RunRecord

LAST = 2**53


def pack(run: RunRecord) -> tuple[bytes, bytes | None]:
    """The result goes apart from the rest, so that a listing need not read it."""
    if run.kept is None:
        return dumps(run.__dict__), None
    return dumps({**run.__dict__, "kept": None}), dumps(run.kept)


def unpack(facts: bytes, kept: bytes | None = None) -> RunRecord:
    known = loads_own(facts)
    if len(known) > len(RunRecord.__dataclass_fields__):
        # During an upgrade, a newer replica may write fields that this one has not heard of.
        known = {name: value for name, value in known.items() if name in RunRecord.__dataclass_fields__}
    return RunRecord(**{**known, "kept": loads_own(kept) if kept else None})


def position(cursor: str | None) -> int:
    if cursor is None:
        return LAST
    if not (cursor.isascii() and cursor.isdecimal() and len(cursor) < 18):
        raise ValueError("not a cursor")
    return int(cursor)
