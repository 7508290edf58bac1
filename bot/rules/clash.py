"""`clash`: runs share a GPU or a MIG slice that they should not share.

The alert's subject is the run that was there first. One newcomer on eight GPUs is therefore one
alert, and so are eight newcomers on one GPU.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from bot.rules.base import UNKNOWN, EvalContext, Finding, RunRule, Verdict
from bot.state.cluster import Cluster
from bot.state.node import GpuState, Node, Occupant
from bot.state.run import Run
from bot.state.run_settings import RunSettings
from bot.text import phrases
from bot.text.cards import Button, shorten
from collectors.common.settings import Duration
from collectors.common.units import format_duration, format_mib, plural

_MAX_COMMAND_CHARACTERS = 200
_MAX_BUTTONS = 8
_MAX_NEWCOMERS = 20  # that a message describes. It counts the rest
_MAX_LABEL_CHARACTERS = 75  # Slack's limit
_OFFER_CANCEL = "offer_cancel"  # the action of every run's Cancel button
_NOT_SHARED = Finding(Verdict.CLEAR, "The GPU is no longer shared.")


class Allocation(NamedTuple):
    """The user and the job under which a run uses a GPU."""

    user: str | None
    job: str | None
    job_shares_gpus: bool

    def conflicts_with(self, other: "Allocation", site: RunSettings) -> bool:
        """Whether the two may not share a GPU. One person's runs may, unless their jobs differ."""
        if self.job and other.job:
            return self.job != other.job and not (self.job_shares_gpus and other.job_shares_gpus)
        if self.user is None or other.user is None:
            return False
        return self.user != other.user or site.is_shared(self.user)


@dataclass(frozen=True)
class _RunOnGpu:
    """One run's presence on one GPU."""

    run: Run
    occupant: Occupant

    @property
    def arrival_order(self) -> tuple[float, float, str]:
        # A collector that has just started finds all runs at once. Start times break that tie.
        return self.occupant.since_s, self.run.started, self.run.id


@dataclass(frozen=True)
class _Overlap:
    """Two conflicting runs on one GPU."""

    node: Node
    gpu: GpuState
    first: _RunOnGpu
    later: _RunOnGpu

    @property
    def seconds(self) -> float:
        return (self.node.sampled_s or 0) - self.later.occupant.since_s


class Clash(RunRule):
    """Fires when a conflicting run has been on one of this run's GPUs for `after`."""

    after: Duration = 60

    about_training: ClassVar[bool] = False
    storm_title: ClassVar[str] = "{} GPU clashes"
    reads_every_node: ClassVar[bool] = True

    @property
    def wait_s(self) -> float:
        return self.after

    def judge(self, run: Run, at: EvalContext) -> Finding:
        if _has_no_shared_gpu(run, at.cluster):
            return _NOT_SHARED
        nodes = [at.cluster.nodes[name] for name in run.nodes]
        held = [(n, gpu) for n in nodes for gpu in n.gpus if _occupants_of(run, gpu)]
        visible = [(n, gpu) for n, gpu in held if n.sampled_s is not None and gpu.occupants_known]
        overlaps = [each for n, gpu in visible for each in _overlaps(run, n, gpu, at.cluster)]
        lasting = [overlap for overlap in overlaps if overlap.seconds >= self.after]
        if overlaps:
            return _breach(lasting or overlaps, announce=bool(lasting))
        if len(visible) < len(held):
            return UNKNOWN
        return _NOT_SHARED


def _has_no_shared_gpu(run: Run, cluster: Cluster) -> bool:
    """This is the usual case, and it is much cheaper to check than every pair of runs."""
    for part in run.parts:
        node = cluster.nodes[part.node]
        if node.sampled_s is None:
            return False
        for gpu in node.gpus:
            if not gpu.occupants_known or (len(gpu.occupants) > 1 and len(gpu.workers) > 1):
                return False
    return True


def _occupants_of(run: Run, gpu: GpuState) -> list[Occupant]:
    return [occupant for occupant in gpu.workers if occupant.run == run.id]


