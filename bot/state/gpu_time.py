"""GPU time as stretches with a known use, and the accounts that hold it until it is settled.

What a period was spent on is often known only later. A pause turns out to be a hang, and work turns
out to be lost. A run's time therefore stays in its account until a checkpoint or the run's end
*settles* it. Accounts are stored with their node, so a crash cannot count any time twice.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Literal, get_args

Use = Literal[
    "working",
    "starting_and_saving",
    "hung",
    "held_idle",
    "granted_unused",
    "lost",  # work that no checkpoint had saved when its run failed
    "free",
    "out_of_service",  # the GPU is broken, or its node takes no jobs
    "not_observed",
]
USES: tuple[Use, ...] = get_args(Use)
USE_NAMES: dict[Use, str] = {
    "working": "working",
    "starting_and_saving": "starting and saving",
    "hung": "hung",
    "held_idle": "held idle",
    "granted_unused": "granted but unused",
    "lost": "lost to failures",
    "free": "free",
    "out_of_service": "out of service",
    "not_observed": "not observed",
}
Mix = dict[Use, float]  # a number of GPUs, or of GPU-seconds, for each use

_MAX_STRETCHES = 24  # in one account


def add_to(total: Mix, mix: Mix, factor: float = 1.0) -> None:
    """Add `mix`, multiplied by `factor`, to `total`."""
    for use, amount in mix.items():
        total[use] = total.get(use, 0.0) + amount * factor


def split_period(start: float, end: float, span_s: float) -> Iterator[tuple[int, float]]:
    """Split a period at multiples of `span_s`. Yield each span's number, and the seconds in it."""
    number = int(start // span_s)
    while start < end:
        boundary = min(end, (number + 1) * span_s)
        yield number, boundary - start
        start, number = boundary, number + 1


@dataclass(slots=True)
class Stretch:
    """A period in which an account's GPUs were used in the same way. Times are Unix seconds."""

    start: float
    end: float
    gpus: Mix  # replaced, never changed in place, so that it can be shared
    hung: bool = False  # `gpus` is kept as it was, in case the owner says that the pause is normal

    @property
    def seconds(self) -> float:
        return self.end - self.start

    @property
    def mix(self) -> Mix:
        """The number of GPUs in each use."""
        return {"hung": sum(self.gpus.values())} if self.hung else self.gpus


@dataclass(frozen=True, slots=True)
class Charge:
    """A stretch of GPU time, with where it was spent and by whom."""

    node: str
    model: str
    user: str | None
    start: float
    end: float
    gpus: Mix
    # The run, if any of the time was hung or lost:
    run: str | None = None
    run_started: float = 0.0
    run_title: str = ""


@dataclass(frozen=True)
class Charges:
    """GPU time that is stored together."""

    charges: list[Charge]


@dataclass(slots=True)
class Account:
    """The unsettled time of one run, one user or nobody, on one node's GPUs of one model."""

    model: str
    user: str | None = None
    run: str | None = None
    run_started: float = 0.0
    run_title: str = ""
    indexes: list[int] = field(default_factory=list)  # of the GPUs that the run has held
    stage: int = 0  # how far the run had got: 1 after GPU work, and 2 after progress
    stretches: list[Stretch] = field(default_factory=list)  # oldest first
    settled_s: Mix = field(default_factory=dict)

    @property
    def is_hung(self) -> bool:
        return bool(self.stretches) and self.stretches[-1].hung

    def extend(self, start: float, end: float, gpus: Mix, *, hung: bool = False) -> None:
        """Add a period that follows all the others."""
        last = self.stretches[-1] if self.stretches else None
        if last and last.end == start and last.gpus == gpus and last.hung == hung:
            last.end = end
        else:
            self.stretches.append(Stretch(start, end, gpus, hung))

    def mark_hung(self, seconds: float) -> None:
        """Mark the latest `seconds` of the account's time as a hang."""
        for stretch in reversed(self.stretches):
            if seconds <= stretch.seconds:
                position = self._cut(stretch.start if stretch.hung else stretch.end - seconds)
                break
            seconds -= stretch.seconds
        else:
            position = 0
        for stretch in self.stretches[position:]:
            stretch.hung = True

    def unmark_hung(self) -> None:
        """Give the latest hang's time back to the uses that were observed."""
        hangs_seen = False
        for stretch in reversed(self.stretches):
            if hangs_seen and not stretch.hung:
                return
            hangs_seen |= stretch.hung
            stretch.hung = False

    def relabel(self, old: Use, new: Use) -> None:
        """Move all unsettled time of one use to another. A hang stays a hang."""
        for stretch in self.stretches:
            if old in stretch.gpus:
                gpus = dict(stretch.gpus)
                gpus[new] = gpus.get(new, 0.0) + gpus.pop(old)
                stretch.gpus = gpus

    def take_until(self, time: float) -> list[Stretch]:
        """Settle and return the time before `time`."""
        position = self._cut(time)
        taken, self.stretches = self.stretches[:position], self.stretches[position:]
        for stretch in taken:
            add_to(self.settled_s, stretch.mix, stretch.seconds)
        return taken

    def shrink(self) -> bool:
        """Keep the account small by averaging short neighbours. Returns false if none can be."""
        stretches = self.stretches
        while len(stretches) > _MAX_STRETCHES:
            by_length = sorted(
                range(len(stretches) - 1), key=lambda i: stretches[i + 1].end - stretches[i].start
            )
            at = next((i for i in by_length if _can_merge(*stretches[i : i + 2])), None)
            if at is None:
                return False
            stretches[at : at + 2] = [_merged(*stretches[at : at + 2])]
        return True

    def charge(self, node: str, stretch: Stretch) -> Charge:
        gpus = stretch.mix
        run = (self.run, self.run_started, self.run_title) if {"hung", "lost"} & gpus.keys() else ()
        return Charge(node, self.model, self.user, stretch.start, stretch.end, gpus, *run)

    def _cut(self, time: float) -> int:
        """Split the stretch that contains `time`. Returns how many stretches lie before it."""
        for position, stretch in enumerate(self.stretches):
            if time <= stretch.start:
                return position
            if time < stretch.end:
                self.stretches.insert(position + 1, replace(stretch, start=time))
                stretch.end = time
                return position + 1
        return len(self.stretches)


def _can_merge(first: Stretch, second: Stretch) -> bool:
    """Whether averaging the two would leave the number of GPUs at each moment as it is."""
    same_gpus = abs(sum(first.gpus.values()) - sum(second.gpus.values())) < 1e-9
    return first.end == second.start and first.hung == second.hung and same_gpus


def _merged(first: Stretch, second: Stretch) -> Stretch:
    gpus: Mix = {}
    for stretch in (first, second):
        add_to(gpus, stretch.gpus, stretch.seconds / (second.end - first.start))
    return Stretch(first.start, second.end, gpus, first.hung)


@dataclass(slots=True)
class Tally:
    """What a run's history needs, beyond the run's latest state."""

    alerts: dict[str, int] = field(default_factory=dict)  # how often each rule has fired
    # These two are filled in when the run ends:
    gpus: dict[str, list[int]] = field(default_factory=dict)  # the indexes that it held, by node
    gpu_s: Mix = field(default_factory=dict)

    def note_alert(self, rule: str) -> None:
        self.alerts[rule] = self.alerts.get(rule, 0) + 1
