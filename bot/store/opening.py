"""Taking up what the previous bot left."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from bot.store.database import open_database, setting_aside_if_damaged
from bot.store.records import Store


@contextmanager
def open_store(state_dir: Path) -> Iterator[Store]:
    """A store that is known to load."""
    with open_database(state_dir) as database:
        with setting_aside_if_damaged(database):
            trial = Store(database)
            trial.load()
            trial.messages.check()
        database.keep_a_reserve()
        yield Store(database)
