"""Finds a local run's logs and output folders from its open files, options and variables."""

import os
import re
import socket
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from collectors.events import RunEvent
from collectors.host.files import as_seen_by, read_whole
from collectors.host.owners import Owner
from collectors.host.processes import is_open_for_writing, open_files, read_proc
from collectors.run_files.containers.volumes import VOLUMES
from collectors.run_files.hydra import hydra_folders
from collectors.run_files.locations import FileLocations, LogFile, log_at, named_log
from collectors.run_files.log_starts import log_starts
from collectors.run_files.streams import OutputSearch, held_open
from collectors.run_files.walk import LOG_NAME, event_files, guess_logs
from collectors.run_files.writers import RunWriter
from collectors.runs import commands
from collectors.runs.local import LocalRun
from collectors.runs.scripts import srun_of

T = TypeVar("T")

OUTPUT_OPTIONS = frozenset(
    {
        "output_dir",
        "out_dir",
        "outdir",
        "save_dir",
        "work_dir",
        "workdir",
        "exp_dir",
        "checkpoint_dir",
        "ckpt_dir",
        "default_root_dir",
    }
)
_LOG_DIR_OPTIONS = frozenset({"logging_dir", "log_dir", "logdir", "tensorboard_dir"})
# The name of a TensorBoard event file holds its creation time, and its writer's host and pid.
_EVENT_FILE = re.compile(r"events\.out\.tfevents\.(\d+)\.(.+)\.(\d+)\.\d+(\..*)?")
_WANDB_RUN = re.compile(r"(.*/wandb/(?:offline-)?run-[^/]+)/")
_SYSTEM_FOLDERS = ("/dev/", "/proc/", "/sys/", "/var/log/")


