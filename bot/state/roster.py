"""The runs. Only this joins a run's parts, and decides that it has ended."""

from collections.abc import Collection, Iterable

from bot.state.jobs import JobInfo, Queues
from bot.state.node import Node
from bot.state.run import Failure, Part, Run
from bot.state.site import Site
from collectors.events import Outcome, RunEvent
from collectors.units import HOUR, MINUTE

_KEEP_ENDED_S = HOUR
_VERDICT_S = 2 * MINUTE
# A job outlives its trainer by a moment.
_WIND_UP_S = 1.0
_WORST_FIRST: tuple[Outcome, ...] = ("cancelled", "failed", "finished", "unknown")
_JOB_FAILURES = {
    "failed": ("job_failed", "The scheduler reports that the job failed."),
    "time_limit": ("time_limit", "The scheduler stopped the job at its time limit."),
    "host_oom": ("host_oom", "The scheduler reports that the job ran out of memory."),
}


class Roster:
    def __init__(self, site: Site, nodes: dict[str, Node], queues: Queues) -> None:
        self.runs: dict[str, Run] = {}
        self._site, self._nodes, self._queues = site, nodes, queues
        self._by_part: dict[str, Run] = {}
        self._by_key: dict[tuple[str | None, str], list[Run]] = {}  # live, by user and job or group
        self._ended: list[Run] = []
        self._with_ended_parts: dict[str, Run] = {}  # which their nodes no longer list

    def restore(self, runs: Iterable[Run]) -> None:
        for run in runs:
            self.runs[run.id] = run
            self._by_part |= {part.id: run for part in run.parts}
            self.classify(run)
            for part in run.live_parts:
                self._nodes[part.node].runs.add(run.id)
            if not run.concluded and run.live_parts != run.parts:
                self._with_ended_parts[run.id] = run
            if run.ended_at is None:
                self._index(run)
            elif not run.concluded:
                self._ended.append(run)

    def in_job(self, user: str | None, job: str | None) -> list[Run]:
        """The live runs in one job."""
        runs = self._by_key.get((user, f"job {job}"), ())
        return [run for run in runs if run.ended_at is None]

    def unconcluded_on(self, names: Collection[str]) -> set[str]:
        """The ids of the runs with a part on these nodes, even one that has ended."""
        live = {key for name in names if name in self._nodes for key in self._nodes[name].runs}
        others = (run for run in self._with_ended_parts.values() if not run.concluded)
        return live | {run.id for run in others if any(x.node in names for x in run.parts)}

    def run_of(self, part_id: str) -> Run | None:
        return self._by_part.get(part_id)

    def part(self, node: Node, part_id: str, time: float) -> tuple[Run, Part]:
        """Its description may be lost or late, so any mention of a part creates it."""
        run = self._by_part.get(part_id)
        if run is None:
            run = self._by_part[part_id] = self.runs[part_id] = Run(part_id, started=time)
        for part in run.parts:
            if part.id == part_id and part.node == node.name:
                return run, part
        run.parts.append(part := Part(node.name, part_id, outcome=run.outcome))
        if part.outcome is None:
            node.runs.add(run.id)
        return run, part

    def describe(self, node: Node, event: RunEvent) -> None:
        known = self._by_part.get(event.run)
        if known and _is_revived(known, node, event):
            self._forget(known)
        if event.run not in self._by_part and (whole := self._run_it_joins(event)):
            self._by_part[event.run] = whole
        run, part = self.part(node, event.run, event.time)
        part.pids, part.from_afar = event.pids or part.pids, event.from_afar
        part.logs, part.output_dirs = event.logs, event.output_dirs
        part.blind_spots, part.on_sigterm = event.blind_spots, event.on_sigterm
        if part is run.parts[0]:
            run.user, run.name = event.user or run.user, event.name or run.name
            run.command, run.started = event.command or run.command, event.started or run.started
            run.group, run.interactive = event.group, event.interactive
            run.quiet, run.stall_after_s = event.tuning.quiet, event.tuning.stall_after_s
            run.keep_under_s, run.cancel_over_s = (
                event.tuning.keep_under_s,
                event.tuning.cancel_over_s,
            )
            run.auto_cancel, run.log_in_doubt = event.tuning.auto_cancel, event.log_in_doubt
            _, job = self._queues.find(event.job, node.name)
            run.job = job.id if job else event.job
            run.job_nodes = list(job.gpus) if job and event.from_afar else run.job_nodes
            self.classify(run)
            self._index(run)

    def classify(self, run: Run) -> None:
        run.model_server = self._site.is_model_server(run.command)
        run.ignored = self._site.ignores(run.user, run.command)
        run.outsider = not self._site.serves(run.user)

    def end_part(self, run: Run, part: Part, outcome: Outcome, time: float) -> None:
        part.outcome, self._with_ended_parts[run.id] = outcome, run
        if not any(each.node == part.node for each in run.live_parts):
            node = self._nodes[part.node]
            node.runs.discard(run.id)
            for gpu in node.gpus:
                gpu.occupants = [each for each in gpu.occupants if each.run != run.id]
        if not run.live_parts:
            outcomes = {each.outcome for each in run.parts}
            run.ended_at, run.outcome = time, next(o for o in _WORST_FIRST if o in outcomes)
            self._ended.append(run)
            for key in _keys(run.user, run.group, run.job):
                if not (others := [r for r in self._by_key.pop(key, []) if r.ended_at is None]):
                    continue
                self._by_key[key] = others

    def take_ended(self, now: float) -> list[Run]:
        """The runs whose ending has become final since the last call."""
        if not self._ended:
            return []
        self.conclude(now)
        concluded = [run for run in self._ended if run.concluded]
        self._ended = [run for run in self._ended if not run.concluded]
        for run in concluded:
            self._with_ended_parts.pop(run.id, None)
        return concluded

    def conclude(self, now: float) -> None:
        for run in self._ended:
            run.concluded = run.concluded or self._conclude(run, now)

    def prune(self, now: float) -> None:
        untold = {run.id for run in self._ended}
        for run in list(self.runs.values()):
            if run.concluded and now - (run.ended_at or 0) > _KEEP_ENDED_S and run.id not in untold:
                self._forget(run)

    def _conclude(self, run: Run, now: float) -> bool:
        """Where a log does not say how a job ended, its scheduler's next answer may."""
        ended_at, afar = run.ended_at or now, run.parts[0].from_afar
        queue, job = self._queues.find(run.job, run.parts[0].node)
        if not (run.outcome == "unknown" or (afar and run.outcome == "finished")):
            return True
        # Where the end came in a backlog, so will the answer, even a restarted bot's first.
        came_at = max(self._nodes[name].backlog_until for name in run.nodes)
        may_come = now < max(ended_at, came_at) + _VERDICT_S
        if queue is None:
            return not (run.job and ended_at < came_at and may_come)
        if job and job.is_over:
            _take_verdict(run, job)
        elif afar:
            run.quiet = True  # it was requeued, or a collector on its node has taken over
        elif queue.time < ended_at + _WIND_UP_S and may_come:
            return False
        return True

    def _index(self, run: Run) -> None:
        for key in _keys(run.user, run.group, run.job) if run.ended_at is None else ():
            if not any(each is run for each in self._by_key.setdefault(key, [])):
                self._by_key[key].append(run)

    def _run_it_joins(self, event: RunEvent) -> Run | None:
        _, job = self._queues.find(event.job, event.node)
        keys = _keys(event.user, event.group, job.id if job else event.job)
        for run in (each for key in keys for each in self._by_key.get(key, ())):
            if run.ended_at is not None:
                continue
            if event.group and event.group == run.group:
                return run
            if event.from_afar != all(part.from_afar for part in run.live_parts):
                return run  # its files from the login node, and its GPUs through ssh
            # With no rendezvous to go by, one job's same command on another node is the same run.
            twin = not (event.group and run.group) and run.command == event.command
            if twin and event.node not in run.nodes:
                return run
        return None

    def _forget(self, run: Run) -> None:
        del self.runs[run.id]
        self._with_ended_parts.pop(run.id, None)
        self._ended = [each for each in self._ended if each is not run]
        for part in run.parts:
            self._by_part.pop(part.id, None)


def _keys(user: str | None, group: str | None, job: str | None) -> list[tuple[str | None, str]]:
    return [(user, key) for key in (group, job and f"job {job}") if key]


def _is_revived(run: Run, node: Node, event: RunEvent) -> bool:
    """A collector describes only live runs. Anyone else may repeat an old description."""
    if run.ended_at is None or event.time <= run.ended_at:
        return False
    return bool(node.interval_s) or (event.started or event.time) > run.started + 1


def _take_verdict(run: Run, job: JobInfo) -> None:
    if job.state in _JOB_FAILURES:
        kind, text = _JOB_FAILURES[job.state]
        run.outcome = "failed"
        run.last_error = run.error or Failure(kind, text, run.rhythm.watched_s, run.rhythm.advances)
    elif job.state == "cancelled":
        run.outcome = "cancelled"
    elif job.state == "finished" and not run.training.steps_left:
        run.outcome = "finished"  # a script also exits 0 after a save on a signal
