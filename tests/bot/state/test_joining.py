"""Who may join a run, and what a part that has joined may say about it."""

import json
import time

import aiohttp
import pytest

from bot.commands.base import Caller
from bot.commands.router import Commands
from bot.ingest.admission import accepted_events
from bot.state.run import Part
from bot.terminal.text import as_text
from tests.support.links import agree
from tests.support.processes import until

REAL = "gpu1:10:500"
RING = {"user": "ana", "group": "ring", "command": "python train.py"}
STALL = {"auto_cancel": ["stall"], "cancel_over_s": 1}
JOB = {"id": "7", "user": "ana", "state": "running", "gpus": {"gpu1": 1}}


class Site:
    """The bot's listeners, fed by collectors and by publishers."""

    def __init__(self, hub):
        self.hub = hub

    @property
    def cluster(self):
        return self.hub.bus.engine.cluster

    async def collect(self, node, kind="run", source="collector", **fields):
        """Pass an event through the checks that both links apply. `source=None` sends no hello."""
        bus = self.hub.bus
        if source:
            bus.attach(node, agree if source == "collector" else None)
        line = _line(node, kind, fields).encode()
        for event in accepted_events(self.cluster, node, line, time.time(), lambda _: None):
            await bus.publish(event)
        await self.applied()

    async def publish(self, node, kind="run", **fields):
        async with aiohttp.ClientSession(headers={"Authorization": "Bearer publish"}) as session:
            reply = await session.post(f"{self.hub.url}/v1/events", data=_line(node, kind, fields))
        await self.applied()
        return reply.status

    async def applied(self):
        await until(lambda: len(self.hub.events) == self.hub.published)

    async def cancel(self, text, user):
        caller = Caller(user, frozenset({user}))
        return (await Commands(self.hub.bus).run("cancel", text, caller)).card

    def run(self, part=REAL):
        return self.cluster.run_of(part)


def _line(node, kind, fields):
    return json.dumps({"type": kind, "time": time.time(), "node": node} | fields)


@pytest.fixture
def site(hub):
    return Site(hub)


@pytest.mark.parametrize("first", [True, False], ids=["before", "after"])
@pytest.mark.parametrize(
    "claim",
    [
        pytest.param({"run": "x", "group": "ring"}, id="group"),
        pytest.param({"run": "x", "job": "7", "command": RING["command"]}, id="job"),
        pytest.param({"run": "x", "job": "7", "from_afar": True}, id="job-from-afar"),
        pytest.param({"run": REAL, "user": "eve"}, id="id"),
        pytest.param(
            {"kind": "gpu", "gpus": [{"index": 0, "processes": [{"pid": 1, "run": REAL}]}]},
            id="gpu-process",
        ),
    ],
)
async def test_a_publisher_is_never_part_of_a_collectors_run(site, claim, first):
    claim = {"user": "ana", "tuning": STALL} | claim
    if first:
        await site.publish("box", **claim)
    await site.collect("gpu1", run=REAL, job="7", **RING)
    await site.publish("box", **claim)
    run = site.run()
    assert (run.nodes, run.user, run.auto_cancel) == (["gpu1"], "ana", [])
    assert "job 7" in dict((await site.cancel(REAL, "ana")).facts)["Would stop"]


async def test_what_was_published_about_a_node_is_forgotten_when_its_collector_comes(site):
    await site.publish("gpu1", run="x", tuning=STALL, **RING)
    await site.publish("box", "jobs", jobs=[JOB | {"id": "8", "aliases": ["7"]}])
    await site.collect("gpu1", run=REAL, job="7", **RING)
    assert ([part.id for part in site.run().parts], site.run().job) == ([REAL], "7")


@pytest.mark.parametrize("sender", ["publisher", "collector"])
async def test_a_stored_run_loses_its_published_part_after_a_restart(site, sender):
    await site.collect("gpu1", run=REAL, **RING)
    await site.publish("box", "heartbeat")
    site.run().parts.insert(0, Part("box", "x"))
    site.run().auto_cancel = ["stall"]
    await site.hub.stop()
    await site.hub.start(remember=True)
    site.hub.events = []
    if sender == "publisher":
        await site.publish("box", run="x", group="ring", user="eve")
    else:
        await site.collect("gpu1", run=REAL, **RING)
    assert (site.run().nodes, site.run().user, site.run().auto_cancel) == (["gpu1"], "ana", [])


