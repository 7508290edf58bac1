"""Defines `RunSource`, and the types with which a source says where a run's files are."""

import glob
import os
import stat
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Literal, Protocol

from collectors.events import RunEvent
from collectors.host.owners import Owner
from collectors.logs.relayed import Relay
from collectors.logs.succession import Writer

FileId = tuple[int, int]  # device and inode

_MAX_MATCHES = 5000


@dataclass(frozen=True)
class LogFile:
    """A text log, a TensorBoard event file or a terminal whose content may be a run's."""

    id: FileId
    path: Path  # the path to open; a path under /proc also reaches into containers
    name: Path  # the ordinary path, which is shown to users
    written: float  # the modification time
    guessed: bool = False  # the file was only found near the run's output, and may be another's
    errors_only: bool = False  # the file is read for errors, and its steps and losses are ignored
    writer: Writer | None = field(default=None, compare=False)  # known only for a local run
    # Opens output that is not read as a plain file, such as a tmux pane. It needs a `writer`.
    open_relay: Callable[[], Relay] | None = field(default=None, compare=False)
    start: int | None = None  # the offset at which the run's output begins, if that is known

    @property
    def is_text(self) -> bool:
        return "tfevents" not in self.name.name


@dataclass(frozen=True)
class DeadEnd:
    """A place to which a run's output goes, and from which it cannot be read."""

    kind: Literal["terminal", "pane", "container"]
    cause: str = ""


@dataclass(frozen=True)
class FileLocations:
    """The result of one search for a run's logs and output folders."""

    logs: Sequence[LogFile] = ()  # the likeliest first
    matches: Sequence[LogFile] = ()  # a glob's matches, newest first; only one is the run's
    named_dirs: Sequence[Path] = ()  # the folders that the owner named for the run's output
    own_dirs: Sequence[Path] = ()  # folders that hold a file which only this run writes
    search_dir: Path | None = None  # the run's checkpoints may be below here, among other runs'
    hooked: bool = False  # the run uses gpuward's hook
    contested: bool = False  # another job could have created the glob's match
    error: Exception | None = None  # a part of the search raised this, so files may be missing
    dead_end: DeadEnd | None = None


class RunSource(Protocol):
    """A run whose files are to be followed, and the means to find them. Its methods may block."""

    @property
    def id(self) -> str: ...

    @property
    def started(self) -> float: ...

    @property
    def owns_since(self) -> float:
        """The time from which logs are this run's. One last written before is an earlier run's."""

    @property
    def from_the_start(self) -> bool:
        """Whether a log created during the run is treated as new output, even at the first read.

        Otherwise what a log holds at the first read is history, and reports no error or end.
        """

    @property
    def owner(self) -> Owner: ...

    @property
    def group(self) -> str | None:
        """The key that all parts of a distributed run share, or None."""

    def describe(self, node: str, now: float) -> RunEvent:
        """Return what is known of the run without reading its files. This does not block."""

    @property
    def in_job(self) -> bool:
        """Whether the run is in a job. Jobs on other nodes often share its working folder."""

    def clues(self, known_dirs: Sequence[Path]) -> FileLocations:
        """Search for the run's files. `known_dirs` are the output folders found so far."""

    def bytes_written(self) -> int | None:
        """Return the total bytes that the run's processes have written, or None if unknown."""


def log_at(path: Path, name: Path | None = None) -> Iterator[LogFile]:
    """Yield the log at `path` if that is a regular file, and otherwise nothing."""
    with suppress(OSError):
        info = os.stat(path)  # noqa: PTH116
        if stat.S_ISREG(info.st_mode):
            yield LogFile((info.st_dev, info.st_ino), path, name or path, info.st_mtime)


def named_log(pattern: Path, since: float) -> FileLocations:
    """Find the file with exactly this name, or else the glob's matches written since `since`."""
    if exact := list(log_at(pattern)):
        return FileLocations(exact)
    paths = islice(glob.iglob(str(pattern), recursive=True), _MAX_MATCHES)  # noqa: PTH207
    logs = {log.id: log for path in paths for log in log_at(Path(path)) if log.written >= since}
    return FileLocations(matches=sorted(logs.values(), key=lambda log: -log.written))
