"""`clash`: runs that should not share a GPU or a MIG slice do.

The alert belongs to the run that was there first, so one intruder on eight GPUs, or eight on
one, is one alert.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from bot.cards import shorten
from bot.rules.base import UNKNOWN, Finding, Moment, RunRule, Verdict
from bot.state import phrases
from bot.state.cluster import Cluster
from bot.state.node import GpuState, Node, Occupant
from bot.state.run import Run
from bot.state.site import Site
from collectors.settings import Duration
from collectors.units import format_duration, format_mib

_MOST_COMMAND_CHARACTERS = 200
_OVER = Finding(Verdict.CLEAR, "The GPU is no longer shared.")


class Claim(NamedTuple):
    """What a run's right to a GPU rests on."""

    user: str | None
    job: str | None
    job_shares_gpus: bool

    def conflicts_with(self, other: "Claim", site: Site) -> bool:
        if self.job and other.job:
            return self.job != other.job and not (self.job_shares_gpus and other.job_shares_gpus)
        if self.user is None or other.user is None:
            return False
        return self.user != other.user or site.is_shared(self.user)


@dataclass(frozen=True)
class _Side:
    run: Run
    seat: Occupant

    @property
    def arrival(self) -> tuple[float, float, str]:
        # Runs found together, when the collector starts, are told apart by their start times.
        return self.seat.since_s, self.run.started, self.run.id


@dataclass(frozen=True)
class _Overlap:
    node: Node
    gpu: GpuState
    first: _Side
    later: _Side

    @property
    def seconds(self) -> float:
        return (self.node.sampled_s or 0) - self.later.seat.since_s


class Clash(RunRule):
    after: Duration = 60

    about_training: ClassVar[bool] = False

    @property
    def wait_s(self) -> float:
        return self.after

    def judge(self, run: Run, at: Moment) -> Finding:
        nodes = [at.cluster.nodes[name] for name in run.nodes]
        if all(map(_shares_nothing, nodes)):
            return _OVER
        held = [(n, gpu) for n in nodes for gpu in n.gpus if _seats_of(run, gpu)]
        seen = [(n, gpu) for n, gpu in held if n.sampled_s is not None and gpu.occupants_known]
        overlaps = [each for n, gpu in seen for each in _overlaps(run, n, gpu, at.cluster)]
        lasting = [each for each in overlaps if each.seconds >= self.after]
        if lasting or overlaps:
            return _clash(lasting or overlaps, announce=bool(lasting))
        if len(seen) < len(held):
            return UNKNOWN
        return _OVER


def _shares_nothing(node: Node) -> bool:
    """The usual case, which is much quicker to see than who overlaps with whom."""
    alone = (gpu.occupants_known and len(gpu.occupants) < 2 for gpu in node.gpus)
    return node.sampled_s is not None and all(alone)


def _seats_of(run: Run, gpu: GpuState) -> list[Occupant]:
    return [seat for seat in gpu.workers if seat.run == run.id]


def _overlaps(run: Run, node: Node, gpu: GpuState, cluster: Cluster) -> Iterator[_Overlap]:
    for mine in _seats_of(run, gpu) if len(gpu.workers) > 1 else ():
        together = (seat for seat in gpu.workers if seat.slice == mine.slice)
        sides = (_Side(cluster.runs[seat.run], seat) for seat in together if seat.run)
        queue = sorted((side for side in sides if not side.run.ignored), key=lambda s: s.arrival)
        own = next((n for n, side in enumerate(queue) if side.run is run), len(queue))
        for later in (each for each in queue[own + 1 :] if _conflict(run, each.run, cluster)):
            if not any(_conflict(earlier.run, later.run, cluster) for earlier in queue[:own]):
                yield _Overlap(node, gpu, queue[own], later)


def _conflict(one: Run, other: Run, cluster: Cluster) -> bool:
    if one.outsider and other.outsider:
        return False
    return _claim(one, cluster).conflicts_with(_claim(other, cluster), cluster.site)


def _claim(run: Run, cluster: Cluster) -> Claim:
    job = cluster.job_of(run)
    return Claim(run.user, run.job, job is not None and job.shares_gpus)


def _clash(overlaps: list[_Overlap], *, announce: bool) -> Finding:
    first = overlaps[0].first.run
    intruders = {each.later.run.id: each.later.run for each in overlaps}
    places = phrases.listed(dict.fromkeys(map(_place, overlaps)))
    users = " and ".join(dict.fromkeys(map(phrases.owner, [first, *intruders.values()])))
    longest_s = max(each.seconds for each in overlaps)
    evidence = [f"First there: {_describe([each.first for each in overlaps])}"]
    for run in intruders.values():
        theirs = [each for each in overlaps if each.later.run is run]
        shared_for = format_duration(max(each.seconds for each in theirs))
        evidence.append(
            f"Came later, sharing for {shared_for}: {_describe([o.later for o in theirs])}"
        )
    return Finding(
        Verdict.BREACHED,
        f"GPU clash on {places}: runs of {users}",
        tuple(evidence),
        held_s=longest_s,
        involves=tuple(intruders.values()),
        news=tuple(
            f"{phrases.whose(run)} is on the same GPU too."
            for run in intruders.values()
            if announce
        ),
    )


def _place(overlap: _Overlap) -> str:
    instance = overlap.first.seat.slice
    within = "" if instance is None else f" slice {instance}"
    return f"{overlap.node.name} GPU {overlap.gpu.index}{within}"


def _describe(sides: list[_Side]) -> str:
    run, seats = sides[0].run, {id(side.seat): side.seat for side in sides}.values()
    held = [seat.mem_mib for seat in seats if seat.mem_mib is not None]
    memory = format_mib(sum(held)) if held else "memory unknown"
    name = f"{run.name} (job {run.job})" if run.job else run.title
    command = shorten(run.command, _MOST_COMMAND_CHARACTERS) or "command unknown"
    return f"{phrases.owner(run)}, {name}, {memory}: {command}"
