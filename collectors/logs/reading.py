"""Defines the result of reading a log, which has the same shape for every trainer."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

FaultKind = Literal[
    "cuda_oom", "nccl", "cuda_error", "host_oom", "time_limit", "disk_full", "traceback"
]
StopCause = Literal[
    "requeued", "time_limit", "preempted", "node_failure", "job_cancelled", "ctrl_c", "signal"
]
Trainer = Literal["huggingface", "lightning"]

MAX_EPOCH_TIMES = 2000
MAX_METRICS = 8


@dataclass(frozen=True)
class Fault:
    """An error that a log reported."""

    kind: FaultKind
    text: str  # one line of at most 300 characters, with secrets masked
    # Its traceback shows that nothing caught it. Only `python -m` leaves such a mark.
    uncaught: bool = field(default=False, compare=False)


@dataclass(frozen=True)
class Stop:
    """A log's report that its run was told to stop."""

    cause: StopCause
    text: str  # as in `Fault`

    @property
    def by_scheduler(self) -> bool:
        return self.cause not in ("ctrl_c", "signal")


@dataclass(frozen=True)
class Recovery:
    """An error or interruption that was cleared because progress followed it in the log.

    It is kept because that progress may have been old lines, flushed as the run exited.
    """

    number: int  # counts up, so that two recoveries from the same error differ
    error: Fault | None
    interrupted: bool


@dataclass(frozen=True)
class Reading:
    """The latest state of a training according to its log. None means unknown."""

    step: int | None = None
    total_steps: int | None = None
    within_epoch: bool = False  # the step and its total count this epoch only
    epoch: float | None = None
    total_epochs: int | None = None
    loss: float | None = None  # the training loss; may be NaN or infinite
    bad_losses: int = 0  # how many of the latest losses in a row were NaN or infinite
    epoch_times: tuple[tuple[float, float], ...] = ()  # the latest (epoch, seconds) pairs
    error: Fault | None = None  # the first real error since the last progress
    interrupted: bool = False  # the run was signalled to stop since the last progress
    # The latest recovery. It is dropped once more progress has followed than an output buffer could
    # have held.
    recovery: Recovery | None = None
    finished: bool = False  # training reached its end
    more_to_come: bool = False  # another fold or stage follows, so a last step is not the end
    metrics: Mapping[str, float] = field(default_factory=dict)  # evaluation and final results
    side_work: int = 0  # rises when an evaluation, or any other counter but training's, advances
    trainer: Trainer | None = None
    loss_printed_as_zero: bool = False  # `loss` is NaN, although the log gives it as 0
    # The latest request to stop. Progress does not clear it, as a run may train on for a while.
    stop: Stop | None = None
    # The latest lines that could explain an exit, oldest first. Their secrets are not masked.
    messages: tuple[str, ...] = field(default=(), repr=False)

    @property
    def shows_progress(self) -> bool:
        return self.step is not None or self.epoch is not None


def latest_metrics(known: Mapping[str, float], new: Mapping[str, float]) -> dict[str, float]:
    """Merge `new` into `known`, and keep the latest `MAX_METRICS`.

    If `new` alone has too many, its first entries are kept, since reports put the main ones first.
    """
    fresh = list(new.items())[:MAX_METRICS]
    older = [pair for pair in known.items() if pair[0] not in new]
    return dict([*older, *fresh][-MAX_METRICS:])
