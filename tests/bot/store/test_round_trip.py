"""Every value in a database of version 1 survives being loaded and stored again."""

import json

import pytest

from bot.alerts.alert import AlertChange
from bot.config import Config
from bot.engine import Engine
from bot.store.opening import open_store
from tests.support.databases import query


def leaves(value, path):
    """Yield the path and value of every scalar and every empty collection."""
    if value and isinstance(value, dict):
        for name, item in value.items():
            yield from leaves(item, (*path, name))
    elif value and isinstance(value, list):
        is_set = path[0] == "nodes" and path[-1] == "runs"
        for index, item in enumerate(sorted(value) if is_set else value):
            yield from leaves(item, (*path, index))
    else:
        yield path, value


def stored_values(path, table, key, column):
    rows = query(path, f"SELECT {key}, {column} FROM {table}")
    return dict(leaves({name: json.loads(text) for name, text in rows}, (table,)))


@pytest.mark.parametrize(
    ("table", "key", "column"),
    [
        ("nodes", "name", "state"),
        ("runs", "id", "state"),
        ("alerts", "id", "state"),
        ("cancels", "id", "state"),
        ("board", "id", "state"),
        ("messages", "key", "notice"),
    ],
)
def test_every_stored_field_and_value_survives(stored, tmp_path, table, key, column):
    with open_store(stored.parent) as store:  # which applies any migrations
        state = store.load()
        keys = query(stored, "SELECT key FROM messages")
        notices = [store.messages.get(name).notice for (name,) in keys]
    # Filled directly, because `Cluster.restore` resets the nodes' clocks on purpose.
    cluster = Engine(Config(), 0).cluster
    cluster.nodes.update({node.name: node for node in state.nodes})
    cluster.runs.update({run.id: run for run in state.runs})
    alerts = [AlertChange(alert, "handled") for alert in state.alerts]
    with open_store(tmp_path / "copy") as store:
        store.commit([*alerts, *state.cancels, state.board, *notices], cluster, 0)
        store.snapshot(cluster, 0)

    before = stored_values(stored, table, key, column)
    after = stored_values(tmp_path / "copy/gpuward.db", table, key, column)
    assert len(before) > 5
    assert {path: after.get(path, "missing") for path in before} == before
