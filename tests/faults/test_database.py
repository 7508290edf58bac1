"""Opening the database: damaged, old, or new."""

import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from bot.config import Config
from bot.engine import Engine
from bot.store import schema
from bot.store.database import StateError
from bot.store.opening import open_store
from bot.text.cards import Card, Notice
from tests.faults.parts import Publisher, command

VERSION_1 = Path(__file__).parents[1] / "fixtures/database-1.sql"
TABLES = ("nodes", "runs", "alerts", "cancels", "messages", "audit", "board", "usage", "channels")
PAGE = 4096


def run_sql(path, script):
    with closing(sqlite3.connect(path)) as db:
        db.executescript(script)


def ask(path, query):
    with closing(sqlite3.connect(path)) as db:
        return db.execute(query).fetchall()


@pytest.fixture
def stored(tmp_path):
    (tmp_path / "state").mkdir()
    run_sql(path := tmp_path / "state/gpuward.db", VERSION_1.read_text())
    return path


def overwrite(path, at, data):
    with path.open("r+b") as file:
        file.seek(at)
        file.write(data)


def spoil_page(path, table="audit"):
    ((page,),) = ask(path, f"SELECT rootpage FROM sqlite_master WHERE name = '{table}'")
    overwrite(path, (page - 1) * PAGE, b"\xff" * PAGE)


def empty(path):
    path.write_bytes(b"")


def by_sql(script):
    return lambda path: run_sql(path, script)


