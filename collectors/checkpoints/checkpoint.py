"""What is known of one save."""

from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Checkpoint:
    path: Path  # a folder, or the main one of the files that make a save
    step: int | None
    size_bytes: int
    written: float  # when its newest file last changed, by the file system's clock
    complete: bool
    ranks: frozenset[int] = frozenset()  # those that left a file of their own, if any do
    total_steps: int | None = None
    epoch: int | None = None
    loss: float | None = field(default=None, compare=False)  # NaN is not equal to itself
    abandoned: bool = False
    layout: str = "file"
    stopped_early: bool = False
    settling: bool = False  # nothing is wrong with it: a few quiet seconds will make it complete
    weights_only: bool = False  # known to lack the optimizer's state
