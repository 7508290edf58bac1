"""Listing the checkpoints in a run's output folders."""

import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

from collectors.checkpoints import names
from collectors.checkpoints.checkpoint import Checkpoint
from collectors.checkpoints.contents import Contents, measure
from collectors.checkpoints.disk import Disk, stamp_of
from collectors.checkpoints.layouts import Finding, Proof, examine
from collectors.checkpoints.names import SENTINEL
from collectors.checkpoints.search import Save, find_saves

__all__ = ["SENTINEL", "Checkpoint", "CheckpointScanner"]

_NEWEST = 8
_SETTLED_S = 5.0
_ABANDONED_S = 600.0


class CheckpointScanner:
    """Remembers what it has read, so that an unchanged tree costs only stats."""

    def __init__(self) -> None:
        self._disk = Disk()
        self._contents: dict[Path, Contents] = {}
        self._listed: set[Path] = set()

    def scan(
        self,
        folders: Iterable[Path],
        *,
        since: float | None = None,
        now: float | None = None,
        without: Iterable[Path] = (),
        only: Callable[[Path], bool] | None = None,
    ) -> list[Checkpoint]:
        """The newest few checkpoints, oldest first, less those before `since` or in `without`."""
        now = time.time() if now is None else now
        visited = {stamp.identity for stamp in map(stamp_of, without) if stamp}
        saves = [save for folder in folders for save in find_saves(folder, self._disk, visited)]
        saves = [save for save in saves if only(save.path)] if only else saves
        if not saves:  # as for most of a new run's polls
            self._contents, self._listed = {}, set()
            self._disk.forget_unused()
            return []
        measured = filter(None, (self._measure(save, now) for save in saves))
        # Names break ties between coarse times: checkpoint-9 comes before checkpoint-10.
        waiting = sorted(measured, key=lambda c: (c.written, len(c.save.path.name), c.save.path))
        self._contents = {each.save.path: each for each in waiting}
        found: list[Checkpoint] = []
        while waiting and len(found) < _NEWEST:
            contents = waiting.pop()
            if since is not None and contents.written < since:
                break
            earlier = [each for each in waiting if each.save.series == contents.save.series]
            if finding := examine(contents, earlier, self._disk):
                found.insert(0, _describe(contents, finding, now))
        self._listed = {each.path for each in found}
        self._disk.forget_unused()
        found = [self._held_by_siblings(each, found, now) for each in found]
        return [
            replace(each, abandoned=self._is_abandoned(each, found[place + 1 :], now))
            for place, each in enumerate(found)
        ]

    def _measure(self, save: Save, now: float) -> Contents | None:
        before = self._contents.get(save.path)
        if before and before.save == save and save.path not in self._listed:
            settled = before.quiet_s(now) >= _SETTLED_S
            if settled and before.looks_unchanged():
                return before
        return measure(save, self._disk, now, before)

    def _held_by_siblings(
        self, checkpoint: Checkpoint, found: list[Checkpoint], now: float
    ) -> Checkpoint:
        """Files of one step belong together while one grows, whatever else their names say."""
        numbers = _numbers(checkpoint)
        if checkpoint.complete and checkpoint.layout == "file" and numbers:
            for other in found:
                beside = other.path.parent == checkpoint.path.parent
                growing = self._contents[other.path].quiet_s(now) < _SETTLED_S
                if beside and growing and not other.complete and _numbers(other) == numbers:
                    return replace(checkpoint, complete=False, settling=True)
        return checkpoint

    def _is_abandoned(self, checkpoint: Checkpoint, newer: list[Checkpoint], now: float) -> bool:
        if checkpoint.complete or checkpoint.settling:
            return False
        contents = self._contents[checkpoint.path]
        quiet_s = contents.quiet_s(now)
        rivals = [c for c in newer if c.complete and c.path.parent == checkpoint.path.parent]
        if quiet_s >= _SETTLED_S:
            return quiet_s >= _ABANDONED_S or bool(rivals)
        # Saves in the background overlap, so one that was seen growing gets its time.
        return not contents.grew and any(_is_further(each, checkpoint) for each in rivals)


def _describe(contents: Contents, finding: Finding, now: float) -> Checkpoint:
    path, state = contents.save.path, finding.state
    step = names.step_of(path.name, folder=not contents.save.files)
    settling = finding.proof is Proof.IF_QUIET and contents.quiet_s(now) < _SETTLED_S
    return Checkpoint(
        path=path,
        step=state.step if step is None else step,
        size_bytes=contents.size_bytes,
        written=contents.written,
        complete=finding.proof is not Proof.UNFINISHED and not settling,
        ranks=finding.ranks,
        total_steps=state.total_steps,
        epoch=names.epoch_of(path.name),
        loss=state.loss,
        layout=finding.layout,
        stopped_early=state.stopped_early,
        settling=settling,
        weights_only=finding.weights_only,
    )


def _numbers(checkpoint: Checkpoint) -> list[str]:
    return [part for part in names.save_key(checkpoint.path.name).split() if part.isdecimal()]


def _is_further(one: Checkpoint, other: Checkpoint) -> bool:
    pairs = ((one.step, other.step), (one.epoch, other.epoch))
    return any(a is not None and b is not None and a > b for a, b in pairs)
