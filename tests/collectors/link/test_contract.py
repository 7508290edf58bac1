"""What every link promises: in-process, WebSocket and NATS."""

import asyncio
import time
import uuid
from itertools import count
from typing import get_args

import pytest

from bot.ingest import admission
from collectors import requests
from collectors.events import EpochEvent, Job, JobsEvent, ProgressEvent, RunEvent
from collectors.link.base import LinkRejectedError
from collectors.requests import Answer, Diagnostics, DiagnosticsRequest
from tests.support.processes import until

NATS = pytest.param("nats", marks=pytest.mark.heavy)
remote = pytest.mark.parametrize("kind", ["websocket", NATS])
every = pytest.mark.parametrize("kind", ["in-process", "websocket", NATS])


class InProcess:
    """As serve's own collector uses the bus."""

    def __init__(self, bus, node, answer):
        self._bus, self._stream, self._numbers = bus, uuid.uuid4().hex, count()
        bus.attach(node, answer)

    async def publish(self, event):
        stamp = {"stream": self._stream, "seq": next(self._numbers)}
        await self._bus.publish(event.model_copy(update=stamp))


@pytest.fixture
def nats(kind, request):
    return request.getfixturevalue("servers") if kind == "nats" else None


@pytest.fixture
async def hub(idle_hub, nats):
    if nats:
        idle_hub.url = idle_hub.nats_url = (await nats.start()).url
    return await idle_hub.start()


@pytest.fixture
def join(kind, hub, dial):
    async def start(node="gpu2", answer=None, **options):
        async def name_myself(request):
            return Answer(id=request.id, glimpse=Diagnostics(lines=[node]))

        if kind == "in-process":
            return InProcess(hub.bus, node, answer or name_myself)
        link = dial(answer or name_myself, node=node, **options)
        await until(lambda: node in hub.bus.collectors)
        return link

    return start


def step(number, node="gpu2"):
    return ProgressEvent(time=time.time(), node=node, run=f"on-{node}", step=number)


def diagnostics_request(name="1"):
    return DiagnosticsRequest(id=name, run="a", expires=time.time() + 10)


@every
async def test_each_nodes_events_are_applied_once_and_in_order(hub, join):
    links = {node: await join(node) for node in ["gpu2", "gpu2.lab", "nœud-3"]}
    for number in range(1500):
        for node, link in links.items():
            await link.publish(step(number, node))
        await asyncio.sleep(0)
    await until(lambda: all(1499 in hub.applied_steps(node) for node in links))
    assert [hub.applied_steps(node) for node in links] == [list(range(1500))] * 3


@every
async def test_an_event_that_comes_again_is_not_applied_again(hub, join):
    link = await join()
    await link.publish(step(1))
    (first,) = await until(lambda: hub.of_type("progress"))
    await hub.bus.publish(first)
    await link.publish(step(2))
    await until(lambda: 2 in hub.applied_steps())
    assert hub.applied_steps() == [1, 2]


@every
@pytest.mark.heavy
async def test_a_queue_of_20_000_jobs_arrives_whole_and_holds_nothing_up(hub, join):
    link = await join()
    jobs = [
        Job(id=str(n), user=f"user{n % 300}", state="pending", name=uuid.uuid4().hex)
        for n in range(20_000)
    ]
    await link.publish(JobsEvent(time=time.time(), node="gpu2", jobs=jobs))
    await link.publish(step(1))
    await until(hub.applied_steps)
    assert [each.jobs == jobs for each in hub.of_type("jobs")] == [True]


@every
async def test_every_kind_of_request_arrives_and_gets_its_own_answer(hub, join):
    fields = {"run": "a", "expires": time.time() + 60, "cancel": "abcdef12", "for_sigterm": True}
    fields |= {"job": "7", "user": "ana", "asked_s_ago": 1, "pending": False, "abruptly": True}
    asked = [kind(id=kind.__name__, **fields) for kind in get_args(requests.Request)]
    arrived = {}

    async def answer(request):
        arrived[request.id] = request
        await until(lambda: len(arrived) == len(asked))  # none waits for another's answer
        return Answer(id=request.id, refusal=request.type)

    await join(answer=answer)
    answers = await asyncio.gather(*(hub.bus.ask("gpu2", each) for each in asked))
    assert answers == [Answer(id=each.id, refusal=each.type) for each in asked]
    assert arrived == {each.id: each for each in asked}


@every
async def test_a_request_goes_to_its_own_node_alone(hub, join):
    for node in (nodes := ["gpu2", "gpu2.lab"]):
        await join(node)
    assert [
        (await hub.bus.ask(node, diagnostics_request())).glimpse.lines[0] for node in nodes
    ] == nodes
    assert "no collector" in (await hub.bus.ask("gpu9", diagnostics_request())).failure


