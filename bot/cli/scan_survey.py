"""What a scan found: who uses which GPUs, against what they were granted."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import combinations

from bot.rules.clash import Claim
from bot.state.node import GpuState, Node, Occupant
from bot.state.occupancy import fold_sample
from bot.state.site import Site
from collectors.events import Gpu, GpuProcess, Health, Job, RunEvent
from collectors.schedulers.base import Queue
from collectors.ssh.census import Census

Place = tuple[int, int | None]  # a GPU's index, and a MIG slice of it


@dataclass
class HostScan:
    host: str
    node: str
    samples: list[Census] = field(default_factory=list)
    hostname: str | None = None  # as it calls itself
    health: Health | None = None
    error: str | None = None  # why it could not be read at all

    @property
    def gpus(self) -> list[Gpu]:
        return next((each.gpus for each in reversed(self.samples) if each.gpus), [])


@dataclass
class Usage:
    """One user on one host. The user is None for processes whose owner does not show."""

    host: str
    user: str | None
    used: int = 0  # the most at one time; a MIG slice counts as one
    requested: int | None = None
    outside_jobs: int | None = None  # of those used
    unused: int | None = None  # of those requested
    gpus: list[int] = field(default_factory=list)
    peak_cpu_percent: float | None = None  # 100 is one core
    peak_gpu_percent: float | None = None  # of its busiest GPU, whoever's work that is
    peak_mem_mib: float | None = None
    jobs: list[str] = field(default_factory=list)
    commands: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Sharer:
    user: str | None
    job: str | None
    pids: list[int]
    mem_mib: float | None
    command: str | None


@dataclass(frozen=True)
class SharedGpu:
    host: str
    gpu: int
    slice: int | None
    runs: list[Sharer]  # the oldest first


@dataclass(frozen=True)
class _Seat:
    gpu: GpuState
    occupant: Occupant
    run: RunEvent | None

    @property
    def place(self) -> Place:
        return self.gpu.index, self.occupant.slice


class Survey:
    """Of one host. `queue` is None if no scheduler answered."""

    def __init__(self, scan: HostScan, queue: Queue | None, site: Site) -> None:
        self._scan, self._site = scan, site
        self._seats = [list(_seats(sample)) for sample in scan.samples]
        names = (scan.node, scan.host.rpartition("@")[2], scan.hostname or "")
        nodes = queue.nodes if queue else {}
        self._node = next((node for name in names for node in nodes if _same(name, node)), None)
        self._jobs = [
            job
            for job in (queue.jobs if queue else ())
            if job.state in ("running", "suspended") and self._node in job.gpus
        ]

    def usage(self) -> list[Usage]:
        users = {seat.occupant.user for seats in self._seats for seat in seats}
        sees_everyone = None not in users and bool(self._scan.gpus)
        sees_everyone &= all(
            gpu.lost or (gpu.processes is not None and not gpu.processes_partial)
            for gpu in self._scan.gpus
        )
        if sees_everyone:
            users |= {job.user for job in self._jobs if self._granted(job)}
        rows = [self._usage_of(user) for user in users]
        for row in rows:
            if sees_everyone and row.requested is not None:
                row.unused = max(0, row.requested - (row.used - (row.outside_jobs or 0)))
        return sorted(rows, key=lambda row: (row.user is None, -row.used, row.user or ""))

    def shared(self) -> list[SharedGpu]:
        found: dict[Place, SharedGpu] = {}
        for seats in self._seats:
            together: dict[Place, list[tuple[RunEvent, Occupant]]] = defaultdict(list)
            for seat in seats:
                if seat.run and not self._site.ignores(seat.run.user, seat.run.command or ""):
                    together[seat.place].append((seat.run, seat.occupant))
            for place, there in together.items():
                there.sort(key=lambda each: each[0].started or 0)
                pairs = combinations((self._claim(run) for run, _ in there), 2)
                if any(one.conflicts_with(other, self._site) for one, other in pairs):
                    runs = [
                        Sharer(run.user, self._job_id(run), seat.pids, seat.mem_mib, run.command)
                        for run, seat in there
                    ]
                    found[place] = SharedGpu(self._scan.host, *place, runs)
        return sorted(found.values(), key=lambda each: (each.gpu, each.slice or 0))

    def _claim(self, run: RunEvent) -> Claim:
        job = self._job(run)
        return Claim(run.user, self._job_id(run), job is not None and job.shares_gpus)

    def _usage_of(self, user: str | None) -> Usage:
        samples = [[s for s in seats if s.occupant.user == user] for seats in self._seats]
        every = [seat for seats in samples for seat in seats]
        widest = max(reversed(samples), key=lambda seats: len({seat.place for seat in seats}))
        runs = [seat.run for seat in every if seat.run]
        jobs = [job for job in self._jobs if job.user == user]
        held_ids = (job.id for job in jobs if self._granted(job))
        row = Usage(
            self._scan.host,
            user,
            used=len({seat.place for seat in widest}),
            gpus=sorted({seat.gpu.index for seat in widest}),
            peak_cpu_percent=self._peak_cpu_percent(user),
            peak_gpu_percent=_peak([seat.gpu.util for seat in every]),
            peak_mem_mib=_peak([_total([s.occupant.mem_mib for s in seats]) for seats in samples]),
            jobs=list(dict.fromkeys([*filter(None, map(self._job_id, runs)), *held_ids])),
            commands=list(dict.fromkeys(run.command for run in runs if run.command)),
        )
        # With PrivateData, or if it has only just started, a job is missing from the queue.
        if user and self._node and all(self._job(run) for run in runs if run.job):
            granted = [self._granted(job) for job in jobs]
            row.requested = None if None in granted else sum(filter(None, granted))
            inside = {seat.place for seat in widest if not seat.run or seat.run.job}
            row.outside_jobs = row.used - len(inside)
        return row

    def _peak_cpu_percent(self, user: str | None) -> float | None:
        """One sample has nothing to compare with, so it gives the average since the start."""
        peaks = []
        for sample in self._scan.samples:
            theirs = {key for key, run in sample.runs.items() if run.user == user}
            ranks = (rank for each in sample.activity if each.run in theirs for rank in each.ranks)
            peaks.append(_total([rank.cpu_cores for rank in ranks]))
            average = _total([sample.lifetime_cores.get(key) for key in theirs])
        cores = average if (peak := _peak(peaks)) is None else peak
        return None if cores is None else round(100 * cores)

    def _granted(self, job: Job) -> int | None:
        return job.gpus[self._node or ""]

    def _job(self, run: RunEvent) -> Job | None:
        return next((job for job in self._jobs if run.job in (job.id, *job.aliases)), None)

    def _job_id(self, run: RunEvent) -> str | None:
        return job.id if (job := self._job(run)) else run.job


def _seats(sample: Census) -> Iterator[_Seat]:
    """Who computes on each GPU, with ranks joined and bare contexts left out, as in the bot."""
    wholes: dict[tuple[str | None, str], RunEvent] = {}
    whole_of = {
        key: wholes.setdefault((run.user, run.group or key), run)
        for key, run in sample.runs.items()
    }

    def run_of(process: GpuProcess) -> str | None:
        return whole_of[process.run].run if process.run else None

    node = Node("", heard_at=0)
    fold_sample(node, sample.gpus or (), run_of)
    for gpu in node.gpus:
        for occupant in gpu.occupants:
            # With a user and no run, it is a service such as MPS.
            if not (occupant.graphics or occupant.stray) and (occupant.run or not occupant.user):
                yield _Seat(gpu, occupant, sample.runs.get(occupant.run or ""))


def _same(name: str, node: str) -> bool:
    return node in (name, name.partition(".")[0]) or node.partition(".")[0] == name


def _peak(values: Sequence[float | None]) -> float | None:
    return max((value for value in values if value is not None), default=None)


def _total(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return sum(known) if known else None
