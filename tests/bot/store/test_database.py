"""Opening the bot's database."""

import pytest

from bot.store.database import StateError, open_database


def test_a_newer_database_is_refused_untouched(tmp_path):
    with open_database(tmp_path) as database:
        database.execute("PRAGMA user_version = 99")
    before = (tmp_path / "gpuward.db").read_bytes()
    with pytest.raises(StateError, match="later gpuward"), open_database(tmp_path):
        pass
    assert (tmp_path / "gpuward.db").read_bytes() == before
