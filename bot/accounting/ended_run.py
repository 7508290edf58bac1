"""The record that is kept of a run after it has ended."""

from dataclasses import dataclass, field

from bot.state.gpu_time import Mix
from bot.state.run import Run, with_label, with_variant
from bot.text.cards import shorten
from bot.text.endings import how_it_ended

_MAX_NAME_CHARACTERS = 200
_MAX_TEXT_CHARACTERS = 1000
_MAX_PIDS = 32
_MAX_PATHS = 4
_VAGUE_ERRORS = ("signal", "exit_status", "traceback")  # a signal's name says more than these


@dataclass(frozen=True)
class SavedAt:
    """A complete checkpoint."""

    path: str
    step: int | None
    time: float


@dataclass(frozen=True)
class EndedRun:
    """One ended run. Anyone may read it, so it holds only what `/gpus RUN` shows of a live run."""

    id: str
    part: str  # the lowest id of its parts, by which it is recognised if it turns out to be alive
    label: str
    name: str
    started: float
    ended_at: float
    ending: str  # as `Run.ending`
    nodes: list[str]
    how: str  # completes "The run …"
    user: str | None = None
    job: str | None = None
    command: str = ""
    pids: list[int] = field(default_factory=list)
    gpus: dict[str, list[int]] = field(default_factory=dict)  # the indexes, by node
    gpu_s: Mix = field(default_factory=dict)
    step: int | None = None
    total_steps: int | None = None
    epoch: float | None = None
    loss: float | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    cause: str | None = None  # one word: what stopped it, a kind of error, or a signal
    error: str | None = None
    exit_code: int | None = None
    signal: str | None = None
    before_gpus: bool = False  # it was a job, none of whose processes ever used a GPU
    was_hung: bool = False  # when it ended
    checkpoint: SavedAt | None = None
    alerts: dict[str, int] = field(default_factory=dict)  # how often each rule fired
    restarts: int = 0  # by gpuward, before this run
    job_restarts: int | None = None  # by its scheduler, before this run
    logs: list[str] = field(default_factory=list)
    output_dirs: list[str] = field(default_factory=list)
    variant: str = ""  # as `Run.variant`

    @property
    def display_name(self) -> str:
        return with_variant(self.name, self.variant)

    @property
    def title(self) -> str:
        return with_label(self.display_name, self.label)

    @property
    def outcome(self) -> str:
        """The ending, with "killed" counted as "failed"."""
        return "failed" if self.ending == "killed" else self.ending

    def is_same_run(self, part: str, started: float) -> bool:
        """Whether a run with this lowest part and start is this one, seen again after its end."""
        # A run on several nodes takes its start from whichever node reports first. A start that
        # is nearer to this run's end than to its start is that of a job's next attempt.
        overlaps = len(self.nodes) > 1 and abs(started - self.started) < self.ended_at - started
        return part == self.part and (abs(started - self.started) <= 1 or overlaps)


def lowest_part(run: Run) -> str:
    return min(part.id for part in run.parts)


def record_of(run: Run, *, was_hung: bool = False) -> EndedRun:
    """Return the record of a run that has ended."""
    training, save = run.training, run.training.last_save
    gpus = {node: set(indexes) for node, indexes in run.tally.gpus.items()}
    for use in run.gpus.values():
        gpus.setdefault(use.node, set()).add(use.index)
    logs = dict.fromkeys(log for part in run.parts for log in part.logs)
    folders = dict.fromkeys(folder for part in run.parts for folder in part.output_dirs)
    return EndedRun(
        id=run.id,
        part=lowest_part(run),
        label=run.label,
        name=shorten(run.name, _MAX_NAME_CHARACTERS),
        started=run.started,
        ended_at=run.started if run.ended_at is None else run.ended_at,
        ending=run.ending or "unknown",
        nodes=run.hosts,
        how="was stopped for a restart" if run.stopped_by == "restart" else how_it_ended(run),
        user=run.user,
        job=run.job,
        command=shorten(run.command, _MAX_TEXT_CHARACTERS),
        pids=[pid for part in run.parts for pid in part.pids][:_MAX_PIDS],
        gpus={node: sorted(indexes) for node, indexes in gpus.items()},
        gpu_s={use: round(seconds, 1) for use, seconds in run.tally.gpu_s.items()},
        step=training.step,
        total_steps=training.total_steps,
        epoch=training.epoch,
        loss=training.loss,
        metrics=dict(run.metrics),
        cause=_cause(run) or ("hung" if was_hung else None),
        error=shorten(run.error.text, _MAX_TEXT_CHARACTERS) if run.error else None,
        exit_code=run.exit_code,
        signal=run.signal,
        before_gpus=run.before_gpus,
        was_hung=was_hung,
        checkpoint=SavedAt(save.path, save.step, save.at) if save else None,
        alerts=dict(run.tally.alerts),
        restarts=run.restarts,
        job_restarts=run.job_restarts,
        logs=list(logs)[:_MAX_PATHS],
        output_dirs=list(folders)[:_MAX_PATHS],
        variant=run.variant,
    )


def _cause(run: Run) -> str | None:
    if run.outcome == "finished":
        return None
    if run.stopped_by and (run.outcome != "failed" or run.stopped_by == "restart"):
        return run.stopped_by
    kind = shorten(run.error.kind, _MAX_NAME_CHARACTERS) if run.error else None
    if run.signal and (kind is None or kind in _VAGUE_ERRORS):
        return run.signal
    return kind or ("exit_status" if run.exit_code else None)