def _overlaps(run: Run, node: Node, gpu: GpuState, cluster: Cluster) -> Iterator[_Overlap]:
    """The later runs that conflict with `run`, except those that an earlier run's alert covers."""
    if len(gpu.workers) < 2:
        return
    for own in _occupants_of(run, gpu):
        on_slice = (each for each in gpu.workers if each.slice == own.slice)
        present = (_RunOnGpu(cluster.runs[each.run], each) for each in on_slice if each.run)
        arrivals = [each for each in present if not each.run.ignored]
        arrivals.sort(key=lambda each: each.arrival_order)
        index = next((n for n, each in enumerate(arrivals) if each.run is run), len(arrivals))
        for later in arrivals[index + 1 :]:
            if not _conflict(run, later.run, cluster):
                continue
            if not any(_conflict(earlier.run, later.run, cluster) for earlier in arrivals[:index]):
                yield _Overlap(node, gpu, arrivals[index], later)


def _conflict(one: Run, other: Run, cluster: Cluster) -> bool:
    if one.outsider and other.outsider:
        return False
    return _allocation(one, cluster).conflicts_with(_allocation(other, cluster), cluster.settings)


def _allocation(run: Run, cluster: Cluster) -> Allocation:
    job = cluster.job_of(run)
    return Allocation(run.user, run.job, run.has_gpu_share or bool(job and job.shares_gpus))


def _breach(overlaps: list[_Overlap], *, announce: bool) -> Finding:
    """With `announce`, a newcomer that joins a firing alert is also named in its thread."""
    first = overlaps[0].first.run
    newcomers = {overlap.later.run.id: overlap.later.run for overlap in overlaps}.values()
    places = phrases.listed(dict.fromkeys(map(_place, overlaps)))
    owners = list(dict.fromkeys(map(phrases.owner, [first, *newcomers])))
    users = " and ".join(owners) if len(owners) <= _MAX_NEWCOMERS else phrases.listed(owners)
    evidence = [f"First there: {_describe([overlap.first for overlap in overlaps])}"]
    news = []
    for run in list(newcomers)[:_MAX_NEWCOMERS]:
        with_run = [overlap for overlap in overlaps if overlap.later.run is run]
        shared_for = format_duration(max(overlap.seconds for overlap in with_run))
        described = _describe([overlap.later for overlap in with_run])
        evidence.append(f"Came later, sharing for {shared_for}: {described}")
        if announce:
            # News is posted again if its text changes, which a run's full title can.
            news.append(f"{phrases.owner(run)}'s run {run.plain_title} is on the same GPU too.")
    if (more := len(newcomers) - _MAX_NEWCOMERS) > 0:
        evidence.append(f"{plural(more, 'more run')} came later too.")
    return Finding(
        Verdict.BREACHED,
        f"GPU clash on {places}: runs of {users}",
        tuple(evidence),
        held_s=max(overlap.seconds for overlap in overlaps),
        involves=tuple(newcomers),
        news=tuple(news),
        buttons=tuple(map(_cancel_button, list(newcomers)[:_MAX_BUTTONS])),
    )


def _cancel_button(run: Run) -> Button:
    """The button that opens a newcomer's cancel prompt, which checks who has pressed it."""
    # A narrow button shows only the start of its label, so the owner comes first.
    ending = f" ({shorten(run.label, 30)})…"
    label = f"Cancel {phrases.owner(run)}'s {phrases.short_name(run, 24)}"
    return Button(
        shorten(label, _MAX_LABEL_CHARACTERS - len(ending)) + ending, _OFFER_CANCEL, run.id
    )


def _place(overlap: _Overlap) -> str:
    instance = overlap.first.occupant.slice
    within = "" if instance is None else f" slice {instance}"
    return f"{overlap.node.name} GPU {overlap.gpu.index}{within}"


def _describe(presences: list[_RunOnGpu]) -> str:
    """One run's owner, name, memory on the shared GPUs, and command."""
    run = presences[0].run
    occupants = {id(each.occupant): each.occupant for each in presences}.values()
    held_mib = [occupant.mem_mib for occupant in occupants if occupant.mem_mib is not None]
    memory = format_mib(sum(held_mib)) if held_mib else "memory unknown"
    name = f"{run.display_name} (job {run.job})" if run.job else run.title
    command = shorten(run.command, _MAX_COMMAND_CHARACTERS) or "command unknown"
    return f"{phrases.owner(run)}, {name}, {memory}: {command}"
