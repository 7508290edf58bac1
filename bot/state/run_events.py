"""Applies the events that a part reports to its run."""

from itertools import islice
from typing import cast

from bot.state.endings import note_part_ended
from bot.state.run import Failure, Part, Rank, Run
from collectors.common.units import MINUTE
from collectors.events import (
    AboutRun,
    ActivityEvent,
    PartEvent,
    RunError,
)

_CPU_SMOOTHING_SAMPLES = 6
_KEPT_METRICS = 12
_SOME_CORES = 0.05  # a blocked process uses less, even with its background threads
# Logs and metrics grow by less than this in a sample, and go on growing while a run hangs.
_SAVING_BYTES = 2**20


def fold(run: Run, part: Part, event: AboutRun, block_s: float) -> None:
    """Update the run from one event. A historic event dates from before the run was watched."""
    advances, advanced_s = run.rhythm.advances, run.rhythm.advanced_s
    # Dispatch on the type tag, because `isinstance` is slow on a pydantic model.
    event = cast(PartEvent, event)
    if event.type == "activity":
        _note_activity(run, part, event)
    elif event.type == "progress" and _claim_reporter(run, part):
        run.training.note_progress(event, run.rhythm, block_s)
    elif event.type == "error" and not event.historic:
        _note_error(run, event.error)
    elif event.type == "disk":
        run.free_bytes = event.free_bytes
    elif event.type == "run_ended":
        note_part_ended(run, part, event)
        run.metrics = dict(islice(event.metrics.items(), _KEPT_METRICS)) or run.metrics
    elif event.type == "output" and not event.historic:
        run.rhythm.note_output(working=event.working)
    elif event.type == "checkpoint":
        run.training.note_checkpoint(event, run.rhythm, block_s)
    elif event.type == "epoch" and _claim_reporter(run, part):
        run.training.note_epoch(event, run.rhythm, block_s)
    if run.rhythm.advances != advances:
        run.idle_s = 0.0  # a tiny model can make progress at 0% utilisation
        # Every node of a wide run may report its share of one save, each as progress.
        if not run.is_wide or run.rhythm.advanced_s != advanced_s:
            for use in run.gpus.values():
                use.note_progress()


def _claim_reporter(run: Run, part: Part) -> bool:
    """Return whether this part's progress counts for the run, making it the reporter if needed.

    Parts see the same steps at different moments, so only one part is used. Another part takes
    over when the run has been silent for too long.
    """
    name = f"{part.node}/{part.id}"
    fell_silent = run.rhythm.silence_s > max(MINUTE, 3 * run.rhythm.usual_gap_s)
    if run.reporter is None or fell_silent or not run.training.logs_progress:
        run.reporter = name
    return run.reporter == name


def _note_error(run: Run, error: RunError) -> None:
    """Record an error, unless an earlier error stands. Later errors follow from the first."""
    if run.error is None:
        run.last_error = Failure(error.kind, error.text, run.rhythm.watched_s, run.rhythm.advances)


def _note_activity(run: Run, part: Part, event: ActivityEvent) -> None:
    before = {rank.pid: rank for rank in part.ranks}
    ranks, uses_cpu = [], (event.helper_cores or 0) >= _SOME_CORES
    for sample in event.ranks:
        rank, cores = before.pop(sample.pid, None) or Rank(sample.pid), sample.cpu_cores
        rank.number, rank.cpu_cores = sample.rank, _smoothed(rank.cpu_cores, cores)
        ranks.append(rank)
        uses_cpu = uses_cpu or (cores or 0) >= _SOME_CORES
    part.suspended, part.ranks, part.waiting_in = event.suspended, ranks, event.waiting_in
    part.helper_cores = _smoothed(part.helper_cores, event.helper_cores)
    run.summary.note_parts(part.node)
    if uses_cpu:
        run.rhythm.cpu_used_s = run.rhythm.watched_s
    if (event.written_bytes or 0) >= _SAVING_BYTES:
        run.rhythm.note_life()


def _smoothed(before: float | None, cores: float | None) -> float | None:
    if before is None or cores is None:
        return cores
    return before + (cores - before) / _CPU_SMOOTHING_SAMPLES
