"""Decides which folders and checkpoints are a run's.

Many runs name no output folder, and save somewhere below a working folder that other runs share.
Taking another run's save for this run's would hide a hang, or end a cancel too early. A folder
found by searching is therefore adopted only on evidence.
"""

from collections.abc import Collection
from pathlib import Path

from collectors.checkpoints.scan import Checkpoint, CheckpointScanner
from collectors.run_files.authorship import Authorship, Growth
from collectors.run_files.locations import FileLocations, RunSource
from collectors.run_files.own_saves import OwnSaves
from collectors.run_files.view import OtherRunsFiles

_MAX_FOLDERS = 4
_MAX_FOREIGN = 200


class OutputFolders:
    """One run's output folders, and the search for them."""

    def __init__(self) -> None:
        # The folders that this run names or works in. Other runs' watchers are shown these.
        self.claims: tuple[Path, ...] = ()
        self.foreign: tuple[Path, ...] = ()  # other runs' folders below this run's
        self._named: list[Path] = []  # named as the run's output folder
        self._proven: list[Path] = []  # each holds a file that only this run writes
        # The proven folders that another run has claimed too, as when Hydra starts two at once.
        self._disproved: set[Path] = set()
        self._adopted: list[Path] = []  # each holds a checkpoint judged to be this run's
        self._search_roots: list[Path] = []  # the named folders, or else the working folder
        self._contested: set[Path] = set()  # search roots that another run has claimed too
        self._others_inputs: object = None  # the inputs of the latest `_note_others`
        self._scanner = CheckpointScanner()  # lists the known folders
        self._searcher = CheckpointScanner()  # searches for more folders
        self._seen: dict[Path, Checkpoint] | None = None  # the result of the latest search
        self._authorship = Authorship()
        self._own_saves = OwnSaves()
        self._has_numbered_save = False

    @property
    def known(self) -> list[Path]:
        """The folders in which the run is known to save."""
        if not (self._named or self._proven or self._adopted):
            return []
        trusted = [folder for folder in self._named if folder not in self._contested]
        return list(dict.fromkeys([*trusted, *self._own_folders, *self._adopted]))

    @property
    def summary(self) -> object:
        """A value that changes whenever `claims`, `foreign` or `has_own_named_folder` does."""
        return self.claims, self.foreign, self.has_own_named_folder

    @property
    def unshared(self) -> list[Path]:
        """The known folders in which no other run has been seen to save."""
        return [folder for folder in self.known if not self._own_saves.is_shared(folder)]

    @property
    def is_contested(self) -> bool:
        """Whether another run has claimed this run's named folder or working folder too."""
        return bool(self._contested)

    @property
    def has_own_named_folder(self) -> bool:
        """Whether the run names an output folder that no other run claims."""
        return bool(self._named) and not self._contested

    def note(self, clues: FileLocations) -> None:
        """Record newly found folders. Earlier ones are kept, as an exited process shows none."""
        self._named = list(clues.named_dirs) or self._named
        if self._named:
            self._search_roots = self._named
        elif clues.search_dir:
            self._search_roots = [clues.search_dir]
        self._proven = _latest_folders([*self._proven, *clues.own_dirs])
        self.claims = (*self._search_roots, *self._proven)

    def scan(
        self, subject: RunSource, step: int | None, shared: OtherRunsFiles
    ) -> list[Checkpoint]:
        """Return the run's newest checkpoints, oldest first.

        `step` is the run's latest step, or None if that cannot be compared with a checkpoint's.
        """
        if (inputs := (self._search_roots, self.known, shared)) != self._others_inputs:
            self._others_inputs = inputs
            self._note_others(shared)
        if self.has_own_named_folder:
            return self._scanner.scan(self.known, without=self.foreign)
        is_alone = not self._contested and not subject.in_job
        if not (is_alone and self._has_numbered_save):
            self._search_for_folders(subject, step, is_alone=is_alone)
        found = self._scanner.scan(self.known, without=self.foreign, only=self._is_own)
        if not found:
            self._has_numbered_save = False
            return found
        self._has_numbered_save = any(each.complete and each.step for each in found)
        if is_alone:
            # These checkpoints must remain this run's if another run later joins the folder.
            self._own_saves.mark_own(each.path for each in found if each.written >= subject.started)
        return found

    def _is_own(self, path: Path) -> bool:
        return path in self._own_saves or any(map(path.is_relative_to, self._own_folders))

    @property
    def _own_folders(self) -> list[Path]:
        return [folder for folder in self._proven if folder not in self._disproved]

    def _note_others(self, shared: OtherRunsFiles) -> None:
        """Update which folders are shared with other runs, and which belong to other runs."""
        self._disproved = self._disproved.union(shared.folders).intersection(self._proven)
        own_folders = {*self._search_roots, *self._proven, *self.known}
        self._contested |= set(self._search_roots) & set(shared.folders)
        self._own_saves.note_others(self._contested.intersection(self._named), shared.saves)
        # A folder that another run only saves in may be where this run saves too. It counts as
        # foreign only if this run has a named folder of its own.
        others_save_dirs = (
            {path.parent for path in shared.saves} if self.has_own_named_folder else ()
        )
        # Paths are compared as strings, because `Path.parents` is slow.
        prefixes = tuple(f"{str(path).rstrip('/')}/" for path in own_folders)
        others = (*shared.folders, *others_save_dirs)
        below = (
            path for path in others if path not in own_folders and str(path).startswith(prefixes)
        )
        # A folder stays foreign after the other run has ended.
        self.foreign = tuple(dict.fromkeys([*self.foreign, *below]))[-_MAX_FOREIGN:]

    def _search_for_folders(self, subject: RunSource, step: int | None, *, is_alone: bool) -> None:
        """Look for checkpoints written since the run began, and adopt the folders of its own."""
        places = self._adopted if self._has_numbered_save else self._search_roots
        found = self._searcher.scan(places, since=subject.started, without=self.foreign)
        before, self._seen = self._seen, {each.path: each for each in found}
        written = subject.bytes_written()
        self._authorship.note(step, written, in_job=subject.in_job)
        if before is None:  # at the first search, other runs may not have made their claims yet
            return
        if not found:
            return
        if is_alone:
            # The run cannot be the author of a checkpoint that is far larger than all it wrote.
            plausible = (
                each for each in found if written is None or 2 * written >= each.size_bytes
            )
            own_paths = [each.path for each in plausible if each.path in self._own_saves]
        else:
            # A scan lists only the newest checkpoints, so an old one can re-enter the list. Such a
            # checkpoint has not grown, and is left out.
            newest = max((each.written for each in before.values()), default=0)
            changed = (each for each in found if each.path in before or each.written >= newest)
            growths = [Growth(each, before.get(each.path)) for each in changed]
            own_paths = self._own_saves.judge(growths, self._authorship)
        self._adopted = _latest_folders([*self._adopted, *(path.parent for path in own_paths)])


def _latest_folders(folders: Collection[Path]) -> list[Path]:
    return list(dict.fromkeys(folders))[-_MAX_FOLDERS:]
