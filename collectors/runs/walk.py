"""Looking for logs in folders that may be huge."""

import os
import re
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path

from collectors.runs.clues import LogFile, log_at

LOG_NAME = re.compile(
    r".*\.(log|out)|(.*[_.-])?(log|logs|metrics|results?|history|progress)\.(txt|jsonl|csv)"
    r"|log[_.-].*\.(txt|jsonl)",
    re.IGNORECASE,
)
_NOT_OUTPUT = re.compile(r"\..*|__pycache__|node_modules|site-packages|venv|(mini|ana)conda\d?")
_DEPTH = 5
_MOST_FOLDERS = 400
_MOST_GUESSES = 3
_MOST_ENTRIES = 2000


def event_files(folders: Iterable[Path]) -> Iterator[Path]:
    """TensorBoard files below these folders. Recently changed folders are searched first."""
    waiting = deque((folder, 0) for folder in dict.fromkeys(folders))
    for _ in range(_MOST_FOLDERS):
        if not waiting:
            return
        folder, depth = waiting.popleft()
        below: list[tuple[float, Path]] = []
        for entry in _entries(folder):
            with suppress(OSError):
                if "tfevents" in entry.name:
                    yield Path(entry.path)
                elif entry.is_dir() and depth < _DEPTH and not _NOT_OUTPUT.fullmatch(entry.name):
                    below.append((entry.stat().st_mtime, Path(entry.path)))
        newest = sorted(below, reverse=True)[: _MOST_FOLDERS // 10]
        waiting += [(path, depth + 1) for _, path in newest]


def logs_in(folder: Path) -> list[LogFile]:
    """The files directly in it that are named like logs, newest first."""
    named = (Path(entry.path) for entry in _entries(folder) if LOG_NAME.fullmatch(entry.name))
    return sorted((log for path in named for log in log_at(path)), key=lambda log: -log.written)


def guess_logs(folders: Iterable[Path], since: float) -> Iterator[LogFile]:
    for folder in dict.fromkeys(folders):
        recent = (log for log in logs_in(folder) if log.written > since)
        yield from (replace(log, guessed=True) for log in islice(recent, _MOST_GUESSES))


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    with suppress(OSError), os.scandir(folder) as entries:
        return list(islice(entries, _MOST_ENTRIES))
    return []
