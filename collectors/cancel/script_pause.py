"""Pauses a job's script so that it does not run its next command while the job is cancelled.

A trainer that saves on a signal exits with status 0. Its script could then delete the checkpoints,
or end successfully and so release the jobs that depend on it.
"""

import logging
import signal
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from collectors.cancel import wrappers
from collectors.events import Record
from collectors.host.processes import ProcessId, live_stat, send_signal

log = logging.getLogger(__name__)

# A pause lapses after this long. The longest gap between the bot's requests to a node is its wait
# for the scheduler, and this must exceed that wait.
_LAPSE_S = 90.0


class _Pause(Record):
    """What must be continued when one process's pause ends."""

    process: ProcessId
    was_running: bool  # False if its user had stopped it, in which case it is never continued
    wrappers: list[ProcessId]  # those above it that were running, innermost first


class _Pauses(Record):
    """The contents of the file in which pauses are recorded."""

    pauses: list[_Pause] = []


class ScriptPauses:
    """The processes that this collector has paused with SIGSTOP, and when each pause lapses.

    A pause lapses unless the bot renews it, so that losing the bot leaves no job stuck. Shells stay
    paused when the collector exits, because the collector may be restarted during a save. The next
    collector takes over the pauses that are recorded in `file`.
    """

    def __init__(self, now: Callable[[], float] = time.monotonic, file: Path | None = None) -> None:
        self._now = now
        self._file = file
        self._pauses: dict[ProcessId, _Pause] = {}
        if file:
            with suppress(OSError, ValueError):
                recorded = _Pauses.model_validate_json(file.read_bytes()).pauses
                self._pauses = {pause.process: pause for pause in recorded}
        self._lapse_at = dict.fromkeys(self._pauses, now() + _LAPSE_S)

    def pause(self, shells: Sequence[ProcessId]) -> None:
        """Pause the processes, or renew their pause."""
        running = [shell for shell in shells if _is_running(shell)]
        ours = {each for pause in self._pauses.values() for each in pause.wrappers}
        pauses = {}
        for shell in shells:
            if shell in running:
                above = wrappers.above(shell, {*shells, *self._pauses})
                above = [each for each in above if each in ours or _is_running(each)]
                pauses[shell] = _Pause(process=shell, was_running=True, wrappers=above)
            elif shell not in self._pauses:
                pauses[shell] = _Pause(process=shell, was_running=False, wrappers=[])
        # The pauses are recorded first, so that a crash cannot leave an unrecorded one.
        self._store(self._pauses | pauses)
        self._renew(shells)
        wrappers.stop_below([each for shell in running for each in pauses[shell].wrappers], running)

    def inherit(self, shells: Sequence[ProcessId]) -> None:
        """Start the lapse timer for shells that an earlier collector process may have paused.

        A shell that is not recorded in the file is taken to have been running before its pause.
        """
        for shell in shells:
            if shell not in self._pauses:
                above = wrappers.above(shell, shells)
                self._pauses[shell] = _Pause(process=shell, was_running=True, wrappers=above)
        self._renew(shells)

    def resume(self, shells: Sequence[ProcessId]) -> None:
        """Continue those of the processes that were paused here, and then their wrappers."""
        pauses = (self._pauses[shell] for shell in shells if shell in self._pauses)
        ours = [pause.process for pause in pauses if pause.was_running]
        # Children are continued before their parents, so that no parent finds its child stopped.
        send_signal(wrappers.oldest_first(ours)[::-1], signal.SIGCONT)
        self.release(shells)

    def release(self, processes: Sequence[ProcessId]) -> None:
        """Forget paused processes that have been killed, and continue their wrappers."""
        ended = [self._pauses[each] for each in {*processes} if each in self._pauses]
        if not ended:
            return
        kept = {each: pause for each, pause in self._pauses.items() if each not in processes}
        still_held = {each for pause in kept.values() for each in pause.wrappers}
        for pause in ended:
            wrappers.wake([each for each in pause.wrappers if each not in still_held])
            del self._lapse_at[pause.process]
        self._store(kept)

    def resume_lapsed(self) -> None:
        if lapsed := [shell for shell, at in self._lapse_at.items() if at <= self._now()]:
            self.resume(lapsed)

    def _renew(self, shells: Sequence[ProcessId]) -> None:
        self._lapse_at |= dict.fromkeys(shells, self._now() + _LAPSE_S)

    def _store(self, pauses: dict[ProcessId, _Pause]) -> None:
        """Replace the pauses, in the file too if it can be written."""
        changed, self._pauses = pauses != self._pauses, pauses
        if not self._file or not changed:
            return
        try:
            if pauses:
                self._file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                draft = self._file.with_name(f"{self._file.name}.new")
                draft.write_text(_Pauses(pauses=list(pauses.values())).model_dump_json())
                draft.replace(self._file)
            else:
                self._file.unlink(missing_ok=True)
        except OSError as error:
            log.warning("Cannot record paused processes in %s (%s).", self._file, error.strerror)


def _is_running(process: ProcessId) -> bool:
    stat = live_stat(process)
    return stat is not None and not stat.suspended
