import pytest

from collectors.requests import Answer
from tests.support.jobs import job, polling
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


def test_a_clash_names_the_jobs_unless_they_were_granted_shares():
    for shares, expected in [(False, ["clash fired"]), (True, [])]:
        line = Timeline()
        line.start(job="38")
        line.start("other", job="9")
        array_task = job("34_1", aliases=["38"], shares_gpus=shares)
        polling(line, array_task, job("9", shares_gpus=shares))()
        line.send("run", line.runs[0], user="ana", job="38")
        line.play(3, polling(line, array_task, job("9", shares_gpus=shares)))
        assert line.alerts == expected
        assert shares or ("(job 34_1)" in line.text and "(job 9)" in line.text)


@pytest.mark.parametrize("change", ["one job ends", "the scheduler fails", "the bot restarts"])
def test_jobs_with_shares_do_not_clash_once_the_queue_no_longer_shows_them(line, change):
    line.start(job="7")
    line.start("other", "bo", job="9")
    anas, bos = job("7", shares_gpus=True), job("9", "bo", shares_gpus=True)
    line.play(10, polling(line, anas, bos))
    if change == "one job ends":
        polling(line, bos)()
    elif change == "the scheduler fails":
        line.send("heartbeat", node="head", sources={"scheduler": {"state": "blind"}})
    else:
        line.engine.cluster.queues.forget("head")  # queues are not stored
    line.play(3)
    assert "clash fired" not in line.alerts


def cancel_buttons(line):
    """The labels of each clash message's Cancel buttons, without the runs' addresses."""
    cards = (message.card for message in line.messages if message.thread is None)
    return [
        [b.label.partition(" (")[0] for b in card.buttons if b.action == "offer_cancel"]
        for card in cards
        if "GPU clash" in card.title
    ]


def test_each_newcomer_has_a_cancel_button_while_it_is_there(line):
    first = line.start()
    line.play(1)
    guest = line.start("guest", "bo")
    line.play(2)
    assert cancel_buttons(line) == [["Cancel bo's guest"]]
    line.start("third", "cy")
    line.play(2)
    assert cancel_buttons(line) == [["Cancel bo's guest", "Cancel cy's third"]]
    line.end(guest)
    line.play(0.5)
    assert cancel_buttons(line) == [["Cancel cy's third"]]
    assert line.messages[0].card.title.endswith("runs of ana and cy")
    line.start("fourth", "di")
    line.end(first)
    line.play(2)
    assert cancel_buttons(line) == [[], ["Cancel di's fourth"]]


def test_a_newcomer_that_is_renamed_is_not_announced_again(line):
    line.start()
    line.play(1)
    line.start("guest", "bo", command="python guest.py --seed 1")
    line.play(2)
    line.start("guest", "bo", node="gpu2", command="python guest.py --seed 2")
    line.play(2)
    assert len(line.messages) == 1
    assert cancel_buttons(line) == [["Cancel bo's guest seed=1"]]


async def test_only_the_newcomers_owner_and_admins_may_use_the_button(team):
    async def ask(request):
        return Answer(id=request.id, refusal="the node is a stand-in")

    await team.start(rules={"clash": {"after": 0}})
    team.bot.bus.attach("gpu1", ask)
    await team.send("run", run="a", name="train", user="ana", pids=[1], started=team.time - 90)
    await team.send("run", run="b", name="guest", user="bo", pids=[2], started=team.time - 30)
    processes = [{"pid": pid, "run": run, "mem_mib": 9000} for pid, run in ((1, "a"), (2, "b"))]
    await team.send("gpu", gpus=[{"index": 0, "util": 90, "processes": processes}])
    alert = await team.slack.wait_for("GPU clash")
    assert "not allowed" in (await team.click(alert, "Cancel bo's guest", "U1")).text
    for user in ("U2", "U3"):
        assert "Cancel guest (gpu1:2)?" in (await team.click(alert, "Cancel bo's guest", user)).text
