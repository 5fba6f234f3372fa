"""The format of the SQLite file, and the way up from each earlier one."""

import sqlite3
from collections.abc import Sequence

APPLICATION_ID = 0x41324147

# Entry n takes a file from format n to format n + 1. Never edit one that has been released: add another.
MIGRATIONS: Sequence[Sequence[str]] = (
    (
        # `task` and `context` are set only on the run that holds them now, so that one row per call is enough.
        """CREATE TABLE runs (
            id TEXT NOT NULL UNIQUE, caller TEXT NOT NULL, skill TEXT, state TEXT NOT NULL, correlation TEXT NOT NULL,
            updated REAL NOT NULL, holder TEXT, task TEXT, context TEXT, facts BLOB NOT NULL, kept BLOB
        )""",
        "CREATE UNIQUE INDEX runs_task ON runs (task) WHERE task IS NOT NULL",
        "CREATE UNIQUE INDEX runs_context ON runs (context, holder) WHERE context IS NOT NULL",
        "CREATE INDEX runs_caller ON runs (caller)",
        "CREATE INDEX runs_skill ON runs (skill)",
        "CREATE INDEX runs_correlation ON runs (correlation)",
        "CREATE INDEX runs_state ON runs (state) WHERE state <> 'completed'",
        # Most ids are new, and two probes say so for less than the statements would.
        """CREATE TRIGGER claim BEFORE INSERT ON runs
        WHEN EXISTS (SELECT 1 FROM runs WHERE task = NEW.task)
            OR EXISTS (SELECT 1 FROM runs WHERE context = NEW.context AND holder = NEW.holder)
        BEGIN
            SELECT RAISE(ABORT, 'taken') FROM runs WHERE task = NEW.task AND holder <> NEW.holder AND id <> NEW.id;
            UPDATE runs SET task = NULL WHERE task = NEW.task AND id <> NEW.id;
            UPDATE runs SET context = NULL WHERE context = NEW.context AND holder = NEW.holder AND id <> NEW.id;
        END""",
        "CREATE TABLE notes (key TEXT PRIMARY KEY, expires REAL NOT NULL, note BLOB NOT NULL)",
        "CREATE INDEX notes_expires ON notes (expires)",
    ),
)


def migrate(db: sqlite3.Connection, migrations: Sequence[Sequence[str]] = MIGRATIONS) -> None:
    """Bring the file to the newest format in one transaction, or leave it untouched."""
    with db:
        db.execute("BEGIN IMMEDIATE")
        (version,) = db.execute("PRAGMA user_version").fetchone()
        (application,) = db.execute("PRAGMA application_id").fetchone()
        if application != APPLICATION_ID and db.execute("SELECT 1 FROM sqlite_master").fetchone():
            raise sqlite3.DatabaseError("it is another program's database")
        if version > len(migrations):
            raise sqlite3.DatabaseError(f"it has format {version}, from a newer release; upgrade a2a-gateway")
        for number, statements in enumerate(migrations[version:], version + 1):
            for statement in statements:
                db.execute(statement)
            db.execute(f"PRAGMA user_version = {number}")
            db.execute(f"PRAGMA application_id = {APPLICATION_ID}")
