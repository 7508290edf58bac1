"""Opening users' files. Call these in a `Lane` that has the owner's rights."""

import errno
import os
import re
import stat
from dataclasses import dataclass
from io import FileIO
from pathlib import Path

from collectors.host.processes import read_link, read_proc


def open_regular(path: str | Path) -> FileIO:
    """Open a regular file. Pipes, terminals and devices are refused without being opened."""
    # Opening a FIFO would release its writer, so the type is checked on a bare handle.
    handle = os.open(path, os.O_PATH)
    try:
        if not stat.S_ISREG(os.fstat(handle).st_mode):
            raise OSError(errno.EINVAL, "Not a regular file", str(path))
        return FileIO(f"/proc/thread-self/fd/{handle}")
    finally:
        os.close(handle)


def read_whole(path: str | Path, most_bytes: int) -> bytes | None:
    """None if the file is missing, unreadable, not regular or too large."""
    try:
        with open_regular(path) as file:
            size = os.fstat(file.fileno()).st_size
            return file.read(size) if size <= most_bytes else None
    except OSError:
        return None


def as_seen_by(pid: int, path: str) -> Path | None:
    """Our name for a path that a process names, which differs if it is in a container.

    None if the path is relative and the process's folder is not ours to see.
    """
    if not path.startswith("/"):
        if (cwd := read_link(pid, "cwd")) is None:
            return None
        path = f"{cwd}/{path}"
    inside = Path(os.path.normpath(path))
    through = Path(f"/proc/{pid}/root{inside}")
    anchor = next((each for each in (through, *through.parents) if each.exists()), through)
    unmade = through.relative_to(anchor)
    # A name of our own outlives the container, and is the one people can use.
    for candidate in (inside, *_through_mounts(pid, inside)):
        ours = candidate.parents[len(unmade.parts) - 1] if unmade.parts else candidate
        if ours.exists() and ours.samefile(anchor):
            return candidate
    return through


@dataclass(frozen=True)
class _Mount:
    device: str
    root: Path  # the part of the device that is mounted
    point: Path


def _through_mounts(pid: int, inside: Path) -> list[Path]:
    holding = [mount for mount in _mounts(pid) if inside.is_relative_to(mount.point)]
    if not holding:
        return []
    theirs = max(reversed(holding), key=lambda mount: len(mount.point.parts))
    on_device = theirs.root / inside.relative_to(theirs.point)
    return [
        mount.point / on_device.relative_to(mount.root)
        for mount in _mounts(os.getpid())
        if mount.device == theirs.device and on_device.is_relative_to(mount.root)
    ]


def _mounts(pid: int) -> list[_Mount]:
    def unescape(field: str) -> Path:
        return Path(re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), field))

    rows = (line.split(" ") for line in (read_proc(pid, "mountinfo") or "").split("\n") if line)
    return [_Mount(row[2], unescape(row[3]), unescape(row[4])) for row in rows]


def printable(path: str | Path) -> str:
    """File names are bytes. Those that are not UTF-8 would break JSON."""
    return os.fsencode(path).decode(errors="replace")
