"""The archive's schema, as a list of migrations. They run in place, in one transaction."""

MIGRATIONS = (
    """
    CREATE TABLE runs (seq INTEGER PRIMARY KEY AUTOINCREMENT, record TEXT NOT NULL);
    -- One row for each way in which a run can be looked up. `term` is a hash, to save space.
    CREATE TABLE terms (
        term INTEGER, ended_at REAL, seq INTEGER, PRIMARY KEY (term, ended_at, seq)
    ) WITHOUT ROWID;
    -- GPU-seconds. Each is stored under three axes (all, user, node) and three spans of time.
    CREATE TABLE gpu_time (
        axis TEXT, span_s INTEGER, start INTEGER, name TEXT, model TEXT,
        working REAL, starting_and_saving REAL, hung REAL, held_idle REAL, granted_unused REAL,
        lost REAL, free REAL, out_of_service REAL, not_observed REAL,
        PRIMARY KEY (axis, span_s, start, name, model)
    ) WITHOUT ROWID;
    CREATE TABLE incidents (
        run TEXT, run_started REAL, title TEXT, user TEXT, model TEXT,
        start REAL, stop REAL, hung_gpus REAL, lost_gpus REAL
    );
    CREATE INDEX incidents_by_time ON incidents (stop);
    CREATE TABLE alerts (
        id TEXT PRIMARY KEY, rule TEXT, run TEXT,
        fired_at REAL, announced_at REAL, answered_at REAL, closed_at REAL
    );
    CREATE INDEX alerts_by_time ON alerts (fired_at);
    CREATE INDEX alerts_by_run ON alerts (run, fired_at);
    CREATE TABLE node_troubles (
        source TEXT, node TEXT, time REAL, kind TEXT, user TEXT, PRIMARY KEY (source, node)
    ) WITHOUT ROWID;
    CREATE INDEX node_troubles_by_time ON node_troubles (time);
    -- The inbox's entries of GPU time that have been added, since none may be added twice.
    CREATE TABLE filed (number INTEGER PRIMARY KEY, id TEXT UNIQUE);
    """,
    # The answer to "Was this right?": right, wrong or unanswered. NULL if nobody was asked.
    "ALTER TABLE alerts ADD COLUMN feedback TEXT",
)


def upgrade_from(version: int) -> str:
    steps = ";".join(MIGRATIONS[version:])
    return f"BEGIN; {steps}; PRAGMA user_version = {len(MIGRATIONS)}; COMMIT;"
