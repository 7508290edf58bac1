"""Distinguishes a run's checkpoints from other runs' in folders where several runs may save."""

import re
from collections.abc import Collection, Iterable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import TypeVar

from collectors.checkpoints import names
from collectors.run_files.authorship import Authorship, Growth

T = TypeVar("T")

_MAX_REMEMBERED = 500


@lru_cache(maxsize=4096)
def series_of(path: Path) -> Path:
    """Return the checkpoint's series: its path with the step, epoch and any decimals masked.

    lr1_step40.pt and lr1_step80.pt are in one series, and lr2_step80.pt is in another.
    """
    name = names.final_name(path.name)
    counters = {names.step_of(name, folder=True), names.epoch_of(name)}

    def masked(number: re.Match[str]) -> str:
        return "#" if "." in number[0] or int(number[0]) in counters else number[0]

    return path.parent / re.sub(r"[0-9]+(\.[0-9]+)?", masked, name)


class OwnSaves:
    """The checkpoints that count as one run's. Test a path with `in`.

    A checkpoint that has been judged keeps its verdict. Any other counts as the run's unless
    another run saves in the same folder. In such a folder, only the run's own series count.
    """

    def __init__(self) -> None:
        self._verdicts: dict[Path, bool] = {}  # whether each judged checkpoint is this run's
        # The next two are sets, kept as dicts so that the oldest entry can be dropped.
        self._series: dict[Path, bool] = {}
        self._shared_folders: dict[Path, bool] = {}
        self._others_series: set[Path] = set()

    def __contains__(self, path: Path) -> bool:
        if (verdict := self._verdicts.get(path)) is not None:
            return verdict
        return not self.is_shared(path.parent) or series_of(path) in self._series

    def is_shared(self, folder: Path) -> bool:
        """Whether another run is known to name this folder or to save in it."""
        return folder in self._shared_folders

    def note_others(self, folders: Iterable[Path], saves: Collection[Path]) -> None:
        """Record the folders that other runs name too, and the checkpoints that they claim."""
        self._others_series = set(map(series_of, saves))
        for folder in (*folders, *(path.parent for path in saves)):
            _remember(self._shared_folders, folder, value=True)

    def mark_own(self, paths: Iterable[Path]) -> None:
        """Record these checkpoints, and their series, as this run's."""
        for path in paths:
            _remember(self._verdicts, path, value=True)
            _remember(self._series, series_of(path), value=True)

    def judge(self, growths: Sequence[Growth], authorship: Authorship) -> list[Path]:
        """Weigh one poll's evidence. Returns the checkpoints that it shows to be this run's."""
        likely = []
        for growth in growths:
            path, series = growth.now.path, series_of(growth.now.path)
            is_another_runs = series in self._others_series and series not in self._series
            if not is_another_runs and authorship.is_likely(growth):
                likely.append(growth)
            elif path not in self._verdicts and authorship.is_unlikely(growth):
                _remember(self._verdicts, path, value=False)
                _remember(self._shared_folders, path.parent, value=True)
        paths = [growth.now.path for growth in likely]
        folders = [path.parent for path in paths]
        # Runs of a sweep may save at the same step. If several series grew, and this run cannot
        # account for them all, only the series that are already known to be its own count.
        if len(set(map(series_of, paths))) > 1 and (
            len(set(folders)) > 1 or not authorship.wrote_all(likely)
        ):
            paths = [path for path in paths if series_of(path) in self._series]
            for folder in folders:
                if folders.count(folder) > 1:
                    _remember(self._shared_folders, folder, value=True)
        self.mark_own(paths)
        return paths


def _remember(known: dict[T, bool], key: T, *, value: bool) -> None:
    """Set a key as the newest entry, and drop the oldest entry if there are too many."""
    known.pop(key, None)
    known[key] = value
    if len(known) > _MAX_REMEMBERED:
        del known[next(iter(known))]
