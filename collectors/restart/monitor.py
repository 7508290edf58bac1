"""Watches a new attempt's logs and saves until they show whether it has resumed."""

import math
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from collectors.checkpoints import names
from collectors.checkpoints.scan import Checkpoint, CheckpointScanner
from collectors.restart.attempt_log import AttemptLog
from collectors.restart.records import Attempt, LogMark, RunRecord
from collectors.restart.verdict import Expectation, Finding, judge_log, judge_save
from collectors.run_files.own_saves import series_of

_MISSED_AFTER_S = 2.0  # a watch that begins later than this may have missed a save
_BUFFER_WAIT_S = 30.0  # after a save that proves nothing, the time for a buffered log to do so


@dataclass(frozen=True)
class KnownFiles:
    """What the collector's ordinary watchers know at one moment."""

    own_dirs: Collection[Path] = ()  # the new attempt's folders, which may be new ones
    others_dirs: Collection[Path] = ()  # the folders in which other live runs save
    others_logs: Collection[str] = ()


class ResumeMonitor:
    """Gathers the evidence on one attempt. Call it in a lane that has the owner's rights."""

    def __init__(self, record: RunRecord, attempt: Attempt, patterns: Sequence[str]) -> None:
        self._attempt, self._patterns = attempt, patterns
        self._checkpoint = Path(attempt.checkpoint)
        old = record.progress
        if old.step is None and old.epoch is None:  # its log could not be read
            old = old.model_copy(update={"total_steps": attempt.total_steps})
        self._expected = Expectation(
            attempt.relaunch.checkpoint.step,
            attempt.epoch,
            old,
            attempt.at,
            attempt.replays_nothing,
        )
        self._logs: dict[str, AttemptLog] = {}
        self._scanner = CheckpointScanner()
        self._seen_empty: set[Path] = set()  # the folders that were watched before any save
        self._began_late = time.time() - attempt.at > _MISSED_AFTER_S
        self._saved_again_at: float | None = None  # when it was first seen to save to no purpose

    def poll(
        self, marks: Sequence[LogMark], around: KnownFiles, *, has_exited: bool
    ) -> Finding | None:
        """Look once, and return a finding if there is one. There is one if it `has_exited`."""
        now = time.time()
        # The saves are read first, so that the logs are known to be at least as recent.
        saves = self._new_saves(around)
        logs = [self._log_at(mark) for mark in marks if mark.path not in around.others_logs]
        for log in logs:
            log.poll(now)
            while has_exited and log.is_behind:
                log.poll(now)
        if any(each.step is not None and each.step == self._expected.step for each in saves):
            self._expected = replace(self._expected, saved_again=True)
        at = math.inf if has_exited else now
        findings = [judge_log(log.points, self._expected, at) for log in logs]
        from_logs = _agreed([each for each in findings if each])
        if any(log.is_behind for log in logs) and from_logs is None:
            return None
        finding = self._with_saves(from_logs, saves, now, has_exited=has_exited)
        has_crashed = (
            has_exited and self.error and not (finding and finding.verdict == "from_start")
        )
        if has_crashed:
            return Finding("exited", finding.step if finding else None)
        if finding or not has_exited:
            return finding
        has_trained = any(p.loss is not None and p.step != 0 for log in logs for p in log.points)
        if has_trained or saves:
            return Finding("unclear", note="It has ended already.")
        return Finding("exited")

    @property
    def error(self) -> str | None:
        return next(filter(None, (log.error for log in self._logs.values())), None)

    @property
    def last_line(self) -> str | None:
        logs = reversed(self._logs.values())  # stderr is the later one
        return next(filter(None, (log.last_line for log in logs)), None)

    def _log_at(self, mark: LogMark) -> AttemptLog:
        if mark.path not in self._logs:
            self._logs[mark.path] = AttemptLog(mark, self._patterns)
        return self._logs[mark.path]

    def _new_saves(self, around: KnownFiles) -> list[Checkpoint]:
        """Return the attempt's saves that are named like its checkpoint, whole or just begun."""
        folders = {self._checkpoint.parent, *around.own_dirs}.difference(around.others_dirs)
        series = series_of(self._checkpoint).name

        def is_in_series(path: Path) -> bool:
            return path.parent in folders and series_of(path).name == series

        found = self._scanner.scan(folders, only=is_in_series)
        self._seen_empty |= folders.difference(each.path.parent for each in found)
        return [each for each in found if each.written > self._attempt.saved_at and each.step != 0]

    def _with_saves(
        self, from_logs: Finding | None, saves: list[Checkpoint], now: float, *, has_exited: bool
    ) -> Finding | None:
        """Add the evidence of the saves. No trainer saves while it skips batches."""
        places = [
            judge_save((each.step, names.epoch_of(each.path.name)), self._expected)
            for each in saves
        ]
        if "before" in places:
            if from_logs and from_logs.midway:
                return from_logs
            if from_logs and from_logs.verdict == "resumed":
                return Finding("unclear", from_logs.step, "Its saves are numbered from the start.")
            return Finding("from_start", saves[places.index("before")].step)
        if from_logs and (from_logs.verdict != "unclear" or from_logs.midway):
            return from_logs
        if "same" in places:
            self._saved_again_at = self._saved_again_at or now
        if "after" in places and self._saved_again_at is None:
            first = saves[places.index("after")]
            if self._is_first_save(first, now):
                return Finding("resumed", first.step)
            self._saved_again_at = now
        if self._saved_again_at and (has_exited or now - self._saved_again_at > _BUFFER_WAIT_S):
            return from_logs or Finding("unclear")
        return from_logs

    def _is_first_save(self, save: Checkpoint, now: float) -> bool:
        """Whether no earlier save of a fresh start can have come and gone unseen."""
        if save.step and self._expected.is_too_soon_for(save.step, now):
            return True
        if any(log.has_loaded for log in self._logs.values()):
            return True
        if save.path.parent in self._seen_empty:
            return True
        # A fresh start would have rotated the checkpoint away, or saved over it on its way.
        in_same_folder = save.path.parent == self._checkpoint.parent
        return in_same_folder and (not self._began_late or self._checkpoint.exists())


def _agreed(findings: Sequence[Finding]) -> Finding | None:
    """Merge the findings of several logs. Any doubt spares the run."""
    by_verdict = {each.verdict: each for each in findings}
    fresh, resumed = by_verdict.get("from_start"), by_verdict.get("resumed")
    midway = next((each for each in findings if each.midway), None)
    if fresh and (resumed or midway):
        return replace(fresh, verdict="unclear", note="Its logs disagree.", midway=True)
    return fresh or resumed or midway or by_verdict.get("unclear")
