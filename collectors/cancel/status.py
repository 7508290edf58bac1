"""Summarises the verdicts on a run's checkpoints as the fields of a `StopStatus`."""

import hashlib
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from collectors.cancel.evidence import Verdict
from collectors.checkpoints import names
from collectors.checkpoints.checkpoint import Checkpoint
from collectors.checkpoints.resume import resume_hint
from collectors.host.files import printable
from collectors.requests import Doubt, SavedCheckpoint

_MAX_DOUBTS = 5
# A save that has not counted after this long without a change is worth reporting to the owner.
_LASTING_S = 20.0
# Within this time of a write, a run may be between two files of one save.
BETWEEN_FILES_S = 30.0


@dataclass(frozen=True)
class SaveReading:
    """One look at a run's checkpoints."""

    verdicts: Sequence[Verdict]
    # Paths that are named like the run's saves, but may be a save that has only just begun.
    just_begun: Sequence[Path] = ()
    has_moved_on: bool = False  # the run has logged progress since its checkpoints last changed
    has_saved: bool = False  # the run has had a complete checkpoint, which may be gone by now
    just_emptied: Path | None = None  # an output folder from which its last one has just gone

    @property
    def saved(self) -> Checkpoint | None:
        """The new checkpoint to resume from, if there is one."""
        saved = (each.checkpoint for each in self.verdicts if each.state == "saved")
        return max(saved, key=_preference, default=None)

    @property
    def fingerprint(self) -> str:
        """A value that changes whenever a checkpoint is begun, written, opened or deleted."""
        states = [
            (each.checkpoint.size_bytes, each.checkpoint.written, each.state == "partial")
            for each in self.verdicts
            if each.is_main
        ]
        return hashlib.sha256(repr([states, self.just_begun]).encode()).hexdigest()[:16]

    @property
    def overwritten(self) -> Path | None:
        """The checkpoint that the run may be in the middle of replacing, or else its folder."""
        main = [each for each in self.verdicts if each.is_main]
        if not main:
            return self.just_emptied
        # The run has deleted its last checkpoint to write the next, or reuses a numbered name.
        has_no_other = self.has_saved and all(each.state == "partial" for each in main)
        in_place = [each for each in main if has_no_other or is_in_place(each.checkpoint)]
        for each in in_place:
            if each.state == "partial" and not each.checkpoint.abandoned:
                return each.checkpoint.path
        recent = [
            each.checkpoint
            for each in in_place
            if each.state != "saved" and time.time() - each.checkpoint.written < BETWEEN_FILES_S
        ]
        has_several_files = sum(len(each.checkpoint.files) for each in in_place) > 1
        return recent[-1].path if recent and has_several_files and not self.has_moved_on else None


def describe_saves(reading: SaveReading, trainer: str | None, *, is_alive: bool) -> dict[str, Any]:
    """The fields of `StopStatus` that are about checkpoints."""
    verdicts, saved = reading.verdicts, reading.saved
    partial = [each.checkpoint for each in verdicts if each.state == "partial"]
    usable = [each for each in verdicts if each.state in ("old", "waiting") and each.is_main]
    complete = [each.checkpoint for each in usable if each.checkpoint.complete]
    last_good = saved or max(complete, key=_preference, default=None)
    newer = [
        each
        for each in verdicts
        if last_good is None or _preference(each.checkpoint) > _preference(last_good)
    ]
    reported = _as_saved_checkpoint(last_good, trainer) if last_good else None
    waiting = [each for each in newer if each.state == "waiting"]
    doubted = [each for each in verdicts if each.reason and each.unchanged_s is not None]
    return {
        "saved": reported if saved else None,
        "last_good": reported,
        "unfinished": [
            printable(each.checkpoint.path) for each in newer if each.state == "partial"
        ],
        "growing": bool(reading.just_begun) or not all(each.abandoned for each in partial),
        "settling": any(
            not _is_lasting(each) if is_alive else each.checkpoint.settling for each in waiting
        ),
        "written": reading.fingerprint,
        "doubts": [
            Doubt(
                path=printable(each.checkpoint.path),
                reason=each.reason,
                vetoes=each.vetoes,
                lasting=_is_lasting(each),
            )
            for each in doubted[-_MAX_DOUBTS:]
        ],
    }


def is_in_place(checkpoint: Checkpoint) -> bool:
    """Whether its name has no step or epoch. A temporary file is renamed, which harms nothing."""
    name = checkpoint.path.name
    return names.position_of(name) is None and not names.is_temporary(name)


def _is_lasting(verdict: Verdict) -> bool:
    return (verdict.unchanged_s or 0) >= _LASTING_S


def _preference(checkpoint: Checkpoint) -> tuple[bool, bool, float]:
    """Sort key, best last. Exported weights may be newer, but a run cannot resume from them."""
    return not checkpoint.weights_only, checkpoint.step is not None, checkpoint.written


def _as_saved_checkpoint(checkpoint: Checkpoint, trainer: str | None) -> SavedCheckpoint:
    # A training loop that uses gpuward's hook may write a state file that looks like the Hugging
    # Face Trainer's. The Trainer's way to resume would be wrong for it.
    hint = None if trainer == "hook" else resume_hint(replace(checkpoint, complete=True))
    return SavedCheckpoint(
        path=printable(checkpoint.path),
        step=checkpoint.step,
        resume=None if hint is None else printable(hint),
    )
