"""Measures a run's speed, in blocks of time long enough to even out polling and logging."""

from dataclasses import dataclass, field
from statistics import median, quantiles

_KEPT_BLOCKS = 15
_BLOCKS_TO_ESTABLISH = 4  # normal blocks needed before there is a usual speed
_BLOCKS_TO_TRUST = 30  # normal blocks needed before the usual speed stops falling
_SETTLED_BLOCKS = 60  # how many normal rates are kept
_MAX_DIP_BLOCKS = 7  # how many of a dip's rates can later count as normal
_NEAR_USUAL = 0.875  # a rate below this share of the usual speed is a dip
_ON_GPUS_SHARE = 0.25  # a block used the GPUs if they worked for this share of it
_TIMES_FASTER_SKIPPING = 2  # this much faster with idle GPUs means that batches are being skipped


@dataclass(slots=True)
class Block:
    """The progress made in one period of measurement."""

    units: float = 0.0  # steps or epochs
    seconds: float = 0.0
    worked_s: float = 0.0  # the part of `seconds` in which the GPUs were seen to work

    @property
    def on_gpus(self) -> bool:
        """Whether the GPUs worked for a significant share of the block."""
        return self.worked_s >= _ON_GPUS_SHARE * self.seconds

    @property
    def rate(self) -> float:
        return self.units / self.seconds


@dataclass(slots=True)
class Speed:
    """A run's recent and usual speed. Rates are in steps or epochs per second."""

    blocks: list[Block] = field(default_factory=list)  # the latest full blocks, oldest first
    filling: Block = field(default_factory=Block)  # the block being measured
    warm: bool = False  # the warm-up is over
    warm_up: Block | None = None  # the first block, which is left out of the usual speed
    off_gpus: bool = False  # no block so far has had its GPUs working
    settled: list[float] = field(default_factory=list)  # rates that count as this run's normal
    dip: list[float] = field(default_factory=list)  # low rates; normal if the run recovers
    best: float = 0.0  # the highest trusted median, so that a gradual slowdown is still noticed
    usual: float | None = None
    usual_low: float = 0.0  # how low this run's rate falls through its ordinary variation

    @property
    def trusted(self) -> bool:
        """Whether enough blocks have been seen to rely on the usual speed."""
        return len(self.settled) >= _BLOCKS_TO_TRUST

    @property
    def recent(self) -> float | None:
        """The current rate, for display and for estimates of the time left."""
        if self.blocks:
            return median(block.rate for block in self.blocks[-3:])
        latest = self.filling if self.filling.seconds else self.warm_up
        return latest.rate if latest else None

    def add(self, units: float, seconds: float, block_s: float, worked_s: float = 0.0) -> None:
        """Add progress to the current block, and learn from the block once it lasts `block_s`."""
        self.filling.units += units
        self.filling.seconds += seconds
        self.filling.worked_s += worked_s
        if self.filling.seconds < block_s:
            return
        block, self.filling = self.filling, Block()
        # The first block of real work includes compiling and filling caches, so is not learnt.
        if not self.warm or self._ends_skipping(block):
            self._forget()
            self.warm, self.warm_up, self.off_gpus = True, block, not block.on_gpus
        elif not self._is_skipping(block):
            self.off_gpus &= not block.on_gpus
            self.blocks = [*self.blocks[1 - _KEPT_BLOCKS :], block]
            self._learn(block.rate)

    def reset(self) -> None:
        """Forget the usual speed, and learn it again starting from the latest blocks."""
        latest = self.blocks[-3:]
        self._forget()
        self.blocks = latest
        for block in latest:
            self._learn(block.rate)

    def _forget(self) -> None:
        self.blocks, self.settled, self.dip, self.best, self.usual = [], [], [], 0.0, None

    def _ends_skipping(self, block: Block) -> bool:
        """Return whether this block shows that all earlier blocks only skipped batches.

        A resumed run skips batches with idle GPUs, then slows down when the GPUs start working.
        """
        earlier = [old.rate for old in self.blocks]
        return self.off_gpus and block.on_gpus and block.rate < max(earlier, default=0)

    def _is_skipping(self, block: Block) -> bool:
        """Return whether a run that needed its GPUs is going far faster without them."""
        if block.on_gpus:
            return False
        trained = [old.rate for old in self.blocks if old.on_gpus]
        fastest = max(*trained, self.usual or 0) if trained else block.rate
        return block.rate > _TIMES_FASTER_SKIPPING * fastest

    def _learn(self, rate: float) -> None:
        """Update the usual speed from a block's rate. Low rates wait in `dip` for a recovery."""
        self.dip.append(rate)
        if self.usual and rate < _NEAR_USUAL * self.usual:
            del self.dip[_MAX_DIP_BLOCKS:]
            return
        self.settled, self.dip = [*self.settled, *self.dip][-_SETTLED_BLOCKS:], []
        if len(self.settled) < _BLOCKS_TO_ESTABLISH:
            return
        low, middle, high = quantiles(self.settled, n=4, method="inclusive")
        self.best = max(self.best, middle) if self.trusted else 0.0
        self.usual = max(self.best, middle)
        self.usual_low = self.usual * (low / middle) * (low / high) if high else 0.0