DAMAGE = {
    "garbage header": lambda path: overwrite(path, 0, b"garbage " * 12),
    "truncated": lambda path: path.write_bytes(path.read_bytes()[: 3 * PAGE + 100]),
    "a page that nothing reads at start-up": spoil_page,
    "a run that is not JSON": by_sql("UPDATE runs SET state = substr(state, 1, 40)"),
    "an empty row": by_sql("UPDATE nodes SET state = ''"),
    "an alert of the wrong shape": by_sql("UPDATE alerts SET state = '{}'"),
    "a message that is not UTF-8": by_sql("UPDATE messages SET notice = CAST(x'ff' AS TEXT)"),
    "a message of the wrong shape": by_sql("UPDATE messages SET notice = '[]'"),
    "a run on no node": by_sql("UPDATE runs SET state = json_remove(state, '$.parts')"),
    "an alert on no node": by_sql(
        "UPDATE alerts SET state = json_set(state, '$.subject.nodes', json('[]'))"
    ),
    "a missing table": by_sql("DROP TABLE usage"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_database_is_kept_aside(stored, caplog, damage):
    DAMAGE[damage](stored)
    before = stored.read_bytes()
    with open_store(stored.parent) as store:
        assert not store.load().runs
    (aside,) = stored.parent.glob("*.damaged-*")
    assert aside.read_bytes() == before
    (said,) = caplog.messages
    assert f"kept as {aside.name}, and the bot starts afresh" in said
    assert stored.stat().st_mode & 0o777 == 0o600


def test_no_damaged_database_replaces_an_earlier_one(stored):
    for number in range(3):
        stored.write_text(f"garbage {number}" * 100)
        with open_store(stored.parent):
            pass
    assert len({path.read_text() for path in stored.parent.glob("*.damaged-*")}) == 3


def say(store, key):
    store.commit([Notice(key, Card("Hello"))], Engine(Config(), 0).cluster, 0)


@pytest.mark.parametrize("damage", [DAMAGE["garbage header"], empty])
def test_damage_under_a_running_bot_loses_no_message(stored, damage):
    with open_store(stored.parent) as store:
        damage(stored)
        say(store, "key")
        assert store.messages.unsent() == ["key"]
    assert ask(stored, "SELECT key FROM messages") == [("key",)]
    assert len(list(stored.parent.glob("*.damaged-*"))) == 1


def test_an_empty_file_is_mentioned_and_a_first_start_is_not(stored, tmp_path, caplog):
    empty(stored)
    for folder in (stored.parent, tmp_path / "new"):
        with open_store(folder):
            pass
    assert caplog.messages == [f"{stored} is empty, so the bot starts afresh."]


def test_a_database_deleted_under_a_running_bot_is_written_again(stored):
    with open_store(stored.parent) as store:
        stored.unlink()
        say(store, "key")
    with open_store(stored.parent) as store:
        assert (store.messages.unsent(), len(store.load().runs)) == (["key"], 4)
    assert stored.stat().st_mode & 0o777 == 0o600


def test_a_backup_moved_in_under_a_running_bot_is_not_overwritten(stored, tmp_path):
    (tmp_path / "backup").write_bytes(before := stored.read_bytes())
    with open_store(stored.parent) as store:
        (tmp_path / "backup").replace(stored)
        say(store, "key")
        assert (store.messages.unsent(), store.is_degraded) == (["key"], True)
    assert stored.read_bytes() == before


def leave_a_wal(path):
    """As a database browser does if it dies after a change."""
    wal = Path(f"{path}-wal")
    with closing(sqlite3.connect(path)) as db:
        db.executescript("PRAGMA journal_mode = WAL; INSERT INTO channels VALUES ('#new', 'C9')")
        left = {each: each.read_bytes() for each in (path, wal)}
    for each, data in left.items():
        each.write_bytes(data)
    return left[wal]


def test_a_leftover_wal_is_taken_in_and_not_used_again(stored):
    leave_a_wal(stored)
    with open_store(stored.parent) as store:
        say(store, "key")
        assert store.messages.channel_id("#new") == "C9"
        assert not list(stored.parent.glob("*-wal"))


def test_a_damaged_databases_wal_is_kept_with_it(stored):
    DAMAGE["an empty row"](stored)
    wal, before = leave_a_wal(stored), stored.read_bytes()
    with open_store(stored.parent) as store:
        assert store.messages.channel_id("#new") is None
    kept = sorted(stored.parent.glob("*.damaged-*"))
    assert [each.read_bytes() for each in kept] == [before, wal]


@pytest.mark.parametrize(
    ("in_the_way", "said"),
    [("state", "state: it is not a folder"), ("state/gpuward.db/x", "gpuward.db: Is a directory")],
)
def test_what_is_in_the_way_is_named(tmp_path, in_the_way, said):
    (tmp_path / in_the_way).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / in_the_way).touch()
    with pytest.raises(StateError, match=said), open_store(tmp_path / "state"):
        pass


@pytest.mark.heavy
async def test_the_bot_starts_on_a_damaged_database(stored, make_bot, slack):
    spoil_page(stored, "runs")
    bot = await make_bot().start()
    await Publisher(bot).stall("afresh")
    await slack.wait_for("run afresh .*stalled")
    assert bot.output.count("is damaged") == 1 and "Traceback" not in bot.output


def test_version_1_opens_whole(stored):
    counts = {table: ask(stored, f"SELECT count(*) FROM {table}") for table in TABLES}
    assert [(0,)] not in counts.values()
    with open_store(stored.parent) as store:
        memory = store.load()
        engine = Engine(Config(), 0, memory)
        assert sorted(engine.cluster.nodes) == ["box", "gpu1", "rack"]
        runs = {run.name: run for run in engine.cluster.runs.values()}
        assert {name: run.outcome for name, run in runs.items()} == {
            "steady": None,
            "stuck": None,
            "recovered": "finished",
            "doomed": "cancelled",
        }
        assert runs["steady"].training.step == 1200
        assert runs["steady"].rhythm.longest_quiet.seconds == pytest.approx(240, abs=15)
        assert list(runs["steady"].history.spans())
        alerts = {alert.subject.run: alert for alert in memory.alerts}
        assert (alerts["stuck"].state, alerts["recovered"].state) == ("firing", "resolved")
        assert alerts["stuck"].acknowledged_by
        assert store.messages.get(alerts["stuck"].message).posted.channel == "C1"
        assert store.messages.channel_id("#gpu-alerts") == "C1"
        assert [cancel.stage for cancel in memory.cancels] == ["done"]
        assert [(mute.kind, mute.target) for mute in memory.board.mutes] == [("rule", "idle")]
        assert memory.board.links == {"bo": "U2"}
        assert any("doomed" in entry.title for entry in store.audit(None, 10))
        assert store.usage(0, engine.cluster.meter)["ana"].held_s > 1000
    assert {table: ask(stored, f"SELECT count(*) FROM {table}") for table in TABLES} == counts
    assert not list(stored.parent.glob("*.damaged-*"))


@pytest.mark.heavy
async def test_the_bot_carries_on_from_version_1(stored, make_bot):
    bot = await make_bot().start()
    assert "stuck" in await command(bot, "alerts")
    assert (await bot.get("/v1/runs/steady"))["step"] == 1200


def test_an_open_alert_keeps_its_message_however_old_the_clock_makes_it(stored):
    with open_store(stored.parent) as store:
        (still_open,) = (each for each in store.load().alerts if each.state == "firing")
        store.expire(10**10)
    assert ask(stored, "SELECT key FROM messages") == [(still_open.message,)]


def add_steps(monkeypatch, *steps):
    monkeypatch.setattr(schema, "MIGRATIONS", (*schema.MIGRATIONS, *steps))


def test_a_new_step_is_applied_once_and_keeps_the_rows(stored, monkeypatch):
    add_steps(monkeypatch, "ALTER TABLE runs ADD COLUMN n DEFAULT 0; UPDATE runs SET n = n + 1;")
    for _ in range(2):
        with open_store(stored.parent) as store:
            assert len(store.load().runs) == 4
    assert ask(stored, "SELECT DISTINCT n FROM runs") == [(1,)]
    assert ask(stored, "PRAGMA user_version") == [(schema.latest_version(),)]


def test_an_upgrade_that_fails_changes_nothing(stored, monkeypatch):
    add_steps(monkeypatch, "DELETE FROM audit;", "DELETE FROM runs; DROP TABLE absent;")
    before = stored.read_bytes()
    with pytest.raises(StateError, match=r"from version 1.*untouched"), open_store(stored.parent):
        pass
    assert stored.read_bytes() == before


def test_a_newer_version_is_not_mistaken_for_damage(stored):
    run_sql(stored, f"DROP TABLE runs; PRAGMA user_version = {schema.latest_version() + 1}")
    before = stored.read_bytes(), stored.stat().st_mtime_ns
    with pytest.raises(StateError, match="later gpuward"), open_store(stored.parent):
        pass
    assert (stored.read_bytes(), stored.stat().st_mtime_ns) == before
    assert sorted(each.name for each in stored.parent.iterdir()) == ["bot.lock", "gpuward.db"]
