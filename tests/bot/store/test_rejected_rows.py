"""An unreadable row costs only itself."""

import asyncio
import errno
import json
import os
import time

import pytest

from bot.alerts.board import Mute
from bot.config import Config
from bot.delivery.outbox import NullReceiver, Outbox
from bot.engine import Engine
from bot.store.opening import open_store
from tests.support.databases import query, rejected_rows, row_counts, run_sql
from tests.support.timeline import Timeline

NOT_UTF_8 = "CAST(x'7bff7d' AS TEXT)"


def spoil(path, table, change, where="rowid = 1"):
    run_sql(path, f"UPDATE {table} SET {change} WHERE {where}")


def use_every_reader(store):
    state = store.load()
    engine = Engine(Config(), 0, state)
    for key in store.messages.unsent():
        store.messages.get(key)
    store.usage(0, engine.cluster.meter)
    store.audit(None, 100)
    store.expire(0)
    return state


@pytest.mark.parametrize(
    ("table", "change"),
    [
        ("runs", "state = substr(state, 1, 40)"),
        ("runs", "state = json_remove(state, '$.parts')"),
        ("runs", "state = json_set(state, '$.started', 'soon')"),
        ("runs", f"state = {NOT_UTF_8}"),
        ("runs", "state = CAST(state AS BLOB)"),
        ("runs", "id = NULL"),
        ("runs", f"id = {NOT_UTF_8}"),
        ("runs", "id = 'another'"),
        ("alerts", "state = '{}'"),
        ("alerts", "state = 'x', closed_at = 1"),
        ("alerts", "state = json_set(state, '$.subject.nodes', json('[]'))"),
        ("alerts", "closed_at = 'yesterday'"),
        ("alerts", """state = replace(state, '"breached_s":', '"x":NaN,"breached_s":')"""),
        ("cancels", "state = json_set(state, '$.stage', 'other')"),
        ("messages", "notice = '[]'"),
        ("messages", "key = 'another'"),
        ("messages", "revision = 'two'"),
        ("messages", "channel = NULL"),
        ("messages", "ts = x'00'"),
        ("audit", "time = 'noon'"),
        ("audit", "time = 9e999"),
        ("audit", "who = NULL"),
        ("audit", f"title = {NOT_UTF_8}"),
        ("usage", "user = NULL"),
        ("usage", "held_s = 'long'"),
        ("channels", f"id = {NOT_UTF_8}"),
    ],
)
def test_a_bad_row_is_moved_out_and_the_rest_is_loaded(stored, caplog, table, change):
    expected = row_counts(stored)
    expected[table] -= 1
    spoil(stored, table, change)
    for _ in range(2):
        with open_store(stored.parent) as store:
            board = use_every_reader(store).board
        assert (len(board.mutes), board.links) == (1, {"bo": "U2"})
    assert row_counts(stored) == expected
    assert [row["table"] for row in rejected_rows(stored)] == [table]
    (logged,) = caplog.messages
    assert f"{table} table" in logged
    assert not list(stored.parent.glob("*.damaged-*"))


def test_the_file_holds_the_whole_row_and_the_log_only_its_key(stored, caplog):
    spoil(stored, "runs", "state = 'secret' || x'ff'", "id = 'stuck'")
    spoil(stored, "cancels", "id = 'c', closed_at = 5, state = x'00ff'")
    with open_store(stored.parent):
        pass
    run, cancel = rejected_rows(stored)
    assert (run["table"], run["key"]) == ("runs", "stuck")
    assert run["time"] == pytest.approx(time.time(), abs=60)
    assert run["columns"]["state"].encode(errors="surrogateescape") == b"secret\xff"
    assert cancel["columns"] == {"id": "c", "closed_at": 5, "state": {"blob": "00ff"}}
    assert stored.with_name("rejected-rows.jsonl").stat().st_mode & 0o777 == 0o600
    assert "'stuck'" in caplog.text and "secret" not in caplog.text


def test_the_runs_on_a_rejected_node_go_with_it(stored):
    spoil(stored, "nodes", "state = ''", "name = 'box'")
    with open_store(stored.parent) as store:
        assert {run.name for run in store.load().runs} == {"steady", "doomed"}
    assert [row["key"] for row in rejected_rows(stored)] == ["box", "recovered", "stuck"]


@pytest.mark.parametrize(
    ("path", "value", "entry"),
    [
        ("$.mutes[#]", """json('{"kind": "other"}')""", "mutes[1]"),
        (
            "$.mutes[#]",
            "json_set(json_extract(state, '$.mutes[0]'), '$.by', CAST(x'ff' AS TEXT))",
            "mutes[1]",
        ),
        ("$.wishes[#]", "5", "wishes[0]"),
        ("$.links.cy", "5", "links[1]"),
        ("$.storms.key", "json('{}')", "storms[0]"),
        ("$.storms", "json('[1]')", "storms"),
    ],
)
def test_a_bad_entry_of_the_board_costs_only_itself(stored, path, value, entry):
    with open_store(stored.parent) as store:
        before = store.load().board
    spoil(stored, "board", f"state = json_set(state, '{path}', {value})")
    for _ in range(2):
        with open_store(stored.parent) as store:
            assert store.load().board == before
    (row,) = rejected_rows(stored)
    assert row["bad_entries"] == [entry]


