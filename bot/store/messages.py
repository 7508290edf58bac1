"""The outbox's table: each message's newest text, and how much of it has been delivered."""

import json
import sqlite3
from contextlib import closing
from dataclasses import asdict, dataclass
from pathlib import Path

from pydantic import TypeAdapter

from bot.cards import Notice
from bot.store.connection import Database
from bot.store.database import StateError
from bot.store.schema import latest_version

_NOTICE = TypeAdapter(Notice)


@dataclass(frozen=True)
class Posted:
    """Where a message is, in its chat's own terms."""

    channel: str
    ts: str


PRINTED = Posted("terminal", "-")


@dataclass(frozen=True)
class Message:
    notice: Notice
    revision: int
    posted: Posted | None
    tried_at: float | None  # when a post began whose outcome is unknown


def _encode(notice: Notice) -> str:
    """A file name that is not UTF-8 holds lone surrogates, which must not fail the transaction."""
    return json.dumps(asdict(notice), ensure_ascii=False).encode(errors="replace").decode()


def remembered_channels(database: Path) -> dict[str, str]:
    """Ids by name, read without disturbing a running bot. Raises `StateError`."""
    try:
        with closing(sqlite3.connect(f"{database.absolute().as_uri()}?mode=ro", uri=True)) as db:
            if db.execute("PRAGMA user_version").fetchone()[0] > latest_version():
                raise StateError(f"{database} was written by a later gpuward. Upgrade gpuward.")
            return dict(db.execute("SELECT name, id FROM channels"))
    except sqlite3.OperationalError:  # missing, new or busy
        return {}
    except sqlite3.Error as error:
        raise StateError(
            f"Cannot use {database}: {error}. Move it aside, or the bot will when it next starts."
        ) from None


class Messages:
    def __init__(self, connection: Database) -> None:
        self._db = connection

    def check(self) -> None:
        """Raises `ValueError` if any cannot be read."""
        for (notice,) in self._db.execute("SELECT notice FROM messages"):
            _NOTICE.validate_json(notice)

    def put(self, notice: Notice, now: float) -> None:
        """Part of the caller's transaction."""
        self._db.execute(
            """INSERT INTO messages (key, notice, changed_at) VALUES (?, ?, ?)
               ON CONFLICT (key) DO UPDATE SET
                   notice = excluded.notice, changed_at = excluded.changed_at,
                   revision = revision + 1
               WHERE notice != excluded.notice""",
            (notice.key, _encode(notice), now),
        )

    def unsent(self) -> list[str]:
        """Keys, oldest first."""
        query = "SELECT key FROM messages WHERE sent_revision < revision ORDER BY +rowid"
        return [key for (key,) in self._db.execute(query)]

    def get(self, key: str) -> Message | None:
        query = "SELECT notice, revision, channel, ts, tried_at FROM messages WHERE key = ?"
        if (row := self._db.execute(query, (key,)).fetchone()) is None:
            return None
        notice, revision, channel, ts, tried_at = row
        return Message(
            _NOTICE.validate_json(notice), revision, ts and Posted(channel, ts), tried_at
        )

    def mark_tried(self, key: str, at: float | None) -> None:
        with self._db:
            self._db.execute("UPDATE messages SET tried_at = ? WHERE key = ?", (at, key))

    def mark_sent(self, message: Message, posted: Posted) -> None:
        with self._db:
            self._db.execute(
                """UPDATE messages SET sent_revision = ?, channel = ?, ts = ?, tried_at = NULL
                   WHERE key = ?""",
                (message.revision, posted.channel, posted.ts, message.notice.key),
            )

    def mark_skipped(self, message: Message) -> None:
        with self._db:
            query = "UPDATE messages SET sent_revision = ? WHERE key = ?"
            self._db.execute(query, (message.revision, message.notice.key))

    def forget_before(self, time: float) -> None:
        """Part of the caller's transaction. An open alert's message has yet to be edited."""
        self._db.execute(
            """DELETE FROM messages WHERE changed_at < ? AND key NOT IN (
                   SELECT ifnull(json_extract(state, '$.message'), '') FROM alerts
                   WHERE closed_at IS NULL)""",
            (time,),
        )

    def channel_id(self, name: str) -> str | None:
        row = self._db.execute("SELECT id FROM channels WHERE name = ?", (name,)).fetchone()
        return str(row[0]) if row else None

    def remember_channel(self, name: str, channel_id: str) -> None:
        if self.channel_id(name) != channel_id:
            with self._db:
                self._db.execute("REPLACE INTO channels VALUES (?, ?)", (name, channel_id))
