"""Follows each restart in the background until it has a verdict, and acts on that verdict."""

import asyncio
import logging
import signal
import time
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from pathlib import Path

from collectors.common.units import MINUTE
from collectors.host.exit_status import ExitStatus
from collectors.host.exits import ExitWatcher, WatchedProcess
from collectors.host.failures import Failures
from collectors.host.files import creation_time
from collectors.host.lanes import Lane, in_thread
from collectors.host.processes import live_stat, send_signal
from collectors.restart import hidden_folder
from collectors.restart.attempt_log import mark_end
from collectors.restart.monitor import KnownFiles, ResumeMonitor
from collectors.restart.recorder import Recorder, is_attempt_of
from collectors.restart.records import Attempt, LogMark, RunRecord
from collectors.restart.verdict import Finding
from collectors.run_files.followed import FollowedRuns
from collectors.runs.family import family

log = logging.getLogger(__name__)

_POLL_S = 0.1
_SLOW_POLL_S, _SLOW_AFTER_S = 0.3, 10 * MINUTE  # a job may wait in the queue for hours
_MAX_REST_S = 0.5
_REAP_WAIT_S = 1.0
_CHECK = "It cannot be checked whether it has resumed"


class Verifier:
    """Watches the attempts that have no verdict yet, one task for each."""

    def __init__(self, recorder: Recorder, runs: FollowedRuns, patterns: Sequence[str]) -> None:
        self._recorder, self._runs, self._patterns = recorder, runs, patterns
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self.has_seen_training = asyncio.Event()  # set whenever an attempt is found to be training

    def watch(self, run: str) -> None:
        """Watch the run's attempt, unless that is being done or is over."""
        if run not in self._tasks and self._recorder.attempts[run].relaunch.verdict is None:
            self._tasks[run] = asyncio.create_task(self._watch(run))
            self._tasks[run].add_done_callback(lambda _: self._tasks.pop(run))

    async def stop_watching(self, run: str) -> None:
        if task := self._tasks.get(run):
            task.cancel()
            await asyncio.wait([task])

    def close(self) -> None:
        for task in self._tasks.values():
            task.cancel()

    async def add_logs(self, run: str, paths: Sequence[str]) -> None:
        """Read these logs of the new attempt too."""
        record, attempt = self._recorder.records[run], self._recorder.attempts[run]
        known = {mark.path for mark in attempt.marks}
        if new := [path for path in dict.fromkeys(paths) if path not in known]:
            marks = await in_thread(lambda: [_mark(path, attempt) for path in new], record.owner)
            attempt = self._recorder.attempts[run]
            merged = {mark.path: mark for mark in (*marks, *attempt.marks)}
            changed = attempt.model_copy(update={"marks": list(merged.values())})
            await self._recorder.put_attempt(run, changed)

    async def conclude(self, run: str, finding: Finding, error: str | None = None) -> None:
        """Act on a finding, and then store it. After a crash in between, it is found again."""
        record, attempt = self._recorder.records[run], self._recorder.attempts[run]
        notes = [*attempt.relaunch.notes, *filter(None, [finding.note])]
        changes = {"verdict": finding.verdict, "step": finding.step, "error": error, "notes": notes}
        if finding.verdict == "from_start" and attempt.process and self._is_alive(attempt):
            living = await in_thread(partial(family, [attempt.process], record.owner.uid))
            send_signal(living, signal.SIGKILL)
            log.info("Killed pid %s, which did not resume.", attempt.process.pid)
        if finding.verdict in ("resumed", "unclear"):
            self.has_seen_training.set()
        if finding.verdict == "resumed" and attempt.spare_folder:
            await in_thread(
                partial(hidden_folder.remove_spare, Path(attempt.spare_folder)), record.owner
            )
            changes["spare_copy"] = None
        relaunch = attempt.relaunch.model_copy(update=changes)
        await self._recorder.put_attempt(run, attempt.model_copy(update={"relaunch": relaunch}))

    async def _watch(self, run: str) -> None:
        record, attempt = self._recorder.records[run], self._recorder.attempts[run]
        monitor, lane = ResumeMonitor(record, attempt, self._patterns), Lane(record.owner)
        failures = Failures(f"Run {run}")
        with closing(ExitWatcher(time.time)) as exits:
            watched = exits.watch(attempt.process) if attempt.process else None
            while (latest := self._recorder.attempts.get(run)) and not latest.relaunch.verdict:
                began = time.monotonic()
                with failures.attempt(_CHECK):
                    around = self._known_files(record, latest)
                    has_exited = self.has_exited(latest)
                    poll = partial(monitor.poll, latest.marks, around, has_exited=has_exited)
                    finding = await lane.run(poll)
                    if finding and finding.verdict == "exited":
                        status = await _exit_status(exits, watched) if watched else None
                        error = monitor.error or _describe_exit(status, monitor.last_line)
                        await self.conclude(run, finding, error)
                    elif finding:
                        await self.conclude(run, finding)
                is_slow = time.time() - latest.at > _SLOW_AFTER_S
                # A look at a huge folder is slow, and must not take up a whole core.
                rest_s = min(2 * (time.monotonic() - began), _MAX_REST_S)
                await asyncio.sleep(max(_SLOW_POLL_S if is_slow else _POLL_S, rest_s))

    def _is_alive(self, attempt: Attempt) -> bool:
        is_same_boot = attempt.boot == self._recorder.boot
        return is_same_boot and attempt.process is not None and bool(live_stat(attempt.process))

    def has_exited(self, attempt: Attempt) -> bool:
        """Whether the new process has ended. Only its scheduler knows that of a job."""
        return attempt.process is not None and not self._is_alive(attempt)

    def _known_files(self, record: RunRecord, attempt: Attempt) -> KnownFiles:
        own: list[Path] = []
        others_dirs: list[Path] = []
        others_logs: list[str] = []
        for key, followed in self._runs.live.items():
            if followed.ended or key == record.run or (run := followed.local) is None:
                continue
            files = followed.view
            if is_attempt_of(run, record, attempt):
                own += [*files.output_dirs, *(save.parent for save in files.own_saves or ())]
            elif record.job is None or run.job is None or run.job.job != record.job:
                others_dirs += files.output_dirs
                logs = files.logs.items()
                others_logs += [name for file, name in logs if file not in files.guessed_logs]
        return KnownFiles(own, others_dirs, others_logs)


def _mark(path: str, attempt: Attempt) -> LogMark:
    """Return where the new attempt's output begins in a log that was named after its start."""
    now = mark_end(path)
    if same := next((each for each in attempt.marks if each.inode == now.inode), None):
        return same.model_copy(update={"path": path})
    created = creation_time(Path(path))
    # In an older file, what was there cannot be told from what is new, so both are left out.
    return LogMark(path=path) if created is not None and created >= attempt.at else now


async def _exit_status(exits: ExitWatcher, watched: WatchedProcess) -> ExitStatus | None:
    """Return the status. Some kernels give it only once the process has been reaped."""
    deadline = time.monotonic() + _REAP_WAIT_S
    while (status := exits.status(watched)) is None and time.monotonic() < deadline:
        await asyncio.sleep(_POLL_S)
    return status


def _describe_exit(status: ExitStatus | None, last_line: str | None) -> str:
    if status is None:
        return last_line or "it printed nothing, and its exit status is unknown"
    how = f"killed by {status.signal}" if status.signal else f"exit status {status.code}"
    return f"{how}: {last_line}" if last_line else how
