"""What is known of where a run keeps its files, whoever found it out."""

import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

FileId = tuple[int, int]  # device and inode


@dataclass(frozen=True)
class LogFile:
    id: FileId
    path: Path  # to open it by; one under /proc also reaches into containers
    name: Path  # its ordinary name
    written: float

    @property
    def is_text(self) -> bool:
        return "tfevents" not in self.name.name


@dataclass(frozen=True)
class Clues:
    logs: Sequence[LogFile] = ()  # the likeliest first
    named_dirs: Sequence[Path] = ()  # the owner said that its output goes here
    own_dirs: Sequence[Path] = ()  # a file that only this run writes is here
    search_dir: Path | None = None  # its checkpoints may be below, among other runs'


class Subject(Protocol):
    """A run whose files are to be followed. Its methods may block."""

    @property
    def id(self) -> str: ...

    @property
    def started(self) -> float: ...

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
