"""What a log says, whichever trainer wrote it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

FaultKind = Literal[
    "cuda_oom", "nccl", "cuda_error", "host_oom", "time_limit", "disk_full", "traceback"
]
Trainer = Literal["huggingface", "lightning"]

MOST_EPOCH_TIMES = 2000
MOST_METRICS = 8


@dataclass(frozen=True)
class Fault:
    kind: FaultKind
    text: str  # one masked line of at most 300 characters


@dataclass(frozen=True)
class Recovery:
    """What progress has cleared. It may have been old lines, flushed as the run exited."""

    number: int  # tells it from an earlier one with the same error
    error: Fault | None
    interrupted: bool


@dataclass(frozen=True)
class Reading:
    """The latest that a log says. None is unknown."""

    step: int | None = None
    total_steps: int | None = None
    within_epoch: bool = False  # the step and its total count this epoch only
    epoch: float | None = None
    total_epochs: int | None = None
    loss: float | None = None  # the training loss; may be NaN or infinite
    bad_losses: int = 0  # the latest losses in a row that were
    epoch_times: tuple[tuple[float, float], ...] = ()  # the latest (epoch, seconds) pairs
    error: Fault | None = None  # the first real error since the last progress
    interrupted: bool = False  # told to stop since the last progress
    recovery: Recovery | None = None  # the latest, unless more followed than a buffer holds
    finished: bool = False  # training reached its end
    more_to_come: bool = False  # another fold or stage follows, so a last step is not the end
    metrics: Mapping[str, float] = field(default_factory=dict)
    side_work: int = 0  # rises when an evaluation, or any other counter but training's, advances
    trainer: Trainer | None = None

    @property
    def shows_progress(self) -> bool:
        return self.step is not None or self.epoch is not None


def latest_metrics(known: Mapping[str, float], new: Mapping[str, float]) -> dict[str, float]:
    """Of a long report the first few are kept, since the main figures come first."""
    fresh = list(new.items())[:MOST_METRICS]
    older = [pair for pair in known.items() if pair[0] not in new]
    return dict([*older, *fresh][-MOST_METRICS:])
