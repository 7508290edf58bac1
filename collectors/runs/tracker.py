"""Keeping track of which runs live on this node. It reads /proc, which can block."""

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
from collectors.runs.cpu import CpuMeter
from collectors.runs.grouping import are_all_new, find_ranks, find_root
from collectors.runs.local import LocalRun, describe, run_id, sigterm_effect


@dataclass(frozen=True)
class Census:
    runs: dict[str, LocalRun]
    gpus: list[Gpu] | None  # with each process's run and user filled in
    activity: list[ActivityEvent]


def _is_settled(run: LocalRun, members: list[Process]) -> bool:
    """Whether its ranks are just its processes on GPUs, and no more are expected."""
    expected = run.main.environ.get("LOCAL_WORLD_SIZE", str(len(members)))
    same = {each.id for each in members} == {each.id for each in run.ranks}
    return same and expected == str(len(members))


class RunTracker:
    """A run lasts while its processes do, whatever the driver says or fails to say."""

    def __init__(self, node: str, *, in_jobs: bool) -> None:
        self._node, self._in_jobs = node, in_jobs
        self._runs: dict[str, LocalRun] = {}
        self._members: dict[ProcessId, tuple[Process, Process]] = {}  # with the root of its run
        self._memory_mib: dict[int, float] = {}  # as last seen, so a failed query changes no rank
        self._cpu = CpuMeter()
        self._stats: dict[int, Stat | None] = {}  # each is read once in a census

    def count(self, gpus: Sequence[Gpu] | None, now: float) -> Census:
        gpus = gpus and [_with_desktop_marked(gpu) for gpu in gpus]
        listed = [process for gpu in gpus or () for process in gpu.processes or ()]
        self._stats = {pid: read_stat(pid) for pid in {process.pid for process in listed}}
        memory_mib: dict[int, float] = defaultdict(float)
        for process in listed:
            if not process.graphics:
                memory_mib[process.pid] += process.mem_mib or 0
        self._check_members(memory_mib)
        for pid in memory_mib:
            if (stat := self._stats[pid]) and stat.id not in self._members:
                self._admit(pid, memory_mib)
        self._memory_mib = {
            key.pid: memory_mib.get(key.pid) or self._memory_mib.get(key.pid, 0)
            for key in self._members
        }
        self._regroup(now)

        self._cpu.begin_census(now)
        activity = [self._observe(run, now) for run in list(self._runs.values())]
        annotated = None if gpus is None else [self._annotate(gpu) for gpu in gpus]
        return Census(dict(self._runs), annotated, activity)

    def _live_stat(self, process: ProcessId) -> Stat | None:
        if process.pid not in self._stats:
            self._stats[process.pid] = read_stat(process.pid)
        stat = self._stats[process.pid]
        return stat if stat and stat.id == process and stat.alive else None

    def _check_members(self, on_gpus: dict[int, float]) -> None:
        for key, (process, root) in list(self._members.items()):
            stat = self._live_stat(key)
            if stat and stat.image == process.image:
                continue
            del self._members[key]
            if stat:
                # Until it executed its program, it looked like a copy of its parent.
                self._runs.pop(run_id(self._node, root), None)
                self._admit(key.pid, on_gpus)

    def _admit(self, pid: int, on_gpus: dict[int, float]) -> None:
        process = read_process(pid) if pid != os.getpid() else None
        if process and not commands.serves_gpus(process):
            self._members[process.id] = (process, find_root(process, on_gpus))

    def _regroup(self, now: float) -> None:
        by_root: dict[str, list[tuple[Process, Process]]] = defaultdict(list)
        for process, root in self._members.values():
            by_root[run_id(self._node, root)].append((process, root))
        # A launcher outlives its ranks while it restarts them.
        runs = {key: run for key, run in self._runs.items() if self._live_stat(run.root.id)}
        for key, pairs in by_root.items():
            members, root = [process for process, _ in pairs], pairs[-1][1]
            known = self._runs.get(key)
            if known and _is_settled(known, members):
                runs[key] = known
                continue
            ranks = find_ranks(members, self._memory_mib, root)
            if known and not are_all_new(ranks, known.ranks):
                runs[key] = replace(known, ranks=tuple(ranks))
            else:
                run = describe(root, ranks, self._node, now, in_jobs=self._in_jobs)
                runs[key] = replace(run, started=known.started) if known else run
        self._runs = runs

    def _observe(self, run: LocalRun, now: float) -> ActivityEvent:
        alive = [(rank, stat) for rank in run.ranks if (stat := self._live_stat(rank.id))]
        stats = [stat for _, stat in alive]
        if (effect := sigterm_effect(run, stats)) != run.on_sigterm:
            self._runs[run.id] = replace(run, on_sigterm=effect)
        ranks = [
            RankActivity(
                pid=rank.pid,
                rank=commands.rank_number(rank),
                cpu_cores=self._cpu.cores(stat, without={each.pid for each in run.ranks}),
            )
            for rank, stat in alive
        ]
        # Ctrl-Z stops only a launcher; one stopped rank among running ones is a hang.
        root = self._live_stat(run.root.id) if len(run.processes) > len(run.ranks) else None
        suspended = bool(stats and all(each.suspended for each in stats))
        return ActivityEvent(
            time=now,
            node=self._node,
            run=run.id,
            ranks=ranks,
            suspended=suspended or bool(root and root.suspended),
        )

    def _annotate(self, gpu: Gpu) -> Gpu:
        if not gpu.processes:
            return gpu
        processes = [self._identify(process) for process in gpu.processes]
        return gpu.model_copy(update={"processes": processes})

    def _identify(self, process: GpuProcess) -> GpuProcess:
        stat = self._stats[process.pid]
        if stat is None or not stat.alive:
            return process.model_copy(update={"gone": True})
        if (member := self._members.get(stat.id)) and not process.graphics:
            run = self._runs[run_id(self._node, member[1])]
            return process.model_copy(update={"run": run.id, "user": run.user})
        found = read_process(process.pid)
        return process.model_copy(update={"user": found and user_name(found.uid)})


def _with_desktop_marked(gpu: Gpu) -> Gpu:
    def mark(listed: GpuProcess) -> GpuProcess:
        process = read_process(listed.pid) if listed.draws and not listed.graphics else None
        if process and commands.is_desktop_program(process.argv[0], listed.mem_mib):
            return listed.model_copy(update={"graphics": True})
        return listed

    if not any(each.draws for each in gpu.processes or ()):
        return gpu
    return gpu.model_copy(update={"processes": [mark(each) for each in gpu.processes or ()]})
