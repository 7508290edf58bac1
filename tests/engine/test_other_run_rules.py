import pytest

GIB = 1024**3


def test_a_lasting_nan_fires_and_a_single_one_does_not(line):
    run = line.start()
    run.logs = False
    for step, loss in enumerate([2.0, "nan", 1.9, "nan", "nan", 1.8], start=1):
        line.play(0.2, lambda: line.send("progress", run, step=step, loss=loss))  # noqa: B023
    assert line.alerts == []
    line.play(1, lambda: line.send("progress", run, step=int(run.step), loss="NaN"))
    assert line.alerts == ["nan_loss fired"]
    run.logs = True
    line.play(0.2)
    assert line.alerts == ["nan_loss fired", "nan_loss resolved"]


def test_a_nan_found_on_attaching_is_not_news(line):
    run = line.start()
    run.logs = False
    line.send("progress", run, step=5, loss="nan", historic=True)
    line.play(10)
    assert line.alerts == []


@pytest.mark.parametrize(
    ("described", "expected"),
    [
        pytest.param({"interactive": True}, ["idle fired"], id="notebook"),
        pytest.param({"command": "python hold.py"}, ["idle fired"], id="never-worked"),
        pytest.param({"command": "ollama runner"}, [], id="model-server"),
    ],
)
def test_memory_held_for_an_hour_with_no_work(line, described, expected):
    run = line.start(**described)
    run.hang()
    line.play(59)
    assert line.alerts == []
    line.play(120)
    assert line.alerts == expected
    run.resume()
    line.play(1)
    assert line.alerts == expected + ["idle resolved"] * len(expected)


def test_a_suspended_run_still_holds_its_gpu(line):
    run = line.start()
    line.season(run)
    run.hang()
    run.suspended = True
    line.play(62)
    assert line.alerts == ["idle fired"]
    assert "It holds 29.3 GiB" in line.text and "It is suspended." in line.text


def test_the_next_checkpoint_will_not_fit(line):
    run = line.start()
    line.play(5)
    line.save(run, size_bytes=10 * GIB)
    for free_gib, expected in [
        (11, []),
        (9, ["fired"]),
        (11, ["fired"]),
        (40, ["fired", "resolved"]),
    ]:
        line.send("disk", run, path="/out", free_bytes=free_gib * GIB)
        line.play(2)
        assert line.alerts == [f"disk_low {what}" for what in expected]
    assert "took 10.0 GiB, and only 9.0 GiB is free" in line.text


def test_a_save_that_is_fitting_is_not_low_on_disk(line):
    run = line.start()
    line.play(5)
    line.save(run, size_bytes=10 * GIB)
    line.play(5)
    run.hang()
    for written in range(1, 10):
        line.save(run, complete=False, size_bytes=written * GIB)
        line.send("disk", run, path="/out", free_bytes=(12 - written) * GIB)
        line.play(0.5)
    assert line.alerts == []


def test_one_nan_that_a_bar_repeats_until_the_next_loss_line_is_nothing(line):
    run = line.start()
    run.logs = False
    line.play(8, lambda: line.send("progress", run, step=int(run.step), loss="nan", bad_losses=1))
    run.logs = True
    line.play(20)
    assert line.alerts == []
