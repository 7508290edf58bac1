"""A run's speed, in blocks long enough to even out polling and logging."""

from dataclasses import dataclass, field
from statistics import median, quantiles

_KEPT_BLOCKS = 15
_BLOCKS_TO_ESTABLISH = 4
_BLOCKS_TO_TRUST = 30
_SETTLED_BLOCKS = 60
_LONGEST_DIP_BLOCKS = 7
_NEAR_USUAL = 0.875
_ON_GPUS_SHARE = 0.25
_TIMES_FASTER_SKIPPING = 2


@dataclass(slots=True)
class Block:
    units: float = 0.0  # steps or epochs
    seconds: float = 0.0
    worked_s: float = 0.0  # of them, those in which its GPUs were seen to work

    @property
    def on_gpus(self) -> bool:
        return self.worked_s >= _ON_GPUS_SHARE * self.seconds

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
    off_gpus: bool = False  # no block so far has had its GPUs working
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

    def add(self, units: float, seconds: float, block_s: float, worked_s: float = 0.0) -> None:
        self.filling.units += units
        self.filling.seconds += seconds
        self.filling.worked_s += worked_s
        if self.filling.seconds < block_s:
            return
        block, self.filling = self.filling, Block()
        if not self.warm or self._ends_skipping(block):  # compiling, or filling caches
            self._forget()
            self.warm, self.warm_up, self.off_gpus = True, block, not block.on_gpus
        elif not self._is_skipping(block):
            self.off_gpus &= not block.on_gpus
            self.blocks = [*self.blocks[1 - _KEPT_BLOCKS :], block]
            self._learn(block.rate)

    def start_afresh(self) -> None:
        """Take its latest speed as its usual one."""
        latest = self.blocks[-3:]
        self._forget()
        self.blocks = latest
        for block in latest:
            self._learn(block.rate)

    def _forget(self) -> None:
        self.blocks, self.settled, self.dip, self.best, self.usual = [], [], [], 0.0, None

    def _ends_skipping(self, block: Block) -> bool:
        """A resume skips batches with idle GPUs, which shows once they work and it slows down."""
        earlier = [each.rate for each in self.blocks]
        return self.off_gpus and block.on_gpus and block.rate < max(earlier, default=0)

    def _is_skipping(self, block: Block) -> bool:
        """It has been seen to need its GPUs, and now goes far faster without them."""
        trained = [each.rate for each in self.blocks if each.on_gpus]
        fastest = max(*trained, self.usual or 0) if trained else block.rate
        return not block.on_gpus and block.rate > _TIMES_FASTER_SKIPPING * fastest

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
