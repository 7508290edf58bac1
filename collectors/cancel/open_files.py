"""Finds the files that a run's processes hold open for writing."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from collectors.host.files import as_seen_by
from collectors.host.processes import ProcessId, is_open_for_writing, open_files, read_proc
from collectors.run_files.containers.volumes import VOLUMES

# A run keeps its logs open all the time, and may keep them among its checkpoints.
_LOG = re.compile(
    r"\.(log|out|err|txt|csv|tsv|jsonl|lock|wandb)$|tfevents|^/(dev|proc|sys|memfd)\b"
)
_SHARED_MAPPING = re.compile(r"^\S+ .w.s \S+ \S+ \S+ +(/.*)$", re.MULTILINE)


def files_being_written(processes: Iterable[ProcessId]) -> set[Path]:
    """The files, other than logs and devices, that the processes can write to now."""
    found: set[Path] = set()
    for process in processes:
        for target in _writable(process.pid):
            if not _LOG.search(target.replace("/dev/shm/", "/shm/", 1)):
                found.update(VOLUMES.aliases(as_seen_by(process.pid, target) or Path(target)))
    return found


def _writable(pid: int) -> Iterator[str]:
    targets = open_files(pid)
    output = {targets.get(1), targets.get(2)}  # logs, whatever they are named
    for fd, target in targets.items():
        if _is_a_file(target) and target not in output and is_open_for_writing(pid, fd):
            yield target
    # A file that was mapped and then closed shows only here.
    yield from filter(_is_a_file, set(_SHARED_MAPPING.findall(read_proc(pid, "maps") or "")))


def _is_a_file(target: str) -> bool:
    return target.startswith("/") and not target.endswith(" (deleted)")
