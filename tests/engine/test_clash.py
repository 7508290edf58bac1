import pytest

from tests.support.timeline import Timeline


def test_it_names_each_side_and_who_came_first_then_resolves(line):
    guest = line.start("guest", "bo", gpus=[3])  # the older process, but the later arrival
    line.start(gpus=[0, 1])
    line.play(5)
    guest.gpus, guest.mem_mib = [0, 1], 512
    line.play(1)
    assert line.alerts == []
    line.play(0.2)
    (message,) = line.messages
    assert message.card.title == "GPU clash on gpu1 GPU 0, gpu1 GPU 1: runs of ana and bo"
    assert message.card.mention == ("ana", "bo")
    assert message.card.lines == (
        "First there: ana, train (gpu1:200), 58.6 GiB: python train.py",
        "Came later, sharing for 1m: bo, guest (gpu1:100), 1.0 GiB: python guest.py",
    )
    line.end(guest)
    line.play(0.2)
    assert line.alerts == ["clash fired", "clash resolved"]


@pytest.mark.parametrize(
    ("one", "other", "clashes"),
    [
        pytest.param({"user": "ana"}, {"user": "ana"}, False, id="one-user"),
        pytest.param({"user": "ana"}, {"user": "bo"}, True, id="two-users"),
        pytest.param({"job": "1"}, {"job": "2"}, True, id="one-user-two-jobs"),
        pytest.param({"job": "1", "user": "lab"}, {"job": "1", "user": "lab"}, False, id="one-job"),
        pytest.param({"user": "root"}, {"user": "root"}, True, id="root"),
        pytest.param({"user": "lab"}, {"user": "lab"}, True, id="shared-account"),
        pytest.param({"user": "ana"}, {"user": "monitor"}, False, id="ignored-user"),
        pytest.param({"user": "ana"}, {"user": None}, False, id="unknown-user"),
        pytest.param(*[{"user": "root", "group": "port 29500"}] * 2, False, id="ranks-of-one-run"),
    ],
)
def test_who_clashes(one, other, clashes):
    line = Timeline({"runs": {"shared_accounts": ["lab"], "ignore_users": ["monitor"]}})
    line.start("one", **one)
    line.start("other", **other)
    line.play(3)
    assert line.alerts == ["clash fired"] * clashes


@pytest.mark.parametrize(("slices", "expected"), [((1, 2), []), ((1, 1), ["clash fired"])])
def test_only_the_same_mig_slice_clashes(line, slices, expected):
    line.start().slice, line.start("guest", "bo").slice = slices
    line.play(3)
    assert line.alerts == expected


@pytest.mark.parametrize(
    "visitor",
    [
        pytest.param([{"pid": 9, "user": "gdm", "graphics": True}], id="xorg"),
        pytest.param([{"pid": 9, "gone": True, "mem_mib": 9000}], id="vanished-pid"),
        pytest.param([{"pid": 8, "run": "b", "user": "bo", "mem_mib": 420}], id="ddp-context"),
    ],
)
def test_these_are_no_clash(line, visitor):
    ana = {"pid": 7, "run": "a", "user": "ana", "mem_mib": 30_000}
    bo = {"pid": 8, "run": "b", "user": "bo", "mem_mib": 30_000}
    gpus = [{"index": 0, "processes": [ana, *visitor]}, {"index": 1, "processes": [bo]}]
    line.nodes = []
    line.play(5, lambda: line.send("gpu", gpus=gpus))
    assert line.alerts == []
    assert set(line.engine.cluster.runs) == {"a", "b"}


def test_visitors_in_turn_do_not_add_up(line):
    line.start()
    for number in range(5):
        guest = line.start(f"guest{number}", "bo")
        line.play(0.7)
        line.end(guest)
    assert line.alerts == []


def test_a_third_run_is_a_follow_up_in_the_thread(line):
    line.start()
    line.play(1)
    line.start("guest", "bo")
    line.play(2)
    line.start("third", "cy")
    line.play(5)
    message, reply = line.messages
    assert line.alerts == ["clash fired"]
    assert "cy, third" in message.card.lines[-1]
    assert (reply.thread, reply.card.mention) == (message.key, ("cy",))


def test_a_failed_process_query_neither_resolves_it_nor_ends_a_run(line):
    line.start()
    line.start("guest", "bo")
    line.play(2)
    line.readings = {"processes": None}
    line.play(20)
    line.readings = {}
    line.play(2)
    assert line.alerts == ["clash fired"]
