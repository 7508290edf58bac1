"""A migration may rewrite the JSON in rows, even beside a bad row."""

import pytest

from bot.store import schema
from bot.store.database import StateError, open_database
from bot.store.opening import open_store
from bot.store.records import Store
from tests.support.databases import query, rejected_rows, run_sql


def rename_in_runs(old, new):
    moved = f"json_set(state, '$.{new}', json_extract(state, '$.{old}'))"
    return f"UPDATE runs SET state = json_remove({moved}, '$.{old}');"


def add_step(monkeypatch, step):
    monkeypatch.setattr(schema, "MIGRATIONS", (*schema.MIGRATIONS, step))


@pytest.fixture
def outdated(stored, monkeypatch):
    """A database whose runs cannot be decoded until a step has renamed a required field."""
    run_sql(stored, rename_in_runs("started", "began"))
    add_step(monkeypatch, rename_in_runs("began", "started"))
    return stored


def test_rows_in_an_old_format_are_upgraded_and_not_rejected(outdated, caplog):
    with open_store(outdated.parent) as store:
        assert len(store.load().runs) == 4
    assert query(outdated, "PRAGMA user_version") == [(schema.latest_version(),)]
    assert caplog.messages == []


def test_opening_the_bare_database_upgrades_it_too(outdated):
    with open_database(outdated.parent) as database:
        assert len(Store(database).load().runs) == 4


@pytest.mark.parametrize("value", ["'not JSON'", "x'ff'", "'{}'"])
def test_a_bad_row_does_not_stop_the_upgrade(outdated, value):
    run_sql(outdated, f"UPDATE runs SET state = {value} WHERE id = 'stuck'")
    with open_store(outdated.parent) as store:
        assert len(store.load().runs) == 3
    assert [row["key"] for row in rejected_rows(outdated)] == ["stuck"]


@pytest.mark.parametrize(
    "damage", ["UPDATE runs SET state = ''", "UPDATE alerts SET state = '{}'", "DROP TABLE usage"]
)
def test_a_damaged_file_is_set_aside_as_it_was_before_the_upgrade(outdated, damage):
    run_sql(outdated, damage)
    before = outdated.read_bytes()
    with open_store(outdated.parent):
        pass
    assert [path.read_bytes() for path in outdated.parent.glob("*.damaged-*")] == [before]
    assert query(outdated, "PRAGMA user_version") == [(schema.latest_version(),)]


def test_an_upgrade_that_fails_rejects_no_row(stored, monkeypatch):
    run_sql(stored, "UPDATE runs SET state = '' WHERE id = 'stuck'")
    add_step(monkeypatch, "DROP TABLE absent")
    before = stored.read_bytes()
    with pytest.raises(StateError, match="untouched"), open_store(stored.parent):
        pass
    assert stored.read_bytes() == before
    assert not stored.with_name("rejected-rows.jsonl").exists()
