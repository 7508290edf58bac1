"""The `/livez`, `/healthz`, `/metrics` and `/v1/sources` endpoints, which need no token.

The first three name no user, run or command. The last does, and so answers only on the Unix socket,
whose file mode restricts access.
"""

import asyncio
import socket
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict
from itertools import chain
from typing import get_args

from aiohttp import web
from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import GaugeMetricFamily

from bot.engine import Engine
from bot.health import CHECKS, Health
from bot.http.errors import error
from bot.http.gpu_metrics import gpu_metrics
from bot.http.metric_text import header, quoted
from bot.rules.registry import Rules
from bot.state.availability import Status
from bot.state.status_cache import all_statuses

_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_GPU_STATUSES = get_args(Status)


def monitoring_routes(engine: Engine, health: Health) -> list[web.RouteDef]:
    """Return the routes of this module's endpoints. `/metrics` is in Prometheus's format."""
    registry = CollectorRegistry()
    registry.register(_Metrics(engine, health))
    ProcessCollector(registry=registry)
    one_at_a_time = asyncio.Lock()  # the per-GPU series of a large cluster take much memory

    async def livez(_: web.Request) -> web.Response:
        return web.json_response({"ok": True})

    async def healthz(_: web.Request) -> web.Response:
        problems = health.problems()
        lists = {"problems": problems, "warnings": health.warnings()}
        answer = {"ok": not problems} | {name: each for name, each in lists.items() if each}
        return web.json_response(answer, status=503 if problems else 200)

    async def sources(request: web.Request) -> web.Response:
        connection = request.get_extra_info("socket")
        if connection is None or connection.family != socket.AF_UNIX:
            return error(403, "Ask on the bot's Unix socket, or run `gpuward doctor` there.")
        failing = [asdict(each) | {"text": each.text} for each in health.failing_sources()]
        return web.json_response({"serious": "sources" in health.problems(), "failing": failing})

    async def metrics(request: web.Request) -> web.StreamResponse:
        pieces = [generate_latest(registry), _node_metrics(engine, health)]
        if engine.config.server.gpu_metrics:
            async with one_at_a_time:
                pieces += await gpu_metrics(engine)
        response = web.StreamResponse(headers={"Content-Type": _CONTENT_TYPE})
        response.content_length = sum(map(len, pieces))
        with suppress(ConnectionError):  # the client has gone
            await response.prepare(request)
            if request.method != "HEAD":
                for piece in pieces:
                    await response.write(piece)
                    await asyncio.sleep(0)
        return response

    return [
        web.get("/livez", livez),
        web.get("/healthz", healthz),
        web.get("/metrics", metrics),
        web.get("/v1/sources", sources),
    ]


def _node_metrics(engine: Engine, health: Health) -> bytes:
    name = "gpuward_node_reporting"
    lines = (
        f"{name}{{node={quoted(node.name)}}} {health.is_reporting(node):d}.0\n"
        for node in engine.cluster.nodes.values()
    )
    return header(name, "1 while the node is reporting.") + "".join(lines).encode()


class _Metrics:
    """A Prometheus collector that computes gauges from the bot's state at each scrape.

    The number of series depends only on the receivers, not on runs, users or alerts.
    """

    def __init__(self, engine: Engine, health: Health) -> None:
        self._engine, self._health = engine, health

    def collect(self) -> Iterator[GaugeMetricFamily]:
        yield from self._bot_metrics()
        yield from self._receiver_metrics()
        yield from self._cluster_metrics()

    def _bot_metrics(self) -> Iterator[GaugeMetricFamily]:
        health = self._health
        problems = health.problems()
        passing = {check: check not in problems for check in CHECKS}
        yield _gauge("healthy", "1 while /healthz answers 200.", not problems)
        yield _gauges("check_ok", "1 while this part of /healthz passes.", "check", passing)
        failing = len(health.failing_sources())
        yield _gauge("failing_sources", "Sources that collectors keep failing to read.", failing)
        yield _gauge("undelivered_messages", "Messages waiting to be sent.", health.undelivered)
        yield _gauge(
            "undelivered_age_seconds",
            "How long the oldest undelivered message has waited.",
            health.longest_wait_s,
        )

    def _receiver_metrics(self) -> Iterator[GaugeMetricFamily]:
        states = self._health.receiver_states()
        up = {each.name: each.failure is None for each in states}
        yield _gauges("receiver_up", "0 if the latest request to it failed.", "receiver", up)
        counts = {each.name: each.undelivered for each in states}
        yield _gauges("receiver_undelivered", "Changes waiting to be sent.", "receiver", counts)
        yield _gauges(
            "receiver_undelivered_age_seconds",
            "How long the oldest undelivered change has waited.",
            "receiver",
            {each.name: each.waited_s for each in states},
        )

    def _cluster_metrics(self) -> Iterator[GaugeMetricFamily]:
        engine = self._engine
        nodes = engine.cluster.nodes.values()
        reporting = sum(map(self._health.is_reporting, nodes))
        states = {"reporting": reporting, "silent": len(nodes) - reporting}
        yield _gauges("nodes", "Known nodes.", "state", states)

        gpus = Counter(dict.fromkeys(_GPU_STATUSES, 0))
        gpus.update(chain.from_iterable(all_statuses(engine.cluster, engine.now).values()))
        yield _gauges("gpus", "GPUs, as /gpus shows them.", "status", gpus)

        live = sum(run.ended_at is None for run in engine.cluster.runs.values())
        yield _gauge("runs", "Live runs.", live)

        firing = Counter(dict.fromkeys(Rules.model_fields, 0))
        firing.update(alert.rule for alert in engine.alerts if alert.state == "firing")
        yield _gauges("alerts_firing", "Alerts that have fired and not resolved.", "rule", firing)


def _gauge(name: str, help_text: str, value: float) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"gpuward_{name}", help_text, value)


def _gauges(
    name: str, help_text: str, label: str, values: Mapping[str, float]
) -> GaugeMetricFamily:
    """Build a gauge that has one series for each key of `values`, as the value of `label`."""
    family = GaugeMetricFamily(f"gpuward_{name}", help_text, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family
