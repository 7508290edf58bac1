"""Recognises the lines in which a log says that its run was told to stop, and by whom."""

import re

from collectors.logs.reading import StopCause

# Lines are matched in lower case, and the first cause wins.
_CAUSES: dict[StopCause, re.Pattern[str]] = {
    # `*** JOB 4411 ON gpu02 CANCELLED AT … DUE TO JOB REQUEUE ***`, or submitit's and Lightning's
    # `Requeued job 4411` and `Requeued SLURM job: 4411`
    "requeued": re.compile(r"due to job requeue|(?<!not )\brequeued (?:slurm )?job:? \d"),
    # Slurm's, PBS's and LSF's words, and submitit's `this job is timed-out`
    "time_limit": re.compile(
        r"due to time limit|job killed: walltime|term_runlimit|this job is timed-out"
        r"|not requeued because: timed-out"
    ),
    "preempted": re.compile(r"due to preemption \*\*\*|this job is preempted"),
    "node_failure": re.compile(r"cancelled at .{0,40}due to node failure"),
    "job_cancelled": re.compile(r"\*\*\* (?:job|step) .{0,100}cancelled at"),
    "ctrl_c": re.compile(
        r"keyboardinterrupt|(?:received|caught|got) (?:a |signal:? )?(?:signals\.)?sigint"
        r"|sigint received|received (?:signal:? )?2\b ?(?:$|death|[,.(])"
        r"|signalexception: .{0,40}signal: 2$"
    ),
    "signal": re.compile(
        r"signalexception: |(?:received|caught|got) (?:a |signal:? )?(?:sigterm|sigusr\d)"
        r"|sigterm received|received (?:signal:? )?15\b ?(?:$|death|[,.(])|received signals\.sig"
        r"|(?:starting|immediate) jit checkpoint|jit checkpoint (?:saved|requested)"
        r"|exiting program after receiving sigterm"
    ),
}
_ORDER = list(_CAUSES)
_ANY_CAUSE = re.compile("|".join(pattern.pattern for pattern in _CAUSES.values()))
# Errors that a process gets because another one has gone: a rank, a loader worker or a pipe's end.
_SIDE_EFFECT = re.compile(
    r"eoferror|brokenpipe|connection(?:reset|refused|aborted)|connection (?:closed|reset) by"
    r"|dataloader worker|distnetworkerror|gloo[/:]|broken(?:process|thread)pool|cancellederror"
    r"|closed file|interruptederror|filenotfounderror: \[errno 2\] no such file or directory$"
    r"|^traceback \(most"
)


def stop_cause(lower: str) -> StopCause | None:
    """Return who or what stopped the run according to this lower-case line, or None."""
    # torchrun's report of a failed rank has `traceback : Signal 15 (SIGTERM) received by PID 7`.
    if not _ANY_CAUSE.search(lower) or "traceback :" in lower:
        return None
    return next(cause for cause, pattern in _CAUSES.items() if pattern.search(lower))


def explains(cause: StopCause, other: StopCause) -> bool:
    """Whether `cause` says more than `other`, as a time limit does of the signal that follows."""
    return _ORDER.index(cause) < _ORDER.index(other)


def is_side_effect(kind: str, text: str) -> bool:
    """Whether an error is of a kind that the end of another of the run's processes causes."""
    return kind == "nccl" or (kind == "traceback" and bool(_SIDE_EFFECT.search(text.lower())))
