"""Lists the newest checkpoints in a run's output folders, and the state of each."""

import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

from collectors.checkpoints import names
from collectors.checkpoints.checkpoint import Checkpoint
from collectors.checkpoints.contents import Contents, measure
from collectors.checkpoints.disk import ReadCache, stamp_of
from collectors.checkpoints.layouts import Completeness, LayoutMatch, examine
from collectors.checkpoints.names import SENTINEL
from collectors.checkpoints.search import Save, find_saves

__all__ = ["SENTINEL", "Checkpoint", "CheckpointScanner"]

_MAX_CHECKPOINTS = 8
_SETTLED_S = 5.0  # a save with no sign of completion is complete after this long unchanged
_ABANDONED_S = 600.0  # an incomplete save is abandoned after this long unchanged


class CheckpointScanner:
    """Scans one run's folders repeatedly for checkpoints.

    It caches what it has read, so that an unchanged tree costs only `stat` calls.
    """

    def __init__(self) -> None:
        self._disk = ReadCache()
        self._contents: dict[Path, Contents] = {}
        self._last_returned: set[Path] = set()

    def scan(
        self,
        folders: Iterable[Path],
        *,
        since: float | None = None,
        now: float | None = None,
        without: Iterable[Path] = (),
        only: Callable[[Path], bool] | None = None,
    ) -> list[Checkpoint]:
        """Return the newest few checkpoints below `folders`, oldest first.

        Left out are those written before `since`, those in the folders in `without`, and those
        whose path `only` rejects.
        """
        now = time.time() if now is None else now
        saves: list[Save] = []
        if folders:
            visited = {stamp.identity for stamp in map(stamp_of, without) if stamp}
            for folder in folders:
                saves += find_saves(folder, self._disk, visited)
        if saves and only:
            saves = [save for save in saves if only(save.path)]
        if not saves:  # the usual case for a new run
            self._contents, self._last_returned = {}, set()
            self._disk.forget_unused()
            return []
        measured = filter(None, (self._measure(save, now) for save in saves))
        # Timestamps are coarse, so names break ties: checkpoint-9 comes before checkpoint-10.
        remaining = sorted(measured, key=lambda c: (c.written, len(c.save.path.name), c.save.path))
        self._contents = {each.save.path: each for each in remaining}
        found: list[Checkpoint] = []
        while remaining and len(found) < _MAX_CHECKPOINTS:
            contents = remaining.pop()
            if since is not None and contents.written < since:
                break
            earlier = [each for each in remaining if each.save.series == contents.save.series]
            if match := examine(contents, earlier, self._disk):
                found.insert(0, _describe(contents, match, now))
        self._last_returned = {each.path for each in found}
        self._disk.forget_unused()
        found = [self._wait_for_siblings(each, found, now) for each in found]
        return [
            replace(each, abandoned=self._is_abandoned(each, found[index + 1 :], now))
            for index, each in enumerate(found)
        ]

    def _measure(self, save: Save, now: float) -> Contents | None:
        """Return the save's contents. An old save that was not returned gets only a cheap check."""
        before = self._contents.get(save.path)
        if before and before.save == save and save.path not in self._last_returned:
            settled = before.quiet_s(now) >= _SETTLED_S
            if settled and before.looks_unchanged():
                return before
        return measure(save, self._disk, now, before)

    def _wait_for_siblings(
        self, checkpoint: Checkpoint, found: list[Checkpoint], now: float
    ) -> Checkpoint:
        """Mark a complete file as settling while another file with its numbers is being written.

        `unet_100.pt` and `vae_100.pt` are found as two saves, but probably belong together.
        """
        numbers = _numbers(checkpoint)
        if checkpoint.complete and checkpoint.layout == "file" and numbers:
            for other in found:
                same_folder = other.path.parent == checkpoint.path.parent
                growing = self._contents[other.path].quiet_s(now) < _SETTLED_S
                if same_folder and growing and not other.complete and _numbers(other) == numbers:
                    return replace(checkpoint, complete=False, settling=True)
        return checkpoint

    def _is_abandoned(self, checkpoint: Checkpoint, newer: list[Checkpoint], now: float) -> bool:
        """Return whether an incomplete save has long been idle, or a newer one has completed."""
        if checkpoint.complete or checkpoint.settling:
            return False
        contents = self._contents[checkpoint.path]
        quiet_s = contents.quiet_s(now)
        successors = [c for c in newer if c.complete and c.path.parent == checkpoint.path.parent]
        if quiet_s >= _SETTLED_S:
            return quiet_s >= _ABANDONED_S or bool(successors)
        # Background saves can overlap. So a save that changed recently is abandoned only if it was
        # not seen growing, and a save of a later step or epoch is complete.
        return not contents.grew and any(_is_further(each, checkpoint) for each in successors)


def _describe(contents: Contents, match: LayoutMatch, now: float) -> Checkpoint:
    """Build the `Checkpoint` from a save's files and its layout."""
    path, state = contents.save.path, match.state
    step = names.step_of(path.name, folder=not contents.save.files)
    settling = match.proof is Completeness.IF_QUIET and contents.quiet_s(now) < _SETTLED_S
    return Checkpoint(
        path=path,
        step=state.step if step is None else step,
        size_bytes=contents.size_bytes,
        written=contents.written,
        complete=match.proof is not Completeness.UNFINISHED and not settling,
        ranks=match.ranks,
        total_steps=state.total_steps,
        epoch=names.epoch_of(path.name),
        loss=state.loss,
        layout=match.layout,
        stopped_early=state.stopped_early,
        out_of_patience=state.out_of_patience,
        settling=settling,
        weights_only=match.weights_only,
        files=contents.files,
        series=contents.save.series,
    )


def _numbers(checkpoint: Checkpoint) -> list[str]:
    """Return the numbers in the checkpoint's name, other than ranks and shards."""
    return [part for part in names.save_key(checkpoint.path.name).split() if part.isdecimal()]


def _is_further(one: Checkpoint, other: Checkpoint) -> bool:
    """Return whether `one` has a later step or epoch than `other`."""
    pairs = ((one.step, other.step), (one.epoch, other.epoch))
    return any(a is not None and b is not None and a > b for a, b in pairs)