@dataclass(frozen=True)
class ProcessSource:
    """The `RunSource` of a run whose processes are on this node, and are read through /proc."""

    run: LocalRun
    # The job's output files according to the scheduler, for when srun pipes the output away.
    job_logs: Sequence[str] = ()
    from_the_start: bool = False
    # The logs that were read for its job until this run reached a GPU. They are used only if the
    # run exits before its own logs have been found, because /proc then no longer shows them.
    logs_before_gpus: Sequence[str] = ()

    @property
    def id(self) -> str:
        return self.run.id

    @property
    def started(self) -> float:
        return self.run.started

    @property
    def owns_since(self) -> float:
        return self.run.started

    @property
    def owner(self) -> Owner:
        return self.run.owner

    @property
    def group(self) -> str | None:
        return self.run.group

    def describe(self, node: str, now: float) -> RunEvent:
        return self.run.event(node, now, self.run.ignored_variable_messages)

    @property
    def in_job(self) -> bool:
        return self.run.job is not None

    def bytes_written(self) -> int | None:
        texts = (read_proc(process.pid, "io") or "" for process in self.run.processes)
        counts = [int(found[1]) for text in texts if (found := re.search(r"wchar: (\d+)", text))]
        return sum(counts) if counts else None

    def clues(self, known_dirs: Sequence[Path]) -> FileLocations:
        run = self.run
        writer = RunWriter(run)
        output = OutputSearch(writer)
        errors: list[Exception] = []

        def search(find: Callable[[], Iterable[T]]) -> list[T]:
            """Return what one part of the search finds. If it raises, the other parts go on."""
            found: list[T] = []
            try:
                found.extend(find())
            except Exception as error:
                errors.append(error)
            return found

        hook_dirs = search(lambda: self._paths(self._hook_folder()))
        named_dirs = hook_dirs or search(
            lambda: self._paths(run.variable("OUTPUT_DIR") or self._option(OUTPUT_OPTIONS))
        )
        working = search(lambda: self._paths("."))
        hydra_dirs = search(lambda: [VOLUMES.lasting(run, each) for each in hydra_folders(run)])
        if chosen := search(lambda: self._paths(run.variable("LOG"))):
            named = search(lambda: [named_log(chosen[0], run.started)])
            locations = named[0] if named else FileLocations()
        else:
            logs = search(lambda: self._streams(output))
            logs = logs or search(lambda: self._through_srun(output))
            if not logs and self.logs_before_gpus and writer.has_exited():
                logs = search(lambda: _logs_at(self.logs_before_gpus))
            logs = logs or search(lambda: _logs_at(self.job_logs))
            logs += search(self._open_logs)
            logs += search(lambda: guess_logs(known_dirs, run.started))
            log_dirs = search(lambda: self._paths(self._option(_LOG_DIR_OPTIONS)))
            places = [*named_dirs, *log_dirs, *known_dirs, *hydra_dirs, *working]
            event_logs = search(lambda: self._event_logs(places))
            # Lightning keeps its checkpoints beside its event files, in a `version_N` folder.
            parents = (log.name.parent for log in event_logs)
            own_dirs = [folder for folder in parents if folder.name.startswith("version_")]
            locations = FileLocations([*logs, *event_logs], own_dirs=own_dirs)
        starts = log_starts(run.root.environ)
        return replace(
            locations,
            logs=[
                replace(log, writer=writer, start=starts.get(log.id[1])) for log in locations.logs
            ],
            own_dirs=[*locations.own_dirs, *hydra_dirs],
            dead_end=output.dead_end,
            named_dirs=named_dirs,
            search_dir=next(iter(working), None),
            hooked=bool(hook_dirs),
            error=next(iter(errors), None),
        )

    def _event_logs(self, folders: Sequence[Path]) -> Iterator[LogFile]:
        """Yield the TensorBoard event files below these folders that this run wrote."""
        for path in filter(self._wrote_event_file, event_files(folders)):
            yield from log_at(path)

    def _hook_folder(self) -> str | None:
        """Return the folder in which gpuward's hook saves, if the run uses the hook.

        The hook is the module that `gpuward hook` prints. It writes the folder's path to a memfd.
        """
        pid = (self.run.ranks[0] if self.run.ranks else self.run.root).pid
        for fd, target in open_files(pid).items():
            if target.startswith("/memfd:gpuward-hook"):
                return os.fsdecode(read_whole(f"/proc/{pid}/fd/{fd}", 4096) or b"").strip() or None
        return None

    def _option(self, names: frozenset[str]) -> str | None:
        value = commands.option(self.run.main.argv, names)
        return None if value and "${" in value else value  # as in `output_dir=${hydra:run.dir}`

    def _paths(self, named: str | None) -> list[Path]:
        """Translate a path from the run's view to gpuward's. The list is empty if that fails."""
        path = as_seen_by(self.run.main.pid, named) if named else None
        return [VOLUMES.lasting(self.run, path)] if path else []

    def _streams(self, output: OutputSearch) -> Iterator[LogFile]:
        """Yield the logs that receive the run's stderr and stdout."""
        # Usually the first rank writes the log. In pipeline-parallel training, the last rank does.
        ranks = self.run.ranks
        writers = {each.id: each for each in (*ranks[:1], *ranks[-1:], self.run.root)}
        for writer in writers.values():
            for fd in (2, 1):
                yield from output.destinations(writer, fd)

    def _through_srun(self, output: OutputSearch) -> Iterator[LogFile]:
        """Yield the files to which srun writes the run's output, if srun is on this node."""
        if srun := srun_of(self.run.root):
            # srun itself opens the files that its --output and --error options name.
            extra_fds = (fd for fd in open_files(srun.pid) if fd > 2)
            written_fds = [fd for fd in extra_fds if is_open_for_writing(srun.pid, fd)]
            for fd in (*written_fds, 2, 1):
                yield from output.destinations(srun, fd)

    def _open_logs(self) -> Iterator[LogFile]:
        """Yield the logs that the first rank has opened itself, and W&B's copy of its output."""
        pid = (self.run.ranks[0] if self.run.ranks else self.run.root).pid
        for fd, target in open_files(pid).items():
            name = Path(target).name
            if fd <= 2 or not target.startswith("/") or target.startswith(_SYSTEM_FOLDERS):
                continue
            if wandb := _WANDB_RUN.match(target):
                # W&B's helper process writes output.log. The trainer holds only W&B's debug log,
                # which shows where the folder is.
                for path in self._paths(f"{wandb[1]}/files/output.log"):
                    yield from log_at(path)
            elif (LOG_NAME.fullmatch(name) or "tfevents" in name) and is_open_for_writing(pid, fd):
                yield from held_open(pid, fd, target)

    def _wrote_event_file(self, path: Path) -> bool:
        """Whether this run wrote a TensorBoard event file.

        An event file is not held open, but its name has its writer's host and pid.
        """
        match = _EVENT_FILE.fullmatch(path.name)
        if not match:
            return False
        created, host, pid, _ = match.groups()
        # Keras's validation folder is skipped: its losses have the same tags as training losses.
        if path.parent.name == "validation" or int(created) < self.run.started - 2:
            return False
        for process in (self.run.root, *self.run.ranks):
            found = re.search(r"NSpid:(.*)", read_proc(process.pid, "status") or "")
            # The last of these is the pid that the process sees for itself.
            pids = found[1].split() if found else [str(process.pid)]
            # Every container has a pid 1, so the host must match too.
            hosts = (socket.gethostname(), process.environ.get("HOSTNAME", ""))
            if pid == pids[-1] and host.partition(".")[0] in _short_names(hosts):
                return True
        return False


def _logs_at(paths: Iterable[str]) -> Iterator[LogFile]:
    for path in paths:
        yield from log_at(Path(path))


def _short_names(hosts: Sequence[str]) -> set[str]:
    return {host.partition(".")[0] for host in hosts}
