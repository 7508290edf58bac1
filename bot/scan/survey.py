"""Works out from a scan's samples who uses which GPUs, and compares that with their jobs."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import combinations

from bot.rules.clash import Allocation
from bot.state.node import GpuState, Node, Occupant
from bot.state.occupancy import fold_sample
from bot.state.run_settings import RunSettings
from collectors.events import Gpu, GpuProcess, Health, Job, RunEvent
from collectors.host.masking import mask
from collectors.schedulers.base import Queue
from collectors.ssh.tracker import RunSnapshot

Place = tuple[int, int | None]  # a GPU's index, and its MIG slice or None for the whole GPU


@dataclass
class HostScan:
    """The samples that a scan took of one host, or the reason why it took none."""

    host: str  # as it was given to ssh
    node: str  # the node name derived from `host`
    samples: list[RunSnapshot] = field(default_factory=list)
    hostname: str | None = None  # the name that the host reports for itself
    health: Health | None = None
    error: str | None = None  # set only if no sample could be taken

    @property
    def gpus(self) -> list[Gpu]:
        """The GPUs in the latest sample that has any."""
        return next((sample.gpus for sample in reversed(self.samples) if sample.gpus), [])


@dataclass
class Usage:
    """One user's use of one host's GPUs. `user` is None for processes whose owner is unknown."""

    host: str
    user: str | None
    used: int = 0  # the peak number of GPUs in one sample; a MIG slice counts as one
    requested: int | None = None  # GPUs granted to the user's jobs here; None if unknown
    outside_jobs: int | None = None  # GPUs that are used by runs outside any job
    unused: int | None = None  # GPUs that were granted but are not used
    gpus: list[int] = field(default_factory=list)
    peak_cpu_percent: float | None = None  # 100 is one core
    peak_gpu_percent: float | None = None  # of the user's busiest GPU, including others' work
    peak_mem_mib: float | None = None
    jobs: list[str] = field(default_factory=list)
    commands: list[str] = field(default_factory=list)
    job_names: dict[str, str] = field(default_factory=dict)  # by job id, where the queue has one


@dataclass(frozen=True)
class Sharer:
    """One of the runs on a shared GPU."""

    user: str | None
    job: str | None
    pids: list[int]
    mem_mib: float | None
    command: str | None
    job_name: str | None = None


@dataclass(frozen=True)
class SharedGpu:
    """A GPU, or a MIG slice of one, that holds several runs."""

    host: str
    gpu: int
    slice: int | None
    runs: list[Sharer]  # the oldest first


@dataclass(frozen=True)
class _GpuUse:
    """One occupant of one GPU in one sample. `run` is None if the occupant's run is unknown."""

    gpu: GpuState
    occupant: Occupant
    run: RunEvent | None

    @property
    def place(self) -> Place:
        return self.gpu.index, self.occupant.slice


