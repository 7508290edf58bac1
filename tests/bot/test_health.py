"""`/healthz`, `/metrics` and the heartbeat, of a whole bot whose clock the test can move."""

import asyncio
import logging
import sqlite3
import time
from contextlib import AsyncExitStack, closing

import aiohttp
import pytest
from prometheus_client.parser import text_string_to_metric_families

from bot.app import Options, running
from bot.text.cards import Card, Notice
from collectors.agent import Agent
from collectors.events import Gpu, GpuEvent, GpuProcess, Health, HeartbeatEvent, RunEvent
from collectors.gpus.source import Sample
from tests.support.lab import free_address
from tests.support.processes import until
from tests.support.serve import slack_settings

COLLECTING = {"collector.enabled": True, "collector.interval": 0.05}


class Driver:
    def __init__(self, state="ok"):
        self.state, self.samples, self.stuck = state, 0, False
        self.answers = asyncio.Event()
        self.answers.set()

    async def sample(self):
        self.stuck = not self.answers.is_set()
        await self.answers.wait()
        self.samples += 1
        gpus = [Gpu(index=0, uuid="GPU-0", processes=[])] if self.state == "ok" else None
        return Sample(health=Health(state=self.state), gpus=gpus)

    async def close(self):
        pass


class Watched:
    def __init__(self):
        self.ahead_s, self.address = 0.0, free_address()

    def clock(self):
        return time.time() + self.ahead_s

    def pass_time(self, seconds):
        """In steps too short for the bus to take for a frozen process."""
        for _ in range(seconds // 4):
            self.ahead_s += 4
            self.bus.engine.now = self.clock()

    async def get(self, path):
        async with aiohttp.request("GET", f"http://{self.address}{path}") as response:
            return response.status, await response.text()

    async def problems(self):
        async with aiohttp.request("GET", f"http://{self.address}/healthz") as response:
            answer = await response.json()
        assert (response.status, answer["ok"]) == (
            (503, False) if "problems" in answer else (200, True)
        )
        return answer.get("problems", {})

    async def becomes(self, *checks):
        async def probe():
            return set(await self.problems()) == set(checks)

        await until(probe, what=lambda: f"the failing checks to be {checks}")

    async def metrics(self):
        families = text_string_to_metric_families((await self.get("/metrics"))[1])
        return {(s.name, *s.labels.values()): s.value for f in families for s in f.samples}

    async def hear(self, node, *gpus):
        await self.bus.publish(GpuEvent(time=self.clock(), node=node, gpus=list(gpus)))
        nodes = self.bus.engine.cluster.nodes
        await until(lambda: node in nodes and self.clock() - nodes[node].heard_at < 30)


@pytest.fixture
async def start(configure, monkeypatch):
    async with AsyncExitStack() as stack:

        async def start(*groups, driver=None):
            bot = Watched()
            monkeypatch.setattr("bot.app.steady_clock", lambda: bot.clock)
            config = configure({"server.listen": bot.address}, *groups)
            options = Options(gpus=driver, heartbeat=True)
            ready, stop = asyncio.Future(), asyncio.Event()

            async def run():
                async with running(config, options) as started:
                    ready.set_result(started.bus)
                    await stop.wait()

            task = asyncio.create_task(run())
            stack.push_async_callback(asyncio.wait_for, task, 30)
            stack.callback(stop.set)
            done, _ = await asyncio.wait([ready, task], return_when=asyncio.FIRST_COMPLETED)
            bot.bus = done.pop().result()
            return bot

        yield start


async def test_it_starts_healthy_even_in_an_outage(start, slack):
    slack.outage = True
    bot = await start(slack_settings(slack), COLLECTING, driver=Driver())
    assert await bot.get("/healthz") == (200, '{"ok": true}')


async def test_a_stuck_engine(start, monkeypatch):
    bot = await start()
    monkeypatch.setattr(bot.bus, "_turn", lambda events: None)
    bot.ahead_s += 31
    assert "stood still" in (await bot.problems())["engine"]


async def test_state_that_cannot_be_written(start, tmp_path):
    bot = await start()
    with closing(sqlite3.connect(tmp_path / "state/gpuward.db")) as db:
        db.execute(
            "CREATE TRIGGER fail BEFORE INSERT ON messages BEGIN SELECT RAISE(FAIL, 'full'); END"
        )
        bot.bus.commit([Notice("key", Card("Hello"))])
        await bot.becomes("state")
        db.execute("DROP TRIGGER fail")
    await bot.becomes()


async def test_a_failed_snapshot_is_forgotten_once_one_works(start, tmp_path):
    bot = await start()
    await bot.hear("gpu2")
    with closing(sqlite3.connect(tmp_path / "state/gpuward.db")) as db:
        db.execute(
            "CREATE TRIGGER fail BEFORE INSERT ON nodes BEGIN SELECT RAISE(FAIL, 'full'); END"
        )
        bot.pass_time(32)
        await bot.becomes("state")
        db.execute("DROP TRIGGER fail")
    bot.pass_time(32)
    await bot.becomes()


@pytest.mark.parametrize("fault", ["hung", "mismatch", "blind"])
async def test_a_faulty_driver_is_unhealthy_and_no_driver_is_not(start, fault):
    driver = Driver("absent")
    bot = await start(COLLECTING, driver=driver)
    await until(lambda: driver.samples > 1)
    assert await bot.problems() == {}
    driver.state = fault
    await bot.becomes("collector")
    driver.state = "ok"
    await bot.becomes()


async def test_a_collector_that_stopped_sampling(start):
    driver = Driver()
    bot = await start(COLLECTING, driver=driver)
    driver.answers.clear()
    await until(lambda: driver.stuck)
    bot.pass_time(64)
    assert "no sample" in (await bot.problems())["collector"]
    driver.answers.set()
    await bot.becomes()


async def test_a_bot_that_has_fallen_behind_its_nodes_is_unhealthy(start):
    bot = await start()

    async def send(seq, late_s):
        for number in range(100):
            sent = {"time": bot.clock() - late_s, "stream": "s", "seq": seq}
            await bot.bus.publish(HeartbeatEvent(node=f"n{number}", interval_s=10, **sent))

    await send(1, late_s=300)
    await bot.becomes("nodes")
    assert "100 nodes arrive late" in (await bot.problems())["nodes"]
    await send(2, late_s=0)
    await bot.becomes()


@pytest.mark.parametrize("head", [{}, COLLECTING], ids=["no-collector", "head-node"])
async def test_one_dead_node_is_healthy_and_all_of_them_are_not(start, head):
    bot = await start(head, driver=Driver("absent"))
    bot.pass_time(200)
    await bot.becomes()
    await bot.hear("gpu2")
    await bot.hear("gpu3")
    bot.pass_time(124)
    await bot.becomes("nodes")
    assert (await bot.problems())["nodes"] == "No node is reporting, out of 2."
    assert await bot.get("/livez") == (200, '{"ok": true}')  # or no node could reconnect to its pod
    await bot.hear("gpu3")
    await bot.becomes()
    metrics = await bot.metrics()
    assert metrics["gpuward_node_reporting", "gpu2"] == 0
    assert metrics["gpuward_node_reporting", "gpu3"] == 1
    assert metrics["gpuward_alerts_firing", "node_down"] >= 1


async def test_messages_that_wait_though_they_are_edited(start, slack):
    bot = await start(slack_settings(slack), {"slack.app_token": None})
    slack.outage = True
    bot.bus.commit([Notice("key", Card("ana's run"))])

    async def is_counted():
        return (await bot.metrics())["gpuward_undelivered_messages",] == 1

    await until(is_counted)
    bot.pass_time(32)
    assert await bot.problems() == {}
    bot.bus.commit([Notice("key", Card("ana's run, again"))])
    bot.pass_time(32)
    assert "ana" not in (await bot.problems())["delivery"]
    assert (await bot.metrics())["gpuward_healthy",] == 0
    slack.outage = False
    await bot.becomes()


async def test_a_socket_that_stays_down(start, slack, caplog):
    caplog.set_level(logging.INFO)
    bot = await start(slack_settings(slack))
    await until(lambda: "Connected to Slack" in caplog.text)
    bot.pass_time(200)
    assert await bot.problems() == {}
    slack.refuse_sockets = True
    await slack.close_sockets()
    await until(lambda: "Not connected" in caplog.text)
    assert await bot.problems() == {}
    bot.pass_time(64)
    await bot.becomes("socket")
    caplog.clear()
    slack.refuse_sockets = False
    await until(lambda: "Connected to Slack" in caplog.text)
    bot.pass_time(8)
    await bot.becomes()


async def test_metrics_count_the_cluster_and_name_nobody(start):
    bot = await start()
    about = {"user": "ana", "name": "sft-7", "command": "python train.py", "started": 1}
    await bot.bus.publish(RunEvent(time=bot.clock(), node="gpu2", run="r-77", **about))
    busy = Gpu(index=0, processes=[GpuProcess(pid=7, run="r-77", user="ana", mem_mib=9000)])
    await bot.hear("gpu2", busy, Gpu(index=1, processes=[]), Gpu(index=2, processes=[]))
    metrics = await bot.metrics()
    assert [metrics["gpuward_gpus", each] for each in ("busy", "free", "lost")] == [1, 2, 0]
    assert metrics["gpuward_runs",] == metrics["gpuward_nodes", "reporting"] == 1
    assert metrics["gpuward_healthy",] == metrics["gpuward_check_ok", "delivery"] == 1
    assert metrics["gpuward_alerts_firing", "stall"] == 0
    assert metrics["process_resident_memory_bytes",] > 0 < metrics["process_cpu_seconds_total",]
    assert not {"ana", "sft-7", "r-77"} & {label for key in metrics for label in key}


async def test_the_heartbeat_is_called_only_while_healthy(start, monitor):
    beats = {"server.heartbeat_url": await monitor.listen(), "server.heartbeat_interval": 0.02}
    driver = Driver()
    bot = await start(COLLECTING, beats, driver=driver)
    await until(lambda: monitor.calls > 1)
    driver.state = "hung"
    await bot.becomes("collector")
    calls, samples = monitor.calls, driver.samples
    await until(lambda: driver.samples > samples + 8)
    assert monitor.calls <= calls + 1  # one may have been on its way
    driver.state = "ok"
    await until(lambda: monitor.calls > calls + 2)


async def test_a_failing_heartbeat_is_logged_once_without_its_address(start, monitor, caplog):
    caplog.set_level(logging.INFO)
    monitor.status = 500
    await start({"server.heartbeat_url": await monitor.listen(), "server.heartbeat_interval": 0.01})
    await until(lambda: monitor.calls > 4)
    monitor.status = 200
    await until(lambda: "answers again" in caplog.text)
    assert caplog.text.count("failed (status 500)") == 1
    await monitor.runner.cleanup()
    await until(lambda: caplog.text.count("heartbeat_url failed") == 2)
    assert "s3cret" not in caplog.text


@pytest.mark.parametrize("poll", ["sample", "heartbeat"])
async def test_a_poll_that_always_raises(start, monkeypatch, poll):
    broken, works = True, getattr(Agent, poll)

    async def breakable(self):
        if broken:
            raise KeyError("ana's run on gpu1")
        await works(self)

    monkeypatch.setattr(Agent, poll, breakable)
    bot = await start(COLLECTING, {"rules.node_down": {"after": "1h"}}, driver=Driver())

    async def is_warning():
        return "warnings" in (await bot.get("/healthz"))[1]

    await until(is_warning)
    bot.pass_time(64)
    reason = (await bot.problems())["sources"]
    assert "keeps failing on 1 node (KeyError)" in reason and "ana" not in reason
    broken = False
    await bot.becomes()


@pytest.mark.parametrize(
    ("failing", "cause", "status"),
    [
        (["ana-1", "ana-2"], "OSError: Stale file handle", 200),
        (["ana-1", "ben-1"], "OSError: Stale file handle", 503),
        (["ana-1", "ana-2", "ben-1"], "PermissionError: Permission denied", 200),
    ],
)
async def test_failing_files_fail_the_check_only_if_no_one_user_is_the_cause(
    start, failing, cause, status
):
    bot = await start({"rules.node_down": {"after": "1h"}})

    async def report(runs):
        sources = {f"run:{run}": Health(state="blind", detail=cause) for run in runs}
        await bot.bus.publish(HeartbeatEvent(time=bot.clock(), node="gpu2", sources=sources))

        async def arrived():
            return (await bot.metrics()).get(("gpuward_failing_sources",)) == len(runs)

        await until(arrived)

    for run in ("ana-1", "ana-2", "ben-1"):
        await bot.bus.publish(RunEvent(time=bot.clock(), node="gpu2", run=run, user=run[:3]))
    await report(failing)
    assert await bot.problems() == {}
    bot.pass_time(64)
    answer, text = await bot.get("/healthz")
    assert answer == status
    assert f"for {len(failing)} runs ({cause.partition(': ')[2]})" in text
    assert not any(name in text for name in ("ana", "ben", "gpu2"))
    assert (await bot.get("/v1/sources"))[0] == 403
    await report([])
    assert await bot.get("/healthz") == (200, '{"ok": true}')
