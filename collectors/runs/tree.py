"""Lists the processes below a rank or a launcher, reading each of them once in a sample."""

import math
from collections.abc import Collection, Iterator

from collectors.host.processes import Stat, children_by_thread, read_stat

# The kernel lists a child under the thread that started it. A trainer has dozens of threads, and
# few of them ever start a process. Reading every thread's list would cost more than the rest of a
# sample, so it is done only this often.
_FULL_SCAN_INTERVAL_S = 30.0


class ProcessTrees:
    """The descendants of processes, as they were at one sample."""

    def __init__(self) -> None:
        # By pid: the main thread, and the threads that had children at the last full scan.
        self._parent_threads: dict[int, set[int]] = {}
        self._full_scan_at = -math.inf
        self._children: dict[int, list[int]] = {}
        self._stats: dict[int, Stat | None] = {}

    def begin_sample(self, now: float) -> None:
        """Forget what the previous sample read."""
        self._children, self._stats = {}, {}
        if now - self._full_scan_at >= _FULL_SCAN_INTERVAL_S:
            self._full_scan_at, self._parent_threads = now, {}

    def below(self, pid: int, without: Collection[int]) -> Iterator[Stat]:
        """Yield the descendants of `pid`, skipping the subtrees rooted at `without`.

        Zombies are included, because a process's CPU time and writes pass to its parent only when
        it is reaped. Without them, a tree's totals would fall and then leap.
        """
        waiting = [*self.children_of(pid)]
        while waiting:
            if (child := waiting.pop()) in without:
                continue
            if child not in self._stats:
                self._stats[child] = read_stat(child)
            if stat := self._stats[child]:
                yield stat
                waiting += self.children_of(child)

    def children_of(self, pid: int) -> list[int]:
        """Return the pids of the process's children."""
        if pid not in self._children:
            found = children_by_thread(pid, self._parent_threads.get(pid))
            self._parent_threads.setdefault(pid, {pid, *found})
            self._children[pid] = [child for listed in found.values() for child in listed]
        return self._children[pid]