@pytest.mark.parametrize("value", ["'{'", "'[]'", "x'ff'"])
def test_a_board_that_is_no_json_object_costs_no_other_table(stored, value):
    spoil(stored, "board", f"state = {value}")
    with open_store(stored.parent) as store:
        state = store.load()
    assert (state.board.mutes, len(state.runs)) == ([], 4)
    assert [row["table"] for row in rejected_rows(stored)] == ["board"]


@pytest.mark.parametrize("table", ["nodes", "runs", "alerts", "messages"])
def test_a_tables_only_row_is_rejected_like_any_other(stored, table):
    column = "notice" if table == "messages" else "state"
    run_sql(stored, f"DELETE FROM {table} WHERE rowid > 1; UPDATE {table} SET {column} = ''")
    with open_store(stored.parent) as store:
        assert store.load().board.mutes
    assert rejected_rows(stored)[0]["table"] == table
    assert not list(stored.parent.glob("*.damaged-*"))


def test_mutes_and_unsent_messages_outlive_a_file_that_is_set_aside(stored, caplog):
    run_sql(stored, "UPDATE runs SET state = ''; UPDATE messages SET sent_revision = 0")
    before = stored.read_bytes()
    for _ in range(2):
        with open_store(stored.parent) as store:
            board = use_every_reader(store).board
            assert (len(board.mutes), board.links) == (1, {"bo": "U2"})
            assert len(store.messages.unsent()) == 4
    assert [path.read_bytes() for path in stored.parent.glob("*.damaged-*")] == [before]
    (logged,) = caplog.messages
    assert "no row of its runs table" in logged and "carried over" in logged


def test_rows_wait_in_the_database_while_the_file_cannot_be_written(stored, monkeypatch, caplog):
    write = os.write

    def fill_the_disk(descriptor, data):
        write(descriptor, data[:10])
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    spoil(stored, "board", "state = json_set(state, '$.mutes[#]', 'precious')")
    with monkeypatch.context() as patch:
        patch.setattr(os, "write", fill_the_disk)
        with open_store(stored.parent) as store:
            engine = Engine(Config(), 0, store.load())
            store.commit([engine.board], engine.cluster, 0)  # it overwrites the board's row
    assert "No space left" in caplog.text
    assert rejected_rows(stored) == []

    with open_store(stored.parent) as store:
        assert len(store.load().board.mutes) == 1
    (row,) = rejected_rows(stored)
    assert "precious" in row["columns"]["state"]
    assert query(stored, "SELECT name FROM sqlite_master WHERE name LIKE 'rejected%'") == []


def test_half_a_line_from_a_crash_does_not_spoil_the_next(stored):
    file = stored.with_name("rejected-rows.jsonl")
    file.write_text('{"time": 1')
    spoil(stored, "runs", "state = ''", "id = 'stuck'")
    with open_store(stored.parent):
        pass
    assert json.loads(file.read_text().splitlines()[1])["key"] == "stuck"


@pytest.mark.parametrize("table", ["nodes", "runs", "alerts", "cancels", "messages"])
async def test_what_refers_to_a_rejected_row_stops_neither_engine_nor_outbox(
    tmp_path, caplog, table
):
    line = Timeline()
    trainee = line.start()
    line.start("other", "bo", node="gpu2")
    line.season(trainee)
    trainee.hang()
    line.play(30)
    engine = line.engine
    (alert,) = (alert for alert in engine.alerts if alert.rule == "stall")
    engine.cluster.nodes["gpu1"].source = "collector"
    run = engine.cluster.runs[trainee.id]
    cancel, changes = engine.cancels.begin(run, "save", "ana", line.now, by_owner=True)
    line.keep(changes)
    line.keep(engine.close(alert, "A reply in its thread."))
    line.play(1)
    (reopened,) = (alert for alert in engine.alerts if alert.rule == "stall")
    engine.board.mutes.append(Mute("rule", "slow", "slow", 2 * line.now, "carol"))
    with open_store(tmp_path) as store:
        store.commit([*(change for _, change in line.changes), engine.board], engine.cluster, 0)
        store.snapshot(engine.cluster, 0)
    key, change = {
        "nodes": ("name = 'gpu1'", "state = ''"),
        "runs": (f"id = '{run.id}'", "state = ''"),
        "alerts": (f"id = '{reopened.id}'", "state = ''"),
        "cancels": (f"id = '{cancel.id}'", "state = ''"),
        "messages": (f"key = '{alert.message}'", "notice = ''"),
    }[table]
    spoil(tmp_path / "gpuward.db", table, change, key)

    with open_store(tmp_path) as store:
        assert rejected_rows(tmp_path / "gpuward.db")[0]["table"] == table
        caplog.clear()
        line.engine, line.changes = Engine(line.config, line.now, store.load()), []
        line.play(30)
        store.commit([change for _, change in line.changes], line.engine.cluster, line.now)
        await Outbox(store.messages, NullReceiver(), asyncio.Event()).flush()
        assert store.messages.unsent() == []
        assert len(store.load().board.mutes) == 1
    assert caplog.messages == []
    assert line.engine.cancels.active_on(run.id) is None
