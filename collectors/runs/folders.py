"""Which checkpoints are this run's.

Many runs name no output folder, and save somewhere below a working folder that they share with
others. Taking another's save for this run's would hide a hang, or end a cancel too early, so a
folder found there is adopted only on evidence.
"""

from collections.abc import Collection
from pathlib import Path

from collectors.checkpoints.scan import Checkpoint, CheckpointScanner
from collectors.runs.authorship import Authorship, Growth
from collectors.runs.clues import Clues, Subject
from collectors.runs.own_saves import OwnSaves
from collectors.runs.view import Shared

_MOST_FOLDERS = 4
_MOST_FOREIGN = 200


class OutputFolders:
    def __init__(self) -> None:
        self.claims: tuple[Path, ...] = ()  # what it names or works in, for other runs to know
        self.foreign: tuple[Path, ...] = ()  # other runs' folders below its own
        self._named: list[Path] = []
        self._proven: list[Path] = []  # a file that only this run writes is there
        self._adopted: list[Path] = []
        self._search: list[Path] = []
        self._crowded: set[Path] = set()
        self._neighbours: object = None  # what `_crowded` and `foreign` were last drawn from
        self._scanner, self._searcher = CheckpointScanner(), CheckpointScanner()
        self._seen: dict[Path, Checkpoint] | None = None
        self._authorship, self._own = Authorship(), OwnSaves()
        self._has_numbered_save = False

    @property
    def known(self) -> list[Path]:
        trusted = [folder for folder in self._named if folder not in self._crowded]
        return list(dict.fromkeys([*trusted, *self._proven, *self._adopted]))

    @property
    def unshared(self) -> list[Path]:
        """Those of `known` in which no other run has been seen to save."""
        return [each for each in self.known if not self._own.is_shared(each)]

    @property
    def is_crowded(self) -> bool:
        return bool(self._crowded)

    @property
    def trusts_its_name(self) -> bool:
        return bool(self._named) and not self._crowded

    def note(self, clues: Clues) -> None:
        """Clues run out when a process exits, so the last ones are kept."""
        self._named = list(clues.named_dirs) or self._named
        self._search = self._named or ([clues.search_dir] if clues.search_dir else self._search)
        self._proven = _newest([*self._proven, *clues.own_dirs])
        self.claims = (*self._search, *self._proven)

    def scan(self, subject: Subject, step: int | None, shared: Shared) -> list[Checkpoint]:
        """`step` is the run's own, if it can be compared with a checkpoint's."""
        if (neighbours := (self._search, self.known, shared)) != self._neighbours:
            self._neighbours = neighbours
            self._note_others(shared)
        if self.trusts_its_name:
            return self._scanner.scan(self.known, without=self.foreign)
        is_alone = not self._crowded and not subject.in_job
        if not (is_alone and self._has_numbered_save):
            self._look_around(subject, step, is_alone=is_alone)
        found = self._scanner.scan(self.known, without=self.foreign, only=self._is_own)
        self._has_numbered_save = any(each.complete and each.step for each in found)
        if is_alone:  # a run that joins it later must not cost it these
            self._own.take(each.path for each in found if each.written >= subject.started)
        return found

    def _is_own(self, path: Path) -> bool:
        return path in self._own or any(map(path.is_relative_to, self._proven))

    def _note_others(self, shared: Shared) -> None:
        ours = {*self._search, *self.known}
        self._crowded |= set(self._search) & set(shared.folders)
        self._own.note_others(self._crowded.intersection(self._named), shared.saves)
        # A folder that another run merely saves in may be where this one saves too.
        adopted = {path.parent for path in shared.saves} if self.trusts_its_name else ()
        within = tuple(f"{str(each).rstrip('/')}/" for each in ours)  # `Path.parents` is slow
        others = (*shared.folders, *adopted)
        below = (each for each in others if each not in ours and str(each).startswith(within))
        # They stay another's after that run has ended.
        self.foreign = tuple(dict.fromkeys([*self.foreign, *below]))[-_MOST_FOREIGN:]

    def _look_around(self, subject: Subject, step: int | None, *, is_alone: bool) -> None:
        places = self._adopted if self._has_numbered_save else self._search
        found = self._searcher.scan(places, since=subject.started, without=self.foreign)
        before, self._seen = self._seen, {each.path: each for each in found}
        written = subject.bytes_written()
        self._authorship.note(step, written, in_job=subject.in_job)
        if before is None:  # the other runs may not have been looked at yet
            return
        if is_alone:
            fitting = (each for each in found if written is None or 2 * written >= each.size_bytes)
            ours = [each.path for each in fitting if each.path in self._own]
        else:
            # Only the newest are listed, so an old one may come back into the list.
            newest = max((each.written for each in before.values()), default=0)
            changed = (each for each in found if each.path in before or each.written >= newest)
            growths = [Growth(each, before.get(each.path)) for each in changed]
            ours = self._own.judge(growths, self._authorship)
        self._adopted = _newest([*self._adopted, *(path.parent for path in ours)])


def _newest(folders: Collection[Path]) -> list[Path]:
    return list(dict.fromkeys(folders))[-_MOST_FOLDERS:]
