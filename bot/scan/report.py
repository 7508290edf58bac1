"""Formats the results of a scan, as cards for the terminal or as JSON."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Literal

from bot.scan.survey import HostScan, SharedGpu, Sharer, Usage
from bot.text.cards import Card, shorten
from collectors.common.units import format_mib, plural

_MAX_COMMAND_CHARACTERS = 200
_MAX_JOB_NAME_CHARACTERS = 40
_SHARER_HEADINGS = ("USER", "JOB", "PIDS", "MEMORY", "COMMAND")
_UNKNOWN = "?"


@dataclass(frozen=True)
class SchedulerState:
    """Whether the scheduler answered ("ok"), does not exist ("none") or failed ("down")."""

    state: Literal["ok", "none", "down"]
    detail: str = ""  # why the scheduler is down


@dataclass(frozen=True)
class Report:
    """The results of one scan, over all hosts."""

    hosts: list[HostScan]
    scheduler: SchedulerState
    usage: list[Usage]
    shared: list[SharedGpu]
    same_user: list[SharedGpu] = field(default_factory=list)
    # The use by users outside `runs.only_users`. It is not listed, but its GPUs are not free.
    unlisted: list[Usage] = field(default_factory=list)

    def as_json(self) -> dict[str, object]:
        """Return the report as `gpuward scan --json` prints it."""
        hosts = [
            {
                "host": scan.host,
                "node": scan.node,
                "error": scan.error,
                "samples": len(scan.samples),
                "health": scan.health.model_dump() if scan.health else None,
                "gpus": [gpu.model_dump(exclude={"xids"}) for gpu in scan.gpus],
            }
            for scan in self.hosts
        ]
        return {
            "hosts": hosts,
            "scheduler": asdict(self.scheduler),
            "usage": list(map(asdict, self.usage)),
            "shared": list(map(asdict, self.shared)),
            "same_user": list(map(asdict, self.same_user)),
        }

    def cards(self) -> Iterator[Card]:
        """Yield a summary of the hosts, a table of use by user, and the GPUs that runs share."""
        reached = [scan for scan in self.hosts if scan.error is None]
        gpus = plural(sum(len(scan.gpus) for scan in reached), "GPU")
        title = f"{gpus} on {len(reached)} of {plural(len(self.hosts), 'host')}"
        lines = [line for scan in self.hosts for line in self._host_lines(scan)]
        if self.scheduler.state == "down":
            lines.append(f"The scheduler did not answer: {self.scheduler.detail}")
        if users := {row.user for row in self.unlisted}:
            lines.append(f"Not listed: {plural(len(users), 'user')} outside runs.only_users.")
        yield Card(title, lines=tuple(lines))
        if self.usage:
            headings = ("HOST", "USER", "GPUS", "USE", "PEAK CPU", "PEAK GPU", "MEMORY", "JOBS")
            yield Card("GPUs by user", table=(headings, *map(self._row, self.usage)))
        yield from map(_shared_card, self.shared)
        if self.same_user:
            rows = [(_place(gpu), *_sharer_row(run)) for gpu in self.same_user for run in gpu.runs]
            table = (("WHERE", *_SHARER_HEADINGS), *rows)
            yield Card("Separate runs of one user on the same GPU", table=table)
        elif any(scan.gpus for scan in reached) and not self.shared:
            whose = " by the listed users" if self.unlisted else ""
            yield Card(f"No GPU is seen to be shared{whose}.", tone="good")

    def _host_lines(self, scan: HostScan) -> Iterator[str]:
        """Yield the host's problem, if any, and how many of its GPUs are in use."""
        if scan.error is not None:
            yield f"{scan.host}: not reached: {scan.error}"
        elif scan.health and scan.health.state != "ok":
            yield f"{scan.host}: its GPUs cannot be read: {scan.health.detail}"
        if not scan.gpus:
            return
        everyone = (*self.usage, *self.unlisted)
        busy = {index for row in everyone if row.host == scan.host for index in row.gpus}
        notes = [f"{len(busy)} of {plural(len(scan.gpus), 'GPU')} in use"]
        for gpu in scan.gpus:
            if gpu.lost:
                notes.append(f"GPU {gpu.index} is lost")
            elif gpu.recovery_action or gpu.reset_required:
                notes.append(f"GPU {gpu.index} needs a reset or a reboot")
            elif gpu.processes is None or gpu.processes_partial:
                notes.append(f"not all of GPU {gpu.index}'s processes are known")
        models = ", ".join(dict.fromkeys(gpu.name or "unnamed" for gpu in scan.gpus))
        yield f"{scan.host}: {'; '.join(notes)} ({models})"

    def _row(self, row: Usage) -> tuple[str, ...]:
        return (
            row.host,
            row.user or "(unknown)",
            ",".join(map(str, row.gpus)) or "-",
            self._used_and_requested(row),
            _percent(row.peak_cpu_percent) if row.used else "-",
            _percent(row.peak_gpu_percent) if row.used else "-",
            _memory(row.peak_mem_mib) if row.used else "-",
            ", ".join(_job(key, row.job_names.get(key)) for key in row.jobs) or "-",
        )

    def _used_and_requested(self, row: Usage) -> str:
        if self.scheduler.state == "none":
            return f"{row.used} used"
        if row.requested is None:
            return f"{row.used} used / requested unknown"
        notes = []
        if row.outside_jobs:
            notes.append(f"{row.outside_jobs} outside any job")
        if row.unused:
            notes.append(f"{row.unused} unused")
        counts = f"{row.used} used / {row.requested} requested"
        return f"{counts} ({', '.join(notes)})" if notes else counts


def _shared_card(shared: SharedGpu) -> Card:
    table = (_SHARER_HEADINGS, *map(_sharer_row, shared.runs))
    return Card(f"Shared: {_place(shared)}", tone="trouble", table=table)


def _place(shared: SharedGpu) -> str:
    slice_label = "" if shared.slice is None else f" slice {shared.slice}"
    return f"{shared.host} GPU {shared.gpu}{slice_label}"


def _sharer_row(run: Sharer) -> tuple[str, ...]:
    return (
        run.user or _UNKNOWN,
        _job(run.job, run.job_name) if run.job else "-",
        ",".join(map(str, run.pids)),
        _memory(run.mem_mib),
        shorten(run.command or _UNKNOWN, _MAX_COMMAND_CHARACTERS),
    )


def _job(job_id: str, name: str | None) -> str:
    return f"{job_id} ({shorten(name, _MAX_JOB_NAME_CHARACTERS)})" if name else job_id


def _percent(value: float | None) -> str:
    return _UNKNOWN if value is None else f"{value:.0f}%"


def _memory(mib: float | None) -> str:
    return _UNKNOWN if mib is None else format_mib(mib)