async def test_a_publishers_queue_neither_covers_a_collectors_node_nor_hides_its_job(site):
    await site.publish("box", "jobs", jobs=[{"id": "7", "user": "eve", "state": "running"}])
    await site.collect("gpu1", "jobs", jobs=[JOB])
    assert await site.publish("box", "jobs", jobs=[JOB]) == 409
    assert await site.publish("box", "jobs", jobs=[], nodes={"gpu1": "drained"}) == 409
    assert (await site.cancel("7", "ana")).title == "Cancel job 7?"


async def test_a_published_run_does_not_end_the_job_that_it_names(site):
    await site.collect("head", "jobs", jobs=[JOB], nodes={"gpu1": None, "spare": None})
    await site.publish("spare", run="x", name="decoy", user="ana", job="7")
    assert "No collector or scheduler can stop" in (await site.cancel("decoy", "ana")).title
    assert (await site.cancel("7", "ana")).title == "Cancel job 7?"


@pytest.mark.parametrize("joined", [True, False], ids=["once-joined", "beforehand"])
async def test_a_collector_gains_no_run_by_changing_its_parts_user(site, joined):
    await site.collect("rogue", run="x", **RING)
    if joined:
        await site.collect("gpu1", run=REAL, **RING)
    await site.collect("rogue", run="x", **RING | {"user": "eve"})
    if not joined:
        await site.collect("gpu1", run=REAL, **RING)
    assert "not allowed" in as_text(await site.cancel(REAL, "eve"))
    assert (site.run().nodes, site.run("x").nodes) == (["gpu1"], ["rogue"])


async def test_a_collector_cannot_take_another_nodes_id_in_advance(site):
    await site.collect("rogue", run=REAL, user="eve")
    await site.collect("gpu1", run=REAL, **RING)
    assert (site.run().nodes, site.run().user) == (["gpu1"], "ana")


async def test_a_login_nodes_part_is_not_shared_with_another_users(site):
    await site.collect("rogue", run="job:7:1", user="eve", from_afar=True)
    await site.collect("login", run="job:7:1", user="ana", from_afar=True)
    runs = site.cluster.runs.values()
    assert [run.nodes for run in runs if run.user == "eve"] == [["rogue"]]


async def test_one_part_turns_on_no_policy_and_changes_no_job(site):
    await site.collect("rogue", run="x", job="7", tuning=STALL, **RING)
    await site.collect("gpu1", run=REAL, job="7", **RING)
    await site.collect("rogue", run="x", job="8", tuning=STALL, **RING)
    run = site.run()
    assert (run.job, run.auto_cancel, run.cancel_over_s) == ("7", [], None)


async def test_a_part_does_not_join_a_run_of_another_job(site):
    await site.collect("rogue", run="x", job="8", **RING)
    await site.collect("gpu1", run=REAL, job="7", **RING)
    assert site.run().job == "7"


@pytest.mark.parametrize("source", ["collector", "ssh", None], ids=["link", "ssh", "no-hello"])
async def test_real_parts_still_join_and_keep_their_owners_policy(site, source):
    for _ in range(2):
        await site.collect("gpu1", run=REAL, tuning=STALL, **RING)
        await site.collect("gpu2", source=source, run="gpu2:11:9", tuning=STALL, **RING)
    run = site.run()
    assert (run.nodes, run.auto_cancel, run.cancel_over_s) == (["gpu1", "gpu2"], ["stall"], 1)


async def test_login_nodes_and_an_ssh_host_still_join(site):
    for login in ("login1", "login2"):
        await site.collect(login, run="job:7:1", user="ana", job="7", from_afar=True)
    await site.collect("gpu1", source="ssh", run=REAL, job="7", **RING)
    assert site.run().nodes == ["login1", "login2", "gpu1"]


async def test_ranks_that_drop_root_stay_one_run(site):
    for user in ("root", "ana"):
        for node in ("gpu1", "gpu2"):
            await site.collect(node, run=f"{node}:10:500", **RING | {"user": user})
    assert [(run.user, run.nodes) for run in site.cluster.runs.values()] == [
        ("ana", ["gpu1", "gpu2"])
    ]


async def test_publishers_still_join_by_id_and_by_group(site):
    for node, run in (("a", "x"), ("b", "x"), ("c", "y")):
        await site.publish(node, run=run, **RING)
    assert site.run("y").nodes == ["a", "b", "c"]
