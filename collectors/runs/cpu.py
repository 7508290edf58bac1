"""How much CPU each rank uses. Its children, such as compilers and scorers, count as its work."""

import math
import time
from collections.abc import Collection

from collectors.host.processes import ProcessId, Stat, children_by_thread, descendants

# A trainer has scores of threads, of which few ever start a process. Asking them all at each
# census would cost more than the rest of it.
_ASK_ALL_THREADS_S = 30.0


class CpuMeter:
    def __init__(self) -> None:
        self._used: dict[ProcessId, tuple[float, float]] = {}  # seconds, and when they were read
        self._used_before = self._used
        self._parents: dict[int, set[int]] = {}  # of each process, the threads worth asking
        self._asked_all_at = -math.inf

    def begin_census(self, now: float) -> None:
        self._used_before, self._used = self._used, {}
        if now - self._asked_all_at >= _ASK_ALL_THREADS_S:
            self._asked_all_at, self._parents = now, {}

    def cores(self, rank: Stat, without: Collection[int]) -> float | None:
        """Since the census before, less the branches that start at `without`."""
        helpers = descendants(rank.id.pid, without, self._children)
        used_s, at = rank.cpu_s + sum(each.cpu_s for each in helpers), time.monotonic()
        self._used[rank.id] = (used_s, at)
        before = self._used_before.get(rank.id)
        return before and round(max(0, used_s - before[0]) / (at - before[1]), 2)

    def _children(self, pid: int) -> list[int]:
        found = children_by_thread(pid, self._parents.get(pid))
        self._parents.setdefault(pid, {pid, *found})
        return [child for listed in found.values() for child in listed]
