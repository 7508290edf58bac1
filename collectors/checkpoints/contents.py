"""Tracks the files of one save from scan to scan."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from collectors.checkpoints import names
from collectors.checkpoints.disk import ReadCache, Stamp, list_folder, stamp_of
from collectors.checkpoints.search import Save

_MAX_FILES = 4096
_MAX_FOLDERS = 256
# Extensions that hold tensors inside a save's folder, but do not make a loose file a save.
_OTHER_PAYLOADS = frozenset({".distcp", ".msgpack", ".npz", ".pickle", ".pdparams", ".eqx"})
# A modification time counts as proof of age only beyond this. A file server's clock may differ from
# this node's, and its clients can show cached times for up to a minute.
_TRUSTED_AGE_S = 60.0


class Contents:
    """A snapshot of one save's files. A new snapshot replaces it when any of them changes.

    `before` is the previous snapshot of the same save, if there was one.
    """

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
        # A folder's own time is used only if there are no files. Deleting a file from an old
        # checkpoint changes that time, and must not make the checkpoint look new.
        stamps = files or folders
        self._newest = max(stamps, key=lambda path: stamps[path].written)
        self.written = stamps[self._newest].written
        self._first_seen = now
        # Whether the size changed, in either direction, since the previous snapshot.
        self.grew: bool = before is not None and before.size_bytes != self.size_bytes
        # If only some files were rewritten, the others may be about to be.
        old_files = before.files if before else {}
        unchanged = [old_files[path] == files[path] for path in files if path in old_files]
        self.partly_rewritten: bool = any(unchanged) and not all(unchanged)

    @cached_property
    def file_names(self) -> list[str]:
        return [path.name for path in self.files]

    @cached_property
    def payload(self) -> list[Path]:
        """The files that hold tensors, judging by their extensions."""
        return [p for p in self.files if names.extension(p.name) or p.suffix in _OTHER_PAYLOADS]

    @cached_property
    def top_names(self) -> frozenset[str]:
        """The names of the files that lie directly in the save's folder."""
        return frozenset(path.name for path in self.files if path.parent == self.save.path)

    @cached_property
    def has_fsdp_model(self) -> bool:
        """Whether it holds an FSDP model as accelerate and the Trainer name it."""
        entries = (*self.top_names, *(path.name for path in self.folders if path != self.save.path))
        return any(map(names.FSDP_MODEL.fullmatch, entries))

    @cached_property
    def resume_files(self) -> list[Path]:
        """The files that a trainer resumes from, without exports that may be added afterwards."""
        shards = [p for p in self.payload if p.name.endswith((".distcp", *names.DEEPSPEED_ENDINGS))]
        optimizer = [path for path in self.payload if path.name.startswith("optimizer")]
        weights = [path for path in self.payload if names.WEIGHTS.fullmatch(path.name)]
        return optimizer + (shards or weights)

    @cached_property
    def dcp_groups(self) -> dict[Path, list[Path]]:
        """The DCP shards, by the metadata file that is written after them, if it exists or not."""
        groups: dict[Path, list[Path]] = {}
        for path in self.payload:
            if path.suffix == ".distcp":
                # Ranks that save without collectives each write their own: `__3.metadata`.
                own = path.with_name(f"{path.name.rpartition('_')[0]}.metadata")
                metadata = own if own in self.files else path.with_name(".metadata")
                groups.setdefault(metadata, []).append(path)
        return groups

    @cached_property
    def roles(self) -> frozenset[str]:
        """The kinds of file in this save, for comparison with other saves (see `names.role`)."""
        roles = {names.role(path.name) for path in self.payload}
        if names.TRAINER_STATE in self.file_names:
            roles.add(names.TRAINER_STATE)
        return frozenset(roles)

    def repeats(self, earlier: Sequence["Contents"]) -> bool:
        """Return whether the earlier saves show that this run's saves have no further files."""
        return bool(earlier) and all(each.roles == self.roles for each in earlier[-2:])

    def quiet_s(self, now: float) -> float:
        """Return how long the files are known to have been unchanged."""
        age = now - self.written
        return max(now - self._first_seen, age if age > _TRUSTED_AGE_S and not self.grew else 0)

    def looks_unchanged(self) -> bool:
        """Check cheaply whether an old save is unchanged.

        For a folder, only the folder and its newest file are checked. A save that is written again
        ends with the same file.
        """
        if self.save.files:
            return all(stamp_of(path) == stamp for path, stamp in self.files.items())
        known = {**self.folders, **self.files}
        return all(stamp_of(path) == known[path] for path in (self.save.path, self._newest))


def measure(save: Save, disk: ReadCache, now: float, before: Contents | None) -> Contents | None:
    """Return a snapshot of the save's files, which is `before` itself if nothing has changed.

    Returns None if the save no longer exists, since trainers delete their old checkpoints.
    """
    files: dict[Path, Stamp] = {}
    folders: dict[Path, Stamp] = {}
    paths = list(save.files)
    queue = [] if save.files else [save.path]
    while queue and len(folders) < _MAX_FOLDERS and len(paths) < _MAX_FILES:
        folder = queue.pop(0)
        if (stamp := stamp_of(folder)) is None:
            continue
        folders[folder] = stamp
        inner_files, inner_folders = disk.read(folder, stamp, _entries) or ([], [])
        if save.entries and folder == save.path:
            inner_files = [path for path in inner_files if path.name in save.entries]
            inner_folders = [path for path in inner_folders if path.name in save.entries]
        paths += inner_files
        queue += inner_folders
    for path in paths:
        if (stamp := stamp_of(path)) and not stamp.is_folder:
            files[path] = stamp
    if before and (before.files, before.folders) == (files, folders):
        return before
    return Contents(save, files, folders, now, before) if files or folders else None


def _entries(folder: Path) -> tuple[list[Path], list[Path]]:
    """Return the folder's files and subfolders, up to the limits."""
    listing = list_folder(folder)
    # Names without digits come first, so that the limit never cuts off a marker such as `.metadata`
    # in favour of numbered shards.
    files = sorted(listing.files + listing.links, key=lambda name: any(map(str.isdigit, name)))
    return (
        [folder / name for name in files[:_MAX_FILES] if not name.startswith("._")],
        [folder / name for name in listing.folders[:_MAX_FOLDERS] if not name.startswith(".")],
    )
