"""Measures the CPU use of each rank, and of helpers such as loader workers and compilers."""

import time
from collections.abc import Collection, Hashable, Sequence

from collectors.host.processes import Stat
from collectors.runs.tree import ProcessTrees

# A process at a prompt is not quite still: debuggers poll, and so do trackers' threads.
_IDLE_BELOW_CORES = 0.15


class CpuMeter:
    """Turns the CPU time in /proc into the number of cores used between two samples."""

    def __init__(self, trees: ProcessTrees | None = None) -> None:
        self._trees = trees or ProcessTrees()
        # By what was measured: CPU seconds, and the monotonic time at which they were read.
        self._used: dict[Hashable, tuple[float, float]] = {}
        self._used_before = self._used

    def begin_sample(self, now: float) -> None:
        """Start a new sample, in the trees too. Call this once before that sample's readings."""
        self._used_before, self._used = self._used, {}
        self._trees.begin_sample(now)

    def cores(self, rank: Stat, without: Collection[int]) -> float | None:
        """Return the cores that a rank and its descendants have used since the previous sample.

        The subtrees that start at the pids in `without` are left out. The result is None if the
        previous sample did not measure this rank.
        """
        helpers = self._trees.below(rank.id.pid, without)
        return self._cores_since_before(rank.id, rank.cpu_s + sum(each.cpu_s for each in helpers))

    def helper_cores(
        self, run: str, ranks: Sequence[Stat], helpers: Sequence[Stat]
    ) -> float | None:
        """Return the cores that a run's helpers have used since the previous sample.

        Helpers that started and ended in between count too. The result is None if the ranks have
        changed, because a rank that ends adds all of its CPU time to its launcher's.
        """
        used_s = sum(each.cpu_s for each in helpers) + sum(each.reaped_cpu_s for each in ranks)
        return self._cores_since_before((run, *(each.id for each in ranks)), used_s)

    def is_idle(self, rank: Stat) -> bool:
        """Whether the rank's own threads have used next to no CPU since the previous sample."""
        cores = self._cores_since_before((rank.id, "own"), rank.cpu_s - rank.reaped_cpu_s)
        return cores is not None and cores < _IDLE_BELOW_CORES

    def _cores_since_before(self, key: Hashable, used_s: float) -> float | None:
        read_at = time.monotonic()
        self._used[key] = (used_s, read_at)
        if key not in self._used_before:
            return None
        earlier_used_s, earlier_read_at = self._used_before[key]
        return round(max(0, used_s - earlier_used_s) / (read_at - earlier_read_at), 2)
