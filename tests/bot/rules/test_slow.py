import pytest


def test_a_slowdown_is_announced_once_and_resolves_when_speed_returns(line):
    run = line.start()
    line.season(run)
    run.steps_per_s = 0.5
    line.play(6)
    assert line.alerts == []
    line.play(3)
    assert line.alerts == ["slow fired"]
    assert "2.0 s/step against its usual 1.0 steps/s: 50% of its speed" in line.text
    line.play(300)
    assert line.alerts == ["slow fired"]
    run.resume()
    line.play(5)
    assert line.alerts == ["slow fired", "slow resolved"]


def test_a_creeping_slowdown_does_not_drag_the_baseline(line):
    run = line.start()
    line.season(run)
    for _ in range(40):
        run.steps_per_s *= 0.99
        line.play(15)
    assert line.alerts == ["slow fired"]


def test_dips_evaluations_and_saves_are_not_slow(line):
    run = line.start()
    line.season(run)
    for _ in range(5):
        run.steps_per_s = 0.3
        line.play(3)
        run.hang("work")
        line.play(12)
        line.play(10, lambda: line.save(run, complete=False, size_bytes=int(line.now)))
        line.save(run)
        run.resume()
        line.play(4)
    assert line.alerts == []


def test_skipping_ahead_after_a_resume_is_not_the_usual_speed(line):
    run = line.start()
    run.steps_per_s = 500
    line.play(2)
    run.resume()
    line.play(60)
    assert line.alerts == []


def test_a_step_count_that_restarts_each_epoch_is_not_slow(line):
    run = line.start()
    for _ in range(30):
        line.play(2.5)
        run.step = 0
    assert line.alerts == []
    assert line.engine.cluster.runs[run.id].training.steps.usual == pytest.approx(1)


def test_epoch_times_are_enough_and_the_first_is_left_out(line):
    run = line.start()
    run.logs = False
    for epoch, seconds in enumerate([400, *[60] * 8, *[120] * 3]):
        line.play(seconds / 60)
        line.send("epoch", run, epoch=epoch, seconds=seconds)
    line.play(2)
    assert line.alerts == []
    line.send("epoch", run, epoch=12, seconds=120)
    line.play(0.2)
    assert line.alerts == ["slow fired"]
    assert "120.0 s/epoch against its usual 60.0 s/epoch" in line.text


@pytest.mark.parametrize(
    ("readings", "visitor", "cause"),
    [
        ({}, True, "a clash with bo's guest"),
        ({"clock_reasons": 0x20}, False, "thermal throttling on gpu1 GPU 0"),
        ({"util": 40}, False, "starved GPUs"),
        ({"clock_reasons": 0x04}, False, None),
    ],
)
def test_it_names_a_likely_cause(line, readings, visitor, cause):
    run = line.start()
    line.season(run)
    run.steps_per_s, line.readings = 0.5, readings
    if visitor:
        line.start("guest", "bo")
    line.play(10)
    assert "slow fired" in line.alerts
    assert (f"Likely cause: {cause}" in line.text) if cause else ("cause" not in line.text)


@pytest.mark.parametrize(
    ("trained_minutes", "skipped_minutes"),
    [(0, 6), (0, 45), pytest.param(6, 45, id="restarted-in-place")],
)
def test_skipping_batches_with_idle_gpus_is_not_the_usual_speed(
    line, trained_minutes, skipped_minutes
):
    run = line.start()
    line.play(trained_minutes)
    run.step, run.load, run.steps_per_s = 0, "idle", 20
    line.play(skipped_minutes)
    run.resume()
    line.play(40)
    assert line.alerts == []
    run.steps_per_s = 0.5
    line.play(10)
    assert "against its usual 1.0 steps/s" in line.text


def test_a_tiny_model_that_shows_no_load_can_still_be_slow(line):
    run = line.start()
    run.load = "idle"
    line.season(run)
    run.steps_per_s = 0.5
    line.play(10)
    assert line.alerts == ["slow fired"]


def play_stage(line, run, minutes, steps_per_s, **fields):
    def report():
        line.send("progress", run, step=int(run.step), **fields)

    run.logs, run.steps_per_s = False, steps_per_s
    line.play(minutes, report)


@pytest.mark.parametrize("first_step", [0, pytest.param(7200, id="counting-on")])
def test_a_stage_with_a_new_total_has_a_speed_of_its_own(line, first_step):
    run = line.start()
    play_stage(line, run, 40, 3, total_steps=7200)
    run.step = first_step
    play_stage(line, run, 40, 1, total_steps=20_000)
    assert line.alerts == []
    play_stage(line, run, 10, 0.5, total_steps=20_000)
    assert "against its usual 1.0 steps/s" in line.text


@pytest.mark.parametrize(
    ("before", "after"),
    [
        pytest.param({"total_steps": 9000}, {"total_steps": 9000}, id="a-resume"),
        pytest.param(
            {"total_steps": 7200, "epoch": 3, "within_epoch": True},
            {"total_steps": 7150, "epoch": 4, "within_epoch": True},
            id="a-slightly-shorter-epoch",
        ),
    ],
)
def test_other_restarts_of_the_count_keep_the_usual_speed(line, before, after):
    run = line.start()
    play_stage(line, run, 40, 3, **before)
    run.step = 0
    play_stage(line, run, 12, 1, **after)
    assert line.alerts == ["slow fired"]


def test_a_stage_that_counts_its_epochs_anew_has_a_speed_of_its_own(line):
    run = line.start()
    run.logs = False
    for seconds in (60, 180):
        for epoch in range(12):
            line.play(seconds / 60)
            line.send("epoch", run, epoch=epoch, seconds=seconds)
    assert line.alerts == []
