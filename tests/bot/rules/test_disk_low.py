"""The `disk_low` rule: a run's next checkpoint will not fit."""

GIB = 1024**3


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
