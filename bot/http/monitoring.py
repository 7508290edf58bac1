"""`/healthz` and `/metrics`. They need no token, so they name no user, run or command."""

from collections import Counter
from collections.abc import Iterator, Mapping

from aiohttp import web
from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import GaugeMetricFamily

from bot.engine import Engine
from bot.health import CHECKS, Health
from bot.rules.registry import Rules
from bot.state.availability import status

_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_GPU_STATUSES = ("free", "busy", "held", "lost", "unknown")


def monitoring_routes(engine: Engine, health: Health) -> list[web.RouteDef]:
    registry = CollectorRegistry()
    registry.register(_Metrics(engine, health))
    ProcessCollector(registry=registry)

    async def healthz(_: web.Request) -> web.Response:
        if problems := health.problems():
            return web.json_response({"ok": False, "problems": problems}, status=503)
        return web.json_response({"ok": True})

    async def metrics(_: web.Request) -> web.Response:
        return web.Response(body=generate_latest(registry), headers={"Content-Type": _CONTENT_TYPE})

    return [web.get("/healthz", healthz), web.get("/metrics", metrics)]


class _Metrics:
    """Reads the state at each scrape. Only the number of nodes changes the number of series."""

    def __init__(self, engine: Engine, health: Health) -> None:
        self._engine, self._health = engine, health

    def collect(self) -> Iterator[GaugeMetricFamily]:
        yield from self._about_the_bot()
        yield from self._about_the_cluster()

    def _about_the_bot(self) -> Iterator[GaugeMetricFamily]:
        health = self._health
        problems = health.problems()
        passing = {check: check not in problems for check in CHECKS}
        yield _gauge("healthy", "1 while /healthz answers 200.", not problems)
        yield _gauges("check_ok", "1 while this part of /healthz passes.", "check", passing)
        yield _gauge("undelivered_messages", "Messages waiting to be sent.", health.undelivered)
        yield _gauge("undelivered_age_seconds", "The longest such wait.", health.longest_wait_s)

    def _about_the_cluster(self) -> Iterator[GaugeMetricFamily]:
        engine = self._engine
        nodes = engine.cluster.nodes.values()
        reporting = {node.name: self._health.is_reporting(node) for node in nodes}
        heard = sum(reporting.values())
        states = {"reporting": heard, "silent": len(reporting) - heard}
        yield _gauges("nodes", "Known nodes.", "state", states)
        yield _gauges("node_reporting", "1 while the node is heard from.", "node", reporting)

        gpus = Counter(dict.fromkeys(_GPU_STATUSES, 0))
        gpus.update(status(node, gpu, engine.now) for node in nodes for gpu in node.gpus)
        yield _gauges("gpus", "GPUs, as /gpus shows them.", "status", gpus)

        live = sum(run.ended_at is None for run in engine.cluster.runs.values())
        yield _gauge("runs", "Live runs.", live)

        firing = Counter(dict.fromkeys(Rules.model_fields, 0))
        firing.update(alert.rule for alert in engine.alerts if alert.state == "firing")
        yield _gauges("alerts_firing", "Alerts that have fired and not resolved.", "rule", firing)


def _gauge(name: str, meaning: str, value: float) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"gpuward_{name}", meaning, value)


def _gauges(name: str, meaning: str, label: str, values: Mapping[str, float]) -> GaugeMetricFamily:
    family = GaugeMetricFamily(f"gpuward_{name}", meaning, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family
