"""The outbox's table: each message's newest notice, and which revision has been delivered."""

import json
import sqlite3
from contextlib import closing
from dataclasses import asdict, dataclass
from pathlib import Path

from pydantic import TypeAdapter

from bot.rules.registry import RULES
from bot.store.connection import Database
from bot.store.database import StateError
from bot.store.schema import latest_version
from bot.text.cards import ENDINGS, Notice

_NOTICE = TypeAdapter(Notice)


@dataclass(frozen=True)
class Posted:
    """Where a receiver posted a message. In Slack, a channel id and a message timestamp."""

    channel: str
    ts: str


PRINTED = Posted("terminal", "-")  # for receivers whose messages have no address


@dataclass(frozen=True)
class Message:
    """A stored notice and its delivery state."""

    notice: Notice
    revision: int  # rises each time that the notice changes
    posted: Posted | None  # None until the first delivery
    tried_at: float | None  # the start of an attempt to post whose outcome is unknown


def _encode(notice: Notice) -> str:
    """Return the notice as JSON, with `?` for each lone surrogate.

    File names that are not UTF-8 contain lone surrogates, which would fail the transaction.
    """
    return json.dumps(asdict(notice), ensure_ascii=False).encode(errors="replace").decode()


def decode_notice(text: str) -> Notice:
    """Parse a stored notice. Raises `ValueError` if it is unreadable."""
    return _NOTICE.validate_json(text)


def remembered_channels(database: Path) -> dict[str, str]:
    """Return channel ids by name, without disturbing a running bot. Raises `StateError`."""
    try:
        with closing(sqlite3.connect(f"{database.absolute().as_uri()}?mode=ro", uri=True)) as db:
            if db.execute("PRAGMA user_version").fetchone()[0] > latest_version():
                raise StateError(f"{database} was written by a later gpuward. Upgrade gpuward.")
            return dict(db.execute("SELECT name, id FROM channels"))
    except sqlite3.OperationalError:  # the file is missing, has no tables yet, or is locked
        return {}
    except sqlite3.Error as error:
        raise StateError(
            f"Cannot use {database}: {error}. Move it aside, or the bot will when it next starts."
        ) from None


class Messages:
    """The stored outbox, and the cache of channel ids."""

    def __init__(self, connection: Database) -> None:
        self._db = connection

    def check(self) -> None:
        """Raise `ValueError` if any stored notice cannot be read."""
        for (notice,) in self._db.execute("SELECT notice FROM messages"):
            decode_notice(notice)

    def put(self, notice: Notice, now: float) -> None:
        """Add a notice, or revise it if it has changed. Call this inside a transaction."""
        self._db.execute(
            """INSERT INTO messages (key, notice, changed_at) VALUES (?, ?, ?)
               ON CONFLICT (key) DO UPDATE SET
                   notice = excluded.notice, changed_at = excluded.changed_at,
                   revision = revision + 1
               WHERE notice != excluded.notice""",
            (notice.key, _encode(notice), now),
        )

    def unsent(self) -> list[str]:
        """Return the keys of the messages with an undelivered revision, oldest first."""
        # The `+` makes SQLite use the index of unsent messages, rather than scan in rowid order.
        query = "SELECT key FROM messages WHERE sent_revision < revision ORDER BY +rowid"
        return [key for (key,) in self._db.execute(query)]

    def unsent_by_urgency(self) -> list[str]:
        """Return the same keys with new alerts first and endings last, otherwise oldest first."""
        query = """SELECT key FROM messages WHERE sent_revision < revision ORDER BY
                   CASE WHEN json_extract(notice, '$.topic') = ? THEN 2
                        WHEN json_extract(notice, '$.topic') IN (SELECT value FROM json_each(?))
                             AND ts IS NULL AND json_extract(notice, '$.thread') IS NULL
                             AND json_extract(notice, '$.copy_of') IS NULL THEN 0
                        ELSE 1 END, +rowid"""
        return [key for (key,) in self._db.execute(query, (ENDINGS, json.dumps(list(RULES))))]

    def get(self, key: str) -> Message | None:
        query = "SELECT notice, revision, channel, ts, tried_at FROM messages WHERE key = ?"
        if (row := self._db.execute(query, (key,)).fetchone()) is None:
            return None
        notice, revision, channel, ts, tried_at = row
        posted = Posted(channel, ts) if ts else None
        return Message(decode_notice(notice), revision, posted, tried_at)

    def mark_tried(self, key: str, at: float | None) -> None:
        """Record that a post is starting, or with `None` that it certainly did not arrive."""
        with self._db:
            self._db.execute("UPDATE messages SET tried_at = ? WHERE key = ?", (at, key))

    def mark_sent(self, message: Message, posted: Posted) -> None:
        """Record that this revision was delivered. Any newer revision stays unsent."""
        with self._db:
            self._db.execute(
                """UPDATE messages SET sent_revision = ?, channel = ?, ts = ?, tried_at = NULL
                   WHERE key = ?""",
                (message.revision, posted.channel, posted.ts, message.notice.key),
            )

    def mark_skipped(self, message: Message) -> None:
        """Take this revision out of the outbox without delivering it."""
        with self._db:
            query = "UPDATE messages SET sent_revision = ? WHERE key = ?"
            self._db.execute(query, (message.revision, message.notice.key))

    def forget_before(self, time: float) -> None:
        """Delete the messages last changed before `time`. Call this inside a transaction.

        An open alert's message is kept, because it is edited when the alert resolves.
        """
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
