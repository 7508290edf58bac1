import re

import pytest

from bot.state.availability import free_gpus
from tests.support.timeline import Timeline


@pytest.mark.parametrize(
    ("readings", "words"),
    [
        ({"lost": True, "util": None, "processes": None}, "is lost"),
        ({"xids": [9999]}, "Xid 9999: gpuward does not know this code"),
        ({"ecc_uncorrected": 3}, "new uncorrected ECC errors"),
        ({"remap": "failed"}, "needs replacing"),
        ({"clock_reasons": 0x40}, "thermal"),
        ({"xids": [13, 31, 45]}, None),
        ({"ecc_uncorrected": 2}, None),
        ({"clock_reasons": 0x05}, None),
    ],
)
def test_hardware_trouble_is_one_alert_for_the_operators(line, readings, words):
    line.readings = {"ecc_uncorrected": 2}
    line.play(1)
    line.readings = readings
    line.play(10)
    assert line.alerts == ["gpu_fault fired"] * bool(words)
    if words:
        (message,) = line.messages
        assert message.audience == "oncall"
        assert words in line.text
        line.readings = {"remap": "ok", "clock_reasons": 0}
        line.play(62)
        assert line.alerts == ["gpu_fault fired", "gpu_fault resolved"]


def test_brief_throttling_is_nothing(line):
    for reasons in [0x20, 0] * 5:
        line.readings = {"clock_reasons": reasons}
        line.play(3)
    assert line.alerts == []


@pytest.mark.parametrize(
    ("state", "words"),
    [("hung", "has hung"), ("mismatch", "version mismatch"), ("blind", "cannot be read")],
)
def test_a_broken_driver_is_one_alert_and_ends_no_run(line, state, words):
    run = line.start()
    line.season(run)
    line.nodes = []
    sources = {"gpus": {"state": state, "detail": "Unknown Error"}}
    line.play(30, lambda: line.send("heartbeat", interval_s=10, sources=sources))
    assert line.alerts == ["gpu_fault fired"]
    assert words in line.text
    assert line.engine.cluster.runs[run.id].ended_at is None


def test_a_machine_that_never_had_a_gpu_is_no_fault(line):
    line.nodes = []
    line.play(10, lambda: line.send("heartbeat", sources={"gpus": {"state": "absent"}}))
    assert line.alerts == []


def test_a_fault_explains_the_runs_that_it_stopped_and_no_later_ones(line):
    victim = line.start()
    line.season(victim)
    line.readings = {"xids": [48]}
    line.play(0.2)
    line.readings = {}
    victim.hang()
    line.play(10)
    line.end(victim, "failed")
    assert line.alerts == ["gpu_fault fired"]
    assert line.messages[0].card.mention == ("ana",)

    later = line.start("later")
    line.season(later)
    later.hang()
    line.play(5)
    assert line.alerts == ["gpu_fault fired", "stall fired"]


def once(line, **readings):
    """Send these readings in one sample, on top of the lasting ones."""
    lasting, line.readings = line.readings, line.readings | readings
    line.play(1 / 6)
    line.readings = lasting


def free(line):
    return len(free_gpus(line.engine.cluster, line.now).get("gpu1", []))


@pytest.mark.parametrize(
    ("readings", "words"),
    [
        ({"recovery_action": 1}, "needs a reset"),
        ({"recovery_action": 2}, "needs a reboot"),
        ({"recovery_action": 3}, "peer-to-peer"),
        ({"recovery_action": 4}, "once its jobs are done"),
        ({"recovery_action": 99}, "recovery action 99"),
        ({"reset_required": True}, "needs a reset"),
    ],
)
def test_what_the_driver_asks_for_is_a_fault_until_it_stops_asking(line, readings, words):
    line.readings = readings
    line.play(1)
    assert words in line.text and line.messages[0].card.calls_oncall
    line.readings = {"util": None, "mem_used_mib": None}
    line.play(90)
    assert (line.alerts, free(line)) == (["gpu_fault fired"], 0)
    line.readings = {"recovery_action": 0}
    line.play(1)
    assert (line.alerts[1:], free(line)) == (["gpu_fault resolved"], 4)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({"recovery_action": 1}, {"recovery_action": 0}),
        ({"ecc_uncorrected": 2}, {"ecc_uncorrected": 0}),
        ({"remap": "pending"}, {"remap": "ok"}),
    ],
)
def test_a_fatal_xid_stands_until_there_is_evidence_of_a_reset(line, before, after):
    line.play(1)
    once(line, xids=[95])
    line.play(130)
    assert (line.alerts, free(line)) == (["gpu_fault fired"], 0)
    once(line, **before)
    once(line, **after)
    assert (line.alerts[1:], free(line)) == (["gpu_fault resolved"], 4)


