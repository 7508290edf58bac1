"""What a bot makes of the events that waited for it in a real stream."""

import asyncio
import time
from collections import defaultdict
from itertools import count

import pytest

from bot.alerts.alert import AlertChange
from collectors.events import (
    CheckpointEvent,
    ErrorEvent,
    Gpu,
    GpuEvent,
    GpuProcess,
    HeartbeatEvent,
    Job,
    JobsEvent,
    ProgressEvent,
    RunEndedEvent,
    RunError,
    RunEvent,
)
from collectors.link.nats import wire
from tests.support.processes import until
from tests.support.serve import Served

pytestmark = pytest.mark.heavy

STALL = {"rules": {"stall": {"after": "5m"}}}


@pytest.fixture
async def store(servers, idle_hub):
    """Puts each event into the stream as its collector would, while no bot is there."""
    idle_hub.nats_url = (await servers.start()).url
    await idle_hub.start()
    await idle_hub.stop()
    numbers = defaultdict(count)

    async def put(events):
        async with servers.client() as client:
            for event in events:
                stamp = {"stream": "a", "seq": next(numbers[event.node])}
                line = event.model_copy(update=stamp).model_dump_json().encode()
                await client.request(wire.subject(wire.EVENTS, event.node), wire.pack([line]), 10)

    return put


def poll(node, at, step=None):
    """Without a step, the run hangs."""
    head, holder = {"time": at, "node": node}, GpuProcess(pid=1, run="a", user="ana")
    yield HeartbeatEvent(**head, interval_s=10)
    gpu = Gpu(index=0, uuid=node, util=97 if step else 0, processes=[holder])
    yield GpuEvent(**head, gpus=[gpu])
    if step:
        yield ProgressEvent(**head, run="a", step=step)


def others(at):
    """More messages than the bot reads at once."""
    return [HeartbeatEvent(time=at, node="other")] * 2500


async def alerts_once_live(hub, store, *nodes):
    await store(HeartbeatEvent(time=time.time(), node=node, runs=["a", "end"]) for node in nodes)
    await until(lambda: sum(e.runs == ["a", "end"] for e in hub.of_type("heartbeat")) == len(nodes))
    fired = (c for c in hub.changes if isinstance(c, AlertChange) and c.what == "fired")
    return [change.alert.rule for change in fired]


async def test_a_stall_that_ended_a_moment_ago_raises_no_alert(store, idle_hub):
    now = time.time()
    for step, ago in enumerate(range(905, 0, -10), start=1):
        if ago == 5:
            await store(others(now - 10))
        await store(poll("gpu1", now - ago, None if 5 < ago < 600 else step))
    hub = await idle_hub.start(STALL)
    assert await alerts_once_live(hub, store, "gpu1") == []


async def test_a_run_on_two_nodes_is_seen_as_it_happened(store, idle_hub):
    began = time.time() - 1200
    await store(RunEvent(time=began, node=node, run="a", user="ana") for node in ["first", "logs"])
    await idle_hub.start()
    await until(lambda: len(idle_hub.applied) == 2)
    await idle_hub.stop()
    events = []
    for step in range(1, 121):
        events += poll("logs", began + 10 * step, step)
        events += list(poll("first", began + 10 * step, step))[:2]
    await store(events)
    hub = await idle_hub.start(STALL, remember=True)
    assert await alerts_once_live(hub, store, "first", "logs") == []
    assert hub.bus.engine.cluster.runs["a"].rhythm.silence_s < 30


async def test_a_failure_that_only_the_scheduler_saw_is_reported(store, idle_hub):
    began = time.time() - 1800

    def queue(seconds, *states):
        jobs = [Job(id="7", user="ana", state=state, gpus={"gpu1": 1}) for state in states]
        return JobsEvent(time=began + seconds, node="head", jobs=jobs, nodes={"gpu1": None})

    await store([queue(0, "running"), RunEvent(time=began, node="gpu1", run="a", job="7")])
    await store([RunEndedEvent(time=began + 10, node="gpu1", run="a"), *others(began + 20)])
    await store([queue(30, "host_oom"), queue(600)])
    hub = await idle_hub.start()
    assert await alerts_once_live(hub, store, "gpu1") == ["failed"]


async def test_long_queues_that_piled_up_neither_freeze_the_bot_nor_fill_its_memory(
    store, idle_hub
):
    jobs = [Job(id=str(number), user="ana", state="pending") for number in range(10_000)]
    await store([JobsEvent(time=time.time() - 600, node="head", jobs=jobs)] * 20)
    turns = []
    idle_hub.write = lambda events: turns.append(len(events))
    await idle_hub.start()
    await until(lambda: sum(turns) == 20, 60)
    assert max(turns) <= 3


async def test_a_kill_loses_no_event_that_is_sent_only_once(store, servers, children, tmp_path):
    head = {"time": time.time() - 600, "node": "gpu2", "run": "a"}
    settings = {"server.nats_url": servers.url, "collector.enabled": False}
    bot = await Served(children, tmp_path, settings).start()
    error = RunError(kind="cuda_oom", text="CUDA out of memory")
    await store([RunEvent(**head, user="ana"), ProgressEvent(**head, step=5)])
    await store([CheckpointEvent(**head, path="/out/5", step=5, complete=True)])
    await store([ErrorEvent(**head, error=error)])
    before = await bot.run_where(lambda run: run["checkpoint"])
    async with servers.client() as client:

        async def has_acknowledged():
            consumer = await client.jetstream().consumer_info(wire.STREAM, "bot")
            return consumer.ack_floor.stream_seq == 4

        await until(has_acknowledged)
    bot.kill()
    await bot.start()
    after = await bot.get("/v1/runs")
    assert [run["checkpoint"]["path"] for run in after] == [before["checkpoint"]["path"]]
    await store([RunEndedEvent(**head, outcome="failed")])
    await bot.prints("out of GPU memory")


async def test_events_from_before_a_collectors_restart_are_not_applied_again(idle_hub):
    hub = await idle_hub.start()
    stamps = [("old", 0), ("old", 1), ("new", 0), ("new", 1)]
    events = [
        ProgressEvent(time=time.time(), node="gpu2", run="a", step=step, stream=stream, seq=seq)
        for step, (stream, seq) in enumerate(stamps)
    ]
    for _ in range(2):  # as when the bot was killed before it could acknowledge them
        for event in events:
            await hub.bus.publish(event)
        await asyncio.sleep(0)
        await hub.stop()
        await hub.start(remember=True)
    assert hub.applied_steps() == [0, 1, 2, 3]
