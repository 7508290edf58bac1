"""A scan's findings, for people and for programs."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Literal

from bot.cards import Card, shorten
from bot.cli.scan_survey import HostScan, SharedGpu, Usage
from collectors.units import format_mib, plural

_MOST_COMMAND_CHARACTERS = 200
_UNKNOWN = "?"


@dataclass(frozen=True)
class SchedulerState:
    state: Literal["ok", "none", "down"]
    detail: str = ""


@dataclass(frozen=True)
class Report:
    hosts: list[HostScan]
    scheduler: SchedulerState
    usage: list[Usage]
    shared: list[SharedGpu]

    def as_json(self) -> dict[str, object]:
        hosts = [
            {
                "host": scan.host,
                "node": scan.node,
                "error": scan.error,
                "samples": len(scan.samples),
                "health": scan.health and scan.health.model_dump(),
                "gpus": [gpu.model_dump(exclude={"xids"}) for gpu in scan.gpus],
            }
            for scan in self.hosts
        ]
        return {
            "hosts": hosts,
            "scheduler": asdict(self.scheduler),
            "usage": list(map(asdict, self.usage)),
            "shared": list(map(asdict, self.shared)),
        }

    def cards(self) -> Iterator[Card]:
        read = [scan for scan in self.hosts if scan.error is None]
        gpus = plural(sum(len(scan.gpus) for scan in read), "GPU")
        title = f"{gpus} on {len(read)} of {plural(len(self.hosts), 'host')}"
        lines = [line for scan in self.hosts for line in self._host_lines(scan)]
        if self.scheduler.state == "down":
            lines.append(f"The scheduler did not answer: {self.scheduler.detail}")
        yield Card(title, lines=tuple(lines))
        if self.usage:
            headings = ("HOST", "USER", "GPUS", "USE", "PEAK CPU", "PEAK GPU", "MEMORY", "JOBS")
            yield Card("GPUs by user", table=(headings, *map(self._row, self.usage)))
        yield from map(_shared_card, self.shared)
        if any(scan.gpus for scan in read) and not self.shared:
            yield Card("No GPU is seen to be shared.", tone="good")

    def _host_lines(self, scan: HostScan) -> Iterator[str]:
        if scan.error is not None:
            yield f"{scan.host}: not reached: {scan.error}"
        elif scan.health and scan.health.state != "ok":
            yield f"{scan.host}: its GPUs cannot be read: {scan.health.detail}"
        if not scan.gpus:
            return
        busy = {index for row in self.usage if row.host == scan.host for index in row.gpus}
        notes = [f"{len(busy)} of {plural(len(scan.gpus), 'GPU')} in use"]
        for gpu in scan.gpus:
            if gpu.lost:
                notes.append(f"GPU {gpu.index} is lost")
            elif gpu.processes is None or gpu.processes_partial:
                notes.append(f"not all of GPU {gpu.index}'s processes are known")
        models = ", ".join(dict.fromkeys(gpu.name or "unnamed" for gpu in scan.gpus))
        yield f"{scan.host}: {'; '.join(notes)} ({models})"

    def _row(self, row: Usage) -> tuple[str, ...]:
        return (
            row.host,
            row.user or "(unknown)",
            ",".join(map(str, row.gpus)) or "-",
            self._use(row),
            _percent(row.peak_cpu_percent) if row.used else "-",
            _percent(row.peak_gpu_percent) if row.used else "-",
            _memory(row.peak_mem_mib) if row.used else "-",
            ",".join(row.jobs) or "-",
        )

    def _use(self, row: Usage) -> str:
        if self.scheduler.state == "none":
            return f"{row.used} used"
        if row.requested is None:
            return f"{row.used} used / requested unknown"
        notes = [
            f"{count} {words}"
            for count, words in ((row.outside_jobs, "outside any job"), (row.unused, "unused"))
            if count
        ]
        counts = f"{row.used} used / {row.requested} requested"
        return f"{counts} ({', '.join(notes)})" if notes else counts


def _shared_card(shared: SharedGpu) -> Card:
    within = "" if shared.slice is None else f" slice {shared.slice}"
    rows = (
        (
            run.user or _UNKNOWN,
            run.job or "-",
            ",".join(map(str, run.pids)),
            _memory(run.mem_mib),
            shorten(run.command or _UNKNOWN, _MOST_COMMAND_CHARACTERS),
        )
        for run in shared.runs
    )
    headings = ("USER", "JOB", "PIDS", "MEMORY", "COMMAND")
    title = f"Shared: {shared.host} GPU {shared.gpu}{within}"
    return Card(title, tone="trouble", table=(headings, *rows))


def _percent(value: float | None) -> str:
    return _UNKNOWN if value is None else f"{value:.0f}%"


def _memory(mib: float | None) -> str:
    return _UNKNOWN if mib is None else format_mib(mib)