class Survey:
    """Analyses the samples of one host. `queue` is None if no scheduler answered."""

    def __init__(self, scan: HostScan, queue: Queue | None, site: RunSettings) -> None:
        self._scan = scan
        self._settings = site
        self._uses_by_sample = [list(_gpu_uses(sample)) for sample in scan.samples]
        names = (scan.node, scan.host.rpartition("@")[2], scan.hostname or "")
        nodes = queue.nodes if queue else {}
        # The scheduler's name for this host, or None if the scheduler does not know the host.
        matches = (node for name in names for node in nodes if _is_same_host(name, node))
        self._node = next(matches, None)
        self._jobs = [
            job
            for job in (queue.jobs if queue else ())
            if job.state in ("running", "suspended") and self._node in job.gpus
        ]
        self._job_names = {job.id: mask(job.name) for job in self._jobs if job.name}

    def usage(self) -> list[Usage]:
        """Return a row for each user who uses or was granted GPUs here, the heaviest user first."""
        users = {use.occupant.user for uses in self._uses_by_sample for use in uses}
        # A granted GPU counts as unused only if every process and its owner are visible.
        all_visible = None not in users and bool(self._scan.gpus)
        all_visible &= all(
            gpu.lost or (gpu.processes is not None and not gpu.processes_partial)
            for gpu in self._scan.gpus
        )
        if all_visible:
            users |= {job.user for job in self._jobs if self._granted(job)}
        rows = [self._usage_of(user) for user in users]
        for row in rows:
            if all_visible and row.requested is not None:
                row.unused = max(0, row.requested - (row.used - (row.outside_jobs or 0)))
        return sorted(rows, key=lambda row: (row.user is None, -row.used, row.user or ""))

    def shared(self) -> list[SharedGpu]:
        """Return the GPUs on which runs clashed in any sample, by the test of the clash rule."""
        return self._gpus_with_pair(self._clashes)

    def same_user(self) -> list[SharedGpu]:
        """Return the GPUs that held separate runs of one user, and are not among `shared`."""
        clashing = {(each.gpu, each.slice) for each in self.shared()}
        found = self._gpus_with_pair(lambda one, other: one.user == other.user is not None)
        return [each for each in found if (each.gpu, each.slice) not in clashing]

    def _clashes(self, one: RunEvent, other: RunEvent) -> bool:
        return self._allocation(one).conflicts_with(self._allocation(other), self._settings)

    def _gpus_with_pair(self, matches: Callable[[RunEvent, RunEvent], bool]) -> list[SharedGpu]:
        """Return the GPUs that, in any sample, held two runs for which `matches` is true.

        If `runs.only_users` is set, one of the two must belong to a user who is listed there.
        """
        found: dict[Place, SharedGpu] = {}
        for uses in self._uses_by_sample:
            by_place: dict[Place, list[tuple[RunEvent, Occupant]]] = defaultdict(list)
            for use in uses:
                if use.run and not self._settings.ignores(use.run.user, use.run.command or ""):
                    by_place[use.place].append((use.run, use.occupant))
            for place, sharers in by_place.items():
                sharers.sort(key=lambda sharer: sharer[0].started or 0)
                if any(
                    matches(*pair) and any(self._settings.includes_user(run.user) for run in pair)
                    for pair in combinations((run for run, _ in sharers), 2)
                ):
                    runs = [self._sharer(run, occupant) for run, occupant in sharers]
                    found[place] = SharedGpu(self._scan.host, *place, runs)
        return sorted(found.values(), key=lambda shared: (shared.gpu, shared.slice or 0))

    def _sharer(self, run: RunEvent, occupant: Occupant) -> Sharer:
        job_id = self._job_id(run)
        name = self._job_names.get(job_id or "")
        return Sharer(run.user, job_id, occupant.pids, occupant.mem_mib, run.command, name)

    def _allocation(self, run: RunEvent) -> Allocation:
        job = self._job(run)
        return Allocation(run.user, self._job_id(run), job is not None and job.shares_gpus)

    def _usage_of(self, user: str | None) -> Usage:
        samples = [
            [use for use in uses if use.occupant.user == user] for uses in self._uses_by_sample
        ]
        all_uses = [use for uses in samples for use in uses]
        # The sample in which the user has the most GPUs. Of equal samples, the latest is taken.
        peak_sample = max(reversed(samples), key=lambda uses: len({use.place for use in uses}))
        mem_mib_by_sample = [_total([use.occupant.mem_mib for use in uses]) for uses in samples]
        runs = [use.run for use in all_uses if use.run]
        jobs = [job for job in self._jobs if job.user == user]
        job_ids = [job_id for run in runs if (job_id := self._job_id(run))]
        job_ids += [job.id for job in jobs if self._granted(job)]
        row = Usage(
            self._scan.host,
            user,
            used=len({use.place for use in peak_sample}),
            gpus=sorted({use.gpu.index for use in peak_sample}),
            peak_cpu_percent=self._peak_cpu_percent(user),
            peak_gpu_percent=_peak([use.gpu.util for use in all_uses]),
            peak_mem_mib=_peak(mem_mib_by_sample),
            jobs=list(dict.fromkeys(job_ids)),
            commands=list(dict.fromkeys(run.command for run in runs if run.command)),
            job_names={key: self._job_names[key] for key in job_ids if key in self._job_names},
        )
        # A run's job can be missing from the queue: Slurm's PrivateData hides it, or it has only
        # just started. The number of GPUs requested is then unknown.
        if user and self._node and all(self._job(run) for run in runs if run.job):
            granted = [self._granted(job) for job in jobs]
            row.requested = None if None in granted else sum(filter(None, granted))
            inside_jobs = {use.place for use in peak_sample if not use.run or use.run.job}
            row.outside_jobs = row.used - len(inside_jobs)
        return row

    def _peak_cpu_percent(self, user: str | None) -> float | None:
        """Return the user's peak CPU use between two samples, where 100 is one core.

        A single sample gives no rate, so the average since the processes started is used instead.
        """
        peaks = []
        for sample in self._scan.samples:
            keys = {key for key, run in sample.runs.items() if run.user == user}
            activities = [activity for activity in sample.activity if activity.run in keys]
            ranks = [rank for activity in activities for rank in activity.ranks]
            peaks.append(_total([rank.cpu_cores for rank in ranks]))
            average = _total([sample.lifetime_cores.get(key) for key in keys])
        peak = _peak(peaks)
        cores = average if peak is None else peak
        return None if cores is None else round(100 * cores)

    def _granted(self, job: Job) -> int | None:
        """Return how many GPUs the job was granted on this host, or None if that is unknown."""
        return job.gpus[self._node or ""]

    def _job(self, run: RunEvent) -> Job | None:
        return next((job for job in self._jobs if run.job in (job.id, *job.aliases)), None)

    def _job_id(self, run: RunEvent) -> str | None:
        job = self._job(run)
        return job.id if job else run.job


def _gpu_uses(sample: RunSnapshot) -> Iterator[_GpuUse]:
    """Yield who computes on each GPU in the sample.

    As in the bot, the ranks of a run are joined. Graphics processes are left out, and so is a stray
    CUDA context that a rank opened on another rank's GPU.
    """
    # Processes of one user and one group are ranks of one run. The first stands for them all.
    first_by_group: dict[tuple[str | None, str], RunEvent] = {}
    joined_runs = {
        key: first_by_group.setdefault((run.user, run.group or key), run)
        for key, run in sample.runs.items()
    }

    def run_of(process: GpuProcess) -> str | None:
        return joined_runs[process.run].run if process.run else None

    node = Node("", heard_at=0)
    fold_sample(node, sample.gpus or (), run_of)
    for gpu in node.gpus:
        for occupant in gpu.occupants:
            # An occupant that has a user but no run is a service, such as NVIDIA's MPS server.
            if not (occupant.graphics or occupant.stray) and (occupant.run or not occupant.user):
                yield _GpuUse(gpu, occupant, sample.runs.get(occupant.run or ""))


def _is_same_host(name: str, node: str) -> bool:
    """Whether two host names are equal, or one is the other without its domain."""
    return node in (name, name.partition(".")[0]) or node.partition(".")[0] == name


def _peak(values: Sequence[float | None]) -> float | None:
    return max((value for value in values if value is not None), default=None)


def _total(values: Sequence[float | None]) -> float | None:
    """Return the sum of the known values, or None if no value is known."""
    known = [value for value in values if value is not None]
    return sum(known) if known else None
