"""A run's speed, in blocks long enough to even out polling and logging."""

from dataclasses import dataclass, field
from statistics import median, quantiles

_KEPT_BLOCKS = 15
_BLOCKS_TO_ESTABLISH = 4
_BLOCKS_TO_TRUST = 30
_SETTLED_BLOCKS = 60
_LONGEST_DIP_BLOCKS = 7
_NEAR_USUAL = 0.875


@dataclass(slots=True)
class Block:
    units: float = 0.0  # steps or epochs
    seconds: float = 0.0

    @property
    def rate(self) -> float:
        return self.units / self.seconds


@dataclass(slots=True)
class Speed:
    """Rates are units a second."""

    blocks: list[Block] = field(default_factory=list)
    filling: Block = field(default_factory=Block)
    warm: bool = False
    warm_up: Block | None = None
    settled: list[float] = field(default_factory=list)  # rates that count as this run's normal
    dip: list[float] = field(default_factory=list)  # low ones; they count if it recovers
    best: float = 0.0  # it only rises, so a creeping slowdown cannot drag it along
    usual: float | None = None
    usual_low: float = 0.0  # an uneven run falls this far by itself

    @property
    def trusted(self) -> bool:
        return len(self.settled) >= _BLOCKS_TO_TRUST

    @property
    def recent(self) -> float | None:
        """For showing, and for estimates."""
        if self.blocks:
            return median(each.rate for each in self.blocks[-3:])
        latest = self.filling if self.filling.seconds else self.warm_up
        return latest.rate if latest else None

    def add(self, units: float, seconds: float, block_s: float) -> None:
        self.filling.units += units
        self.filling.seconds += seconds
        if self.filling.seconds < block_s:
            return
        block, self.filling = self.filling, Block()
        if self.warm:
            self.blocks = [*self.blocks[1 - _KEPT_BLOCKS :], block]
            self._learn(block.rate)
        else:  # compiling, filling caches, or skipping ahead after a resume
            self.warm, self.warm_up = True, block

    def start_afresh(self) -> None:
        """Take its latest speed as its usual one."""
        latest = [block.rate for block in self.blocks[-3:]]
        self.settled, self.dip, self.best, self.usual = [], [], 0.0, None
        self.blocks = self.blocks[-3:]
        for rate in latest:
            self._learn(rate)

    def _learn(self, rate: float) -> None:
        self.dip.append(rate)
        if self.usual and rate < _NEAR_USUAL * self.usual:
            del self.dip[_LONGEST_DIP_BLOCKS:]
            return
        self.settled, self.dip = [*self.settled, *self.dip][-_SETTLED_BLOCKS:], []
        if len(self.settled) < _BLOCKS_TO_ESTABLISH:
            return
        low, middle, high = quantiles(self.settled, n=4, method="inclusive")
        self.best = max(self.best, middle) if self.trusted else 0.0
        self.usual = max(self.best, middle)
        self.usual_low = self.usual * (low / middle) * (low / high) if high else 0.0
