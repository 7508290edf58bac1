"""GPUs that leave the driver's list, and what an admin can say about them."""

import pytest

from bot.bus import Bus
from bot.commands.base import Caller
from bot.commands.json_views import list_gpus
from bot.commands.router import Commands
from bot.engine import Engine
from bot.store.opening import open_store
from bot.terminal.text import as_text

ADMIN = Caller("the admin", admin=True)
ANA = Caller("Ana", frozenset({"ana"}), person="U1")
FIRED, RESOLVED = "gpu_fault fired", "gpu_fault resolved"


@pytest.fixture
def show(line):
    """Report one GPU for each letter. A "-" is one with no UUID, and a "!" a lost one with none."""
    line.nodes = []

    def gpu(index, letter, more):
        if letter == "!":
            return {"index": index, "lost": True}
        uuid = None if letter == "-" else f"GPU-{letter}"
        return {"index": index, "uuid": uuid, "util": 0, "processes": []} | more.get(letter, {})

    def show(letters, minutes=1, origin=None, **more):
        def poll():
            state = "ok" if letters else "absent"
            line.send("heartbeat", interval_s=10, sources={"gpus": {"state": state}})
            if letters is not None:
                gpus = [gpu(index, letter, more) for index, letter in enumerate(letters)]
                line.send("gpu", gpus=gpus, **origin or {})

        line.play(minutes, poll)

    return show


@pytest.fixture
def store(tmp_path):
    with open_store(tmp_path) as store:
        yield store


@pytest.fixture
def commands(line, store):
    bus = Bus(line.engine, store, lambda: line.now)
    bus.observers.append(lambda change: line.keep([change]))
    return Commands(bus)


def statuses(line):
    return {gpu["uuid"].removeprefix("GPU-"): gpu["status"] for gpu in list_gpus(line.engine)}


def button(card, label):
    return next((each.action, each.value) for each in card.buttons if each.label.startswith(label))


@pytest.mark.parametrize("later", ["abcd", "aecd", "acde"])
def test_a_missing_gpu_is_a_fault_until_it_is_back_or_replaced(line, show, later):
    show("abcd")
    show("acd", minutes=180)
    assert line.alerts == [FIRED] and line.messages[0].card.calls_oncall
    assert "GPU 1 (GPU-b) is missing. The driver lists 3 of the node's 4 GPUs." in line.text
    assert statuses(line) == {"a": "free", "c": "free", "d": "free", "b": "lost"}
    show(later)
    assert line.alerts == [FIRED, RESOLVED]
    assert statuses(line) == dict.fromkeys(later, "free")


@pytest.mark.parametrize(
    ("before", "after", "words"),
    [
        ("----", "---", "1 GPU went missing. The driver lists 3 of the node's 4 GPUs."),
        ("----", "abc", "1 GPU went missing"),
        ("abcd", "", "The driver lists none of the node's 4 GPUs."),
        ("abcd", None, "It had GPUs, and now has none"),
        ("abcd", "ad", "GPU 1 (GPU-b), GPU 2 (GPU-c) are missing"),
        ("abcd", "aec", "GPU 3 (GPU-d) is missing"),
        ("abc", "b!", "GPU 0 (GPU-a) is missing"),
    ],
)
async def test_each_way_to_lose_gpus_can_be_accepted(line, show, commands, before, after, words):
    show(before)
    show(after, minutes=2)
    assert line.alerts == [FIRED] and words in line.text
    assert not (await commands.run("gpus", "retire gpu1 all", ADMIN)).failed
    show(after, minutes=5)
    assert line.alerts == [FIRED, RESOLVED]
    assert len(statuses(line)) == len(after or "")


def test_a_lost_gpu_that_then_leaves_the_list_is_still_one_open_alert(line, show):
    for letters in ("abcd", "a!cd", "acd"):
        show(letters)
    assert line.alerts == [FIRED]


@pytest.mark.parametrize(
    "views",
    [
        pytest.param([("abcd", 1), ("abc", 1 / 6), ("abcd", 1)], id="one-short-sample"),
        pytest.param([("abcd", 1), ("", 0.5), ("abcd", 1)], id="a-driver-that-is-starting"),
        pytest.param([("abcd", 1), ("a-cd", 5)], id="an-unreadable-uuid"),
        pytest.param([("abcdefgh", 1), ("wxyz", 5)], id="a-smaller-cloud-node"),
        pytest.param([("ab", 1), ("dbca", 5)], id="more-gpus"),
    ],
)
def test_changes_that_are_no_fault(line, show, views):
    for letters, minutes in views:
        show(letters, minutes)
    assert line.alerts == []
    assert list(statuses(line).values()) == ["free"] * len(views[-1][0])


def test_a_short_sample_and_then_a_hung_driver_is_no_missing_gpu(line, show):
    show("abcd")
    show("abc", 1 / 6)
    line.play(5, lambda: line.send("heartbeat", sources={"gpus": {"state": "hung"}}))
    assert "has hung" in line.text and "missing" not in line.text


def test_mig_slices_may_come_and_go(line, show):
    show("ab", a={"slices": [{"id": 1}, {"id": 2}]})
    show("ab", a={"slices": [{"id": 5}]})
    show("abxy", x={"uuid": "MIG-x"}, y={"uuid": "MIG-y"})
    show("ab")
    assert line.alerts == []


def test_a_collector_in_a_job_misses_only_that_jobs_gpus(line, show):
    show("abcd")
    show("abc", origin={"inside_job": "7"})
    show("bc", origin={"inside_job": "8"})
    assert (line.alerts, statuses(line)) == ([], {"b": "free", "c": "free"})
    show("c", origin={"inside_job": "8"})
    show("d", origin={"inside_job": "9"})
    assert line.alerts == [FIRED] and "(GPU-b) is missing" in line.text


