"""What is known of where a run keeps its files, whoever found it out."""

import glob
import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Protocol

from collectors.events import RunEvent
from collectors.host.owners import Owner

FileId = tuple[int, int]  # device and inode

_MOST_MATCHES = 5000


@dataclass(frozen=True)
class LogFile:
    id: FileId
    path: Path  # to open it by; one under /proc also reaches into containers
    name: Path  # its ordinary name
    written: float
    guessed: bool = False  # it lies near the run's output, and may be anyone's
    errors_only: bool = False  # its numbers do not count

    @property
    def is_text(self) -> bool:
        return "tfevents" not in self.name.name


@dataclass(frozen=True)
class Clues:
    logs: Sequence[LogFile] = ()  # the likeliest first
    matches: Sequence[LogFile] = ()  # of a glob, newest first; only one is the run's
    named_dirs: Sequence[Path] = ()  # the owner said that its output goes here
    own_dirs: Sequence[Path] = ()  # a file that only this run writes is here
    search_dir: Path | None = None  # its checkpoints may be below, among other runs'
    hooked: bool = False  # it uses gpuward's hook
    contested: bool = False  # another job could have made the glob's match


class Subject(Protocol):
    """A run whose files are to be followed. Its methods may block."""

    @property
    def id(self) -> str: ...

    @property
    def started(self) -> float: ...

    @property
    def owns_since(self) -> float:
        """A log last written before this is an earlier run's."""

    @property
    def from_the_start(self) -> bool:
        """Whether a log that began with the run is all news, even on attaching."""

    @property
    def owner(self) -> Owner: ...

    @property
    def group(self) -> str | None: ...

    def describe(self, node: str, now: float) -> RunEvent:
        """What is known without reading its files. This one does not block."""

    @property
    def in_job(self) -> bool:
        """Jobs on other nodes often share a working folder."""

    def clues(self, known_dirs: Sequence[Path]) -> Clues: ...

    def bytes_written(self) -> int | None: ...


def log_at(path: Path, name: Path | None = None) -> Iterator[LogFile]:
    """The log there, if it is a regular file."""
    with suppress(OSError):
        about = os.stat(path)  # noqa: PTH116
        if stat.S_ISREG(about.st_mode):
            yield LogFile((about.st_dev, about.st_ino), path, name or path, about.st_mtime)


def named_log(pattern: Path, since: float) -> Clues:
    """The file of that very name, or else a glob's matches that were written since then."""
    if exact := list(log_at(pattern)):
        return Clues(exact)
    paths = islice(glob.iglob(str(pattern), recursive=True), _MOST_MATCHES)  # noqa: PTH207
    logs = {log.id: log for path in paths for log in log_at(Path(path)) if log.written >= since}
    return Clues(matches=sorted(logs.values(), key=lambda log: -log.written))
