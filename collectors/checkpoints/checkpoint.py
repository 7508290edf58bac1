"""Defines the result of a scan for one checkpoint."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from collectors.checkpoints.disk import Stamp


@dataclass(frozen=True)
class Checkpoint:
    """One saved checkpoint, which may still be being written."""

    path: Path  # the checkpoint's folder, or the main one of its files
    step: int | None
    size_bytes: int
    written: float  # when its newest file last changed, by the file system's clock
    complete: bool
    ranks: frozenset[int] = frozenset()  # the ranks that wrote a file of their own, if any did
    total_steps: int | None = None
    epoch: int | None = None
    # The loss is left out of comparisons, because NaN is not equal to itself.
    loss: float | None = field(default=None, compare=False)
    abandoned: bool = False  # it is incomplete, and nothing seems to be writing it any more
    layout: str = "file"  # the framework, such as `huggingface`, or else `file` or `folder`
    stopped_early: bool = False  # the trainer saved it while stopping before its last step
    settling: bool = False  # it will count as complete after a few seconds without a change
    weights_only: bool = False  # it is known to lack the optimizer's state
    files: Mapping[Path, Stamp] = field(default_factory=dict, compare=False, repr=False)
    series: tuple[Path, str] = field(default=(Path(), ""), compare=False)  # as in `Save.series`
    out_of_patience: bool = False  # early stopping ended the training with this save
