"""Tracks the runs on this node from sample to sample. It reads /proc, which can block."""

import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from collectors.events import ActivityEvent, Gpu, GpuProcess, RankActivity
from collectors.host.owners import user_name
from collectors.host.processes import (
    Process,
    ProcessId,
    Stat,
    read_process,
    read_stat,
)
from collectors.runs import commands
from collectors.runs.batch_jobs import BatchJob, BatchJobFinder
from collectors.runs.cpu import CpuMeter
from collectors.runs.family import would_die_with
from collectors.runs.grouping import are_all_new, find_ranks, find_root
from collectors.runs.local import LocalRun, describe, run_id, sigterm_effect
from collectors.runs.pods import PodRuns
from collectors.runs.tree import ProcessTrees
from collectors.runs.waiting import WaitDetector
from collectors.runs.writes import WriteMeter


@dataclass(frozen=True)
class RunSnapshot:
    """The runs on this node at one sample, with the GPUs and each run's activity."""

    runs: dict[str, LocalRun]
    gpus: list[Gpu] | None  # with each process's run and user filled in
    activity: list[ActivityEvent]
    batch_jobs: Sequence[BatchJob] = ()  # those on this node that may hold GPUs
    complete: bool = True  # false while a run is left out, because its pod is not known yet


def _has_all_ranks(run: LocalRun, members: list[Process]) -> bool:
    """Whether the run's ranks are exactly its processes on GPUs, and no more ranks are expected."""
    expected = run.main.environ.get("LOCAL_WORLD_SIZE", str(len(members)))
    same = {each.id for each in members} == {each.id for each in run.ranks}
    return same and expected == str(len(members))


