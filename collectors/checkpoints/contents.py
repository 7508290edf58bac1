"""Following the files of one save from scan to scan."""

from functools import cached_property
from pathlib import Path

from collectors.checkpoints import names
from collectors.checkpoints.disk import Disk, Stamp, list_folder, stamp_of
from collectors.checkpoints.search import Save

_MOST_FILES = 4096
_MOST_FOLDERS = 256
_OTHER_PAYLOADS = frozenset({".distcp", ".msgpack", ".npz", ".pickle", ".pdparams", ".eqx"})
# A file server's clock may differ from ours, and its clients show old times for up to a minute.
_TRUSTED_AGE_S = 60.0


class Contents:
    """A save's files as they stand. It is replaced when any of them changes."""

    def __init__(
        self,
        save: Save,
        files: dict[Path, Stamp],
        folders: dict[Path, Stamp],
        now: float,
        before: "Contents | None",
    ) -> None:
        self.save = save
        self.files = files
        self.folders = folders
        self.size_bytes = sum(stamp.size for stamp in files.values())
        # Not the folder's own time: tidying an old checkpoint does not make it a new one.
        dated = files or folders
        self._newest = max(dated, key=lambda path: dated[path].written)
        self.written = dated[self._newest].written
        self._seen = now
        self.grew: bool = before is not None and before.size_bytes != self.size_bytes
        # Some of its files were written again, and the others may be about to be.
        kept = [before.files[p] == s for p, s in files.items() if before and p in before.files]
        self.partly_rewritten: bool = before is not None and any(kept) and not all(kept)

    @cached_property
    def file_names(self) -> list[str]:
        return [path.name for path in self.files]

    @cached_property
    def payload(self) -> list[Path]:
        """The files that hold tensors, going by their names."""
        return [p for p in self.files if names.extension(p.name) or p.suffix in _OTHER_PAYLOADS]

    @cached_property
    def roles(self) -> frozenset[str]:
        state = [names.TRAINER_STATE] * (names.TRAINER_STATE in self.file_names)
        return frozenset([*(names.role(path.name) for path in self.payload), *state])

    def quiet_s(self, now: float) -> float:
        age = now - self.written
        return max(now - self._seen, age if age > _TRUSTED_AGE_S and not self.grew else 0)

    def looks_unchanged(self) -> bool:
        """A cheap test for old saves: one that is written again ends with the same file."""
        if self.save.files:
            return all(stamp_of(path) == stamp for path, stamp in self.files.items())
        known = {**self.folders, **self.files}
        return all(stamp_of(path) == known[path] for path in (self.save.path, self._newest))


def measure(save: Save, disk: Disk, now: float, before: Contents | None) -> Contents | None:
    """None if it has gone: trainers delete their old checkpoints."""
    files: dict[Path, Stamp] = {}
    folders: dict[Path, Stamp] = {}
    paths = list(save.files)
    waiting = [] if save.files else [save.path]
    while waiting and len(folders) < _MOST_FOLDERS and len(paths) < _MOST_FILES:
        folder = waiting.pop(0)
        if (stamp := stamp_of(folder)) is None:
            continue
        folders[folder] = stamp
        inner_files, inner_folders = disk.read(folder, stamp, _entries) or ([], [])
        paths += inner_files
        waiting += inner_folders
    for path in paths:
        if (stamp := stamp_of(path)) and not stamp.is_folder:
            files[path] = stamp
    if before and (before.files, before.folders) == (files, folders):
        return before
    return Contents(save, files, folders, now, before) if files or folders else None


def _entries(folder: Path) -> tuple[list[Path], list[Path]]:
    listing = list_folder(folder)
    # Markers have no number in their names, and must not be what the bound cuts off.
    files = sorted(listing.files + listing.links, key=lambda name: any(map(str.isdigit, name)))
    return (
        [folder / name for name in files[:_MOST_FILES] if not name.startswith("._")],
        [folder / name for name in listing.folders[:_MOST_FOLDERS] if not name.startswith(".")],
    )
