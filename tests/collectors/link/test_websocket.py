"""Both ends of the link, over loopback."""

import asyncio
import logging
import math
import time
from typing import Literal

import pytest

from bot.http import collectors as bots_end
from bot.ingest import admission
from collectors.common.settings import ConfigError
from collectors.events import HeartbeatEvent, Job, JobsEvent, ProgressEvent, RunEndedEvent, RunEvent
from collectors.link import remote
from collectors.link.base import LinkRejectedError
from collectors.requests import Answer, BaseRequest, Diagnostics, DiagnosticsRequest
from tests.support.processes import until


def about(run="a", node="gpu2", ago=0):
    return {"time": time.time() - ago, "node": node, "run": run}


def diagnostics_request():
    return DiagnosticsRequest(id="1", run="a", expires=time.time() + 10)


def steps(hub):
    return [event.step for event in hub.of_type("progress")]


async def connected(hub, node="gpu2"):
    await until(lambda: node in hub.bus.collectors)


@pytest.mark.heavy
async def test_a_bot_that_is_down_is_mentioned_once_and_then_gets_true_times(
    idle_hub, dial, caplog
):
    link = dial()
    event = ProgressEvent(**about(ago=600), step=1, loss=math.nan)
    await link.publish(event)
    await until(lambda: "Connection refused" in caplog.text)
    await asyncio.sleep(0.6)  # long enough for a second try
    await idle_hub.start()
    (arrived,) = await until(lambda: idle_hub.events)
    assert (arrived.time, math.isnan(arrived.loss)) == (event.time, True)
    assert caplog.text.count("Cannot reach") == 1


async def test_a_heartbeat_waits_for_the_sample_of_its_poll(hub, dial, monkeypatch):
    monkeypatch.setattr(remote, "_MAX_HEARTBEAT_WAIT_S", 60)
    link = dial(interval=600)
    await link.publish(ProgressEvent(**about(), step=0))
    await until(lambda: steps(hub))
    await link.publish(HeartbeatEvent(time=time.time(), node="gpu2"))
    await asyncio.sleep(0.2)
    assert hub.of_type("heartbeat") == []
    await link.publish(ProgressEvent(**about(), step=1))
    await until(lambda: steps(hub) == [0, 1])
    assert [event.type for event in hub.events] == ["progress", "heartbeat", "progress"]


async def test_heartbeats_arrive_while_the_sample_hangs(hub, dial):
    link = dial(interval=1)
    for count in (1, 2, 3):
        await link.publish(HeartbeatEvent(time=time.time(), node="gpu2"))
        await until(lambda count=count: len(hub.of_type("heartbeat")) == count)


async def test_a_collector_that_falls_silent_is_let_go(hub, cable, dial, monkeypatch):
    monkeypatch.setattr(bots_end, "_SILENCE_S", 2)
    monkeypatch.setattr(bots_end, "_SWEEP_S", 0.05)
    dial(bot_url=cable.url, ping_s=600)
    await connected(hub)
    cable.pull()
    await until(lambda: not hub.bus.collectors)


@pytest.mark.heavy
async def test_a_collector_stays_connected_to_a_bot_that_is_behind(hub, dial, monkeypatch, caplog):
    monkeypatch.setattr(bots_end, "_SWEEP_S", 0.05)
    hub.may_publish.clear()
    link = dial(ping_s=1)
    await link.publish(ProgressEvent(**about(), step=1))
    await connected(hub)
    await asyncio.sleep(4)  # its pings wait behind the event for longer than its timeout
    hub.may_publish.set()
    await until(lambda: steps(hub))
    assert "Cannot reach" not in caplog.text


@pytest.mark.heavy
async def test_what_is_sent_into_a_dead_connection_arrives_once(hub, cable, dial):
    link = dial(bot_url=cable.url, ping_s=0.3)
    for step in range(3):
        await link.publish(ProgressEvent(**about(), step=step))
    await until(lambda: len(steps(hub)) == 3)
    cable.pull()
    for step in range(3, 6):
        await link.publish(ProgressEvent(**about(), step=step))
    await until(lambda: 5 in steps(hub))
    assert steps(hub) == list(range(6))


@pytest.mark.heavy
async def test_a_bot_that_forgot_a_run_and_dropped_its_end_learns_both(hub, dial):
    link = dial(ping_s=0.3)
    await link.publish(RunEvent(**about(), user="ana"))
    await connected(hub)
    await link.flush()
    hub.turning.cancel()  # as when it is stopping: it still listens, but applies nothing
    await asyncio.wait([hub.turning])
    await link.publish(RunEndedEvent(**about(), outcome="failed"))
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(link.flush(), 0.3)
    await hub.stop()

    await hub.start()
    await until(lambda: hub.of_type("run_ended"))
    run = hub.bus.engine.cluster.runs["a"]
    assert (run.user, run.outcome) == ("ana", "failed")


