"""Finds the rows that the bot could not read. Nothing here changes the database."""

import json
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from typing import Any, get_args

from bot.alerts.alert import Alert
from bot.alerts.board import Board
from bot.cancel.record import Cancel
from bot.state.node import Node
from bot.state.run import Run
from bot.store.codec import decode
from bot.store.deliveries import AlertEvent, decode_outgoing
from bot.store.messages import decode_notice

_JSON_COLUMNS = {
    "nodes": "state",
    "runs": "state",
    "alerts": "state",
    "cancels": "state",
    "board": "state",
    "messages": "notice",
    "receiver_alerts": "state",
    "deliveries": "state",
}
# Nodes come before runs, because a run is checked against the readable nodes.
_TABLES = (*_JSON_COLUMNS, "audit", "usage", "channels")
_PYTHON_TYPES = {"TEXT": str, "REAL": float, "INTEGER": int}
# REAL columns hold times and durations in seconds. A far larger time cannot be shown as a date.
_MAX_SECONDS = 1e15


@dataclass(frozen=True)
class Row:
    """A row of any table, with every value as it was stored, and what the checks found."""

    table: str
    rowid: int
    key: object  # the primary key: a list if it has several columns, the rowid if it has none
    columns: dict[str, Any]
    is_orphan: bool = False  # a readable run, one of whose nodes is unreadable or missing
    # Set only for a board that is readable in part:
    bad_entries: tuple[str, ...] = ()  # positions, such as "mutes[2]"
    remainder: str | None = None  # the board's JSON without those entries


@dataclass(frozen=True)
class _Column:
    """A column as the schema declares it."""

    name: str
    declared_type: str
    is_not_null: bool
    is_key: bool


def find_malformed_rows(db: sqlite3.Connection) -> list[Row]:
    """Return the rows that would make SQLite's JSON functions fail, and so stop a migration.

    Only the syntax is checked, so this works on a database of any version.
    """
    with _lossless_text(db):
        return [
            row
            for table in _JSON_COLUMNS
            for row, is_json in _rows(db, table, _columns(db, table))
            if not is_json
        ]


def find_unreadable_rows(
    db: sqlite3.Connection, decoded: list[Node | Run] | None = None
) -> list[Row]:
    """Return the rows that the bot could not use. The database must be of the latest version.

    The usable nodes and runs are appended to `decoded`, so that they need not be read again.
    """
    bad_rows: list[Row] = []
    readable_nodes: set[str] = set()
    with _lossless_text(db):
        for table in _TABLES:
            columns = _columns(db, table)
            for row, is_json in _rows(db, table, columns):
                try:
                    _check_types(row, columns)
                    record = _decode_row(row)
                except ValueError:
                    record = None
                if record is None or not is_json:
                    bad_rows.append(_salvage_board(row) if table == "board" else row)
                elif isinstance(record, Run) and not readable_nodes.issuperset(record.nodes):
                    bad_rows.append(replace(row, is_orphan=True))
                elif isinstance(record, Node | Run):
                    if isinstance(record, Node):
                        readable_nodes.add(record.name)
                    if decoded is not None:
                        decoded.append(record)
    return bad_rows


@contextmanager
def _lossless_text(db: sqlite3.Connection) -> Iterator[None]:
    """Read bytes that are not UTF-8 as lone surrogates. By default they fail the whole query."""
    db.text_factory = lambda data: data.decode(errors="surrogateescape")
    try:
        yield
    finally:
        db.text_factory = str


def _columns(db: sqlite3.Connection, table: str) -> list[_Column]:
    query = 'SELECT name, type, "notnull", pk > 0 FROM pragma_table_info(?)'
    return [_Column(*declaration) for declaration in db.execute(query, (table,))]


