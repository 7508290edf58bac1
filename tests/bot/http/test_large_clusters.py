"""The routes whose answers grow with the cluster."""

import json
import time

import aiohttp
import pytest
from prometheus_client.parser import text_string_to_metric_families

from bot.app import running
from bot.config import Config
from bot.http import gpu_metrics, long_lists, publishing
from bot.http.sockets import short_name
from bot.ingest import admission
from tests.support.processes import until

NAMES = ['a"b\\c\nd', "gpu1", "gpu2", "gpu3"]


@pytest.fixture
async def session(tmp_path):
    server = {"state_dir": tmp_path, "gpu_metrics": True}
    config = Config(server=server, collector={"enabled": False})
    async with running(config) as bot:
        with short_name(config.server.socket_path) as name:
            connector = aiohttp.UnixConnector(name)
            async with aiohttp.ClientSession("http://bot", connector=connector) as session:
                await session.post("/v1/events", data="\n".join(map(sample, NAMES)))
                await until(lambda: len(bot.bus.engine.cluster.nodes) == len(NAMES))
                yield session


def sample(node):
    gpus = [{"index": 0, "util": 50, "name": node}]
    return json.dumps({"type": "gpu", "time": time.time(), "node": node, "gpus": gpus})


@pytest.mark.parametrize("at_once", [1, 3, 4])
async def test_a_list_in_pieces_is_one_array(session, monkeypatch, at_once):
    whole = await (await session.get("/v1/gpus")).json()
    monkeypatch.setattr(long_lists, "_ITEMS_AT_ONCE", at_once)
    assert [gpu["node"] for gpu in whole] == NAMES
    assert await (await session.get("/v1/gpus")).json() == whole


async def test_metrics_in_pieces_keep_each_family_together(session, monkeypatch):
    monkeypatch.setattr(gpu_metrics, "_NODES_AT_ONCE", 3)
    text = await (await session.get("/metrics")).text()
    families = {family.name: family.samples for family in text_string_to_metric_families(text)}
    for name, value in (("gpu_utilization_ratio", 0.5), ("gpu_faulty", 0), ("node_reporting", 1)):
        found = [(each.labels["node"], each.value) for each in families[f"gpuward_{name}"]]
        assert found == [(node, value) for node in NAMES]
    assert [each.labels["model"] for each in families["gpuward_gpu_info"]] == NAMES


async def test_more_nodes_may_publish_more_often(session, monkeypatch):
    monkeypatch.setattr(admission, "MESSAGES_PER_S", 0.001)
    monkeypatch.setattr(admission, "BURST_S", 900)
    monkeypatch.setattr(publishing, "_NODES_PER_ALLOWANCE", 1)
    statuses = [(await session.post("/v1/events", data=sample("gpu1"))).status for _ in range(6)]
    assert statuses == [200] * 5 + [429]
