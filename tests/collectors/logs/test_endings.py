"""What a log says of why its run stopped."""

import pytest

from collectors.logs.messages import last_message
from collectors.logs.reader import LogReader

SLURM = "slurmstepd: error: *** JOB 7 ON gpu1 CANCELLED AT 2026-03-11T03:09:26 {}***\n"
LIMIT = SLURM.format("DUE TO TIME LIMIT ")
SUBMITIT = (
    "submitit WARNING (2026-01-01 10:00:00,123) - Caught signal SIGUSR2 on gpu1: this job is "
)
BAR = "\r 41%|████      | {}/90 [00:08<00:09,  5.00it/s]"


def steps(first, last):
    return "".join(f"step {step}/900 loss 0.5\n" for step in range(first, last + 1))


def traceback(exception, first_frame='"train.py", line 9, in <module>'):
    return f"Traceback (most recent call last):\n  File {first_frame}\n{exception}\n"


def read(*texts):
    reader = LogReader()
    reader.feed("".join(texts).encode())
    return reader.reading(final=True)


@pytest.mark.parametrize(
    ("ending", "cause", "kind"),
    [
        (LIMIT + steps(51, 55), "time_limit", "time_limit"),
        (
            LIMIT + "Received SIGTERM\n" + steps(51, 55) + SLURM.format(""),
            "time_limit",
            "time_limit",
        ),
        (LIMIT + steps(41, 45), None, None),
        (LIMIT + "Resuming from step 50\n" + steps(51, 55), None, None),
        (SLURM.format("DUE TO JOB REQUEUE ") + steps(51, 55), "requeued", None),
        (SLURM.format("DUE TO PREEMPTION "), "preempted", None),
        (SLURM.format("DUE TO NODE FAILURE, SEE SLURMCTLD LOG "), "node_failure", None),
        (SLURM.format("") + traceback("ValueError: bad"), "job_cancelled", None),
        (
            SUBMITIT + "timed-out.\n" + traceback("submitit.core.utils.UncompletedJobError: Job"),
            "time_limit",
            "time_limit",
        ),
        (
            SUBMITIT + "timed-out.\nsubmitit INFO - Requeued job 7 (2 left)\n",
            "requeued",
            "time_limit",
        ),
        (SUBMITIT + "preempted.\n", "preempted", None),
        ("Detected KeyboardInterrupt, attempting graceful shutdown ...\n", "ctrl_c", None),
        (traceback("a.b.SignalException: Process 1 got signal: 2"), "ctrl_c", None),
        ("Received SIGTERM, saving\n" + traceback("EOFError"), "signal", None),
        ("Received SIGTERM, saving\n" + traceback("KeyError: 'opt'"), "signal", "traceback"),
        ("Received SIGTERM\nE0101 api.py:869] failed (exitcode: 1) local_rank: 0\n", None, None),
    ],
)
def test_who_stopped_the_run(ending, cause, kind):
    reading = read(steps(49, 50), ending)
    assert (reading.stop and reading.stop.cause, reading.error and reading.error.kind) == (
        cause,
        kind,
    )


@pytest.mark.parametrize(
    ("log", "text"),
    [
        ("CommandNotFoundError: no conda\n" + traceback("KeyError: 1"), "KeyError: 1"),
        ("CommandNotFoundError: no conda\n" + LIMIT, LIMIT.strip()),
        (traceback("Map:  40%|██  | 8/20 [00:01<00:01, 7 examples/s]\nKeyError: 1"), "KeyError: 1"),
        (traceback("Loader: 3 workers\nKeyError: 1"), "KeyError: 1"),
        (traceback("KeyError: 1") + traceback("ValueError: 2"), "KeyError: 1"),
    ],
)
def test_a_doubtful_error_does_not_hide_a_real_one(log, text):
    assert read(log).error.text == text


def test_only_a_traceback_from_the_interpreter_is_certainly_uncaught():
    assert read(traceback("KeyError: 1", '"<frozen runpy>", in _run_module_as_main')).error.uncaught
    assert not read(traceback("KeyError: 1")).error.uncaught


AT_SHUTDOWN = "Exception ignored in: <function tqdm.__del__ at 0x7fb1f67e2840>\n" + traceback(
    "ImportError: sys.meta_path is None, Python is likely shutting down"
)


@pytest.mark.parametrize(
    ("log", "message"),
    [
        (steps(1, 5) + "dataset exhausted\n", "dataset exhausted"),
        (BAR.format(40) + BAR.format(41) + "shard 3 is gone\n" + BAR.format(43), "shard 3 is gone"),
        ("no data\n" + steps(1, 5) + "Saved a checkpoint\n" + steps(6, 9), "no data"),
        (steps(1, 5) + "no data\nwandb: Run summary:\nsrun: error: task 0: Exited\n", "no data"),
        (steps(1, 5) + "Loss is nan, stopping training\n", "Loss is nan, stopping training"),
        (steps(1, 5) + "bad token=hunter2\n", "bad token=***"),
        ("Loading the data\n" + steps(1, 5), None),
        (steps(1, 5) + "dataset exhausted\n" + AT_SHUTDOWN, "dataset exhausted"),
        (steps(1, 5) + "{'loss': '3.3', 'epoch': '0.07'}\n", None),
    ],
)
def test_the_last_message(log, message):
    assert last_message(read(log).messages) == message