@pytest.mark.parametrize("skew_s", [-7200, 7200])
async def test_a_wrong_clock_is_corrected_both_ways(hub, dial, skew_s):
    def now():
        return time.time() + skew_s

    async def answer(request):
        return Answer(id=request.id, glimpse=Diagnostics(lines=[str(request.expires - now())]))

    link, truth, local = dial(answer, now), time.time(), now()
    job = Job(id="1", user="ana", state="running", started=local - 50, ends_by=local + 50)
    await link.publish(RunEvent(time=local - 600, node="gpu2", run="a", started=local - 900))
    await link.publish(JobsEvent(time=local, node="gpu2", jobs=[job]))
    await until(lambda: len(hub.events) == 2)
    run, jobs = hub.events
    moments = [run.time, run.started, jobs.time, jobs.jobs[0].started, jobs.jobs[0].ends_by]
    assert [each - truth for each in moments] == pytest.approx([-600, -900, 0, -50, 50], abs=3)
    (left_s,) = (await hub.bus.ask("gpu2", diagnostics_request())).glimpse.lines
    assert float(left_s) == pytest.approx(10, abs=3)


async def test_a_bad_event_costs_that_event_only(hub, dial, caplog):
    link, good = dial(), ProgressEvent(**about(), step=1)
    await link.publish(good.model_copy(update={"step": -1}))
    await link.publish(good.model_copy(update={"node": "gpu3"}))
    await link.publish(good.model_copy(update={"type": "from_a_later_release"}))
    await link.publish(good.model_copy(update={"run": "\udc80"}))
    await link.publish(RunEvent(**about(), command="x" * 17 * 2**20))
    await link.publish(good)
    await until(lambda: hub.events)
    assert [(each.node, each.step) for each in hub.events] == [("gpu2", 1)]
    assert "Skipped an event from gpu2: field `step`" in caplog.text


async def test_an_unknown_request_is_refused_and_a_failing_one_may_be_tried_again(hub, dial):
    class Later(BaseRequest):
        type: Literal["later"] = "later"

    async def answer(request):
        raise RuntimeError("a bug")

    dial(answer)
    await connected(hub)
    failed = await hub.bus.ask("gpu2", diagnostics_request())
    refused = await hub.bus.ask("gpu2", Later(id="7", run="a", expires=time.time() + 10))
    assert (failed.refusal, bool(failed.failure)) == (None, True)
    assert (refused.id, "upgrade gpuward" in refused.refusal) == ("7", True)


async def test_a_request_fails_as_soon_as_its_connection_does(hub, dial):
    async def answer(request):
        link.task.cancel()
        await asyncio.Future()

    link = dial(answer)
    await connected(hub)
    assert "broke" in (await hub.bus.ask("gpu2", diagnostics_request())).failure


async def test_an_ignored_node_keeps_no_backlog(idle_hub, dial):
    hub, link = await idle_hub.start({"runs": {"ignore_nodes": ["gpu2"]}}), dial()
    await link.publish(ProgressEvent(**about(), step=1))
    await until(lambda: hub.events)
    await asyncio.wait_for(link.flush(), 10)
    assert (link.task.done(), hub.bus.engine.cluster.nodes) == (False, {})


@pytest.mark.heavy
async def test_a_collector_gets_in_past_its_predecessors_half_open_socket(hub, cable, dial):
    before = dial(bot_url=cable.url)
    await connected(hub)
    cable.pull()
    before.task.cancel()
    event = ProgressEvent(**about(), step=1)
    await dial().publish(event)
    (arrived,) = await until(lambda: hub.events)
    assert arrived.time == event.time  # the wait was not taken for skew
    assert (await hub.bus.ask("gpu2", diagnostics_request())) == Answer(id="1")


async def test_of_several_that_claim_a_name_at_once_one_gets_it(hub, dial):
    tasks = [dial().task for _ in range(4)]
    await until(lambda: sum(task.done() for task in tasks) == 3)
    assert {type(task.exception()) for task in tasks if task.done()} == {LinkRejectedError}
    assert (await hub.bus.ask("gpu2", diagnostics_request())) == Answer(id="1")


async def test_the_names_that_the_bot_reads_itself_are_taken(hub, dial):
    hub.bus.attach("own", lambda request: None)
    hub.bus.attach("far", None)
    with pytest.raises(LinkRejectedError, match=r"own collector.*collector\.enabled"):
        await dial(node="own").task
    with pytest.raises(LinkRejectedError, match=r"ssh\.hosts"):
        await dial(node="far").task
    assert list(hub.bus.collectors) == ["own"]


@pytest.mark.heavy
async def test_a_token_that_stops_working_is_mentioned_and_tried_again(hub, dial, caplog):
    caplog.set_level(logging.INFO)
    link = dial()
    await until(lambda: "Connected to" in caplog.text)
    await hub.stop()
    await hub.start(token="changed")
    await until(lambda: "refused collector.token" in caplog.text)
    assert not link.task.done()
    with pytest.raises(ConfigError, match=r"refused collector\.token"):
        await dial(token="admin").task


async def test_a_collector_that_sends_too_fast_is_read_more_slowly(hub, dial, monkeypatch):
    monkeypatch.setattr(admission, "MESSAGES_PER_S", 50)
    monkeypatch.setattr(admission, "BURST_S", 0.1)
    monkeypatch.setattr(remote, "_GATHER_S", 0)  # a message for each event
    link = dial()
    await connected(hub)
    began = time.monotonic()
    for step in range(30):
        await link.publish(ProgressEvent(**about(), step=step))
        await asyncio.sleep(0.001)
    await until(lambda: 29 in steps(hub))
    assert (steps(hub), time.monotonic() - began > 0.4) == (list(range(30)), True)
