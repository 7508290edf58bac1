"""Opens users' files safely, and translates paths from inside containers.

Call these functions in a `Lane` that has the owner's rights.
"""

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

_MAX_SYMLINKS = 40  # the kernel's own limit for one path

# From statx(2).
_AT_FDCWD = -100
_STATX_BTIME = 0x800
_STATX_BYTES = 256  # the size of `struct statx`
_BTIME_OFFSET = 80  # of `stx_btime` in that struct


def open_regular(path: str | Path) -> FileIO:
    """Open a regular file. Pipes, terminals and devices are refused without being opened."""
    # Opening a FIFO would unblock its writer, so the type is checked on an O_PATH descriptor.
    handle = os.open(path, os.O_PATH)
    try:
        if not stat.S_ISREG(os.fstat(handle).st_mode):
            raise OSError(errno.EINVAL, "Not a regular file", str(path))
        return FileIO(f"/proc/thread-self/fd/{handle}")
    finally:
        os.close(handle)


def read_whole(path: str | Path, most_bytes: int) -> bytes | None:
    """Return a file's content, or None if it is missing, unreadable, not regular or too large."""
    try:
        with open_regular(path) as file:
            size = os.fstat(file.fileno()).st_size
            return file.read(size) if size <= most_bytes else None
    except OSError:
        return None


def as_seen_by(pid: int, path: str) -> Path | None:
    """Translate a path that process `pid` uses into a path that this process can open.

    The two differ if the process is in a container or a chroot. The path need not exist yet.
    Returns None if the process has ended, or if its file system cannot be inspected.
    """
    if (root := read_link(pid, "root")) is None:
        same_mounts = read_proc(pid, "mountinfo") == read_proc(os.getpid(), "mountinfo")
        return Path(os.path.normpath(path)) if same_mounts and path.startswith("/") else None
    if root == "/" and (plain := _path_if_same_mounts(pid, path)):
        return plain
    proc_root = Path(f"/proc/{pid}/root")
    named = _absolute(pid, path, proc_root, root)
    if named is None or (inside := _resolve(proc_root, named)) is None:
        return None
    via_proc = proc_root / inside.relative_to("/")
    existing = next(filter(_exists, (via_proc, *via_proc.parents)), via_proc)
    if not existing.is_relative_to(proc_root):
        return None
    missing_depth = len(via_proc.relative_to(existing).parts)
    # Prefer a host path to one under /proc/PID/root: it outlives the container, and people can
    # use it. A candidate is right if it leads to the same existing file or ancestor folder.
    likely = Path(os.path.normpath(named)), root / inside.relative_to("/")
    for candidate in chain(likely, _host_paths_by_mount(pid, inside)):
        with suppress(OSError, IndexError):
            if (candidate, *candidate.parents)[missing_depth].samefile(existing):
                return candidate
    return via_proc


def _path_if_same_mounts(pid: int, path: str) -> Path | None:
    """Return the path if the process shares this one's mounts and the path has no symlinks.

    This is the usual case, and the fast one.
    """
    mounts = read_link(pid, "ns/mnt")
    if mounts is None or mounts != read_link(os.getpid(), "ns/mnt"):
        return None
    named = (read_link(pid, "cwd") or "") if path == "." else path
    with suppress(OSError):
        if named.startswith("/") and os.path.realpath(named, strict=True) == named:
            return Path(named)
    return None


def _exists(path: Path) -> bool:
    return os.path.exists(path)  # noqa: PTH110 (Path.exists raises if permission is denied)


def _absolute(pid: int, path: str, proc_root: Path, root: str) -> Path | None:
    """Return the path as an absolute path from the process's own root, or None.

    /proc shows the files of a chrooted process with the chroot's prefix, which is removed here.
    """
    named = Path(path)
    if named.is_absolute():
        from_proc = named.is_relative_to(root) and not _exists(Path(f"{proc_root}{named}"))
        return "/" / named.relative_to(root) if from_proc else named
    # Shells do not expand the tilde in `--output_dir=~/out`. Most trainers expand it themselves,
    # and the rest create a folder named `~`.
    if named.parts[:1] == ("~",) and not _exists(Path(f"/proc/{pid}/cwd/{named}")):
        process = read_process(pid)
        if process and (home := process.environ.get("HOME", "")).startswith("/"):
            return Path(home, *named.parts[1:])
    cwd = read_link(pid, "cwd")
    if cwd is None or not Path(cwd).is_relative_to(root):
        return None
    return "/" / Path(cwd).relative_to(root) / named


def _resolve(proc_root: Path, named: Path) -> Path | None:
    """Resolve symlinks as the process would, or return None if there are too many.

    The kernel would resolve an absolute symlink from this process's root instead.
    """
    resolved = Path("/")
    remaining = list(reversed(named.parts))
    links = 0
    while remaining and links <= _MAX_SYMLINKS:
        part = remaining.pop()
        if part.startswith("/") or part == "..":
            resolved = resolved.parent if part == ".." else Path("/")
            continue
        try:
            remaining += reversed(Path(f"{proc_root}{resolved / part}").readlink().parts)
            links += 1
        except OSError:
            resolved /= part
    return None if remaining else resolved


@dataclass(frozen=True)
class _Mount:
    """One line of /proc/PID/mountinfo."""

    device: str
    root: Path  # the part of the device that is mounted
    point: Path


def _host_paths_by_mount(pid: int, inside: Path) -> Iterator[Path]:
    """Yield this process's paths to `inside`, through other mounts of the same device."""
    containing = [mount for mount in _mounts(pid) if inside.is_relative_to(mount.point)]
    if not containing:
        return
    process_mount = max(reversed(containing), key=lambda mount: len(mount.point.parts))
    on_device = process_mount.root / inside.relative_to(process_mount.point)
    for mount in _mounts(os.getpid()):
        if mount.device == process_mount.device and on_device.is_relative_to(mount.root):
            yield mount.point / on_device.relative_to(mount.root)


def _mounts(pid: int) -> list[_Mount]:
    def unescape(field: str) -> Path:
        return Path(re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), field))

    rows = (line.split(" ") for line in (read_proc(pid, "mountinfo") or "").split("\n") if line)
    return [_Mount(row[2], unescape(row[3]), unescape(row[4])) for row in rows]


def printable(path: str | Path) -> str:
    """Return the path with any bytes that are not UTF-8 replaced, since they would break JSON."""
    return os.fsencode(path).decode(errors="replace")


def creation_time(path: Path) -> float | None:
    """Return when a file was created, or None if its file system does not record that.

    Python's `os.stat` lacks the creation time on Linux, so this calls statx.
    """
    answer = ctypes.create_string_buffer(_STATX_BYTES)
    statx = getattr(ctypes.CDLL(None), "statx", None)
    if statx is None or statx(_AT_FDCWD, os.fsencode(path), 0, _STATX_BTIME, answer) != 0:
        return None
    (returned_fields,) = struct.unpack_from("I", answer)
    seconds, nanoseconds = struct.unpack_from("qI", answer, _BTIME_OFFSET)
    return seconds + nanoseconds / 1e9 if returned_fields & _STATX_BTIME and seconds else None
