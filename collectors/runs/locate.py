"""Finding a local run's logs and output folders without being told."""

import os
import re
import socket
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from collectors.events import RunEvent
from collectors.host.files import as_seen_by, read_whole
from collectors.host.owners import Owner
from collectors.host.processes import is_open_for_writing, open_files, read_proc
from collectors.runs import commands
from collectors.runs.clues import Clues, LogFile, log_at, named_log
from collectors.runs.local import LocalRun
from collectors.runs.scripts import srun_of
from collectors.runs.streams import destinations, held_open
from collectors.runs.walk import LOG_NAME, event_files, guess_logs

_OUTPUT_OPTIONS = frozenset(
    {
        *("output_dir", "out_dir", "outdir", "save_dir", "work_dir", "workdir", "exp_dir"),
        *("checkpoint_dir", "ckpt_dir", "default_root_dir"),
    }
)
_LOG_DIR_OPTIONS = frozenset({"logging_dir", "log_dir", "logdir", "tensorboard_dir"})
_EVENT_FILE = re.compile(r"events\.out\.tfevents\.(\d+)\.(.+)\.(\d+)\.\d+(\..*)?")
_WANDB_RUN = re.compile(r"(.*/wandb/(?:offline-)?run-[^/]+)/")
_SYSTEM_FOLDERS = ("/dev/", "/proc/", "/sys/", "/var/log/")


@dataclass(frozen=True)
class ProcessSubject:
    """A `Subject` that is known through /proc."""

    run: LocalRun
    job_logs: Sequence[str] = ()  # what its scheduler says, for when srun pipes the output away
    from_the_start: bool = False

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
        return self.run.event(node, now, self.run.unread_variables)

    @property
    def in_job(self) -> bool:
        return self.run.job is not None

    def bytes_written(self) -> int | None:
        texts = (read_proc(process.pid, "io") or "" for process in self.run.processes)
        counts = [int(found[1]) for text in texts if (found := re.search(r"wchar: (\d+)", text))]
        return sum(counts) if counts else None

    def clues(self, known_dirs: Sequence[Path]) -> Clues:
        run = self.run
        named = self._paths(run.variable("OUTPUT_DIR") or self._option(_OUTPUT_OPTIONS))
        hooked = self._paths(self._hook_folder())
        named, working = hooked or named, self._paths(".")
        cwd = next(iter(working), None)
        if chosen := self._paths(run.variable("LOG")):
            clues = named_log(chosen[0], run.started)
            return replace(clues, named_dirs=named, search_dir=cwd, hooked=bool(hooked))
        logs = list(self._streams()) or list(self._through_srun())
        logs = logs or [log for path in self.job_logs for log in log_at(Path(path))]
        logs += self._open_logs()
        logs += guess_logs(known_dirs, run.started)
        places = [*named, *self._paths(self._option(_LOG_DIR_OPTIONS)), *known_dirs, *working]
        events = [log for path in event_files(places) if self._wrote(path) for log in log_at(path)]
        # Lightning keeps its checkpoints beside its events.
        own = [x.name.parent for x in events if x.name.parent.name.startswith("version_")]
        return Clues([*logs, *events], (), named, own, cwd, bool(hooked))

    def _hook_folder(self) -> str | None:
        """The module that `gpuward hook` prints says where it saves, in a file with no name."""
        pid = (self.run.ranks[0] if self.run.ranks else self.run.root).pid
        for fd, target in open_files(pid).items():
            if target.startswith("/memfd:gpuward-hook"):
                return os.fsdecode(read_whole(f"/proc/{pid}/fd/{fd}", 4096) or b"").strip() or None
        return None

    def _option(self, names: frozenset[str]) -> str | None:
        return commands.option(self.run.main.argv, names)

    def _paths(self, named: str | None) -> list[Path]:
        path = as_seen_by(self.run.main.pid, named) if named else None
        return [path] if path else []

    def _streams(self) -> Iterator[LogFile]:
        # Usually the first rank logs; in pipeline-parallel training, the last.
        ranks = self.run.ranks
        writers = {each.id: each for each in (*ranks[:1], *ranks[-1:], self.run.root)}
        for writer in writers.values():
            for fd in (2, 1):
                yield from destinations(writer, fd)

    def _through_srun(self) -> Iterator[LogFile]:
        if srun := srun_of(self.run.root):
            # It opens the files that its --output and --error name.
            files = (fd for fd in open_files(srun.pid) if fd > 2)
            for fd in (*(each for each in files if is_open_for_writing(srun.pid, each)), 2, 1):
                yield from destinations(srun, fd)

    def _open_logs(self) -> Iterator[LogFile]:
        pid = (self.run.ranks[0] if self.run.ranks else self.run.root).pid
        for fd, target in open_files(pid).items():
            name = Path(target).name
            if fd <= 2 or not target.startswith("/") or target.startswith(_SYSTEM_FOLDERS):
                continue
            if wandb := _WANDB_RUN.match(target):
                # W&B's helper process writes it; the trainer holds only its debug log.
                for path in self._paths(f"{wandb[1]}/files/output.log"):
                    yield from log_at(path)
            elif (LOG_NAME.fullmatch(name) or "tfevents" in name) and is_open_for_writing(pid, fd):
                yield from held_open(pid, fd, target)

    def _wrote(self, path: Path) -> bool:
        """An event file is not held open, but its name has its writer's host and pid."""
        named = _EVENT_FILE.fullmatch(path.name)
        # Keras's validation losses have the same tags as its training losses.
        if not named or path.parent.name == "validation" or int(named[1]) < self.run.started - 2:
            return False
        for process in (self.run.root, *self.run.ranks):
            found = re.search(r"NSpid:(.*)", read_proc(process.pid, "status") or "")
            pids = found[1].split() if found else [str(process.pid)]
            # Every container has a pid 1, so the host must match too.
            hosts = (socket.gethostname(), process.environ.get("HOSTNAME", ""))
            if named[3] == pids[-1] and named[2].partition(".")[0] in _short(hosts):
                return True
        return False


def _short(hosts: Sequence[str]) -> set[str]:
    return {host.partition(".")[0] for host in hosts}