@pytest.mark.parametrize(
    ("origin", "readings", "is_reset"),
    [
        ({"boot": "second", "stream": "new"}, {}, True),
        ({"stream": "new"}, {"recovery_action": 0}, True),
        ({"stream": "new"}, {}, False),
        ({"boot": None}, {}, False),
        ({}, {"recovery_action": 0}, False),
    ],
)
def test_a_reboot_is_a_reset_but_a_new_collector_alone_is_not(line, origin, readings, is_reset):
    line.nodes, first = [], {"boot": "first", "stream": "old"}

    def sample(origin, **readings):
        line.send("gpu", gpus=[{"index": 0, "uuid": "GPU-a", "util": 0} | readings], **origin)

    line.play(1, lambda: sample(first))
    sample(first, xids=[119])
    line.play(1, lambda: sample(first))
    line.play(1, lambda: sample(first | origin, **readings))
    assert line.alerts == ["gpu_fault fired"] + ["gpu_fault resolved"] * is_reset


@pytest.mark.parametrize(("code", "is_over"), [(79, True), (119, False)])
def test_an_answer_from_a_lost_gpu_shows_only_that_it_is_on_the_bus(line, code, is_over):
    once(line, xids=[code], lost=True)
    line.play(1)
    assert line.alerts == ["gpu_fault fired"] + ["gpu_fault resolved"] * is_over


@pytest.mark.parametrize(
    ("readings", "audience", "gpus_free"),
    [
        ({"xids": [106, 137, 147]}, None, 4),
        ({"xids": [63]}, "channel", 4),
        ({"xids": [39]}, "channel", 4),
        ({"xids": [94], "ecc_uncorrected": 1}, "channel", 4),
        ({"ecc_uncorrected": 1, "recovery_action": 0}, "channel", 4),
        ({"ecc_uncorrected": 1}, "oncall", 0),
        ({"remap": "pending"}, "oncall", 4),
        ({"xids": [54]}, "oncall", 0),
        ({"xids": [145, 150, 154], "recovery_action": 0}, None, 4),
        ({"xids": [145, 154], "recovery_action": 1}, "oncall", 0),
        ({"xids": [145]}, "channel", 4),
        ({"xids": [150]}, "oncall", 0),
    ],
)
def test_who_is_called_and_whether_the_gpu_stays_free(line, readings, audience, gpus_free):
    once(line, ecc_uncorrected=0)
    once(line, **readings)
    line.play(1)
    told = [(each.audience, each.card.calls_oncall) for each in line.messages]
    assert told == ([(audience, audience == "oncall")] if audience else [])
    assert free(line) == gpus_free


def test_a_warning_passes_with_time_and_never_hides_a_fault(line):
    once(line, xids=[92])
    line.play(61)
    assert line.alerts == ["gpu_fault fired", "gpu_fault resolved"]
    once(line, xids=[92])
    once(line, xids=[54])
    card = line.messages[-1].card
    assert card.calls_oncall and "check the cable" in card.lines[0]


def test_a_storm_of_warnings_does_not_swallow_a_fault(line):
    line.nodes = []
    for number in range(10):
        line.send("gpu", node=f"n{number}", gpus=[{"index": 0, "xids": [92]}])
    line.play(1 / 6)
    line.send("gpu", gpus=[{"index": 0, "xids": [48]}])
    line.play(1 / 6)
    called = [each.card.title for each in line.messages if each.card.calls_oncall]
    assert called == ["GPU fault on gpu1"]


@pytest.mark.parametrize(
    ("settings", "code", "title", "gpus_free"),
    [
        ({"fatal_xids": [94]}, 94, "GPU fault", 0),
        ({"fatal_xids": []}, 109, "GPU warning", 4),
        ({"ignore_xids": []}, 43, "GPU warning", 4),
        ({"ignore_xids": [109]}, 109, "", 4),
    ],
)
def test_a_site_chooses_its_own_codes(settings, code, title, gpus_free):
    line = Timeline({"rules": {"gpu_fault": settings}})
    once(line, xids=[code])
    assert (line.text.partition(" on ")[0], free(line)) == (title, gpus_free)


def test_an_nvlink_error_that_needs_a_reset_stands_for_the_runs_failure(line, run):
    once(line, xids=[149], recovery_action=1)
    line.end(run, "failed")
    assert line.alerts == ["gpu_fault fired"]
    assert "Xid 149" in line.text and line.messages[0].card.mention == ("ana",)


@pytest.mark.parametrize(
    ("minutes_before", "shared", "mentioned"),
    [(0, False, True), (6, False, False), (0, True, False)],
)
def test_a_failure_explains_the_xid_that_came_with_it(line, run, minutes_before, shared, mentioned):
    if shared:
        line.start("neighbour")
    once(line, xids=[31, 43, 45])
    line.play(minutes_before)
    line.end(run, "failed")
    assert line.alerts == ["failed fired"]
    assert re.findall(r"Xid (\d+): a kernel accessed invalid", line.text) == ["31"] * mentioned
    assert "Xid 45" not in line.text
