"""Phrases for how a run ended, shared by notices, alerts and commands."""

from bot.state.run import Run
from bot.text import phrases

_CANCELLED = {
    "ctrl_c": "was cancelled with Ctrl-C (SIGINT)",
    "job_cancelled": "was cancelled through its scheduler",
    "restart": "was stopped for a restart",
    "preempted": "was preempted",
    "signal": "was cancelled by a signal",
}


def how_it_ended(run: Run) -> str:
    """Complete "The run …" for an ended run, as in "was killed by SIGSEGV"."""
    match run.ending:
        case "finished" | "failed":
            return f"has {run.ending}"
        case "killed":
            return f"was killed by {run.signal}"
        case "requeued":
            return "was requeued"
        case "cancelled" if run.signal and run.stopped_by is None:
            return f"was cancelled with {run.signal}"
        case "cancelled":
            return _CANCELLED.get(run.stopped_by or "", "was cancelled")
    return "has ended"


def exit_status(run: Run) -> str | None:
    """Describe the kernel's verdict, as in "1", "SIGSEGV" or "143 (SIGTERM)". None if unknown."""
    if run.exit_code is None:
        return run.signal
    return f"{run.exit_code} ({run.signal})" if run.signal else str(run.exit_code)


def broken_save(run: Run) -> tuple[str, ...]:
    """Lines that name a checkpoint which the run left incomplete, and the last good one."""
    broken, good = run.training.unfinished_save, run.training.last_save
    if run.ended_at is None or broken is None or broken.at < run.started:
        return ()
    if good is None:
        fallback = "No complete checkpoint was seen."
    else:
        fallback = f"The last good checkpoint is {phrases.checkpoint(good, run.ended_at)}."
    return f"It left {broken.path} incomplete: do not resume from that.", fallback