def _rows(db: sqlite3.Connection, table: str, columns: list[_Column]) -> Iterator[tuple[Row, bool]]:
    """Yield every row, and whether SQLite can parse its JSON (true if the table holds none)."""
    if not columns:  # an older version lacks the table
        return
    names = [column.name for column in columns]
    key_names = [column.name for column in columns if column.is_key]
    json_test = "1"
    if (name := _JSON_COLUMNS.get(table)) in names:
        json_test = f"CASE typeof({name}) WHEN 'text' THEN json_valid({name}) ELSE 0 END"
    with closing(db.execute(f"SELECT rowid, {json_test}, * FROM {table}")) as cursor:
        for rowid, is_json, *values in cursor:
            by_name = dict(zip(names, values, strict=True))
            key = [by_name[name] for name in key_names] or [rowid]
            yield Row(table, rowid, key[0] if len(key) == 1 else key, by_name), bool(is_json)


def _check_types(row: Row, columns: list[_Column]) -> None:
    """Raise `ValueError` unless each value has its declared type, which SQLite does not enforce."""
    for column in columns:
        value = row.columns[column.name]
        if value is None:
            if column.is_not_null or column.is_key:
                raise ValueError("a required value is NULL")
        elif not isinstance(value, _PYTHON_TYPES.get(column.declared_type, object)):
            raise ValueError("a value has the wrong type")
        elif isinstance(value, float) and abs(value) > _MAX_SECONDS:
            raise ValueError("a time is out of range")
        elif isinstance(value, str):
            value.encode()  # raises if the stored bytes were not UTF-8


def _decode_row(row: Row) -> object:
    """Return what the row holds. Raises `ValueError` if one of its readers would fail."""
    values = row.columns
    record: Node | Run | Alert | Cancel
    match row.table:
        case "nodes":
            record = decode(Node, values["state"])
        case "runs":
            record = decode(Run, values["state"])
        case "alerts":
            record = decode(Alert, values["state"])
        case "cancels":
            record = decode(Cancel, values["state"])
        case "board":
            return decode(Board, values["state"])
        case "messages":
            notice = decode_notice(values["notice"])
            # Delivery is recorded under the notice's own key. Under any other key, the message
            # would be posted again forever.
            if notice.key != row.key or (values["ts"] and values["channel"] is None):
                raise ValueError("a message contradicts its row")
            return notice
        case "deliveries" if values["event"] not in get_args(AlertEvent):
            raise ValueError("a delivery's event is unknown")
        case "deliveries" | "receiver_alerts":
            outgoing = decode_outgoing(values["state"])
            if outgoing.id != values["outgoing_id"]:
                raise ValueError("an alert contradicts its row")
            return outgoing
        case "audit" if None in (values["who"], values["what"], values["title"]):
            raise ValueError("an audit entry is incomplete")
        case _:
            return values
    if row.key != (record.name if isinstance(record, Node) else record.id):
        raise ValueError("a record is stored under another key")
    return record


def _salvage_board(row: Row) -> Row:
    """Split a bad board into its bad entries and the rest, if it is a JSON object at all."""
    try:
        board = json.loads(row.columns["state"])
    except (ValueError, TypeError, RecursionError):
        return row
    if not isinstance(board, dict):
        return row
    remainder: dict[str, object] = {}
    bad_entries: list[str] = []
    for field, entries in board.items():
        is_collection = isinstance(entries, list | dict) and _fits_board(field, type(entries)())
        if not is_collection:
            if _fits_board(field, entries):
                remainder[field] = entries
            else:
                bad_entries.append(field)
            continue
        rebuild = type(entries)
        kept = []
        for position, entry in enumerate(entries.items() if rebuild is dict else entries):
            if _fits_board(field, rebuild([entry])):
                kept.append(entry)
            else:
                bad_entries.append(f"{field}[{position}]")
        remainder[field] = rebuild(kept)
    return replace(row, bad_entries=tuple(bad_entries), remainder=json.dumps(remainder))


def _fits_board(field: str, value: object) -> bool:
    """Return whether a board that holds only this field can be read."""
    try:
        decode(Board, json.dumps({field: value}, allow_nan=False))
    except (ValueError, RecursionError):
        return False
    return True
