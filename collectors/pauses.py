"""Keeping a job's script from its next command while the job is being cancelled.

A trainer that saves on a signal exits with 0. Its script would then delete its checkpoints, or end
well and so release the jobs that depend on it.
"""

import signal
import time
from collections.abc import Callable, Sequence

from collectors.host.processes import ProcessId, send_signal

# Longer than the bot waits for a scheduler, which is the longest that it leaves a node unasked.
_LAPSE_S = 90.0


class Pauses:
    """A pause lapses unless it is asked for again, so that a lost bot leaves no job stuck.

    It outlasts the collector, which may be restarted during a save.
    """

    def __init__(self, now: Callable[[], float] = time.monotonic) -> None:
        self._now = now
        self._lapse_at: dict[ProcessId, float] = {}

    def pause(self, shells: Sequence[ProcessId]) -> None:
        send_signal(shells, signal.SIGSTOP)
        self.inherit(shells)

    def inherit(self, shells: Sequence[ProcessId]) -> None:
        """Those that an earlier life of this collector may have paused."""
        self._lapse_at |= dict.fromkeys(shells, self._now() + _LAPSE_S)

    def resume(self, shells: Sequence[ProcessId]) -> None:
        send_signal([each for each in shells if self._lapse_at.pop(each, None)], signal.SIGCONT)

    def resume_lapsed(self) -> None:
        self.resume([each for each, at in self._lapse_at.items() if at <= self._now()])
