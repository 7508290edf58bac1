"""Tracks the runs on an ssh host from one sample to the next."""

from collections import defaultdict
from dataclasses import dataclass, replace

from collectors.events import ActivityEvent, Gpu, GpuProcess, RankActivity, RunEvent
from collectors.host.processes import Process, ProcessId, Stat
from collectors.runs import commands
from collectors.runs.grouping import are_all_new, find_ranks, find_root, group_key
from collectors.runs.local import LocalRun, assemble, run_id
from collectors.ssh.jobs import job_of, step_group
from collectors.ssh.probe import HostSample
from collectors.ssh.snapshot import Snapshot

_BLIND_SPOT = (
    "Its node is read over ssh, where no log or checkpoint is seen: "
    "run gpuward-collector there to see them."
)

_Member = tuple[Process, Process]  # a process that has used a GPU, and the root process of its run
_CpuUse = tuple[float, float]  # CPU seconds used so far, and the host's uptime at that moment


@dataclass(frozen=True)
class RunSnapshot:
    """A host's runs, GPUs and CPU activity at one sample."""

    runs: dict[str, RunEvent]
    gpus: list[Gpu] | None  # with each process's run and user filled in
    activity: list[ActivityEvent]
    lifetime_cores: dict[str, float]  # each run's mean CPU use since it started; needs one sample


