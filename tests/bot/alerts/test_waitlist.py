"""When `/gpus notify` sends its message."""

from bot.alerts.board import WaitlistEntry


def wait_for(line, count):
    line.keep(line.engine.join_waitlist(WaitlistEntry("U2", "bo", count, "", line.now + 86400)))


def test_the_gaps_of_a_loop_are_not_reported_but_its_end_is(line):
    for number in range(5):
        run = line.start(f"trial{number}", gpus=range(4))
        line.play(1)
        if number == 0:
            wait_for(line, 1)
        line.end(run, "finished")
        line.play(1)
    assert "free on" not in line.text
    line.play(1)
    assert "4 GPUs free on gpu1" in line.text


def test_gpus_that_have_long_been_free_are_reported_at_once_and_alone(line):
    first, second = line.start("first"), line.start("second", gpus=[1])
    line.play(1)
    line.end(first)
    line.play(5)
    line.end(second)
    wait_for(line, 2)
    line.play(0.2)
    assert "3 GPUs free on gpu1: 0,2,3" in line.text


def test_an_outage_does_not_count_as_free_time(line):
    run = line.start(gpus=range(4))
    line.play(1)
    wait_for(line, 1)
    line.end(run)
    line.play(0.2)
    line.silent.add("gpu1")
    line.play(10)
    line.silent.clear()
    line.play(0.5)
    assert "free on" not in line.text
