import pytest


@pytest.mark.parametrize(
    ("readings", "words"),
    [
        ({"lost": True, "util": None, "processes": None}, "is lost"),
        ({"xids": [79]}, "Xid 79, which usually needs a reset"),
        ({"xids": [9999]}, "Xid 9999, a warning"),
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
