"""Reaches a pod's volumes after its trainer has exited, and knows which of them go with the pod.

A path through /proc/PID/root ends with the process, which is just when its last save must be
verified. So each volume in use is held open, and is read through that descriptor. Such a path means
nothing to a person, and is shown as the pod sees it.
"""

import json
import os
import re
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel

from collectors.events import Event
from collectors.host.files import as_seen_by
from collectors.runs.local import LocalRun

R = TypeVar("R", bound=BaseModel)

VANISHING_SAVES = "Its checkpoints would be lost"  # how the blind spot about them begins

# An open volume cannot be detached from the node, so it is closed this soon after its last use.
_KEEP_OPEN_S = 15.0
_MAX_CLOSED, _MAX_ENDED_RUNS = 64, 200
_THROUGH_PROC = re.compile(r"/proc/(\d+)/root(/.*)?", re.DOTALL)


@dataclass
class _Handle:
    """A descriptor of one volume. A closed one keeps its number, so its paths lead nowhere else."""

    fd: int
    mount_path: str  # in the latest pod that used it
    is_open: bool = True

    @property
    def path(self) -> Path:
        return Path(f"/proc/{os.getpid()}/fd/{self.fd}")


@dataclass
class _Use:
    """What one run uses."""

    at: float
    handles: list[_Handle] = field(default_factory=list)
    # By folder, as this process reaches it: the storage that is deleted with the pod, or None.
    storage: dict[Path, str | None] = field(default_factory=dict)
    mounts_fd: int | None = None  # of its container's mount namespace


