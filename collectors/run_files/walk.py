"""Searches folders for logs, within limits, since a folder may be huge."""

import os
import re
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path

from collectors.run_files.locations import LogFile, log_at

LOG_NAME = re.compile(
    r".*\.(log|out)|(.*[_.-])?(log|logs|metrics|results?|history|progress)\.(txt|jsonl|csv)"
    r"|log[_.-].*\.(txt|jsonl)",
    re.IGNORECASE,
)
_SKIPPED_FOLDERS = re.compile(
    r"\..*|__pycache__|node_modules|site-packages|venv|(mini|ana)conda\d?"
)
_MAX_DEPTH = 5
_MAX_FOLDERS = 400  # in one search
_MAX_GUESSES = 3  # in each folder
_MAX_ENTRIES = 2000  # in each folder


def event_files(folders: Iterable[Path]) -> Iterator[Path]:
    """Yield the TensorBoard files below these folders, recently changed subfolders first."""
    queue = deque((folder, 0) for folder in dict.fromkeys(folders))
    for _ in range(_MAX_FOLDERS):
        if not queue:
            return
        folder, depth = queue.popleft()
        subfolders: list[tuple[float, Path]] = []
        for entry in _entries(folder):
            with suppress(OSError):
                if "tfevents" in entry.name:
                    yield Path(entry.path)
                elif (
                    entry.is_dir()
                    and depth < _MAX_DEPTH
                    and not _SKIPPED_FOLDERS.fullmatch(entry.name)
                ):
                    subfolders.append((entry.stat().st_mtime, Path(entry.path)))
        newest = sorted(subfolders, reverse=True)[: _MAX_FOLDERS // 10]
        queue += [(path, depth + 1) for _, path in newest]


def logs_in(folder: Path) -> list[LogFile]:
    """Return the files directly in the folder that are named like logs, newest first."""
    named = (Path(entry.path) for entry in _entries(folder) if LOG_NAME.fullmatch(entry.name))
    return sorted((log for path in named for log in log_at(path)), key=lambda log: -log.written)


def guess_logs(folders: Iterable[Path], since: float) -> Iterator[LogFile]:
    """Yield each folder's newest few logs that were written after `since`, marked as guessed."""
    for folder in dict.fromkeys(folders):
        recent = (log for log in logs_in(folder) if log.written > since)
        yield from (replace(log, guessed=True) for log in islice(recent, _MAX_GUESSES))


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    with suppress(OSError), os.scandir(folder) as entries:
        return list(islice(entries, _MAX_ENTRIES))
    return []
