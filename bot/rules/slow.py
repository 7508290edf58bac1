"""`slow`: the run has fallen well below its own established speed."""

from collections.abc import Iterator
from statistics import median
from typing import Annotated, ClassVar

from pydantic import Field

from bot.clock import time_of_day
from bot.rules.base import CLEAR, UNKNOWN, Finding, Moment, RunRule, Verdict
from bot.state import phrases
from bot.state.run import Run
from bot.state.speed import Block, Speed
from collectors.settings import PositiveDuration
from collectors.units import format_duration

_BLOCKS_PER_WINDOW = 7
_LEAST_BLOCKS = 3
_EARLY_DOUBT = 0.9  # a speed seen for only minutes may have been a good spell
_STARVED_SHARE = 0.7


class Slow(RunRule):
    after: PositiveDuration = 420
    below: Annotated[float, Field(gt=0, lt=1)] = 0.75

    inhibited_by: ClassVar[tuple[str, ...]] = ("stall", "failed")

    @property
    def block_s(self) -> float:
        """How finely the state should measure speed for this rule."""
        return self.after / _BLOCKS_PER_WINDOW

    def judge(self, run: Run, at: Moment) -> Finding:
        if run.model_server:
            return CLEAR
        # Steps are finer, and an epoch's time may include its evaluation.
        by_steps = run.training.steps.usual is not None
        speed, unit = (run.training.steps, "step") if by_steps else (run.training.epochs, "epoch")
        if speed.usual is None:
            return UNKNOWN
        # Halfway back to normal, so that noise around the limit does not flap.
        nearly_usual = speed.usual * (1 + self.below) / 2
        if window := self._slow_window(speed, nearly_usual):
            # One pause makes one slow block, however long it was.
            rest = sorted(window, key=lambda block: block.rate)[1:]
            rate = sum(each.units for each in rest) / sum(each.seconds for each in rest)
            limit = self.below * speed.usual * (1 if speed.trusted else _EARLY_DOUBT)
            if rate < min(limit, speed.usual_low):
                return _slow(run, rate, speed.usual, unit, sum(b.seconds for b in window), at)
        if not at.firing:
            return CLEAR
        latest = [block.rate for block in speed.blocks[-_LEAST_BLOCKS:]]
        if min(latest) >= self.below * speed.usual and median(latest) >= nearly_usual:
            return Finding(Verdict.CLEAR, f"It is back to {phrases.speed(median(latest), unit)}.")
        return UNKNOWN

    def _slow_window(self, speed: Speed, nearly_usual: float) -> list[Block] | None:
        """The fewest latest blocks that cover `after`, if none of them was near the usual speed."""
        window: list[Block] = []
        for block in reversed(speed.blocks):
            if block.rate >= nearly_usual:
                return None
            window.append(block)
            lengths = [each.seconds for each in window]
            covered_s = sum(lengths) - max(lengths) + median(lengths)
            if len(window) >= _LEAST_BLOCKS and covered_s >= self.after:
                return window
        return None


def _slow(run: Run, rate: float, usual: float, unit: str, for_s: float, at: Moment) -> Finding:
    evidence = (
        f"{phrases.speed(rate, unit)} against its usual {phrases.speed(usual, unit)}: "
        f"{rate / usual:.0%} of its speed for {format_duration(for_s)}, "
        f"since {time_of_day(at.now - for_s)}.",
        *(f"Likely cause: {cause}." for cause in [next(_causes(run, at), None)] if cause),
    )
    headline = f"{phrases.whose(run)} is slow on {phrases.hosts(run)}"
    return Finding(Verdict.BREACHED, headline, evidence)


def _causes(run: Run, at: Moment) -> Iterator[str]:
    """The likeliest first."""
    held = [
        (node, gpu, mine)
        for node in map(at.cluster.nodes.__getitem__, run.nodes)
        for gpu in node.gpus
        for mine in gpu.workers
        if mine.run == run.id
    ]
    for node, gpu, mine in held:
        for other in gpu.workers:
            if other.run and other.run != run.id and other.slice == mine.slice:
                rival = at.cluster.runs[other.run]
                whose = f"{phrases.owner(rival)}'s {rival.title}"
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
