"""Finding a run's logs and output folders without being told."""

import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from collectors.host.files import as_seen_by, printable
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
from collectors.runs.local import LocalRun

FileId = tuple[int, int]  # device and inode

_OUTPUT_OPTIONS = frozenset(
    {
        *("output_dir", "out_dir", "outdir", "output_path", "save_dir", "work_dir"),
        *("checkpoint_dir", "ckpt_dir", "default_root_dir"),
    }
)
_MOST_PIPE_STAGES = 4
_NEAREST_ANCESTORS = 6


@dataclass(frozen=True)
class LogFile:
    id: FileId
    path: Path  # to open it by; one under /proc also reaches into containers
    name: str  # to show
    written: float


def find_logs(run: LocalRun) -> list[LogFile]:
    """The files that the run's output ends up in, the likeliest first."""
    if named := run.variable("LOG"):
        path = as_seen_by(run.main.pid, named)
        return list(_regular(path, str(path))) if path else []
    # Usually the first rank logs; in pipeline-parallel training, the last.
    writers = [*run.ranks[:1], *run.ranks[1:][-1:], run.root]
    found = (log for each in writers for fd in (2, 1) for log in _destinations(each, fd))
    return list({log.id: log for log in found}.values())


def find_output_dirs(run: LocalRun) -> list[Path]:
    named = run.variable("OUTPUT_DIR") or commands.option(run.main.argv, _OUTPUT_OPTIONS)
    path = as_seen_by(run.main.pid, named) if named else None
    return [path] if path else []


def _destinations(process: Process, fd: int, stage: int = 0) -> Iterator[LogFile]:
    target = read_link(process.pid, f"fd/{fd}") or ""
    if target.startswith("/"):
        shown = as_seen_by(process.pid, target) or target
        yield from _regular(Path(f"/proc/{process.pid}/fd/{fd}"), str(shown))
    elif target.startswith("pipe:") and stage < _MOST_PIPE_STAGES:
        for reader in _readers(process, target):
            # tee has its files after the standard three; a filter or a launcher passes it on.
            extra = [each for each in open_files(reader.pid) if each > 2 and reader.comm == "tee"]
            for each in (*extra, 1, *[2] * commands.is_launcher(reader)):
                yield from _destinations(reader, each, stage + 1)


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


def _regular(path: Path, name: str) -> Iterator[LogFile]:
    with suppress(OSError):
        about = os.stat(path)  # noqa: PTH116
        if stat.S_ISREG(about.st_mode):
            yield LogFile((about.st_dev, about.st_ino), path, printable(name), about.st_mtime)
