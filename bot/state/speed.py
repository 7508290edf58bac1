"""A run's speed, in blocks long enough to even out polling and logging."""

from dataclasses import dataclass, field
from statistics import median

_KEPT_BLOCKS = 15
_BLOCKS_TO_ESTABLISH = 4


@dataclass
class Block:
    units: float = 0.0  # steps or epochs
    seconds: float = 0.0

    @property
    def rate(self) -> float:
        return self.units / self.seconds


@dataclass
class Speed:
    blocks: list[Block] = field(default_factory=list)
    filling: Block = field(default_factory=Block)
    warm: bool = False
    warm_up: Block | None = None
    usual: float | None = None  # a second. It only rises, so a creeping slowdown cannot drag it

    def add(self, units: float, seconds: float, block_s: float) -> None:
        self.filling.units += units
        self.filling.seconds += seconds
        if self.filling.seconds < block_s:
            return
        block, self.filling = self.filling, Block()
        if self.warm:
            self.blocks = [*self.blocks[1 - _KEPT_BLOCKS :], block]
        else:  # compiling, filling caches, or skipping ahead after a resume
            self.warm, self.warm_up = True, block
        if len(self.blocks) >= _BLOCKS_TO_ESTABLISH:
            self.usual = max(self.usual or 0, median(each.rate for each in self.blocks))

    @property
    def recent(self) -> float | None:
        """Units a second, for showing and for estimates."""
        if self.blocks:
            return median(each.rate for each in self.blocks[-3:])
        latest = self.filling if self.filling.seconds else self.warm_up
        return latest.rate if latest else None
