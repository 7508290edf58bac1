"""The `failed` rule: a run printed an error, and then exited or stopped making progress."""

OOM = {"kind": "cuda_oom", "text": "OutOfMemoryError: CUDA out of memory."}
NCCL = {"kind": "nccl", "text": "Watchdog caught collective operation timeout"}


def test_a_failure_gives_the_first_error_its_kind_and_a_hint_and_never_resolves(line, run):
    line.send("error", run, error=OOM)
    line.end(run, "failed", error=NCCL)
    line.play(120)
    assert line.alerts == ["failed fired"]
    (message,) = line.messages
    assert message.card.lines[:2] == ("Cause: out of GPU memory (cuda_oom).", OOM["text"])
    assert "batch size" in message.card.lines[2]
    assert [button.label for button in message.card.buttons] == ["Acknowledge", "Log"]
    assert list(line.engine.alerts) == []


def test_a_run_that_prints_an_error_and_sits_there_has_failed_not_stalled(line, run):
    line.send("error", run, error=OOM)
    run.hang()
    line.play(90)
    line.end(run, "failed")
    assert line.alerts == ["failed fired"]
    assert "still runs" in line.text


def test_warnings_after_an_error_delay_the_alert_but_do_not_hide_it(line, run):
    line.send("error", run, error=OOM)
    run.hang()
    line.play(11, lambda: line.send("output", run))
    assert line.alerts == ["failed fired"]


def test_an_error_in_a_run_that_carries_on_is_nothing(line, run):
    line.send("error", run, error=OOM)
    run.hang("work")
    line.play(10)
    run.resume()
    line.play(10)
    assert line.alerts == []
    run.hang()
    line.play(30)
    assert line.alerts == ["stall fired"]


def test_an_old_error_is_nothing(line, run):
    line.send("error", run, error=OOM, historic=True)
    run.hang()
    line.play(5)
    assert line.alerts == ["stall fired"]


def test_a_hang_that_ends_in_a_timeout_is_one_alert_whose_thread_notifies_the_owner(line, run):
    run.hang("spin")
    line.play(10)
    line.send("error", run, error=NCCL)
    line.play(5)
    line.end(run, "failed")
    assert line.alerts == ["stall fired", "stall resolved"]
    _, reply = line.messages
    assert "The run has failed" in reply.card.title and NCCL["text"] in reply.card.title
    assert reply.card.mention == ("ana",)
