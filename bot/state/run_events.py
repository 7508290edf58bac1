"""Folding what a part reports into its run."""

from itertools import islice

from bot.state.run import Failure, Part, Rank, Run
from collectors.events import (
    AboutRun,
    ActivityEvent,
    CheckpointEvent,
    DiskEvent,
    EpochEvent,
    ErrorEvent,
    OutputEvent,
    ProgressEvent,
    RunEndedEvent,
    RunError,
)
from collectors.units import MINUTE

_CPU_MEMORY = 6
_KEPT_METRICS = 12


def fold(run: Run, part: Part, event: AboutRun, block_s: float) -> None:
    advances = run.rhythm.advances
    match event:
        case ActivityEvent():
            _note_activity(part, event)
        case ProgressEvent() if _reports_for(run, part):
            run.training.note_progress(event, run.rhythm, block_s)
        case ErrorEvent() if not event.historic:
            _note_error(run, event.error)
        case DiskEvent():
            run.free_bytes = event.free_bytes
        case RunEndedEvent():
            _note_error(run, event.error)
            run.metrics = dict(islice(event.metrics.items(), _KEPT_METRICS)) or run.metrics
        case OutputEvent() if not event.historic:
            run.rhythm.note_output(working=event.working)
        case CheckpointEvent():
            run.training.note_checkpoint(event, run.rhythm, block_s)
        case EpochEvent() if _reports_for(run, part):
            run.training.note_epoch(event, run.rhythm, block_s)
    if run.rhythm.advances != advances:
        run.idle_s = 0.0  # a tiny model can train at 0%


def _reports_for(run: Run, part: Part) -> bool:
    """Parts see the same steps at different moments, so one of them speaks for the run."""
    name = f"{part.node}/{part.id}"
    fell_silent = run.rhythm.silence_s > max(MINUTE, 3 * run.rhythm.usual_gap_s)
    if run.reporter is None or fell_silent or not run.training.logs_progress:
        run.reporter = name
    return run.reporter == name


def _note_error(run: Run, error: RunError | None) -> None:
    """Only the first counts: the others follow from it."""
    if error and run.error is None:
        run.last_error = Failure(error.kind, error.text, run.rhythm.watched_s, run.rhythm.advances)


def _note_activity(part: Part, event: ActivityEvent) -> None:
    before = {rank.pid: rank for rank in part.ranks}
    part.suspended, part.ranks = event.suspended, []
    for seen in event.ranks:
        rank, cores = before.pop(seen.pid, None) or Rank(seen.pid), seen.cpu_cores
        if cores is not None and rank.cpu_cores is not None:
            cores = rank.cpu_cores + (cores - rank.cpu_cores) / _CPU_MEMORY
        rank.number, rank.cpu_cores = seen.rank, cores
        part.ranks.append(rank)
