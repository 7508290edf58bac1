"""Telling a run's checkpoints from others', in folders where several runs may save."""

import re
from collections.abc import Collection, Iterable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import TypeVar

from collectors.checkpoints import names
from collectors.runs.authorship import Authorship, Growth

T = TypeVar("T")

_MOST_REMEMBERED = 500


@lru_cache(maxsize=4096)
def _series(path: Path) -> Path:
    """The same for lr1_step40.pt and lr1_step80.pt, but not for lr2_step80.pt."""
    name = names.final_name(path.name)
    counters = {names.step_of(name, folder=True), names.epoch_of(name)}

    def masked(number: re.Match[str]) -> str:
        return "#" if "." in number[0] or int(number[0]) in counters else number[0]

    return path.parent / re.sub(r"[0-9]+(\.[0-9]+)?", masked, name)


class OwnSaves:
    """In a folder that another run is seen to save in, only its own series count."""

    def __init__(self) -> None:
        self._verdicts: dict[Path, bool] = {}
        self._series: dict[Path, bool] = {}
        self._shared_folders: dict[Path, bool] = {}
        self._others_series: set[Path] = set()

    def __contains__(self, path: Path) -> bool:
        if (verdict := self._verdicts.get(path)) is not None:
            return verdict
        return not self.is_shared(path.parent) or _series(path) in self._series

    def is_shared(self, folder: Path) -> bool:
        return folder in self._shared_folders

    def note_others(self, folders: Iterable[Path], saves: Collection[Path]) -> None:
        """Folders that other runs name too, and the checkpoints that they take for theirs."""
        self._others_series = set(map(_series, saves))
        for folder in (*folders, *(path.parent for path in saves)):
            _remember(self._shared_folders, folder, value=True)

    def take(self, paths: Iterable[Path]) -> None:
        for path in paths:
            _remember(self._verdicts, path, value=True)
            _remember(self._series, _series(path), value=True)

    def judge(self, growths: Sequence[Growth], authorship: Authorship) -> list[Path]:
        """Take this poll's evidence. Returns the checkpoints that it shows to be the run's own."""
        likely = []
        for each in growths:
            path, series = each.now.path, _series(each.now.path)
            anothers = series in self._others_series and series not in self._series
            if not anothers and authorship.is_likely(each):
                likely.append(each)
            elif path not in self._verdicts and authorship.is_unlikely(each):
                _remember(self._verdicts, path, value=False)
                _remember(self._shared_folders, path.parent, value=True)
        paths = [each.now.path for each in likely]
        folders = [path.parent for path in paths]
        # Runs of a sweep may save in step with each other.
        if len(set(map(_series, paths))) > 1 and (
            len(set(folders)) > 1 or not authorship.wrote_all(likely)
        ):
            paths = [path for path in paths if _series(path) in self._series]
            for folder in (each for each in folders if folders.count(each) > 1):
                _remember(self._shared_folders, folder, value=True)
        self.take(paths)
        return paths


def _remember(known: dict[T, bool], key: T, *, value: bool) -> None:
    known.pop(key, None)
    known[key] = value
    if len(known) > _MOST_REMEMBERED:
        del known[next(iter(known))]
