"""The bot's side of a drain. The schedulers' side is in tests/collectors/schedulers."""

import pytest

from bot.bus import Bus
from bot.commands.base import Caller
from bot.commands.json_views import list_gpus
from bot.commands.router import Commands
from bot.store.opening import open_store
from bot.terminal.text import as_text
from collectors.requests import Answer
from collectors.schedulers.base import NO_SCHEDULER
from tests.support.processes import until
from tests.support.timeline import Timeline

ANA = Caller("ana", frozenset({"ana"}))
ADMIN = Caller("root", admin=True)


class Site:
    """A timeline with the bot's commands, and collectors whose answers a test chooses."""

    def __init__(self, store, settings=None):
        self.line = Timeline(settings or {})
        self.bus = Bus(self.line.engine, store, lambda: self.line.now)
        self.commands, self.asked = Commands(self.bus), []
        self.line.play(1)

    def collector(self, node, **answer):
        async def ask(request):
            self.asked.append((node, request.run, request.reason))
            return Answer(id=request.id, **answer)

        self.bus.attach(node, ask)

    def poll(self):
        self.line.send("jobs", node="head", jobs=[], nodes={"gpu1": None, "cpu1": None})

    async def type(self, text, caller=ADMIN):
        return as_text((await self.commands.run("gpus", text, caller)).card)

    @property
    def statuses(self):
        return [gpu["status"] for gpu in list_gpus(self.line.engine)]


@pytest.fixture
def store(tmp_path):
    with open_store(tmp_path) as store:
        yield store


@pytest.fixture
def site(store):
    return Site(store)


async def test_without_a_scheduler_no_view_offers_a_drained_nodes_gpus(site):
    site.collector("gpu1", refusal=NO_SCHEDULER)
    site.line.start()
    reply = await site.type("drain GPU1 its \x1b[31mfan")
    assert "Drained gpu1" in reply and "scheduler" not in reply
    await site.type("notify 1", ANA)
    site.line.play(1)

    assert site.statuses == ["busy", "closed", "closed", "closed"]
    assert list_gpus(site.line.engine)[1]["closed_reason"] == "drained by root: its fan"
    for view in ("", "gpu1"):
        shown = await site.type(view, ANA)
        assert "0 of 4 GPUs free" in shown and "(drained by root: its fan)" in shown
    assert "No node has" in await site.type("free", ANA)
    assert "free on gpu1" not in site.line.text
    assert "replaces the drain by root: its fan" in await site.type("drain gpu1 its cable")

    assert "Undrained gpu1" in await site.type("undrain gpu1")
    site.line.play(1)
    assert "3 GPUs free on gpu1" in site.line.text
    assert "gpu1 is not drained" in await site.type("undrain gpu1")
    audit = await site.type("audit")
    assert all(f"root, on node gpu1: {x}" in audit for x in ("drained it: its fan", "undrained it"))


async def test_a_large_clusters_summary_gives_the_reason(site):
    site.line.nodes += [f"gpu{number}" for number in range(2, 20)]
    site.line.play(1)
    await site.type("drain gpu7 fan")
    shown = await site.type("")
    assert (
        "72 of 76 GPUs free" in shown and "gpu7 takes no new jobs (drained by root: fan)" in shown
    )


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("drain", "Name a node"),
        ("drain gpu1", "Give a reason"),
        ("drain gpu11 fan", "Did you mean `gpu1`?"),
        ("undrain", "Name a node"),
        ("undrain gpu1 gpu2", "one node only"),
    ],
)
async def test_bad_input_changes_nothing(site, typed, expected):
    assert expected in await site.type(typed)
    assert site.statuses == ["free"] * 4


@pytest.mark.parametrize(
    ("settings", "caller", "why"),
    [({}, ANA, "only an admin"), ({"alerts": {"shadow": True}}, ADMIN, "shadow mode")],
)
async def test_a_refusal_is_audited_and_reaches_no_collector(store, settings, caller, why):
    site = Site(store, settings)
    site.collector("gpu1", note="Done.")
    assert why in await site.type("drain gpu1 fan", caller)
    assert why in await site.type("undrain gpu1", caller)
    assert why in (await site.commands.press("drain_node", "gpu1", caller)).card.title
    assert (site.asked, site.statuses) == ([], ["free"] * 4)
    assert (await site.type("audit")).count(f"{caller.name}, on node gpu1: was refused") == 3


async def test_the_scheduler_drains_through_whichever_collector_may(site):
    site.collector("gpu1", refusal="no rights")
    site.collector("head", note="Slurm did it.")
    site.poll()
    assert "Slurm did it." in await site.type("drain gpu1 fan")
    assert site.asked == [("gpu1", "gpu1", "fan (root)"), ("head", "gpu1", "fan (root)")]
    assert site.statuses == ["closed"] * 4
    site.poll()  # someone has resumed the node in the scheduler
    assert site.statuses == ["free"] * 4
    assert "Undrained cpu1" in await site.type("undrain cpu1")
    assert site.asked[2:] == [("head", "cpu1", None)]


@pytest.mark.parametrize("typed", ["drain gpu1 fan", "undrain gpu1"])
@pytest.mark.parametrize(
    ("answer", "words"), [("refusal", "Nothing was changed"), ("failure", "has not confirmed")]
)
async def test_a_scheduler_that_refuses_or_is_down_is_reported(site, typed, answer, words):
    site.collector("head", **{answer: "the cause"})
    site.poll()
    reply = await site.commands.run("gpus", typed, ADMIN)
    assert reply.failed and words in reply.card.title and "head: the cause" in reply.card.title
    assert site.statuses == ["free"] * 4
    assert "the cause" in await site.type("audit")


async def test_a_scheduler_that_has_never_answered_is_not_taken_for_none(site):
    site.collector("head", failure="Unable to contact slurm controller")
    site.line.send("heartbeat", node="head", sources={"scheduler": {"state": "blind"}})
    reply = await site.type("drain gpu1 fan")
    assert "may still start jobs" in reply and "Unable to contact" in reply
    assert site.statuses == ["closed"] * 4


async def test_a_scheduler_that_nobody_polls_is_asked_through_the_node(site):
    site.collector("gpu1", note="Slurm did it.")
    assert "Slurm did it." in await site.type("drain gpu1 fan")


async def test_the_button_drains_for_an_admin_and_the_drain_outlasts_the_bot(team):
    await team.start()
    await team.sample(xids=[79])
    (alert,) = await until(lambda: team.posted("GPU fault on gpu1"))
    assert "only an admin" in (await team.click(alert, "Drain", "U1")).text
    assert "Drained gpu1" in (await team.click(alert, "Drain", "U3")).text
    await until(
        lambda: [m for m in team.slack.messages if m.thread_ts and m.matches("has drained")]
    )
    shown = (await team.ask("gpu1")).text
    assert "has a GPU fault" in shown and "Xid 79" in shown

    await team.sample("gpu2")
    await team.delivered()
    await team.ask("drain gpu2 ask <!channel> *now*", "U3")
    await team.start()
    await team.sample("gpu2")
    await team.delivered()
    shown = await team.ask("gpu2")
    assert "0 of 2 GPUs free" in shown.text and "*now*" in shown.text and not shown.mentions


async def test_the_button_of_a_fault_that_is_over_does_nothing(site):
    reply = await site.commands.press("drain_node", "gpu1", ADMIN)
    assert reply.failed and site.statuses == ["free"] * 4
