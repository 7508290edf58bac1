"""Three real NATS servers, with one of them or the bot going down."""

import asyncio
import random
import time

import pytest

from bot.alerts.alert import AlertChange
from collectors.events import (
    Gpu,
    GpuEvent,
    GpuProcess,
    HeartbeatEvent,
    ProgressEvent,
    RunEndedEvent,
    RunError,
    RunEvent,
)
from collectors.link.nats import session, wire
from collectors.requests import Answer, DiagnosticsRequest
from tests.support.processes import until

pytestmark = pytest.mark.heavy


@pytest.fixture
async def hub(servers, idle_hub):
    idle_hub.url = idle_hub.nats_url = (await servers.start(3)).url
    return await idle_hub.start()


def fired(hub):
    alerts = [c.alert for c in hub.changes if isinstance(c, AlertChange) and c.what == "fired"]
    return sorted((alert.rule, alert.subject.run or alert.subject.nodes[0]) for alert in alerts)


async def test_the_streams_leader_is_killed_mid_stream(servers, hub, dial):
    links, sent = {node: dial(node=node) for node in ["gpu1", "gpu2", "gpu3"]}, []

    async def send_until(condition):
        async def send():
            for node, link in links.items():
                await link.publish(
                    ProgressEvent(time=time.time(), node=node, run=node, step=len(sent))
                )
            sent.append(len(sent))
            return condition()

        await until(send, 60)

    def have_applied(number):
        return lambda: all(number in hub.applied_steps(node) for node in links)

    await send_until(have_applied(20))
    stream = await servers.stream()
    assert stream["config"]["num_replicas"] == 3
    sending = asyncio.create_task(send_until(have_applied(len(sent) + 40)))
    await asyncio.sleep(0)
    servers.kill(stream["cluster"]["leader"])
    await sending
    await until(have_applied(sent[-1]), 60)
    assert [hub.applied_steps(node) for node in links] == [sent] * 3
    await until(lambda: hub.bus.collectors.keys() == links.keys())
    assert await hub.bus.ask(
        "gpu2", DiagnosticsRequest(id="1", run="a", expires=time.time() + 9)
    ) == Answer(id="1")


def half_an_hour(node, story):
    """A node's events up to now. `story` gives the run's state at each minute."""
    began, step = time.time() - 1800, 0
    yield RunEvent(time=began, node=node, run=node, user="ana", started=began)
    for second in range(0, 1801, 10):
        at, state = {"time": began + second, "node": node}, story(second / 60)
        yield HeartbeatEvent(**at, interval_s=10)
        if state == "fails":
            error = RunError(kind="cuda_oom", text="CUDA out of memory")
            yield RunEndedEvent(**at, run=node, outcome="failed", error=error)
        elif state != "over":
            util, holder = 97 * (state == "trains"), GpuProcess(pid=1, run=node, user="ana")
            yield GpuEvent(**at, gpus=[Gpu(index=0, uuid=node, util=util, processes=[holder])])
        if state == "trains":
            yield ProgressEvent(**at, run=node, step=(step := step + 1))


async def test_catching_up_reports_a_failure_and_no_stall_that_is_over(servers, hub, dial):
    stories = {
        "recovers": lambda minute: "hangs" if 10 < minute < 25 else "trains",
        "still-hangs": lambda minute: "hangs" if minute > 10 else "trains",
        "fails": lambda minute: "trains" if minute < 12 else "fails" if minute == 12 else "over",
    }
    links = {node: dial(node=node, interval=10) for node in stories}
    await until(lambda: hub.bus.collectors.keys() == links.keys())
    await hub.stop()
    events = {node: list(half_an_hour(node, story)) for node, story in stories.items()}
    for event in sorted((e for some in events.values() for e in some), key=lambda e: e.time):
        await links[event.node].publish(event)
        await asyncio.sleep(0)
    for link in links.values():
        await link.flush()

    await hub.start({"rules": {"stall": {"after": "5m"}}})

    def has_applied_all():
        return sum(e.seq is not None for e in hub.applied) == sum(map(len, events.values()))

    await until(has_applied_all)
    assert fired(hub) == [("failed", "fails")]
    for node, link in links.items():  # the next poll
        events[node].append(HeartbeatEvent(time=time.time(), node=node, interval_s=10))
        await link.publish(events[node][-1])
    await until(has_applied_all)
    assert fired(hub) == [("failed", "fails"), ("stall", "still-hangs")]
    for node, sent in events.items():
        numbers = [each.seq for each in hub.applied if each.node == node and each.seq is not None]
        assert numbers == list(range(len(sent)))


async def test_a_node_queued_behind_others_is_not_down_and_a_dead_one_is(servers, idle_hub, dial):
    idle_hub.url = idle_hub.nats_url = (await servers.start()).url
    hub, links = await idle_hub.start(), {node: dial(node=node) for node in ["queued", "dead"]}
    for node, link in links.items():
        await link.publish(HeartbeatEvent(time=time.time(), node=node, interval_s=0.1))
    await until(lambda: len(hub.applied) == 2)
    await hub.stop()
    links["dead"].task.cancel()
    async with servers.client() as client:
        busy = HeartbeatEvent(time=time.time() - 600, node="busy").model_dump_json().encode()
        for _ in range(5000):
            await client.publish("gpuward.events.busy", wire.pack([busy]))
    await servers.holds(5002)
    await links["queued"].publish(ProgressEvent(time=time.time(), node="queued", run="a", step=1))

    hub.may_publish.clear()  # as though the engine were slow to get through them
    # Longer than a collector waits for the answer to a ping that the old bot took with it.
    await hub.start({"rules": {"node_down": {"after": 7}}}, remember=True)
    await until(lambda: fired(hub))
    assert fired(hub) == [("node_down", "dead")]
    hub.may_publish.set()
    await until(lambda: hub.applied_steps("queued"))


async def test_both_ends_leave_a_server_that_is_cut_off_from_the_others(
    servers, idle_hub, dial, monkeypatch
):
    idle_hub.url = idle_hub.nats_url = (await servers.start(3)).url
    await idle_hub.start()
    await idle_hub.stop()
    await servers.cut_off("n0")
    monkeypatch.setattr(random, "sample", lambda servers, _: list(servers))  # n0 comes first
    monkeypatch.setattr(session, "SWITCH_SERVER_AFTER_S", 2)
    link = dial()
    await link.publish(ProgressEvent(time=time.time(), node="gpu2", run="a", step=1))
    hub = await idle_hub.start()
    await until(hub.applied_steps, 60)
    await until(lambda: "gpu2" in hub.bus.collectors)
    assert hub.applied_steps() == [1]
