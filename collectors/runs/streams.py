"""Where a process's output ends up: in a file, directly or through pipes."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from collectors.host.files import as_seen_by
from collectors.host.processes import (
    Process,
    ancestors,
    children,
    is_open_for_writing,
    open_files,
    read_link,
    read_process,
)
from collectors.runs import commands
from collectors.runs.clues import LogFile, log_at

_MOST_PIPE_STAGES = 4
_NEAREST_ANCESTORS = 6


def held_open(pid: int, fd: int, target: str) -> Iterator[LogFile]:
    return log_at(Path(f"/proc/{pid}/fd/{fd}"), as_seen_by(pid, target) or Path(target))


def destinations(process: Process, fd: int, stage: int = 0) -> Iterator[LogFile]:
    target = read_link(process.pid, f"fd/{fd}") or ""
    if target.startswith("/"):
        yield from held_open(process.pid, fd, target)
    elif target.startswith("pipe:") and stage < _MOST_PIPE_STAGES:
        for reader in _readers(process, target):
            # tee has its files after the standard three; a filter or a launcher passes it on.
            extra = [each for each in open_files(reader.pid) if each > 2 and reader.comm == "tee"]
            for each in (*extra, 1, *[2] * commands.is_launcher(reader)):
                yield from destinations(reader, each, stage + 1)


def _readers(writer: Process, pipe: str) -> Iterator[Process]:
    """A pipe's other end is held by a relative: a sibling, an uncle, a child or a launcher."""
    family = [writer, *islice(ancestors(writer), _NEAREST_ANCESTORS)]
    for elder in family:
        if commands.is_launcher(elder) and any(
            target == pipe and not is_open_for_writing(elder.pid, fd)
            for fd, target in open_files(elder.pid).items()
        ):
            yield elder
            return
        for pid in _near_descendants(elder.pid):
            if read_link(pid, "fd/0") == pipe and (reader := read_process(pid)):
                # `>(tee log)` may keep a subshell above tee, which holds the pipe as well.
                yield reader
                if not commands.is_wrapper(reader):
                    return


def _near_descendants(pid: int) -> Iterator[int]:
    for child in children(pid):
        yield child
        yield from children(child)
