"""The `nan_loss` rule: a run's loss is no longer a number."""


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


def test_one_nan_that_a_bar_repeats_until_the_next_loss_line_is_nothing(line):
    run = line.start()
    run.logs = False
    line.play(8, lambda: line.send("progress", run, step=int(run.step), loss="nan", bad_losses=1))
    run.logs = True
    line.play(20)
    assert line.alerts == []


def test_a_nan_that_the_log_prints_as_zero_is_explained(line):
    run = line.start()
    run.logs = False
    line.send("progress", run, step=5, loss="nan", bad_losses=3, loss_printed_as_zero=True)
    line.play(0.2)
    assert line.alerts == ["nan_loss fired"]
    assert "its log prints 0, beside a NaN evaluation loss" in line.text