@every
async def test_a_name_that_is_in_use_is_refused_to_a_second_collector(hub, join, dial, caplog):
    await join()
    second = dial()
    await second.publish(step(1))
    with pytest.raises(LinkRejectedError, match=r"gpu2 is taken by .*collector\.node"):
        await second.task
    assert "Turned away pid" in caplog.text
    assert (await hub.bus.ask("gpu2", diagnostics_request())).glimpse.lines == ["gpu2"]
    assert hub.events == []


@remote  # the bot's own process is trusted: it speaks for the hosts that it reads through ssh
async def test_a_node_speaks_only_for_itself(hub, join, caplog):
    link = await join()
    await link.publish(step(1, "gpu3"))
    await link.publish(step(2))
    await until(hub.applied_steps)
    assert list(hub.bus.engine.cluster.nodes) == ["gpu2"]
    assert "Skipped an event from gpu2: it is about another node, gpu3" in caplog.text


@remote
async def test_an_event_beyond_a_limit_is_skipped_and_a_long_string_is_cut(hub, join, caplog):
    link, head = await join(), {"time": time.time(), "node": "gpu2"}
    await link.publish(RunEvent(**head, run="wide", pids=list(range(4097))))
    await link.publish(RunEvent(**head, run="large", logs=["x" * 4000] * 300))
    await link.publish(RunEvent(time=time.time() + 2 * 86400, node="gpu2", run="ahead"))
    await link.publish(RunEvent(**head, run="long", name="é" * 5000, command="x" * 9000))
    (event,) = await until(lambda: hub.events)
    assert (event.run, event.name, event.command) == ("long", "é" * 4096, "x" * 8192)
    assert "Skipped an event from gpu2: field `pids`: over 4,096 items" in caplog.text


@remote
async def test_collectors_create_only_so_many_nodes_and_runs(hub, join, dial, caplog, monkeypatch):
    monkeypatch.setattr(admission, "MAX_NODES", 1)
    monkeypatch.setattr(admission, "MAX_RUNS_ON_A_NODE", 2)
    link = await join()
    for run in ["on-gpu2", "second", "third"]:
        await link.publish(RunEvent(time=time.time(), node="gpu2", run=run))
    await link.publish(step(1))
    await until(hub.applied_steps)
    assert list(hub.bus.engine.cluster.runs) == ["on-gpu2", "second"]
    assert "Skipped an event from gpu2: a node has at most 2 live runs" in caplog.text
    with pytest.raises(LinkRejectedError, match="at most 1 nodes"):
        await dial(node="gpu3").task


@remote
@pytest.mark.heavy
async def test_a_full_backlog_loses_nothing_to_the_rate_limit(hub, dial):
    link, head = dial(), {"time": time.time(), "node": "gpu2"}
    for number in range(1800):  # it has no turn to send any meanwhile
        await link.publish(RunEvent(**head, run="a", name=str(number), command="x" * 4000))
    await link.publish(step(1))
    await until(hub.applied_steps)
    names = [each.name for each in hub.applied if each.type == "run" and each.seq is not None]
    assert names == list(map(str, range(1800)))


@remote
@pytest.mark.heavy
async def test_what_a_stopping_bot_did_not_apply_goes_to_the_next(hub, join):
    link = await join(ping_s=0.3)
    await link.publish(step(0))
    await until(hub.applied_steps)
    await link.flush()
    hub.turning.cancel()  # it still listens, but applies nothing
    await asyncio.wait([hub.turning])
    for number in range(1, 4):
        await link.publish(step(number))
    await until(lambda: hub.published > 1)
    await hub.stop()
    await link.publish(step(4))
    await hub.start(remember=True)
    await until(lambda: 4 in hub.applied_steps(), what=hub.applied_steps)
    assert hub.applied_steps() == list(range(5))


@remote
async def test_a_collector_that_is_gone_is_unreachable_and_its_successor_gets_in(hub, join):
    link = await join()
    link.task.cancel()
    await asyncio.wait([link.task])
    assert (await asyncio.wait_for(hub.bus.ask("gpu2", diagnostics_request()), 10)).failure
    await until(lambda: "gpu2" not in hub.bus.collectors)
    await join()
    assert (await hub.bus.ask("gpu2", diagnostics_request())).glimpse.lines == ["gpu2"]


@remote
async def test_a_wrong_clock_is_corrected(hub, join):
    def now():
        return time.time() - 7200

    async def answer(request):
        return Answer(id=request.id, glimpse=Diagnostics(lines=[str(request.expires - now())]))

    link, truth = await join(answer=answer, now=now), time.time()
    await link.publish(EpochEvent(time=now() - 600, node="gpu2", run="a", epoch=1))
    (event,) = await until(lambda: hub.events)
    (left_s,) = (await hub.bus.ask("gpu2", diagnostics_request())).glimpse.lines
    assert [event.time - truth, float(left_s)] == pytest.approx([-600, 10], abs=3)
