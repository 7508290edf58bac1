"""A run's parts and GPUs by node, and the totals over them, kept up to date as they change.

An event comes from one node, and updates only that node's share of the totals. An event of a run on
thousands of nodes therefore costs the same as an event of a run on one.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import KeysView, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

from bot.state.load import GpuUse, Kind, RunLoad, Wait, has_own_work, load_of, wait_of
from collectors.events import Outcome

if TYPE_CHECKING:
    from bot.state.run import Part, Rank

_BUSY_CORES = 0.5  # a rank that uses this much CPU is doing something


class Flags(NamedTuple):
    """For one node, whether each of these holds there. For a run, on how many nodes it holds."""

    suspended: int = 0
    unreadable: int = 0
    helpers_are_busy: int = 0
    cpu_is_busy: int = 0
    has_output: int = 0  # a part prints to something other than a bare terminal


_NO_FLAGS = Flags()


@dataclass(slots=True)
class OnNode:
    """What a run has on one node."""

    parts: list[Part] = field(default_factory=list)  # live or ended
    uses: dict[str, GpuUse] = field(default_factory=dict)  # by their keys in `Run.gpus`
    # What the run's totals hold for this node:
    kinds: list[Kind] = field(default_factory=list)
    flags: Sequence[int] = _NO_FLAGS
    waiting_in: str | None = None

    def ranks_on(self, use: GpuUse) -> list[Rank]:
        return [rank for part in self.parts for rank in part.ranks if rank.pid in use.pids]


_NOTHING = OnNode()


class RunSummary:
    """The index and totals of one run. It is not stored, since it follows from the run.

    It shares `parts` and `gpus` with its run. Change them through its methods, and call
    `note_parts` or `note_gpus` after changing a field of one of their items.
    """

    __slots__ = (
        "_by_id",
        "_by_node",
        "_has_idle_gpu",
        "_kinds",
        "_lead_position",
        "_live",
        "_unrecorded",
        "flags",
        "gpu_count",
        "gpus",
        "lead",
        "load",
        "own_work",
        "part_count",
        "parts",
        "published",
        "timed",
        "wait",
        "waiting_in",
    )

    def __init__(self, parts: list[Part], gpus: dict[str, GpuUse]) -> None:
        self.parts, self.gpus = parts, gpus
        self.part_count, self.gpu_count = len(parts), len(gpus)
        self.lead: Part | None = None  # the first live part
        self.flags = _NO_FLAGS
        self.waiting_in: str | None = None  # that of the first live part that waits for a person
        self.load: RunLoad | None = None
        self.wait: Wait | None = None
        self.own_work = False
        # For each kind of part that it has, whether that is a publisher's. `joining` fills this in.
        self.published: set[bool] | None = None
        # The node whose event last advanced the run's clock, and the time of that event.
        self.timed: tuple[str, float] | None = None
        self._by_node: dict[str, OnNode] = {}
        self._by_id: dict[str, list[Part]] = {}
        self._live: dict[str, int] = {}  # by node: how many live parts are there, if any
        self._lead_position = 0  # no part before this position is live
        self._kinds: dict[Kind, int] = {}
        self._has_idle_gpu = False
        # The nodes that have gained a GPU since the last `record_gpus`.
        self._unrecorded = {use.node for use in gpus.values()}
        for part in parts:
            self._index(part)
        for key, use in gpus.items():
            self._on(use.node).uses[key] = use
        for name in self._by_node:
            self.note_gpus(name)
            self.note_parts(name)

    # Reading

    def on(self, node: str) -> OnNode:
        """Return what the run has on the node, which the caller must not change."""
        return self._by_node.get(node, _NOTHING)

    def with_id(self, part_id: str) -> Sequence[Part]:
        """Return the parts with this id. Publishers and login nodes may share one."""
        return self._by_id.get(part_id, ())

    @property
    def live_nodes(self) -> KeysView[str]:
        """The nodes on which the run has a live part."""
        return self._live.keys()

    # Changing the parts

    def add_part(self, part: Part) -> None:
        self.parts.append(part)
        self.part_count += 1
        self._index(part)
        self.note_parts(part.node)

    def end_part(self, part: Part, outcome: Outcome) -> None:
        was_live, part.outcome = part.outcome is None, outcome
        if was_live:
            self._note_not_live(part)
        self.note_parts(part.node)

    def remove_part(self, part: Part) -> None:
        for parts in (self.parts, self._by_id[part.id], self._by_node[part.node].parts):
            parts[:] = [other for other in parts if other is not part]
        if not self._by_id[part.id]:
            del self._by_id[part.id]
        self.part_count -= 1
        self._lead_position = 0
        if part.outcome is None:
            self._note_not_live(part)
        self.note_parts(part.node)

    def note_parts(self, node: str) -> None:
        """Update the totals from the node's parts."""
        here = self._by_node[node]
        suspended = unreadable = helpers_are_busy = has_output = False
        waiting_in = None
        for part in here.parts:
            has_output |= not part.bare_terminal
            if part.outcome is None:
                suspended |= part.suspended
                unreadable |= part.unreadable
                helpers_are_busy |= (part.helper_cores or 0) >= _BUSY_CORES
                waiting_in = waiting_in or part.waiting_in
        cpu_is_busy = self._has_idle_gpu and _is_cpu_busy(here)
        flags = (suspended, unreadable, helpers_are_busy, cpu_is_busy, has_output)
        if flags != here.flags:
            counts = zip(self.flags, here.flags, flags, strict=True)
            self.flags = Flags(*(total - old + new for total, old, new in counts))
            here.flags = flags
        if waiting_in != here.waiting_in:
            here.waiting_in = waiting_in
            waiting = (part for part in self.parts if part.waiting_in and part.outcome is None)
            self.waiting_in = next((part.waiting_in for part in waiting), None)

    # Changing the GPUs

    def set_gpus(self, node: str, uses: dict[str, GpuUse]) -> None:
        """Replace the run's GPUs on one node. They come last in `gpus`."""
        here, gpus = self._on(node), self.gpus
        if not uses.keys() <= here.uses.keys():
            self._unrecorded.add(node)
        for key in here.uses:
            del gpus[key]
        gpus |= uses
        here.uses, self.gpu_count = uses, len(gpus)
        self.note_gpus(node)

    def note_gpus(self, node: str) -> None:
        """Update the totals from the node's GPUs."""
        here, counts = self._on(node), self._kinds
        kinds = [use.kind for use in here.uses.values()]
        if kinds != here.kinds:
            for change, each in ((1, kinds), (-1, here.kinds)):
                for kind in each:
                    counts[kind] = counts.get(kind, 0) + change
                    if not counts[kind]:
                        del counts[kind]
            here.kinds = [_shared(kind) for kind in kinds]
            self.load, self.wait = load_of(counts), wait_of(counts)
            self.own_work = has_own_work(counts)
            self._has_idle_gpu = any(load == "idle" for load, *_ in counts)
        elif not self._has_idle_gpu:
            return
        self.note_parts(node)

    def record_gpus(self, keys: list[str]) -> None:
        """Add the keys of the run's present GPUs to a sorted list, which is always the same one."""
        new = (key for name in self._unrecorded for key in self._by_node[name].uses)
        for key in sorted(new):
            position = bisect_left(keys, key)
            if keys[position : position + 1] != [key]:
                keys.insert(position, key)
        self._unrecorded.clear()

    def _on(self, node: str) -> OnNode:
        if (here := self._by_node.get(node)) is None:
            here = self._by_node[node] = OnNode()
        return here

    def _index(self, part: Part) -> None:
        self._on(part.node).parts.append(part)
        self._by_id.setdefault(part.id, []).append(part)
        if part.outcome is None:
            self._live[part.node] = self._live.get(part.node, 0) + 1
            self.lead = self.lead or part

    def _note_not_live(self, part: Part) -> None:
        self._live[part.node] -= 1
        if not self._live[part.node]:
            del self._live[part.node]
        if part is self.lead:
            parts, position = self.parts, self._lead_position
            while position < len(parts) and parts[position].outcome is not None:
                position += 1
            self._lead_position = position
            self.lead = parts[position] if position < len(parts) else None


@cache
def _shared(kind: Kind) -> Kind:
    """Return one object for all equal kinds, which saves memory for every GPU."""
    return kind


def _is_cpu_busy(here: OnNode) -> bool:
    idle = (use for use in here.uses.values() if use.load == "idle")
    return any((rank.cpu_cores or 0) >= _BUSY_CORES for use in idle for rank in here.ranks_on(use))
