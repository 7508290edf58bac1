"""Finds the exit status that explains a run's end, among those of its launcher and its ranks."""

import asyncio
from dataclasses import replace

from collectors.host.exit_status import CRASH_SIGNALS, STOP_SIGNALS, ExitStatus, signal_name
from collectors.host.exits import ExitWatcher, WatchedProcess
from collectors.host.processes import Process, ProcessId, read_stat
from collectors.runs import commands
from collectors.runs.local import LocalRun

_MAX_PROCESSES = 128  # each takes a descriptor
_REAP_TIMEOUT_S = 2.0
_REAP_POLL_S = 0.05
_STOPPING_S = 10.0  # the other ranks may train for this long before their launcher stops them
# Programs that catch one of these exit with 128 plus its number, by convention.
_CAUGHT_SIGNALS = frozenset({"SIGINT", "SIGTERM"})
_FATAL_SIGNALS = CRASH_SIGNALS | STOP_SIGNALS | {"SIGINT", "SIGQUIT", "SIGABRT", "SIGPIPE"}


class RunExits:
    """The processes of one run, watched for how they end."""

    def __init__(self, watcher: ExitWatcher) -> None:
        self._watcher = watcher
        self._watched: dict[ProcessId, tuple[Process, WatchedProcess]] = {}
        self._run: LocalRun | None = None

    def follow(self, run: LocalRun) -> None:
        """Watch the run's current processes. Call this at each poll."""
        if run is self._run:
            return
        self._run = run
        new = {each.id: each for each in (run.root, *run.ranks) if each.id not in self._watched}
        if new:
            # The run has started new ranks, so it has outlived those that are gone.
            for key in self._watched.keys() - set(run.processes):
                self._watcher.forget(self._watched.pop(key)[1])
        for process in list(new.values())[: _MAX_PROCESSES - len(self._watched)]:
            self._watched[process.id] = process, self._watcher.watch(process.id)

    async def status(self, trained_at: float | None = None) -> ExitStatus | None:
        """Return how the run ended, or None if that is unknown.

        `trained_at` is when the run was last known to be training. A process that had died well
        before is not the cause.
        """
        deadline = asyncio.get_running_loop().time() + _REAP_TIMEOUT_S
        while self._awaits_reaping() and asyncio.get_running_loop().time() < deadline:
            await asyncio.sleep(_REAP_POLL_S)
        found = [
            (watched, _interpret(self._watcher.status(watched), process))
            for process, watched in self._watched.values()
        ]
        found.sort(key=lambda pair: pair[0].order)
        since = (trained_at or 0) - _STOPPING_S
        last = {w.id: status for w, status in found if w.died_at is None or w.died_at >= since}
        return _first_cause(last, self._run.root.id) if self._run else None

    def close(self) -> None:
        for _, watched in self._watched.values():
            self._watcher.forget(watched)
        self._watched, self._run = {}, None

    def _awaits_reaping(self) -> bool:
        """Whether a process is a zombie whose status this collector can only read once reaped."""
        unknown = (w.id for _, w in self._watched.values() if self._watcher.status(w) is None)
        return any((s := read_stat(each.pid)) and s.id == each and not s.alive for each in unknown)


def _interpret(status: ExitStatus | None, process: Process) -> ExitStatus | None:
    """Add the signal that an exit code of 128 + N stands for."""
    if status is None or status.code is None:
        return status
    is_wrapper = commands.is_wrapper(process)
    signal = signal_name(status.code - 128) if status.code > 128 else None
    relays = is_wrapper or commands.is_launcher(process)
    if signal not in (_FATAL_SIGNALS if relays else _CAUGHT_SIGNALS):
        return replace(status, out_of_memory=False, of_wrapper=is_wrapper)
    return replace(status, signal=signal, of_wrapper=is_wrapper)


def _first_cause(
    statuses: dict[ProcessId, ExitStatus | None], root: ProcessId
) -> ExitStatus | None:
    """Choose the status that explains the others. They are given in the order of the deaths.

    When one rank dies, its launcher stops the rest and exits with 1, and the rest may die first, of
    a broken connection. So a crash comes before all else, and then the earliest failure.
    """
    top = statuses.get(root)
    if top and top.is_success and not top.of_wrapper:
        return top  # it may stop its own workers with a signal
    failures = [each for each in statuses.values() if each and not each.is_success]
    crashes = [each for each in failures if each.out_of_memory or each.signal in CRASH_SIGNALS]
    if failures:
        return (crashes or failures)[0]
    if None in statuses.values():
        return None
    return min(filter(None, statuses.values()), key=lambda each: each.of_wrapper, default=None)