class Volumes:
    """The volumes of the pods whose runs are followed. Any thread may call its methods."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._handles: dict[tuple[int, int], _Handle] = {}  # by device and inode
        self._uses: dict[str, _Use] = {}  # by run id
        self._own_path = re.compile(rf"/proc/{os.getpid()}/fd/(\d+)(/?)")

    def lasting(self, run: LocalRun, path: Path) -> Path:
        """Return a path to one of the run's files that outlasts its processes. This may block."""
        if run.pod is None:
            return path
        use, pid = self._uses.setdefault(run.id, _Use(time.monotonic())), run.main.pid
        if (found := _THROUGH_PROC.fullmatch(str(path))) is None:  # this process has the volume too
            for mount_path, storage in run.pod.mounts:
                if storage and (folder := as_seen_by(pid, mount_path)):
                    use.storage[folder] = storage
            return path
        inside = Path(found[2] or "/")
        mounts = (mount for mount in run.pod.mounts if inside.is_relative_to(mount[0]))
        mount_path, storage = max(mounts, key=lambda mount: len(mount[0]))
        try:
            handle = self._open(use, f"/proc/{found[1]}/root{mount_path}", mount_path)
        except OSError:  # a single file is mounted there, or the process has just ended
            use.storage[path] = storage
            return path
        use.storage[handle.path] = storage
        # A search of the folder also enters the volumes that are mounted below it. They stay
        # mounted there only while something holds the container's mount namespace.
        for below, its_storage in run.pod.mounts:
            if below != mount_path and Path(below).is_relative_to(inside):
                use.storage[handle.path / Path(below).relative_to(mount_path)] = its_storage
                with self._lock, suppress(OSError):
                    use.mounts_fd = use.mounts_fd or os.open(f"/proc/{pid}/ns/mnt", os.O_RDONLY)
        return handle.path / inside.relative_to(mount_path)

    def aliases(self, path: Path) -> Iterator[Path]:
        """Yield the path, and the same path through each volume that is held. This may block."""
        yield path
        if self._handles and (found := _THROUGH_PROC.fullmatch(str(path))):
            for folder in path.parents[: len(Path(found[2] or "/").parents)]:
                with suppress(OSError):
                    info = folder.stat()
                    if (handle := self._handles.get((info.st_dev, info.st_ino))) and handle.is_open:
                        yield handle.path / path.relative_to(folder)

    def vanishes(self, run: str, path: Path) -> str | None:
        """Return the storage that holds a path of the run, if that is deleted with its pod."""
        storage = dict(self._uses[run].storage) if run in self._uses else {}
        return next((storage[each] for each in (path, *path.parents) if each in storage), None)

    def from_shown(self, shown: str, folders: Collection[Path]) -> str:
        """Return the path below one of a run's `folders` that is shown to people as `shown`."""
        for folder in folders:
            if Path(shown).is_relative_to(in_pod := self._in_pod(str(folder))):
                return str(folder / Path(shown).relative_to(in_pod))
        return shown

    def keep(self, run: str) -> None:
        """Keep the run's volumes open for a while longer, although it may have ended."""
        if use := self._uses.get(run):
            use.at = time.monotonic()

    def release_unused(self, live: Collection[str]) -> None:
        """Close the volumes that no live run uses, and that no request has needed lately."""
        for run in live:
            self.keep(run)
        with self._lock:
            uses, since = dict(self._uses), time.monotonic() - _KEEP_OPEN_S
            needed = {each.fd for use in uses.values() if use.at > since for each in use.handles}
            for handle in self._handles.values():
                if handle.is_open and handle.fd not in needed:
                    _replace(handle, os.open(os.devnull, os.O_PATH), is_open=False)
            for use in uses.values():
                if use.mounts_fd and use.at <= since:
                    os.close(use.mounts_fd)
                    use.mounts_fd = None
            closed = [key for key, handle in self._handles.items() if not handle.is_open]
            for key in closed[:-_MAX_CLOSED]:
                os.close(self._handles.pop(key).fd)
            for run in [run for run, use in uses.items() if use.at <= since][:-_MAX_ENDED_RUNS]:
                del self._uses[run]

    def shown(self, record: R) -> R:
        """Return an event or an answer with each path in it as the pod sees it."""
        if not self._handles or not self._own_path.search(text := record.model_dump_json()):
            return record
        return record.model_validate_json(self._in_pod(text, lambda path: json.dumps(path)[1:-1]))

    def shown_event(self, event: Event) -> Event:
        """Do as `shown` does, and add to a `run` event the warning of vanishing checkpoints."""
        if event.type == "run":
            kept_on = (self.vanishes(event.run, Path(folder)) for folder in event.output_dirs)
            if storage := next(filter(None, kept_on), None):
                warning = (
                    f"{VANISHING_SAVES}: they are on {storage}, which is deleted with its pod. "
                    "Save them on a persistent volume."
                )
                event = event.model_copy(update={"blind_spots": [warning, *event.blind_spots]})
        return self.shown(event) if event.type in ("run", "checkpoint", "disk") else event

    def _in_pod(self, text: str, quote: Callable[[str], str] = str) -> str:
        """Replace each handle's path in the text with its volume's place in the pod."""
        with self._lock:
            mount_paths = {str(each.fd): each.mount_path for each in self._handles.values()}

        def replacement(found: re.Match[str]) -> str:
            if (folder := mount_paths.get(found[1])) is None:
                return found[0]
            return quote(folder.rstrip("/") + found[2] or "/")

        return self._own_path.sub(replacement, text)

    def _open(self, use: _Use, folder: str, mount_path: str) -> _Handle:
        """Hold a volume. Pods that share one get the same handle, and so the same paths."""
        fd = os.open(folder, os.O_PATH | os.O_DIRECTORY)
        info = os.fstat(fd)
        with self._lock:
            handle = self._handles.setdefault((info.st_dev, info.st_ino), _Handle(fd, mount_path))
            if not handle.is_open:
                _replace(handle, fd, is_open=True)
            elif handle.fd != fd:
                os.close(fd)
            handle.mount_path, use.at = mount_path, time.monotonic()
            if handle not in use.handles:
                use.handles.append(handle)
        return handle


def _replace(handle: _Handle, fd: int, *, is_open: bool) -> None:
    os.dup2(fd, handle.fd, inheritable=False)
    os.close(fd)
    handle.is_open = is_open


VOLUMES = Volumes()  # one for the process, like the descriptors that it holds
