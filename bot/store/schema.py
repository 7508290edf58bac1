"""The database's schema, as a list of migrations. The version is the number of steps applied.

A release that changes the schema adds a step, and never edits an old step. A step may rewrite the
JSON in rows with SQLite's JSON functions: every row that it sees is valid JSON, and rows are
decoded only after the last step.
"""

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
    # Adds the archive's inbox, and puts into it what the first schema knows of the past.
    """
    CREATE TABLE archive_inbox (id TEXT NOT NULL, kind TEXT NOT NULL, record TEXT NOT NULL);
    ALTER TABLE usage ADD COLUMN hung_s REAL NOT NULL DEFAULT 0;
    ALTER TABLE usage ADD COLUMN granted_s REAL NOT NULL DEFAULT 0;

    CREATE TABLE fired AS
        SELECT json_extract(state, '$.subject.run') AS run, json_extract(state, '$.rule') AS rule,
               json_extract(state, '$.fired_at') AS fired_at, state
        FROM alerts WHERE json_valid(state) AND json_extract(state, '$.fired_at') IS NOT NULL;
    CREATE INDEX fired_by_run ON fired (run);
    UPDATE runs SET state = json_set(state, '$.tally', json_object('alerts', json((
        SELECT json_group_object(rule, times) FROM (
            SELECT rule, count(*) AS times FROM fired
            WHERE run = runs.id AND typeof(rule) = 'text'
                AND fired_at >= json_extract(runs.state, '$.started')
            GROUP BY rule)))))
    WHERE json_valid(state) AND id IN (SELECT run FROM fired);
    INSERT INTO archive_inbox SELECT '', 'alert_v1', state FROM fired WHERE run IS NULL;
    INSERT INTO archive_inbox SELECT '', 'run_v1', state FROM runs
        WHERE json_valid(state) AND json_extract(state, '$.concluded');
    DROP TABLE fired;
    """,
    # Adds the receivers' outbox.
    """
    CREATE TABLE receiver_alerts (
        receiver TEXT, alert_id TEXT, outgoing_id TEXT NOT NULL, state TEXT NOT NULL,
        PRIMARY KEY (receiver, alert_id)
    );
    CREATE INDEX receiver_alerts_by_outgoing_id ON receiver_alerts (receiver, outgoing_id);
    CREATE TABLE deliveries (
        id TEXT PRIMARY KEY,
        receiver TEXT NOT NULL,
        outgoing_id TEXT NOT NULL,
        event TEXT NOT NULL,
        queued_at REAL NOT NULL,
        state TEXT NOT NULL
    );
    CREATE INDEX deliveries_by_receiver ON deliveries (receiver);
    """,
)


def latest_version() -> int:
    return len(MIGRATIONS)


def schema_at(version: int) -> str:
    """Return the script that creates an empty database as that version had it."""
    return ";".join(MIGRATIONS[:version])


def upgrade_from(version: int) -> str:
    """One transaction, so that an upgrade that fails leaves a file the old release can use."""
    steps = ";".join(MIGRATIONS[version:])
    return f"BEGIN; {steps}; PRAGMA user_version = {latest_version()}; COMMIT;"
