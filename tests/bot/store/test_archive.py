"""The archive's file, and what the first migration carries into it."""

import asyncio
import sqlite3
import threading
from contextlib import closing

import pytest

from bot.store.archive import archive as archive_module
from bot.store.archive.file import ArchiveError
from bot.store.archive.runs import RunQuery
from bot.store.opening import open_store
from tests.support.databases import query, run_sql
from tests.support.processes import until

SECRET = "hf_" + "a" * 30


async def archived(store):
    await store.archive.catch_up()
    return (await store.archive.read(lambda reader: reader.find_runs(RunQuery()))).runs


async def test_the_ended_runs_of_version_1_are_carried_over_once_and_masked(stored):
    run_sql(stored, f"UPDATE runs SET state = json_set(state, '$.command', 'x --token {SECRET}')")
    for _ in range(2):
        with open_store(stored.parent) as store:
            runs = await archived(store)
            live = {run.name: run.tally.alerts for run in store.load().runs if not run.outcome}
        assert [(run.name, run.outcome, run.alerts) for run in runs] == [
            ("doomed", "cancelled", {}),
            ("recovered", "finished", {"stall": 1}),
        ]
        assert live == {"steady": {}, "stuck": {"stall": 1}}
    archive = stored.with_name("archive.db")
    assert SECRET.encode() not in archive.read_bytes()
    assert archive.stat().st_mode & 0o777 == 0o600


async def test_the_node_alerts_of_version_1_are_carried_over(stored):
    changes = "'$.rule', 'node_down', '$.subject.run', json('null')"
    run_sql(stored, f"UPDATE alerts SET state = json_set(state, {changes})")
    with open_store(stored.parent) as store:
        await store.archive.catch_up()
        (trouble,) = await store.archive.read(lambda reader: list(reader.troubles_since(0)))
    assert (trouble.node, trouble.outages) == ("box", 2)


@pytest.fixture
def line(stored_line):
    line = stored_line()
    line.end(line.start("first"), "finished")
    return line


async def names(line):
    return [run.name for run in await line.ended()]


async def test_starting_does_not_open_the_archive(line):
    await line.ended()
    (line.folder / "archive.db").write_bytes(b"garbage " * 1000)
    line.crash()
    assert not list(line.folder.glob("*.damaged-*"))


@pytest.mark.parametrize("damage", ["garbage", "emptied", "deleted"])
async def test_a_damaged_archive_starts_afresh_and_nothing_else_is_lost(line, damage):
    await line.ended()
    path = line.folder / "archive.db"
    path.unlink() if damage == "deleted" else path.write_bytes(b"x" * 9000 * (damage == "garbage"))
    line.end(line.start("second"), "finished")
    assert await names(line) == ["second"]
    assert len(list(line.folder.glob("archive.db.damaged-*"))) == (damage == "garbage")
    assert len(line.store.load().runs) == 2


async def test_records_wait_while_the_archive_is_locked(line, monkeypatch, caplog):
    monkeypatch.setattr("bot.store.archive.file._LOCK_WAIT_S", 0)
    monkeypatch.setattr(archive_module, "_FILE_EVERY_S", 0.001)
    await line.ended()
    line.end(line.start("second"), "finished")

    def clock():
        line.now += 10
        return line.now

    with closing(sqlite3.connect(line.folder / "archive.db")) as reader:
        reader.executescript("BEGIN; SELECT * FROM runs")
        assert "may be missing" in await line.ask("history")
        filing = asyncio.create_task(line.store.archive.run(clock, 10**9))
        await until(lambda: "new records wait" in caplog.text)
    await until(lambda: line.store.archive.problem is None)
    filing.cancel()
    assert await names(line) == ["second", "first"]
    assert caplog.text.count("new records wait") == 1


async def test_a_later_releases_archive_is_left_untouched(line):
    run_sql(path := line.folder / "archive.db", "PRAGMA user_version = 99")
    before = path.read_bytes()
    with pytest.raises(ArchiveError, match="later gpuward"):
        await line.ended()
    assert "Upgrade gpuward" in await line.ask("report")
    assert path.read_bytes() == before
    path.unlink()
    assert await names(line) == ["first"]


async def test_an_unreadable_row_costs_only_itself(line, caplog):
    await line.ended()
    run_sql(line.folder / "archive.db", "UPDATE runs SET record = CAST(x'ff' AS TEXT)")
    run_sql(line.folder / "gpuward.db", "INSERT INTO archive_inbox VALUES (1, 'run', x'ff')")
    line.end(line.start("second"), "finished")
    assert await names(line) == ["second"]
    assert query(line.folder / "gpuward.db", "SELECT * FROM archive_inbox") == []
    assert len(caplog.messages) == 1


async def test_a_slow_query_does_not_hold_up_an_alert(line):
    release = threading.Event()
    slow = line.store.archive.read(lambda _: release.wait(30))
    line.end(line.start("second"), "failed")
    await asyncio.sleep(0)
    assert (slow.done(), line.alerts) == (False, ["failed fired"])
    release.set()
    assert await slow
