"""Gathers the evidence of a save for one cancel: the run's checkpoints, open files and log."""

import math
import time
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from collectors.cancel.evidence import SaveVerifier, Verdict, is_new
from collectors.cancel.observations import Progress
from collectors.cancel.open_files import files_being_written
from collectors.cancel.plans import Plan
from collectors.cancel.shapes import shape_of
from collectors.cancel.status import BETWEEN_FILES_S, SaveReading, is_in_place
from collectors.checkpoints import names
from collectors.checkpoints.disk import stamp_of
from collectors.checkpoints.scan import Checkpoint, CheckpointScanner
from collectors.host.lanes import Lane, in_thread
from collectors.host.owners import Owner
from collectors.host.processes import ProcessId
from collectors.run_files.own_saves import series_of

ReadProgress = Callable[[], Awaitable[Progress]]

# For this long, a new path that is named like the run's saves may be one that has just begun.
_JUST_BEGUN_S = 60.0


@dataclass
class _Candidate:
    """A path that may be a save, but is not one of the run's checkpoints so far."""

    seen_at: float
    reads_unowned: int = 0  # the reads at which it was a checkpoint, but not the run's own


class SaveReader:
    """Reads one run's checkpoints with its owner's rights, and remembers the earlier reads."""

    def __init__(self, owner: Owner, now: Callable[[], float] = time.monotonic) -> None:
        self._now = now
        self._lane = Lane(owner)
        self._scanner = CheckpointScanner()
        self._verifier = SaveVerifier(now)
        self._others_scanner = CheckpointScanner()
        self._candidates: dict[Path, _Candidate] | None = None
        self._fingerprint = ""
        # The log's position now, and at its first read after the checkpoints last changed.
        self._position: str | None = None
        self._position_after_change: str | None = None

    async def with_existing_saves(self, plan: Plan, step: int | None) -> Plan:
        """Return the plan with the checkpoints that exist now, which new ones are compared with."""
        return await self._lane.run(lambda: _with_saves(plan, self._scan(plan), step))

    async def read(
        self,
        plan: Plan,
        processes: Callable[[], Iterable[ProcessId]],
        read_progress: ReadProgress | None,
        *,
        exited: bool,
    ) -> SaveReading:
        """Judge the run's checkpoints. Without `read_progress`, the log is not consulted."""
        found = await self._lane.run(partial(self._scan, plan))
        is_status = read_progress is not None
        just_begun = await self._lane.run(lambda: self._just_begun(plan, found, is_status))
        being_written: set[Path] = set()
        progress = None
        # Most of a long wait passes with nothing new, and then these two costly reads are skipped.
        if any(is_new(each, plan) or is_in_place(each) for each in found):
            being_written = await in_thread(lambda: files_being_written(processes()))
            if read_progress:
                # The log is read after the files, so that later progress is known to follow them.
                progress = await read_progress()
        judge = partial(self._verifier.judge, plan, found, being_written, progress, exited=exited)
        verdicts = await self._lane.run(judge)
        if not plan.signalled:
            verdicts = _without_temporary_successors(verdicts)
        emptied = None if found else await self._lane.run(partial(_just_emptied, plan))
        reading = SaveReading(verdicts, just_begun, has_saved=plan.has_saved, just_emptied=emptied)
        return replace(reading, has_moved_on=self._has_moved_on(reading.fingerprint, progress))

    def _scan(self, plan: Plan) -> list[Checkpoint]:
        paths: list[Path] = []

        def is_own(path: Path) -> bool:
            paths.append(path)
            return plan.owns(path)

        found = _scan_folders(self._scanner, plan, is_own)
        before = self._candidates or {}
        seen_at = -math.inf if self._candidates is None else self._now()
        self._candidates = {path: before.get(path) or _Candidate(seen_at) for path in paths}
        # A checkpoint that later drops out of the scan's newest few is not a save that has begun.
        self._candidates |= {each.path: _Candidate(-math.inf) for each in found}
        return found

    def _just_begun(self, plan: Plan, found: list[Checkpoint], is_status: bool) -> list[Path]:
        """The new paths that are named like the run's saves, and may be its next one.

        The run's files are read before each status. A checkpoint that is still not the run's own
        after that is another run's.
        """
        series = {series_of(each.path) for each in found}
        recent = {
            path: each
            for path, each in (self._candidates or {}).items()
            if self._now() - each.seen_at < _JUST_BEGUN_S and series_of(path) in series
        }
        if is_status and (unowned := {path for path in recent if not plan.owns(path)}):
            for checkpoint in _scan_folders(self._others_scanner, plan, unowned.__contains__):
                recent[checkpoint.path].reads_unowned += 1
        return sorted(path for path, each in recent.items() if each.reads_unowned < 2)

    def _has_moved_on(self, fingerprint: str, progress: Progress | None) -> bool:
        """Whether the run has logged progress since its checkpoints last changed."""
        if fingerprint != self._fingerprint:
            self._fingerprint, self._position_after_change = fingerprint, None
        if progress:
            self._position = progress.position
            self._position_after_change = self._position_after_change or progress.position
        return self._position_after_change not in (None, self._position)


def _scan_folders(
    scanner: CheckpointScanner, plan: Plan, only: Callable[[Path], bool]
) -> list[Checkpoint]:
    return scanner.scan(
        map(Path, plan.output_dirs), without=map(Path, plan.foreign_dirs), only=only
    )


def _just_emptied(plan: Plan) -> Path | None:
    """For a run with no checkpoint now: the folder in which it may just have deleted its last."""
    for folder in map(Path, plan.output_dirs if plan.has_saved else ()):
        if (stamp := stamp_of(folder)) and time.time() - stamp.written < BETWEEN_FILES_S:
            return folder
    return None


def _without_temporary_successors(verdicts: list[Verdict]) -> list[Verdict]:
    """Leave out a next save that is being written under a temporary name, once one has counted.

    Its writer never resumes from that name, so a kill harms nothing. A run that begins each
    background save as soon as the last has ended could otherwise never be stopped.
    """
    counted = {series_of(each.checkpoint.path) for each in verdicts if each.state == "saved"}

    def is_successor(path: Path) -> bool:
        final = path.parent / names.final_name(path.name)
        return names.is_temporary(path.name) and series_of(final) in counted

    return [each for each in verdicts if not is_successor(each.checkpoint.path)]


def _with_saves(plan: Plan, existing: list[Checkpoint], step: int | None) -> Plan:
    # A save that is under way is left out, so that it counts as new once it completes.
    whole = [each for each in existing if each.complete or each.settling]
    known = {(each.path, each.written): each for each in plan.earlier}
    earlier = [
        known.get((str(each.path), each.written)) or shape_of(each).with_digests() for each in whole
    ]
    abandoned = [each for each in existing if each.abandoned]
    # The step that the run has passed is the lower of the log's and the last checkpoint's, since
    # the two may count steps differently.
    own_steps = [each.step for each in whole if each.complete and each.written >= plan.run_started]
    fields = {
        "already_there": {str(each.path): each.written for each in (*whole, *abandoned)},
        "passed_step": min(step or 0, (own_steps[-1] or 0) + 1) if own_steps else 0,
        "earlier": earlier,
    }
    return plan.model_copy(update=fields)
