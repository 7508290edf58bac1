"""Reading files and folders once for as long as they stay the same."""

import os
import stat
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple, TypeVar, cast

_MOST_ENTRIES = 50_000
# Timestamps are coarse: a folder can change twice and show one time.
_TICK_S = 2.0
_CLOCK_SKEW_S = 3600.0

T = TypeVar("T")


class Stamp(NamedTuple):
    """It differs whenever the content may."""

    size: int
    written: float
    changed_ns: int
    identity: tuple[int, int]
    is_folder: bool


class Listing(NamedTuple):
    files: list[str]
    folders: list[str]
    links: list[str]


@dataclass
class _Memory:
    stamp: Stamp
    value: object
    first_seen: float
    trusted: bool


def stamp_of(path: Path) -> Stamp | None:
    """None unless it is a regular file or a folder."""
    try:
        about = path.stat()
    except (OSError, ValueError):
        return None
    is_folder = stat.S_ISDIR(about.st_mode)
    if not is_folder and not stat.S_ISREG(about.st_mode):
        return None
    identity = (about.st_dev, about.st_ino)
    return Stamp(about.st_size, about.st_mtime, about.st_ctime_ns, identity, is_folder)


def list_folder(folder: Path) -> Listing:
    listing = Listing([], [], [])
    with os.scandir(folder) as entries:
        for entry in islice(entries, _MOST_ENTRIES):
            if entry.is_symlink():
                listing.links.append(entry.name)
            elif entry.is_dir():
                listing.folders.append(entry.name)
            elif entry.is_file():
                listing.files.append(entry.name)
    return listing


class Disk:
    def __init__(self) -> None:
        self._kept: dict[tuple[Path, object], _Memory] = {}
        self._used: dict[tuple[Path, object], _Memory] = {}

    def read(self, path: Path, stamp: Stamp, reader: Callable[[Path], T]) -> T | None:
        """What `reader` makes of it. None if it cannot be read, which is tried again next time."""
        key = (path, reader)
        memory = self._used.get(key) or self._kept.get(key)
        if memory is None or memory.stamp != stamp or not memory.trusted:
            now = time.monotonic()
            first_seen = memory.first_seen if memory and memory.stamp == stamp else now
            trusted = (
                not stamp.is_folder
                or now - first_seen > _TICK_S
                or time.time() - stamp.changed_ns / 1e9 > _CLOCK_SKEW_S
            )
            try:
                memory = _Memory(stamp, reader(path), first_seen, trusted)
            except OSError:
                return None
        self._used[key] = memory
        return cast("T", memory.value)

    def forget_unused(self) -> None:
        self._kept, self._used = self._used, {}
