"""Lists folders, and caches what was read from a file or folder until it changes."""

import codecs
import os
import stat
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple, TypeVar, cast

_MAX_ENTRIES = 50_000
# Timestamps are coarse, so a folder can change twice within this time and keep one timestamp.
_TICK_S = 2.0
_CLOCK_SKEW_S = 3600.0  # the allowance for a file server's clock differing from this node's

# Python imports a codec on first use, which fails in a thread that has another user's rights if
# Python's own folder is closed to that user. zipfile needs cp437, and json picks among the others.
_JSON_CODECS = ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")
for _codec in ("cp437", *_JSON_CODECS):
    codecs.lookup(_codec)

T = TypeVar("T")


class Stamp(NamedTuple):
    """The metadata of a file or folder that changes whenever its content may have changed."""

    size: int
    written: float  # the modification time
    changed_ns: int  # the inode's change time
    identity: tuple[int, int]  # the device and inode
    is_folder: bool


class Listing(NamedTuple):
    """The names in one folder, by kind. Symbolic links are not followed."""

    files: list[str]
    folders: list[str]
    links: list[str]


@dataclass
class _CacheEntry:
    """The result of one read, and the stamp that the path had then."""

    stamp: Stamp
    value: object
    first_seen: float  # when this stamp was first seen, by the monotonic clock
    trusted: bool  # false while a folder could still change without changing its stamp


def stamp_of(path: Path) -> Stamp | None:
    """Return the stamp of a regular file or folder, or None for anything else or on an error."""
    try:
        status = os.stat(path)  # noqa: PTH116 (faster, and called for every folder at every poll)
    except (OSError, ValueError):
        return None
    is_folder = stat.S_ISDIR(status.st_mode)
    if not is_folder and not stat.S_ISREG(status.st_mode):
        return None
    identity = (status.st_dev, status.st_ino)
    return Stamp(status.st_size, status.st_mtime, status.st_ctime_ns, identity, is_folder)


def list_folder(folder: Path) -> Listing:
    """List the folder, up to `_MAX_ENTRIES` entries. Raises OSError if it cannot be read."""
    listing = Listing([], [], [])
    with os.scandir(folder) as entries:
        for entry in islice(entries, _MAX_ENTRIES):
            if entry.is_symlink():
                listing.links.append(entry.name)
            elif entry.is_dir():
                listing.folders.append(entry.name)
            elif entry.is_file():
                listing.files.append(entry.name)
    return listing


class ReadCache:
    """A cache of what was read from files and folders, valid while their stamps stay the same."""

    def __init__(self) -> None:
        self._previous_scan: dict[tuple[Path, object], _CacheEntry] = {}
        self._this_scan: dict[tuple[Path, object], _CacheEntry] = {}

    def read(self, path: Path, stamp: Stamp, reader: Callable[[Path], T]) -> T | None:
        """Return `reader(path)`, from the cache if the path still has this stamp.

        Returns None if the read raises any exception. That failure is not cached.
        """
        key = (path, reader)
        entry = self._this_scan.get(key) or self._previous_scan.get(key)
        if entry is None or entry.stamp != stamp or not entry.trusted:
            now = time.monotonic()
            first_seen = entry.first_seen if entry and entry.stamp == stamp else now
            trusted = (
                not stamp.is_folder
                or now - first_seen > _TICK_S
                or time.time() - stamp.changed_ns / 1e9 > _CLOCK_SKEW_S
            )
            try:
                entry = _CacheEntry(stamp, reader(path), first_seen, trusted)
            except Exception:  # a malformed file can make a parser raise almost anything
                return None
        self._this_scan[key] = entry
        return cast("T", entry.value)

    def forget_unused(self) -> None:
        """Drop the entries that were not used since the previous call. Call it after each scan."""
        self._previous_scan, self._this_scan = self._this_scan, {}