def test_the_owner_of_a_run_on_the_missing_gpu_is_mentioned(line, show):
    def on_gpu(user):
        return {"processes": [{"pid": len(user), "run": user, "user": user, "mem_mib": 9000}]}

    show("abc", b=on_gpu("ana"), c=on_gpu("bo"))
    show("ac", c=on_gpu("bo"))
    assert line.messages[0].card.mention == ("ana",)


def test_the_count_and_the_faults_outlast_restarts_and_a_reboot(line, show, store):
    def restart_bot():
        store.commit([change for _, change in line.changes], line.engine.cluster, line.now)
        store.snapshot(line.engine.cluster, line.now)
        line.engine = Engine(line.config, line.now, store.load())

    show("abcd", origin={"boot": "first", "stream": "1"})
    restart_bot()
    show("acd", origin={"boot": "second", "stream": "2"}, c={"xids": [95]})
    restart_bot()
    show("acd", origin={"boot": "second", "stream": "3"})
    assert line.alerts == [FIRED]
    assert statuses(line) == {"a": "free", "c": "faulty", "d": "free", "b": "lost"}


async def test_only_an_admin_retires_a_gpu_and_that_is_stored_and_audited(
    line, show, commands, store
):
    show("abcd")
    show("acd")
    gone = button(line.messages[0].card, "Gone for good")
    for reply in (await commands.press(*gone, ANA), await commands.run("gpus", "retire gpu1", ANA)):
        assert reply.failed and "only an admin" in reply.card.title
    assert len(statuses(line)) == 4

    await commands.press(*gone, ADMIN)
    assert "the admin has marked GPU 1 (GPU-b) as gone for good." in line.text
    audit = as_text((await commands.run("gpus", "audit", ADMIN)).card)
    assert "the admin, on node gpu1: marked GPU 1 (GPU-b) as gone for good" in audit
    assert (await commands.press(*gone, ADMIN)).failed
    show("acd")
    assert line.alerts == [FIRED, RESOLVED]


async def test_of_several_broken_gpus_the_admin_picks_one(line, show, commands, store):
    show("abcd")
    show("acd", c={"recovery_action": 1})
    question = (await commands.run("gpus", "retire GPU1 1", ADMIN)).card  # both have been GPU 1
    assert question.title == "Which GPU of gpu1 is gone for good?"
    await commands.press(*button(question, "GPU 1 (GPU-b)"), ADMIN)
    assert line.alerts == [FIRED]
    assert [gpu.uuid for gpu in store.load().nodes[0].gpus] == ["GPU-a", "GPU-c", "GPU-d"]

    await commands.run("gpus", "retire gpu1 gpu-c", ADMIN)
    show("acd", c={"recovery_action": 1})
    assert statuses(line)["c"] == "faulty"
    show("ad")
    assert (line.alerts, statuses(line)) == ([FIRED, RESOLVED], {"a": "free", "d": "free"})


async def test_a_retired_gpu_that_answers_again_is_watched_again(line, show, commands):
    show("ab")
    show("a!")
    await commands.run("gpus", "retire gpu1", ADMIN)
    show("a!")
    assert (line.alerts, statuses(line)["b"]) == ([FIRED, RESOLVED], "lost")
    show("ab")
    assert statuses(line)["b"] == "free"
    show("a")
    assert line.alerts == [FIRED, RESOLVED, FIRED]


async def test_an_admin_can_vouch_for_a_reset_but_not_overrule_the_driver(line, show, commands):
    show("ab", 1 / 6, b={"xids": [119]})
    await commands.press(*button(line.messages[0].card, "It was reset"), ADMIN)
    show("ab")
    assert (line.alerts, statuses(line)["b"]) == ([FIRED, RESOLVED], "free")
    show("ab", b={"recovery_action": 1})
    await commands.run("gpus", "repaired gpu1 1", ADMIN)
    show("ab", b={"recovery_action": 1})
    assert (line.alerts[-1], statuses(line)["b"]) == (FIRED, "faulty")


@pytest.mark.parametrize(
    ("typed", "words"),
    [
        ("retire", "Name a node"),
        ("retire gpu9", "No node is named `gpu9`"),
        ("retire gpu1 0", "You can name: GPU 1 (GPU-b)."),
        ("repaired gpu1", "still cannot reach GPU 1 (GPU-b)"),
    ],
)
async def test_a_mistaken_command_changes_nothing(line, show, commands, typed, words):
    show("ab")
    show("a")
    reply = await commands.run("gpus", typed, ADMIN)
    assert reply.failed and words in reply.card.title
    assert statuses(line) == {"a": "free", "b": "lost"}


async def test_the_table_tells_a_missing_gpu_from_the_one_that_has_its_number(line, show, commands):
    show("abc")
    show("ac")
    line.engine.cluster.nodes["gpu1"].source = "collector"
    line.send("jobs", jobs=[{"id": "7", "user": "ana", "state": "running", "gpus": {"gpu1": 2}}])
    table = (await commands.run("gpus", "", ANA)).card.table
    assert [row[1:3] for row in table[1:]] == [
        ("0", "granted"),
        ("1", "granted"),
        ("was 1", "lost"),
    ]
    assert [gpu["missing"] for gpu in list_gpus(line.engine)] == [False, False, True]


def test_a_gpu_that_breaks_long_after_another_calls_whoever_is_on_call_again(line, show):
    show("abcd")
    show("abc")
    show("abc", 20, a={"xids": [48]})
    show("abc", b={"xids": [92]})
    show("abc", c={"xids": [79]})
    assert [each.card.calls_oncall for each in line.messages] == [True, False, False, True]
