"""Listing the checkpoints in a run's output folders."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from collectors.host.files import read_whole
from collectors.units import MIB

SENTINEL = "checkpoint-is-incomplete.txt"
_FOLDER = re.compile(r"checkpoint-(\d{1,18})")
_RANK_FILE = re.compile(r"rng_state_(\d+)\.pth")
_MOST_STATE_BYTES = 64 * MIB
_NEWEST_EXAMINED = 8


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    step: int | None
    size_bytes: int
    written: float  # when its newest file last changed, by the file system's clock
    complete: bool
    ranks: frozenset[int] = frozenset()  # those that left a file of their own, if any do
    total_steps: int | None = None


class CheckpointScanner:
    """Remembers what it has parsed, so that an unchanged checkpoint costs only a listing."""

    def __init__(self) -> None:
        self._known: dict[Path, Checkpoint] = {}

    def scan(self, folders: Iterable[Path]) -> list[Checkpoint]:
        """The newest few checkpoints, oldest first."""
        candidates = sorted({each for folder in folders for each in _candidates(folder)})
        found = filter(None, (self._examine(path) for *_, path in candidates[-_NEWEST_EXAMINED:]))
        self._known = {checkpoint.path: checkpoint for checkpoint in found}
        return sorted(self._known.values(), key=lambda each: (each.written, each.step or 0))

    def _examine(self, path: Path) -> Checkpoint | None:
        try:
            size, written, names = 0, path.stat().st_mtime, os.listdir(path)  # noqa: PTH208
        except OSError:  # the trainer deletes old checkpoints
            return None
        for folder, _, files in os.walk(path):
            for name in files:
                with suppress(OSError):
                    about = Path(folder, name).stat()
                    size, written = size + about.st_size, max(written, about.st_mtime)
        known = self._known.get(path)
        if known and known.complete and (known.size_bytes, known.written) == (size, written):
            return known
        # Every rank removes the sentinel, and ordinary saves have none, so its absence proves
        # nothing. The state file is written last.
        state = _trainer_state(path)
        total = state.get("max_steps")
        return Checkpoint(
            path=path,
            step=int(path.name.rpartition("-")[2]),
            size_bytes=size,
            written=written,
            complete="global_step" in state and SENTINEL not in names,
            ranks=frozenset(int(found[1]) for found in map(_RANK_FILE.fullmatch, names) if found),
            total_steps=total if isinstance(total, int) and 0 < total < 2**63 else None,
        )


def _candidates(folder: Path) -> Iterator[tuple[float, int, Path]]:
    for parent in (folder, folder / "checkpoints"):
        with suppress(OSError), os.scandir(parent) as entries:
            for entry in entries:
                with suppress(OSError):
                    if (named := _FOLDER.fullmatch(entry.name)) and entry.is_dir():
                        yield entry.stat().st_mtime, int(named[1]), Path(entry.path)


def _trainer_state(folder: Path) -> dict[str, object]:
    try:
        state = json.loads(read_whole(folder / "trainer_state.json", _MOST_STATE_BYTES) or b"")
    except (ValueError, RecursionError):
        return {}
    return state if isinstance(state, dict) else {}
