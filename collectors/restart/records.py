"""Defines what a collector stores in order to restart a run, and stores it. None of it is sent."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from collectors.events import Record
from collectors.host.owners import Owner
from collectors.host.processes import ProcessId
from collectors.requests import Relaunch

R = TypeVar("R", bound=Record)


class Rights(Record):
    """What a process may do and use, other than by its user and groups."""

    umask: int
    limits: list[tuple[int, int]]  # soft and hard, by the resource's number; -1 is unlimited
    nice: int
    oom_score_adj: int
    cpus: list[int]
    no_new_privileges: bool
    capability_bounds: int  # a bit mask
    slice: str | None = None  # the systemd slice that it was in


class Redirections(Record):
    """The files to give a process as its standard streams."""

    stdin: str
    stdout: str
    stderr: str
    new_log: str | None = None  # the file that stands in for a terminal

    @property
    def logs(self) -> list[str]:
        return [path for path in dict.fromkeys([self.stdout, self.stderr]) if path != os.devnull]


class Command(Record):
    """How to start a run's topmost process."""

    program: str
    argv: list[str]
    environ: dict[str, str]
    folder: str
    working_folder: str  # differs from `folder` if the run has changed to another
    script: str | None  # the Python script's path
    redirections: Redirections
    rights: Rights


class Caller(Record):
    """A process that waits for a run, and would then go on to other commands."""

    process: ProcessId
    name: str  # for a person to read, with secrets masked


class Launch(Record):
    """How a run was started. It is read once, while the run lives."""

    image: str  # changes when the topmost process executes another program
    owner: Owner  # the only user as whom it may be started
    trainer_argv: list[str] = []  # of the training program, which may be below a launcher
    resume_args: str | None = None  # GPUWARD_RESUME_ARGS
    resumes: bool = False  # GPUWARD_RESUMES
    command: Command | None = None  # None in a job, and with a `refusal`
    callers: list[Caller] = []
    notes: list[str] = []  # sentences: what would differ after a restart
    refusal: str | None = None  # why it cannot be started again


class Progress(Record):
    """How far a run's log had come."""

    step: int | None = None
    total_steps: int | None = None
    within_epoch: bool = False
    epoch: float | None = None
    first_epoch: float | None = None  # the first that the collector saw
    loss: float | None = None
    first_loss: float | None = None
    step_s: float | None = None  # the mean time for one step


class RunRecord(Record):
    """What is known of a run's processes, files and progress. It changes while the run lives."""

    run: str
    owner: Owner
    boot: str | None  # process ids mean nothing after a reboot
    processes: list[ProcessId]  # the topmost, and then the ranks
    job: str | None = None
    restart: str | None = None  # the id of the restart that started it
    since: float  # when it began, or the first of the runs that it continues
    seen_at: float  # when it was last seen alive
    ended_at: float | None = None  # when it was found to have ended
    stop_asked_at: float = 0  # the time of the latest step of a cancel
    has_other_parts: bool = False  # some of its ranks are not below its topmost process
    output_dirs: list[str] = []
    foreign_dirs: list[str] = []
    own_saves: list[str] | None = None  # None if every checkpoint in `output_dirs` is its own
    missed_end: bool = False  # no collector saw it end, so `own_saves` may lack the last ones
    logs: list[str] = []
    progress: Progress = Progress()


class LogMark(Record):
    """The end of a log before the new attempt, which tells that attempt's output from the old."""

    path: str
    inode: int | None = None  # None if there was no such file
    size: int = 0
    digest: str = ""  # of the bytes before `size`; it differs once the log has been truncated


class Attempt(Record):
    """One restart of a run, from before anything is moved until its verdict."""

    restart: str
    at: float  # when it was prepared
    checkpoint: str
    epoch: int | None = None  # in the checkpoint's name
    total_steps: int | None = None  # as the checkpoint records them
    replays_nothing: bool = False  # its trainer is known never to show the steps that it skips
    saved_at: float = 0  # when the run's newest save was written, by its file system's clock
    marks: list[LogMark] = []
    relaunch: Relaunch
    spare_folder: str | None = None
    prepared: bool = False  # the checkpoints are in place, so it may be started
    process: ProcessId | None = None  # set once it has been started
    boot: str | None = None


_FILE_NAMES: dict[type[Record], str] = {
    Launch: "launch.json",
    RunRecord: "run.json",
    Attempt: "attempt.json",
}


class RecordStore:
    """Keeps each run's records in a folder that only the collector's user can read. It blocks."""

    def __init__(self, root: Path) -> None:
        self._root = root

    def folder_of(self, run: str) -> Path:
        return self._root / hashlib.sha256(run.encode()).hexdigest()[:24]

    def read(self, run: str, kind: type[R]) -> R | None:
        """Return one of a run's records, or None if it is missing or damaged."""
        return _read(self.folder_of(run), kind)

    def write(self, run: str, record: Record) -> None:
        """Replace one of a run's records. Raises OSError."""
        self._root.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.folder_of(run).mkdir(mode=0o700, exist_ok=True)
        write_private(self.folder_of(run) / _FILE_NAMES[type(record)], record.model_dump())

    def delete(self, run: str) -> None:
        shutil.rmtree(self.folder_of(run), ignore_errors=True)

    def load(self) -> Iterator[tuple[RunRecord, Attempt | None]]:
        """Yield every run's record and attempt. A folder without a whole record is deleted."""
        with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
            for folder in list(self._root.iterdir()):
                if record := _read(folder, RunRecord):
                    yield record, _read(folder, Attempt)
                else:
                    shutil.rmtree(folder, ignore_errors=True)


def write_private(path: Path, content: object) -> None:
    """Replace a JSON file atomically, with mode 0600."""
    draft = path.with_suffix(".new")
    with open(draft, "w", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        # Text that is not UTF-8 holds lone surrogates, which pydantic's own JSON refuses.
        file.write(json.dumps(content))
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


def _read(folder: Path, kind: type[R]) -> R | None:
    try:
        return kind.model_validate(json.loads((folder / _FILE_NAMES[kind]).read_bytes()))
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None
