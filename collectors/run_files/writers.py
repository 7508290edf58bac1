"""Tells a log's follower whether the local run that writes the log is still there."""

import time

from collectors.host.processes import (
    TICKS_PER_SECOND,
    children,
    is_in_background,
    live_stat,
    read_stat,
)
from collectors.runs.local import LocalRun


class RunWriter:
    """The `Writer` of a run whose processes are on this node."""

    def __init__(self, run: LocalRun) -> None:
        self.run = run
        self.in_background = False  # when last seen, its shell had the terminal back
        self._seen_ticks = float(run.root.id.start_ticks)

    def has_exited(self) -> bool:
        ticks = time.clock_gettime(time.CLOCK_BOOTTIME) * TICKS_PER_SECOND
        for process in self.run.processes:
            if (in_background := is_in_background(process)) is not None:
                self._seen_ticks, self.in_background = ticks, in_background
                return False
        return True

    def has_successor(self) -> bool:
        nearest_first = sorted(self.run.ancestors, key=lambda each: each[::-1], reverse=True)
        starter = next(filter(live_stat, nearest_first), None)
        if starter is None or starter.pid == 1:
            return False
        siblings = filter(None, map(read_stat, children(starter.pid)))
        return any(each.alive and each.id.start_ticks + 1 >= self._seen_ticks for each in siblings)
