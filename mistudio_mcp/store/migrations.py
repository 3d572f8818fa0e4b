"""The catalog's schema. Add migrations at the end, and never edit a released one."""

from sqlite_utils import Database, Migrations

migrations = Migrations("catalog")


@migrations()
def v1_records_tasks_attempts_and_labels(db: Database) -> None:
    db.execute("CREATE TABLE records (id TEXT PRIMARY KEY, kind TEXT NOT NULL, body TEXT NOT NULL)")
    db.execute("CREATE INDEX records_by_kind ON records (kind)")
    db.execute(
        """CREATE TABLE dependencies (
            dependant TEXT NOT NULL REFERENCES records (id) ON DELETE CASCADE,
            needed TEXT NOT NULL REFERENCES records (id),
            PRIMARY KEY (needed, dependant))"""
    )
    db.execute(
        """CREATE TABLE tasks (
            id TEXT PRIMARY KEY, tool TEXT NOT NULL, arguments TEXT NOT NULL, call_key TEXT NOT NULL,
            owner TEXT NOT NULL, needs TEXT NOT NULL, outputs TEXT NOT NULL, status TEXT NOT NULL,
            progress REAL NOT NULL, message TEXT NOT NULL, result TEXT, error TEXT,
            created_at TEXT NOT NULL, finished_at TEXT)"""
    )
    db.execute("CREATE INDEX tasks_by_call ON tasks (call_key)")
    db.execute("CREATE INDEX tasks_by_status ON tasks (status)")
    db.execute(
        """CREATE TABLE attempts (
            id INTEGER PRIMARY KEY, edge TEXT NOT NULL, rung INTEGER NOT NULL, source_id TEXT NOT NULL,
            draw TEXT NOT NULL, passed INTEGER, meets_defaults INTEGER NOT NULL,
            strict INTEGER NOT NULL, details TEXT NOT NULL, created_at TEXT NOT NULL)"""
    )
    db.execute("CREATE INDEX attempts_by_edge ON attempts (edge)")
    db.execute(
        """CREATE TABLE labels (
            sae_fingerprint TEXT NOT NULL, feature INTEGER NOT NULL, label TEXT NOT NULL,
            PRIMARY KEY (sae_fingerprint, feature))"""
    )
