"""Opening users' files. Call these in a `Lane` that has the owner's rights."""

import ctypes
import errno
import os
import re
import stat
import struct
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from io import FileIO
from itertools import chain
from pathlib import Path

from collectors.host.processes import read_link, read_proc, read_process

_MOST_LINKS = 40

_AT_FDCWD, _STATX_BTIME, _STATX_BYTES, _BTIME_OFFSET = -100, 0x800, 256, 80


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

    The path need not exist yet. None if the process has gone, or its view is not ours to see.
    """
    if (root := read_link(pid, "root")) is None:
        same_view = read_proc(pid, "mountinfo") == read_proc(os.getpid(), "mountinfo")
        return Path(os.path.normpath(path)) if same_view and path.startswith("/") else None
    if root == "/" and (plain := _in_our_own_view(pid, path)):
        return plain
    door = Path(f"/proc/{pid}/root")
    named = _absolute(pid, path, door, root)
    if named is None or (inside := _resolve(door, named)) is None:
        return None
    through = door / inside.relative_to("/")
    anchor = next((each for each in (through, *through.parents) if _exists(each)), through)
    if not anchor.is_relative_to(door):
        return None
    unmade = len(through.relative_to(anchor).parts)
    # A name of our own outlives the container, and is the one people can use.
    likely = Path(os.path.normpath(named)), root / inside.relative_to("/")
    for candidate in chain(likely, _through_mounts(pid, inside)):
        with suppress(OSError, IndexError):
            if (candidate, *candidate.parents)[unmade].samefile(anchor):
                return candidate
    return through


def _in_our_own_view(pid: int, path: str) -> Path | None:
    """The usual case, and the quick one: it shares our mounts, and the path has no links."""
    mounts = read_link(pid, "ns/mnt")
    if mounts is None or mounts != read_link(os.getpid(), "ns/mnt"):
        return None
    named = (read_link(pid, "cwd") or "") if path == "." else path
    with suppress(OSError):
        if named.startswith("/") and os.path.realpath(named, strict=True) == named:
            return Path(named)
    return None


def _exists(path: Path) -> bool:
    return os.path.exists(path)  # noqa: PTH110 (pathlib's raises at a folder we may not enter)


def _absolute(pid: int, path: str, door: Path, root: str) -> Path | None:
    """The path from the process's own root. /proc names a chroot's files from ours."""
    named = Path(path)
    if named.is_absolute():
        from_proc = named.is_relative_to(root) and not _exists(Path(f"{door}{named}"))
        return "/" / named.relative_to(root) if from_proc else named
    # No shell expands `--output_dir=~/out`. Most trainers do; the rest make a folder named `~`.
    if named.parts[:1] == ("~",) and not _exists(Path(f"/proc/{pid}/cwd/{named}")):
        process = read_process(pid)
        if process and (home := process.environ.get("HOME", "")).startswith("/"):
            return Path(home, *named.parts[1:])
    cwd = read_link(pid, "cwd")
    if cwd is None or not Path(cwd).is_relative_to(root):
        return None
    return "/" / Path(cwd).relative_to(root) / named


def _resolve(door: Path, named: Path) -> Path | None:
    """Follow links as the process would: the kernel would start an absolute one at our root."""
    resolved, waiting, links = Path("/"), list(reversed(named.parts)), 0
    while waiting and links <= _MOST_LINKS:
        part = waiting.pop()
        if part.startswith("/") or part == "..":
            resolved = resolved.parent if part == ".." else Path("/")
            continue
        try:
            waiting += reversed(Path(f"{door}{resolved / part}").readlink().parts)
            links += 1
        except OSError:
            resolved /= part
    return None if waiting else resolved


@dataclass(frozen=True)
class _Mount:
    device: str
    root: Path  # the part of the device that is mounted
    point: Path


def _through_mounts(pid: int, inside: Path) -> Iterator[Path]:
    holding = [mount for mount in _mounts(pid) if inside.is_relative_to(mount.point)]
    if not holding:
        return
    theirs = max(reversed(holding), key=lambda mount: len(mount.point.parts))
    on_device = theirs.root / inside.relative_to(theirs.point)
    for mount in _mounts(os.getpid()):
        if mount.device == theirs.device and on_device.is_relative_to(mount.root):
            yield mount.point / on_device.relative_to(mount.root)


def _mounts(pid: int) -> list[_Mount]:
    def unescape(field: str) -> Path:
        return Path(re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), field))

    rows = (line.split(" ") for line in (read_proc(pid, "mountinfo") or "").split("\n") if line)
    return [_Mount(row[2], unescape(row[3]), unescape(row[4])) for row in rows]


def printable(path: str | Path) -> str:
    """File names are bytes. Those that are not UTF-8 would break JSON."""
    return os.fsencode(path).decode(errors="replace")


def born_at(path: Path) -> float | None:
    """When a file was created, where its file system says. Python's `stat` does not ask."""
    answer = ctypes.create_string_buffer(_STATX_BYTES)
    statx = getattr(ctypes.CDLL(None), "statx", None)
    if statx is None or statx(_AT_FDCWD, os.fsencode(path), 0, _STATX_BTIME, answer) != 0:
        return None
    (given,) = struct.unpack_from("I", answer)
    seconds, nanoseconds = struct.unpack_from("qI", answer, _BTIME_OFFSET)
    return seconds + nanoseconds / 1e9 if given & _STATX_BTIME and seconds else None
