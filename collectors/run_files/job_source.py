"""Describes a job that holds GPUs, none of whose processes has been seen on one."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from collectors.events import Job, RunEvent, Tuning
from collectors.host.files import printable
from collectors.host.masking import mask
from collectors.host.owners import Owner
from collectors.host.processes import Process, descendants, live_stat, read_process
from collectors.run_files.locations import FileLocations, LogFile, log_at
from collectors.run_files.streams import destinations
from collectors.runs.local import is_on

_MAX_NAME_CHARACTERS = 80
_MAX_PROCESSES = 16  # whose standard error is looked at
# A bot from before `RunEvent.before_gpus` takes the job for a training. With this stall limit, it
# raises no alert while the job prepares.
_NEVER_STALLS_S = 1e9
# Grid Engine's JOB_SCRIPT in a job that gives its owner a shell, or runs a command for a terminal.
_INTERACTIVE_SCRIPTS = ("QLOGIN", "QRLOGIN", "QRSH", "INTERACTIVE")


def job_part_prefix(node: str) -> str:
    """Return how the id of every `JobSource` on this node begins."""
    return f"{node}:job:"


@dataclass(frozen=True)
class JobSource:
    """The `RunSource` of such a job. It has logs, but no output folder and no ranks."""

    node: str
    job: Job
    owner: Owner
    script: Process | None = None  # None if the job was found only after its end
    from_the_start: bool = False
    group: str | None = None

    @property
    def id(self) -> str:
        """The start time is part of the id, so that a requeued job is a new run."""
        return f"{job_part_prefix(self.node)}{self.job.id}:{self.started:.0f}"

    @property
    def started(self) -> float:
        return self.job.started or 0

    @property
    def owns_since(self) -> float:
        return self.started

    @property
    def in_job(self) -> bool:
        return True

    def bytes_written(self) -> None:
        return None

    def describe(self, node: str, now: float) -> RunEvent:
        variables = self.script.environ if self.script else {}
        name = variables.get("GPUWARD_RUN_NAME", "").strip() or self.job.name or "job"
        return RunEvent(
            time=now,
            node=node,
            run=self.id,
            user=self.job.user,
            name=mask(printable(name))[:_MAX_NAME_CHARACTERS],
            started=self.started,
            interactive=variables.get("JOB_SCRIPT") in _INTERACTIVE_SCRIPTS,
            pids=[self.script.pid] if self.script else [],
            job=self.job.id,
            from_afar=self.script is None,
            before_gpus=True,
            tuning=Tuning(
                stall_after_s=_NEVER_STALLS_S, quiet=is_on(variables.get("GPUWARD_QUIET"))
            ),
        )

    def clues(self, known_dirs: Sequence[Path]) -> FileLocations:
        logs = [log for path in self.job.logs for log in log_at(Path(path))]
        return FileLocations([*logs, *self._redirected_errors()])

    def _redirected_errors(self) -> Iterator[LogFile]:
        """Yield the files to which the script's commands print errors, as after `>log 2>&1`."""
        if self.script is None or not live_stat(self.script.id):
            return
        below = (stat.id.pid for stat in islice(descendants(self.script.pid), _MAX_PROCESSES))
        for process in filter(None, map(read_process, [self.script.pid, *below])):
            yield from destinations(process, 2)
