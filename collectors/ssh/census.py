"""Keeping track of which runs live on a host, from one reading to the next."""

from collections import defaultdict
from dataclasses import dataclass, replace

from collectors.events import ActivityEvent, Gpu, GpuProcess, RankActivity, RunEvent
from collectors.host.processes import Process, ProcessId, Stat
from collectors.runs import commands
from collectors.runs.grouping import are_all_new, find_ranks, find_root, group_key
from collectors.runs.local import LocalRun, assemble, run_id
from collectors.ssh.jobs import job_of, step_group
from collectors.ssh.probe import Reading
from collectors.ssh.snapshot import Snapshot

_BLIND_SPOT = (
    "Its node is read over ssh, where no log or checkpoint is seen: "
    "run gpuward-collector there to see them."
)


@dataclass(frozen=True)
class Census:
    runs: dict[str, RunEvent]
    gpus: list[Gpu] | None  # with each process's run and user filled in
    activity: list[ActivityEvent]
    lifetime_cores: dict[str, float]  # each run's average, known from the first reading on


class HostTracker:
    """A run lasts while its processes do, whatever nvidia-smi says or fails to say."""

    def __init__(self, node: str) -> None:
        self._node = node
        self._runs: dict[str, LocalRun] = {}
        self._members: dict[ProcessId, tuple[Process, Process]] = {}  # with the root of its run
        self._memory_mib: dict[int, float] = {}  # as last seen, so a failed query changes no rank
        self._cpu: dict[ProcessId, tuple[float, float]] = {}
        self.knows_all_runs = False

    @property
    def followed(self) -> list[int]:
        """The pids that the next reading must describe."""
        roots = (run.root.pid for run in self._runs.values())
        return sorted({*roots, *(key.pid for key in self._members)})

    def count(self, reading: Reading, now: float) -> Census:
        table, activity, lifetime_cores = reading.processes, [], {}
        if table and table.described:
            self._admit(reading.gpus or [], table)
            self._regroup(table, now)
            self.knows_all_runs |= reading.gpus is not None and all(
                gpu.lost or (gpu.processes is not None and not gpu.processes_partial)
                for gpu in reading.gpus
            )
        if table:
            cpu_before, self._cpu = self._cpu, {}
            for run in self._runs.values():
                activity.append(self._observe(run, table, cpu_before, now))
                used_s = sum(self._cpu[rank.id][0] for rank in run.ranks if rank.id in self._cpu)
                lifetime_cores[run.id] = used_s / max(1, table.age_s(run.root.id))
        gpus = reading.gpus and [self._annotate(gpu, table) for gpu in reading.gpus]
        runs = {key: run.event(self._node, now, [_BLIND_SPOT]) for key, run in self._runs.items()}
        return Census(runs, gpus, activity, lifetime_cores)

    def _admit(self, gpus: list[Gpu], table: Snapshot) -> None:
        on_gpus: dict[int, float] = defaultdict(float)
        for listed in (each for gpu in gpus for each in gpu.processes or () if not each.graphics):
            on_gpus[listed.pid] += listed.mem_mib or 0
        before = {key: pair for key, pair in self._members.items() if table.live_stat(key)}
        self._members = {}
        for process in filter(None, map(table.read_process, {*on_gpus, *(k.pid for k in before)})):
            known = before.get(process.id)
            # An orphan stays in its run. Before an exec, a process looks like its parent's copy.
            if known and (known[0].argv == process.argv or not table.live_stat(known[1].id)):
                self._members[process.id] = (process, known[1])
            elif not commands.serves_gpus(process):
                self._members[process.id] = (process, find_root(process, on_gpus, table))
        self._memory_mib = {
            key.pid: on_gpus.get(key.pid) or self._memory_mib.get(key.pid, 0)
            for key in self._members
        }

    def _regroup(self, table: Snapshot, now: float) -> None:
        by_root: dict[str, list[tuple[Process, Process]]] = defaultdict(list)
        for process, root in self._members.values():
            by_root[run_id(self._node, root)].append((process, root))
        # A launcher outlives its ranks while it restarts them.
        runs = {
            key: replace(run, ranks=())
            for key, run in self._runs.items()
            if table.live_stat(run.root.id) and run.root.id not in self._members
        }
        for key, pairs in by_root.items():
            root, known = pairs[0][1], self._runs.get(key)
            ranks = find_ranks([process for process, _ in pairs], self._memory_mib, root, table)
            if known and not are_all_new(ranks, known.ranks):
                job = known.job or job_of([root, *table.ancestors(root)], table)
                runs[key] = replace(known, ranks=tuple(ranks), job=job)
            else:
                started = known.started if known else round(now - table.age_s(root.id), 2)
                runs[key] = self._describe(root, ranks, table, max(0, started))
        self._runs = runs

    def _describe(
        self, root: Process, ranks: list[Process], table: Snapshot, started: float
    ) -> LocalRun:
        lead = ranks[0] if ranks else root
        lineage = [lead, *table.ancestors(lead)]
        job = job_of(lineage, table)
        return assemble(
            *(self._node, root, ranks, lineage),
            user=table.user(lead.pid) or str(root.uid),
            started=started,
            job=job,
            group=group_key(lead, root, job, self._node, table) or step_group(root, job, table),
            is_interactive=lambda main: commands.is_interactive(main, table.read_link),
        )

    def _observe(
        self,
        run: LocalRun,
        table: Snapshot,
        cpu_before: dict[ProcessId, tuple[float, float]],
        now: float,
    ) -> ActivityEvent:
        alive = [(rank, stat) for rank in run.ranks if (stat := table.live_stat(rank.id))]
        ranks = [
            RankActivity(
                pid=rank.pid,
                rank=commands.rank_number(rank),
                cpu_cores=self._cores(stat, run, table, cpu_before.get(rank.id)),
            )
            for rank, stat in alive
        ]
        # Ctrl-Z stops only a launcher; one stopped rank among running ones is a hang.
        root = table.live_stat(run.root.id) if len(run.processes) > len(run.ranks) else None
        all_stopped = bool(alive) and all(stat.suspended for _, stat in alive)
        suspended = all_stopped or bool(root and root.suspended)
        return ActivityEvent(
            time=now, node=self._node, run=run.id, ranks=ranks, suspended=suspended
        )

    def _cores(
        self, rank: Stat, run: LocalRun, table: Snapshot, before: tuple[float, float] | None
    ) -> float | None:
        """With its helpers, and by the host's own clock, which ssh's delays do not touch."""
        helpers = table.descendants(rank.id.pid, without={each.pid for each in run.ranks})
        used_s = rank.cpu_s + sum(each.cpu_s for each in helpers)
        self._cpu[rank.id] = (used_s, table.uptime_s)
        if before is None or table.uptime_s <= before[1]:
            return None
        return round(max(0, used_s - before[0]) / (table.uptime_s - before[1]), 2)

    def _annotate(self, gpu: Gpu, table: Snapshot | None) -> Gpu:
        if not gpu.processes:
            return gpu
        if table is None or not table.described:
            # Processes without their runs would look like every run leaving the GPU.
            return gpu.model_copy(update={"processes": None})
        processes = [self._identify(process, table) for process in gpu.processes]
        return gpu.model_copy(update={"processes": processes})

    def _identify(self, process: GpuProcess, table: Snapshot) -> GpuProcess:
        stat = table.stats.get(process.pid)
        if stat is None or not stat.alive:
            return process.model_copy(update={"gone": bool(stat) or not table.hides_others})
        member = None if process.graphics else self._members.get(stat.id)
        run = member and run_id(self._node, member[1])
        return process.model_copy(update={"run": run, "user": table.user(process.pid)})
