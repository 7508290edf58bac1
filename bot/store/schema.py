"""The database's shape. A release that changes it adds a step, and never edits an old one."""

MIGRATIONS = (
    """
    CREATE TABLE nodes (name TEXT PRIMARY KEY, state TEXT NOT NULL);
    CREATE TABLE runs (id TEXT PRIMARY KEY, state TEXT NOT NULL);
    CREATE TABLE alerts (id TEXT PRIMARY KEY, closed_at REAL, state TEXT NOT NULL);
    CREATE TABLE cancels (id TEXT PRIMARY KEY, closed_at REAL, state TEXT NOT NULL);
    CREATE TABLE messages (
        key TEXT PRIMARY KEY,
        notice TEXT NOT NULL,
        changed_at REAL NOT NULL,
        revision INTEGER NOT NULL DEFAULT 1,
        sent_revision INTEGER NOT NULL DEFAULT 0,
        tried_at REAL,  -- set while a post may have arrived without our knowing
        channel TEXT,
        ts TEXT
    );
    CREATE INDEX unsent_messages ON messages (revision) WHERE sent_revision < revision;
    CREATE TABLE audit (time REAL NOT NULL, who TEXT, what TEXT, title TEXT, owner TEXT);
    CREATE TABLE board (id INTEGER PRIMARY KEY CHECK (id = 1), state TEXT NOT NULL);
    CREATE TABLE usage (
        hour INTEGER, user TEXT, held_s REAL NOT NULL, idle_s REAL NOT NULL,
        PRIMARY KEY (hour, user)
    );
    CREATE TABLE channels (name TEXT PRIMARY KEY, id TEXT NOT NULL);
    """,
)


def latest_version() -> int:
    return len(MIGRATIONS)


def upgrade_from(version: int) -> str:
    """One transaction, so that an upgrade that fails leaves a file the old release can use."""
    steps = ";".join(MIGRATIONS[version:])
    return f"BEGIN; {steps}; PRAGMA user_version = {latest_version()}; COMMIT;"
