"""What a collector keeps for the bot, and how it reckons the bot's time."""

import pytest

from collectors.events import Job, JobsEvent, ProgressEvent, RunEndedEvent, RunEvent, parse_event
from collectors.link.backlog import Backlog
from collectors.link.skew import Skew

AT = {"time": 100, "node": "gpu2"}


def kept(backlog):
    return [parse_event(entry.line) for entry in backlog.after(-1)]


def test_when_full_it_drops_the_oldest_but_no_end_and_no_latest_description():
    backlog = Backlog(room_bytes=5000)
    backlog.add(RunEvent(**AT, run="live", name="old name"))
    backlog.add(RunEvent(**AT, run="live", name="new name"))
    backlog.add(RunEvent(**AT, run="short", name="short"))
    backlog.add(RunEndedEvent(**AT, run="short"))
    for step in range(1000):
        backlog.add(ProgressEvent(**AT, run="live", step=step))

    live, short, end, *steps = kept(backlog)
    assert (live.name, short.name, end.type) == ("new name", "short", "run_ended")
    assert [each.step for each in steps] == list(range(1000 - len(steps), 1000))
    assert 4700 < sum(len(entry.line) for entry in backlog.after(-1)) <= 5000


def test_long_queues_of_jobs_crowd_out_nothing():
    backlog = Backlog(room_bytes=1000)
    jobs = [Job(id=str(number), user="ana", state="pending") for number in range(50)]
    backlog.add(ProgressEvent(**AT, run="a", step=1))
    for length in (48, 49, 50):
        backlog.add(JobsEvent(**AT, jobs=jobs[:length]))
    progress, queue = kept(backlog)
    assert (progress.step, queue.jobs, backlog.dropped) == (1, jobs, 0)

    backlog.acknowledge(queue.seq)
    for step in range(100):
        backlog.add(ProgressEvent(**AT, run="a", step=step))
    assert 700 < sum(len(entry.line) for entry in backlog.after(-1)) <= 1000


def test_acknowledged_events_make_room():
    backlog = Backlog(room_bytes=1000)
    for step in range(100):
        backlog.add(ProgressEvent(**AT, run="a", step=step))
        backlog.acknowledge(step - 1)
    assert ([each.step for each in kept(backlog)], backlog.dropped) == ([99], 0)


def test_a_run_is_described_again_until_the_bot_has_its_end():
    backlog = Backlog()
    backlog.add(RunEvent(**AT, run="a"))
    backlog.acknowledge(0)
    assert [(each.time, each.seq) for each in backlog.run_descriptions(500)] == [(500, None)]
    backlog.add(RunEndedEvent(time=200, node="gpu2", run="a"))
    assert [each.time for each in backlog.run_descriptions(500)] == [200]
    backlog.acknowledge(1)
    assert backlog.run_descriptions(500) == []


@pytest.mark.parametrize(
    ("exchanges", "expected"),
    [
        pytest.param([(100, 100.3, 100.1)], 0, id="clocks-that-agree-are-left-alone"),
        pytest.param([(100, 401, 102)], 300, id="behind"),
        pytest.param([(100, 400, 100), (200, 529, 230)], 300, id="a-slow-answer-changes-nothing"),
        pytest.param([(100, 409, 110), (200, 500, 200)], 300, id="a-quick-one-corrects-a-slow-one"),
        pytest.param([(100, 100, 100), (200, 198, 200)], -2, id="drift"),
    ],
)
def test_skew(exchanges, expected):
    skew = Skew()
    for asked, bot_time, answered in exchanges:
        skew.note(asked=asked, bot_time=bot_time, answered=answered)
    assert skew.seconds == expected