class HostTracker:
    """Groups one host's GPU processes into runs, and follows them across samples.

    A run lasts as long as its processes do, even if nvidia-smi fails or stops listing them.
    """

    def __init__(self, node: str) -> None:
        self._node = node
        self._runs: dict[str, LocalRun] = {}
        self._members: dict[ProcessId, _Member] = {}
        # Each pid's last known GPU memory, so that a failed query does not change the ranks.
        self._memory_mib: dict[int, float] = {}
        self._cpu: dict[ProcessId, _CpuUse] = {}
        self.knows_all_runs = False  # true once any sample has listed every GPU process

    @property
    def followed(self) -> list[int]:
        """The pids that the next sample must describe, even if they have left the GPUs."""
        roots = (run.root.pid for run in self._runs.values())
        return sorted({*roots, *(key.pid for key in self._members)})

    def update(self, reading: HostSample, now: float) -> RunSnapshot:
        """Update the runs from a new sample, and return their current state."""
        snapshot = reading.processes
        activity = []
        lifetime_cores = {}
        if snapshot and snapshot.described:
            self._update_members(reading.gpus or [], snapshot)
            self._regroup(snapshot, now)
            self.knows_all_runs |= reading.gpus is not None and all(
                gpu.lost or (gpu.processes is not None and not gpu.processes_partial)
                for gpu in reading.gpus
            )
        if snapshot:
            cpu_before, self._cpu = self._cpu, {}
            for run in self._runs.values():
                activity.append(self._activity(run, snapshot, cpu_before, now))
                used_s = sum(self._cpu[rank.id][0] for rank in run.ranks if rank.id in self._cpu)
                lifetime_cores[run.id] = used_s / max(1, snapshot.age_s(run.root.id))
        gpus = None
        if reading.gpus is not None:
            gpus = [self._annotate_gpu(gpu, snapshot) for gpu in reading.gpus]
        runs = {key: run.event(self._node, now, [_BLIND_SPOT]) for key, run in self._runs.items()}
        return RunSnapshot(runs, gpus, activity, lifetime_cores)

    def _update_members(self, gpus: list[Gpu], snapshot: Snapshot) -> None:
        """Add new GPU processes, drop the ended ones, and find the root of each."""
        on_gpus: dict[int, float] = defaultdict(float)
        for gpu in gpus:
            for listed in gpu.processes or ():
                if not listed.graphics:
                    on_gpus[listed.pid] += listed.mem_mib or 0
        before = {key: pair for key, pair in self._members.items() if snapshot.live_stat(key)}
        self._members = {}
        pids = {*on_gpus, *(key.pid for key in before)}
        for process in filter(None, map(snapshot.read_process, pids)):
            known = before.get(process.id)
            # A known process keeps its root, unless its command line has changed: until it calls
            # exec, a forked process looks like its parent. An orphan always keeps its root.
            if known and (known[0].argv == process.argv or not snapshot.live_stat(known[1].id)):
                self._members[process.id] = (process, known[1])
            elif not commands.is_gpu_service(process):
                self._members[process.id] = (process, find_root(process, on_gpus, snapshot))
        self._memory_mib = {
            key.pid: on_gpus.get(key.pid) or self._memory_mib.get(key.pid, 0)
            for key in self._members
        }

    def _regroup(self, snapshot: Snapshot, now: float) -> None:
        """Rebuild the runs from the members, one run per root process."""
        by_root: dict[str, list[_Member]] = defaultdict(list)
        for process, root in self._members.values():
            by_root[run_id(self._node, root)].append((process, root))
        # Keep a run whose launcher is alive without ranks, since it may be restarting them.
        runs = {
            key: replace(run, ranks=())
            for key, run in self._runs.items()
            if snapshot.live_stat(run.root.id) and run.root.id not in self._members
        }
        for key, pairs in by_root.items():
            root, known = pairs[0][1], self._runs.get(key)
            ranks = find_ranks([process for process, _ in pairs], self._memory_mib, root, snapshot)
            if known and not are_all_new(ranks, known.ranks):
                job = known.job or job_of([root, *snapshot.ancestors(root)], snapshot)
                runs[key] = replace(known, ranks=tuple(ranks), job=job)
            else:
                started = known.started if known else round(now - snapshot.age_s(root.id), 2)
                runs[key] = self._build_run(root, ranks, snapshot, max(0, started))
        self._runs = runs

    def _build_run(
        self, root: Process, ranks: list[Process], snapshot: Snapshot, started: float
    ) -> LocalRun:
        lead = ranks[0] if ranks else root
        lineage = [lead, *snapshot.ancestors(lead)]
        job = job_of(lineage, snapshot)
        return assemble(
            self._node,
            root,
            ranks,
            lineage,
            user=snapshot.user(lead.pid) or str(root.uid),
            started=started,
            job=job,
            group=group_key(lead, root, job, self._node, snapshot)
            or step_group(root, job, snapshot),
            is_interactive=lambda main: commands.is_interactive(main, snapshot.read_link),
            workdir=snapshot.read_link(lead.pid, "cwd"),
        )

    def _activity(
        self,
        run: LocalRun,
        snapshot: Snapshot,
        cpu_before: dict[ProcessId, _CpuUse],
        now: float,
    ) -> ActivityEvent:
        alive = [(rank, stat) for rank in run.ranks if (stat := snapshot.live_stat(rank.id))]
        ranks = [
            RankActivity(
                pid=rank.pid,
                rank=commands.rank_number(rank),
                cpu_cores=self._cpu_cores(stat, run, snapshot, cpu_before.get(rank.id)),
            )
            for rank, stat in alive
        ]
        # Ctrl-Z stops only the launcher, so a stopped launcher means that the run is suspended.
        # One stopped rank among running ranks is a hang, not a suspension.
        root = snapshot.live_stat(run.root.id) if len(run.processes) > len(run.ranks) else None
        all_stopped = bool(alive) and all(stat.suspended for _, stat in alive)
        suspended = all_stopped or bool(root and root.suspended)
        return ActivityEvent(
            time=now, node=self._node, run=run.id, ranks=ranks, suspended=suspended
        )

    def _cpu_cores(
        self, rank: Stat, run: LocalRun, snapshot: Snapshot, before: _CpuUse | None
    ) -> float | None:
        """Record a rank's CPU time, and return the cores it used since the previous sample.

        Its descendants count too. Time is measured by the host's uptime, so ssh's delays do not
        distort the result.
        """
        descendants = snapshot.descendants(rank.id.pid, without={other.pid for other in run.ranks})
        used_s = rank.cpu_s + sum(stat.cpu_s for stat in descendants)
        self._cpu[rank.id] = (used_s, snapshot.uptime_s)
        if before is None or snapshot.uptime_s <= before[1]:
            return None
        return round(max(0, used_s - before[0]) / (snapshot.uptime_s - before[1]), 2)

    def _annotate_gpu(self, gpu: Gpu, snapshot: Snapshot | None) -> Gpu:
        """Return the GPU with each process's run and user filled in."""
        if not gpu.processes:
            return gpu
        if snapshot is None or not snapshot.described:
            # Report the list as unknown. Processes that name no run would look as if every run
            # had left the GPU.
            return gpu.model_copy(update={"processes": None})
        processes = [self._annotate_process(process, snapshot) for process in gpu.processes]
        return gpu.model_copy(update={"processes": processes})

    def _annotate_process(self, process: GpuProcess, snapshot: Snapshot) -> GpuProcess:
        stat = snapshot.stats.get(process.pid)
        if stat is None or not stat.alive:
            gone = stat is not None or not snapshot.hides_others
            return process.model_copy(update={"gone": gone})
        member = None if process.graphics else self._members.get(stat.id)
        run = run_id(self._node, member[1]) if member else None
        return process.model_copy(update={"run": run, "user": snapshot.user(process.pid)})
