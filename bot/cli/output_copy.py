"""The file to which `gpuward watch --log-file` appends its output."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import TextIO

from bot.cli.errors import UsageError
from collectors.run_files.locations import FileId


class OutputCopy:
    """Appends lines to a file, which may be in a folder that the run has yet to create.

    That folder is not created here, because many trainers refuse an output folder that exists.
    The lines wait in memory until it appears.
    """

    def __init__(self, path: Path, run_paths: Iterable[Path], own_files: set[FileId]) -> None:
        """`run_paths` are the run's log and output folder. The file's id goes into `own_files`."""
        self._path, self._own_files = path, own_files
        self._file: TextIO | None = None
        self._waiting: list[str] = []
        try:
            self._open()
        except FileNotFoundError:
            if not any(each.is_relative_to(path.parent) for each in run_paths):
                raise UsageError(
                    f"--log-file: the folder {path.parent} does not exist. Create it first."
                ) from None
        except OSError as error:
            raise UsageError(f"--log-file: cannot write to it: {error.strerror}.") from None

    @property
    def is_open(self) -> bool:
        return self._file is not None

    def write(self, line: str) -> None:
        self._waiting.append(f"{line}\n")
        with suppress(OSError):  # a missing folder or a full disk must not stop the watch
            file = self._file or self._open()
            lines, self._waiting = self._waiting, []
            file.writelines(lines)
            file.flush()

    def close(self) -> None:
        if self._file:
            with suppress(OSError):
                self._file.close()

    def _open(self) -> TextIO:
        self._file = self._path.open("a", encoding="utf-8", errors="replace")
        stat = os.fstat(self._file.fileno())
        self._own_files.add((stat.st_dev, stat.st_ino))
        return self._file
