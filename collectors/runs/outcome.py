"""How a run ended, by what it left behind. Only its parent learns its exit status."""

from collections.abc import Sequence

from collectors.checkpoints.scan import Checkpoint
from collectors.events import Outcome, RunError
from collectors.logs.reading import Reading


def outcome_of(
    reading: Reading,
    error: RunError | None,
    checkpoints: Sequence[Checkpoint],
    *,
    has_final_metrics: bool,
) -> Outcome:
    """`checkpoints` are those that this run wrote, oldest first."""
    last = next((each for each in reversed(checkpoints) if each.step is not None), None)
    # After a save on a signal, the rest of the script runs and writes its metrics all the same.
    stopped_early = reading.interrupted or bool(last and last.stopped_early)
    if error and not has_final_metrics and not (stopped_early and error.kind == "traceback"):
        return "failed"
    if stopped_early and not reading.finished:
        return "cancelled"
    saved_last_step = last and last.complete and last.step == last.total_steps
    done = has_final_metrics or reading.finished or took_last_step(reading) or saved_last_step
    return "finished" if done else "unknown"


def took_last_step(reading: Reading) -> bool:
    return bool(reading.step and reading.step == reading.total_steps and not reading.within_epoch)
