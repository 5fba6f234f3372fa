"""The statements that write, list and expire runs. Each function runs on a connection's thread."""

import sqlite3
from itertools import chain
from typing import Any

from gateway.store.backlog import BATCH_WRITES, Write
from gateway.store.encoding import Stored, digest, microseconds
from gateway.store.query import RunQuery
from gateway.store.sqlite.schema import sort_key

Row = tuple[Any, ...]
_SWEEP = 500
_NO_CLAIM = (None, None, None, None)

# A view with a trigger makes a whole batch one statement. Each further one would have to win the interpreter lock back.
WRITES = (
    """CREATE TEMP VIEW IF NOT EXISTS writes (
        id, labels, correlation, conversation, started, packed, revision, kept, capture, holder, task, context, at, late
    ) AS VALUES (0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0)""",
    """CREATE TEMP TRIGGER IF NOT EXISTS write INSTEAD OF INSERT ON writes
    WHEN NOT (NEW.late AND EXISTS (SELECT 1 FROM runs WHERE id = NEW.id AND revision > NEW.revision))
    BEGIN
        SELECT RAISE(ABORT, 'taken') FROM runs
        WHERE task = NEW.task AND holder <> NEW.holder AND id <> NEW.id AND NOT NEW.late;
        UPDATE runs SET task = NULL
        WHERE task = NEW.task AND holder = NEW.holder AND id <> NEW.id AND NOT (NEW.late AND started > NEW.at);
        UPDATE runs SET context = NULL
        WHERE context = NEW.context AND holder = NEW.holder AND id <> NEW.id AND NOT (NEW.late AND started > NEW.at);
        INSERT OR IGNORE INTO kinds (labels) VALUES (NEW.labels);
        INSERT INTO runs VALUES (
            NEW.id, (SELECT kind FROM kinds WHERE labels = NEW.labels), NEW.correlation, NEW.conversation,
            NEW.started, NEW.revision, NEW.holder,
            iif(NEW.late AND EXISTS (SELECT 1 FROM runs WHERE task = NEW.task), NULL, NEW.task),
            iif(NEW.late AND EXISTS (SELECT 1 FROM runs WHERE context = NEW.context AND holder = NEW.holder),
                NULL, NEW.context),
            NEW.packed, NEW.kept, NEW.capture
        ) ON CONFLICT (id) DO UPDATE SET
            kind = excluded.kind, conversation = excluded.conversation, started = excluded.started,
            revision = excluded.revision, packed = excluded.packed, kept = excluded.kept, capture = excluded.capture,
            holder = coalesce(excluded.holder, holder), task = coalesce(excluded.task, task),
            context = coalesce(excluded.context, iif(excluded.holder <> holder, NULL, context));
    END""",
)
_INSERTS = [
    f"INSERT INTO writes VALUES {','.join(['(?,?,?,?,?,?,?,?,?,?,?,?,?,?)'] * n)}" for n in range(BATCH_WRITES + 1)
]


def row_of(write: Write) -> Row:
    conversation = None if write.context_id is None else digest(write.context_id)
    names = (sort_key(write.id), write.kind, sort_key(write.correlation_id), conversation)
    return (*names, write.started, *write.stored, *(write.claim or _NO_CLAIM), write.late)


def insert(rows: list[Row], db: sqlite3.Connection) -> list[int]:
    """The indexes of the rows whose task id is another holder's."""
    try:
        db.execute(_INSERTS[len(rows)], tuple(chain.from_iterable(rows)))
    except sqlite3.IntegrityError:
        return [0] if len(rows) == 1 else [index for index, row in enumerate(rows) if insert([row], db)]
    return []


def replace(row: Row, revision: int, db: sqlite3.Connection) -> bool:
    sql = """UPDATE runs SET kind = (SELECT kind FROM kinds WHERE labels = ?2), conversation = ?4, started = ?5,
        packed = ?6, revision = ?7, kept = ?8, capture = ?9 WHERE id = ?1 AND revision = ?10"""
    with db:
        db.execute("BEGIN IMMEDIATE")
        db.execute("INSERT OR IGNORE INTO kinds (labels) VALUES (?)", (row[1],))
        return db.execute(sql, (*row[:9], revision)).rowcount == 1


def listing(query: RunQuery, cutoff: int, db: sqlite3.Connection) -> tuple[list[Stored], int | None]:
    order, index = ("revision", "runs_tasks") if query.tasks else ("started", "runs_started")
    (top, _), (first, last) = query.top, query.started_range
    oldest = max(cutoff, microseconds(query.updated_after or 0)) + 1
    labels = " AND ".join(["1", *["instr(labels, ?)"] * len(query.labels)])
    terms: dict[str, list[Any]] = {f"kind IN (SELECT kind FROM kinds WHERE {labels})": query.labels}
    if query.correlation_id is not None:
        terms["correlation = ?"], index = [sort_key(query.correlation_id)], "runs_correlation"
    if query.context_id is not None:
        terms["conversation = ?"] = [digest(query.context_id)]
    if not query.tasks:
        terms["revision >= ?"] = [oldest]
    elif query.since is None and query.until is None:
        terms["task IS NOT NULL"] = []
    else:
        terms["task IS NOT NULL AND started BETWEEN ? AND ?"] = [first, last]
    low, high = (oldest, 2**53) if query.tasks else (first, last)
    runs = f"runs INDEXED BY {index} WHERE {' AND '.join(terms)} AND {order} BETWEEN ? AND ?"
    values = list(chain.from_iterable(terms.values()))
    with db:
        db.execute("BEGIN")
        total = db.execute(f"SELECT count(*) FROM {runs}", (*values, low, high)).fetchone()[0] if query.tasks else None
        # SQLite leaves each kind's list at the first run that is too old for the page.
        sql = f"SELECT {order} FROM {runs} ORDER BY {order} DESC LIMIT 1 OFFSET ?"
        floor = db.execute(sql, (*values, low, min(high, top - 1), query.limit)).fetchone() or (low,)
        rows = db.execute(f"SELECT packed, revision FROM {runs}", (*values, *floor, min(high, top)))
        return [Stored(*row) for row in rows], total


def sweep(cutoff: int, now: float, db: sqlite3.Connection) -> bool:
    """Remove some of what has expired, and say whether there may be more."""
    runs = """DELETE FROM runs WHERE rowid IN (SELECT rowid FROM runs INDEXED BY runs_started
        WHERE kind IN (SELECT kind FROM kinds) AND started <= ?1 AND revision <= ?1 LIMIT ?2)"""
    notes = "DELETE FROM notes WHERE rowid IN (SELECT rowid FROM notes WHERE expires <= ? LIMIT ?)"
    if db.execute(runs, (cutoff, _SWEEP)).rowcount + db.execute(notes, (now, _SWEEP)).rowcount:
        return True
    db.execute("DELETE FROM kinds WHERE NOT EXISTS (SELECT 1 FROM runs WHERE runs.kind = kinds.kind)")
    return False