class RunTracker:
    """Turns samples of the GPUs into runs.

    A run lasts as long as its processes do, even if the driver stops listing them or fails.
    """

    def __init__(self, node: str, *, in_jobs: bool, pods: PodRuns | None = None) -> None:
        self._node, self._in_jobs, self._pods = node, in_jobs, pods
        self._withheld: set[str] = set()  # the runs that are not to be reported yet
        self._runs: dict[str, LocalRun] = {}
        # Each live process that has been seen on a GPU, paired with the root of its run.
        self._members: dict[ProcessId, tuple[Process, Process]] = {}
        # GPU memory by pid, as last seen, so that a failed query does not change which are ranks.
        self._memory_mib: dict[int, float] = {}
        self._trees = ProcessTrees()
        self._cpu = CpuMeter(self._trees)
        self._writes = WriteMeter()
        self._waits = WaitDetector()
        self._batch_jobs = BatchJobFinder()
        self._has_gpus = False  # stays true while the driver fails
        self._stats: dict[int, Stat | None] = {}  # a cache, so that a sample reads each pid once

    def update(self, gpus: Sequence[Gpu] | None, now: float) -> RunSnapshot:
        """Update the runs from one sample, and return them. `gpus` is None if the query failed."""
        if gpus:
            gpus = [_with_desktop_marked(gpu) for gpu in gpus]
        listed = [process for gpu in gpus or () for process in gpu.processes or ()]
        self._stats = {pid: read_stat(pid) for pid in {process.pid for process in listed}}
        memory_mib: dict[int, float] = defaultdict(float)
        for process in listed:
            if not process.graphics:
                memory_mib[process.pid] += process.mem_mib or 0
        self._recheck_members(memory_mib)
        for pid in memory_mib:
            if (stat := self._stats[pid]) and stat.id not in self._members and not stat.exiting:
                self._add_member(pid, memory_mib)
        self._memory_mib = {
            key.pid: memory_mib.get(key.pid) or self._memory_mib.get(key.pid, 0)
            for key in self._members
        }
        self._regroup(now)
        if self._pods:
            self._runs, self._withheld = self._pods.place(self._runs, now)
        self._note_dependencies()

        self._cpu.begin_sample(now)
        self._writes.begin_sample()
        self._waits.begin_sample(now)
        shown = [key for key in self._runs if key not in self._withheld]
        activity = [self._activity_of(self._runs[key], now) for key in shown]
        annotated = None if gpus is None else [self._annotate(gpu) for gpu in gpus]
        self._has_gpus |= bool(gpus)
        jobs = self._batch_jobs.scan(now) if self._in_jobs and self._has_gpus else []
        runs = {key: self._runs[key] for key in shown}
        return RunSnapshot(runs, annotated, activity, jobs, complete=not self._withheld)

    def _live_stat(self, process: ProcessId) -> Stat | None:
        if process.pid not in self._stats:
            self._stats[process.pid] = read_stat(process.pid)
        stat = self._stats[process.pid]
        return stat if stat and stat.id == process and stat.alive else None

    def _recheck_members(self, on_gpus: dict[int, float]) -> None:
        """Drop members that have exited, and regroup those that have executed another program."""
        for key, (process, root) in list(self._members.items()):
            stat = self._live_stat(key)
            if stat and (stat.exiting or stat.image == process.image):
                continue
            del self._members[key]
            if stat:
                # Between fork and exec the process looked like a copy of its parent, so it may have
                # been put in the wrong run.
                self._runs.pop(run_id(self._node, root), None)
                self._add_member(key.pid, on_gpus)

    def _add_member(self, pid: int, on_gpus: dict[int, float]) -> None:
        process = read_process(pid) if pid != os.getpid() else None
        if process and not commands.is_gpu_service(process):
            self._members[process.id] = (process, find_root(process, on_gpus))

    def _regroup(self, now: float) -> None:
        """Rebuild the runs from the members, keeping each description that still holds."""
        by_root: dict[str, list[tuple[Process, Process]]] = defaultdict(list)
        for process, root in self._members.values():
            by_root[run_id(self._node, root)].append((process, root))
        # A run is kept while its root lives, because a launcher has no ranks while it restarts
        # them.
        runs = {key: run for key, run in self._runs.items() if self._live_stat(run.root.id)}
        for key, pairs in by_root.items():
            members, root = [process for process, _ in pairs], pairs[-1][1]
            known = self._runs.get(key)
            if known and _has_all_ranks(known, members):
                runs[key] = known
                continue
            ranks = find_ranks(members, self._memory_mib, root)
            if known and not are_all_new(ranks, known.ranks):
                runs[key] = replace(known, ranks=tuple(ranks))
            else:
                run = describe(root, ranks, self._node, now, in_jobs=self._in_jobs)
                runs[key] = replace(run, started=known.started) if known else run
        self._runs = runs

    def _note_dependencies(self) -> None:
        """Record which runs would die with the run that started them."""
        by_process = {each: run for run in self._runs.values() for each in run.processes}
        for run in list(self._runs.values()):
            parents = {by_process[each].id for each in run.ancestors if each in by_process}
            depends_on = tuple(
                key for key in sorted(parents - {run.id}) if would_die_with(run, self._runs[key])
            )
            if depends_on != run.depends_on:
                self._runs[run.id] = replace(run, depends_on=depends_on)

    def _activity_of(self, run: LocalRun, now: float) -> ActivityEvent:
        """Return the run's activity, and update what SIGTERM would do to it."""
        alive = [(rank, stat) for rank in run.ranks if (stat := self._live_stat(rank.id))]
        stats = [stat for _, stat in alive]
        if (effect := sigterm_effect(run, stats)) != run.on_sigterm:
            self._runs[run.id] = replace(run, on_sigterm=effect)
        rank_pids = {each.pid for each in run.ranks}
        ranks = [
            RankActivity(
                pid=rank.pid,
                rank=commands.rank_number(rank),
                cpu_cores=self._cpu.cores(stat, without=rank_pids),
            )
            for rank, stat in alive
        ]
        # Ctrl-Z stops only the launcher, so a stopped launcher means that the run is suspended. One
        # stopped rank among running ranks is a hang, not a suspension.
        root = self._live_stat(run.root.id) if len(run.processes) > len(run.ranks) else None
        suspended = bool(stats and all(each.suspended for each in stats))
        helpers = self._helpers_of(run, stats, root)
        idle = [each for each in stats if self._cpu.is_idle(each)]
        return ActivityEvent(
            time=now,
            node=self._node,
            run=run.id,
            ranks=ranks,
            suspended=suspended or bool(root and root.suspended),
            helper_cores=self._cpu.helper_cores(run.id, stats, helpers),
            written_bytes=self._writes.written_bytes(run.id, stats, helpers),
            waiting_in=self._waits.waiting_in(idle, launcher=root),
        )

    def _helpers_of(self, run: LocalRun, ranks: list[Stat], launcher: Stat | None) -> list[Stat]:
        """Return the run's processes other than its ranks, leaving out any run that it started."""
        tops = [*ranks, launcher] if launcher else ranks
        if not any(self._trees.children_of(top.id.pid) for top in tops):
            return [launcher] if launcher else []
        # A run that gpuward itself is below must not get the credit for gpuward's work.
        without = {os.getpid(), *(each.id.pid for each in tops)}
        without.update(
            other.root.pid for other in self._runs.values() if run.root.id in other.ancestors
        )
        below = [each for top in tops for each in self._trees.below(top.id.pid, without)]
        return [*below, launcher] if launcher else below

    def _annotate(self, gpu: Gpu) -> Gpu:
        if not gpu.processes:
            return gpu
        processes = [self._identify(process) for process in gpu.processes]
        return gpu.model_copy(update={"processes": processes})

    def _identify(self, process: GpuProcess) -> GpuProcess:
        """Fill in a GPU process's run and user, or mark the process as gone."""
        stat = self._stats[process.pid]
        if stat is None or not stat.alive:
            return process.model_copy(update={"gone": True})
        if (member := self._members.get(stat.id)) and not process.graphics:
            _, root = member
            run = self._runs[run_id(self._node, root)]
            if run.id in self._withheld:
                return process
            return process.model_copy(update={"run": run.id, "user": run.user})
        found = read_process(process.pid)
        return process.model_copy(update={"user": user_name(found.uid) if found else None})


def _with_desktop_marked(gpu: Gpu) -> Gpu:
    """Mark the GPU's desktop programs as `graphics`, so that they are not taken for runs."""

    def mark(listed: GpuProcess) -> GpuProcess:
        process = read_process(listed.pid) if listed.draws and not listed.graphics else None
        if process and commands.is_desktop_program(process.argv[0], listed.mem_mib):
            return listed.model_copy(update={"graphics": True})
        return listed

    if not any(each.draws for each in gpu.processes or ()):
        return gpu
    return gpu.model_copy(update={"processes": [mark(each) for each in gpu.processes or ()]})
