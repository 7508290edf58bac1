"""The `needs_input` rule: a run holds GPUs while it waits in a debugger or at a prompt."""

import pytest

ERROR = {"kind": "exception", "text": "ValueError: shapes differ"}


@pytest.mark.parametrize(
    ("waiting_in", "load"),
    [("input()", "idle"), ("pdb", ["idle", "spin"]), ("debugpy", "spin")],
    ids=str,
)
def test_only_the_owner_is_told_and_only_once(line, waiting_in, load):
    run = line.start(gpus=[0, 1])
    run.mem_util = 40
    line.play(3)
    run.hang(load)
    run.activity = {"waiting_in": waiting_in}
    line.play(14)
    assert line.alerts == []
    line.play(55)
    assert line.alerts == ["needs_input fired"]
    (message,) = line.messages
    assert (message.audience, message.to) == ("direct", "ana")
    assert f"waited in {waiting_in} for 15m" in line.text and "holding gpu1 GPU 0,1" in line.text


def test_the_wait_neither_counts_towards_a_stall_nor_raises_its_limit(line, run):
    run.hang()
    run.activity = {"waiting_in": "pdb"}
    line.play(20)
    run.activity = {}
    line.play(1)
    run.resume()
    line.play(10)
    assert line.alerts == ["needs_input fired", "needs_input resolved"]
    run.hang()
    line.play(3.5)
    assert line.alerts[2:] == ["stall fired"]


def test_a_post_mortem_debugger_is_no_failure_until_the_run_exits(line, run):
    line.send("error", run, error=ERROR)
    run.hang()
    run.activity = {"waiting_in": "ipdb"}
    line.play(16)
    assert line.alerts == ["needs_input fired"]
    line.end(run, "failed")
    assert line.alerts == ["needs_input fired", "failed fired", "needs_input resolved"]


def test_a_run_that_trains_while_a_thread_reads_its_terminal_is_not_waiting(line, run):
    run.activity = {"waiting_in": "input()"}
    line.play(20)
    run.logs = False
    line.play(20)
    assert line.alerts == []
