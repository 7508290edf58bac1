"""`slow`: the run has fallen well below its own established speed."""

from collections.abc import Iterator
from statistics import median
from typing import Annotated, ClassVar

from pydantic import Field

from bot.clock import time_of_day
from bot.rules.base import CLEAR, UNKNOWN, EvalContext, Finding, RunRule, Verdict
from bot.state.run import Run
from bot.state.speed import Block, Speed
from bot.text import phrases
from collectors.common.settings import PositiveDuration
from collectors.common.units import format_duration

_BLOCKS_PER_WINDOW = 7  # speed is measured in blocks of time, and this many cover `after`
_MIN_BLOCKS = 3
# A usual speed that was measured for only minutes may be too high, so the limit is lowered by this.
_UNTRUSTED_SPEED_FACTOR = 0.9
# A GPU below this share of its usual utilisation is probably waiting for data.
_STARVED_SHARE = 0.7


class Slow(RunRule):
    """Fires when a run has been under `below` times its usual speed for `after`."""

    after: PositiveDuration = 420
    below: Annotated[float, Field(gt=0, lt=1)] = 0.75

    inhibited_by: ClassVar[tuple[str, ...]] = ("stall", "failed")
    storm_title: ClassVar[str] = "{} runs are slow"
    has_chart: ClassVar[bool] = True
    save_before_cancel: ClassVar[bool] = True
    asks_feedback: ClassVar[bool] = True

    @property
    def block_s(self) -> float:
        """The length of the blocks in which `bot.state` measures speed for this rule."""
        return self.after / _BLOCKS_PER_WINDOW

    def judge(self, run: Run, at: EvalContext) -> Finding:
        if run.model_server:
            return CLEAR
        speed, unit = _measure(run)
        if speed.usual is None:
            return UNKNOWN
        nearly_usual = self._nearly(speed.usual)
        if window := self._slow_window(speed, nearly_usual):
            # A single pause makes one slow block, however long it is. Leave the slowest block out.
            rest = sorted(window, key=lambda block: block.rate)[1:]
            rate = sum(each.units for each in rest) / sum(each.seconds for each in rest)
            limit = self.below * speed.usual * (1 if speed.trusted else _UNTRUSTED_SPEED_FACTOR)
            if rate < min(limit, speed.usual_low):
                return _slow(run, rate, speed.usual, unit, sum(b.seconds for b in window), at)
        if not at.firing:
            return CLEAR
        latest = [block.rate for block in speed.blocks[-_MIN_BLOCKS:]]
        if min(latest) >= self.below * speed.usual and median(latest) >= nearly_usual:
            return Finding(Verdict.CLEAR, f"It is back to {phrases.speed(median(latest), unit)}.")
        return UNKNOWN

    def shows_signs(self, run: Run) -> bool:
        speed, _ = _measure(run)
        if speed.usual is None or run.model_server:
            return False
        for block in reversed(speed.blocks):
            if block.rate >= self._nearly(speed.usual):
                return False
            if block.rate < self.below * speed.usual:
                return True
        return False

    def accept_as_normal(self, run: Run) -> str:
        run.training.steps.reset()
        run.training.epochs.reset()
        return "Its present speed is now its usual one."

    def _nearly(self, usual: float) -> float:
        """The speed of a recovery: halfway back, so that noise around the limit does not flap."""
        return usual * (1 + self.below) / 2

    def _slow_window(self, speed: Speed, nearly_usual: float) -> list[Block] | None:
        """The fewest latest blocks that cover `after`, if none of them was near the usual speed."""
        window: list[Block] = []
        for block in reversed(speed.blocks):
            if block.rate >= nearly_usual:
                return None
            window.append(block)
            lengths = [each.seconds for each in window]
            # The longest block may hold a pause, so it counts as one of typical length.
            covered_s = sum(lengths) - max(lengths) + median(lengths)
            if len(window) >= _MIN_BLOCKS and covered_s >= self.after:
                return window
        return None


def _measure(run: Run) -> tuple[Speed, str]:
    """The speed by which the run is judged, and its unit."""
    # Steps are preferred: they come more often, and an epoch's time may include evaluation.
    if run.training.steps.usual is not None:
        return run.training.steps, "step"
    return run.training.epochs, "epoch"


def _slow(run: Run, rate: float, usual: float, unit: str, for_s: float, at: EvalContext) -> Finding:
    evidence = [
        f"{phrases.speed(rate, unit)} against its usual {phrases.speed(usual, unit)}: "
        f"{rate / usual:.0%} of its speed for {format_duration(for_s)}, "
        f"since {time_of_day(at.now - for_s)}."
    ]
    if cause := next(_causes(run, at), None):
        evidence.append(f"Likely cause: {cause}.")
    headline = f"{phrases.whose(run)} is slow on {phrases.hosts(run)}"
    return Finding(Verdict.BREACHED, headline, tuple(evidence))


def _causes(run: Run, at: EvalContext) -> Iterator[str]:
    """Possible causes of the slowdown, the likeliest first."""
    held = [
        (node, gpu, own)
        for node in map(at.cluster.nodes.__getitem__, run.nodes)
        for gpu in node.gpus
        for own in gpu.workers
        if own.run == run.id
    ]
    for node, gpu, own in held:
        for other in gpu.workers:
            if other.run and other.run != run.id and other.slice == own.slice:
                other_run = at.cluster.runs[other.run]
                whose = f"{phrases.owner(other_run)}'s {other_run.title}"
                yield f"a clash with {whose} on {node.name} GPU {gpu.index}"
    for node, gpu, _ in held:
        if gpu.throttling:
            yield f"{gpu.throttling} on {node.name} GPU {gpu.index}"
    for use in run.gpus.values():
        if use.recent_util is not None and use.recent_util < _STARVED_SHARE * use.usual_util:
            yield (
                f"starved GPUs, at {use.recent_util:.0f}% load against {use.usual_util:.0f}% "
                "before. Look at the data loader and the storage"
            )
