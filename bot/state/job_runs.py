"""Makes a job that holds GPUs a run from its start, before any of its processes is on a GPU.

Such a *job's run* has one part, which is marked `before_gpus`. The part comes from the scheduler's
queue, until a collector that reads the job's log reports a better one. When a process of the job
reaches a GPU, that training takes the run's place and its id, and the job's run is forgotten
without an ending. The job is then no longer a run itself, even between two trainings.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from bot.state import pod_endings
from bot.state.jobs import JobInfo, Queue, Queues
from bot.state.joining import is_published
from bot.state.node import Node
from bot.state.run import Part, Run
from bot.state.run_registry import RunRegistry
from bot.state.workload_parts import WorkloadParts, tuning_of
from collectors.common.units import MINUTE
from collectors.events import Outcome, RunEvent, Tuning
from collectors.host.masking import mask
from collectors.run_files.job_source import job_part_prefix

_CLOCK_SLACK_S = 5.0  # between a scheduler's clock and a node's
_FAILURES = ("failed", "host_oom")
# A job that fails this long after its last training has finished fails for a reason of its own,
# even if that training's exit status is unknown.
_OWN_FAILURE_AFTER_S = 30.0
_QUEUE_WAIT_S = 5 * MINUTE  # how long a restarted bot keeps a job's run without a queue
_MAX_NAME_CHARACTERS = 80

# One execution of a job: its id and its start time. A requeued job keeps its id.
_Attempt = tuple[str, float | None]


@dataclass
class _Seen:
    """What is remembered of an attempt while it is in the queue. Its runs are kept for less."""

    had_run: bool = False
    outlived_runs: bool = False  # the job went on after all its trainings had finished
    failure_noted: bool = False  # its failure has been given a run


class JobRuns:
    """Starts, replaces and ends the runs of jobs that have not reached a GPU."""

    def __init__(self, registry: RunRegistry, nodes: dict[str, Node], queues: Queues) -> None:
        self._registry, self._nodes, self._queues = registry, nodes, queues
        self._seen: dict[str, dict[_Attempt, _Seen]] = {}  # by poller
        self._first_queue_at: dict[str, float] = {}  # by poller
        # By part id: the time of the first queue in which the part's job no longer ran.
        self._over_since: dict[str, float] = {}
        self._fully_read: set[str] = set()  # the parts whose collectors have nothing to add
        self.trusts_publishers = False  # otherwise a publisher could name anyone's job
        self._workload_parts = WorkloadParts(registry, nodes, queues)

    # Collectors' events

    def ignores(self, node: Node, part_id: str) -> bool:
        """Whether an event is about a job's part that was not accepted, or has been replaced."""
        is_job_part = part_id.startswith(job_part_prefix(node.name))
        return is_job_part and self._registry.run_of(part_id) is None

    def describe(self, node: Node, event: RunEvent) -> None:
        """Apply a `run` event, so that a job and its first training are never both listed."""
        is_new = self._registry.run_of(event.run) is None
        earlier = list(self._job_runs_of(node, event)) if is_new else []
        if is_new and event.before_gpus:
            earlier = [run for run in earlier if _is_from_queue(run.parts[0])]
            if not earlier and self._has_had_run(node, event):
                return
        self._registry.describe(node, self._workload_parts.completed(node, event))
        if (run := self._registry.run_of(event.run)) is None:
            return
        if event.before_gpus:
            run.quiet |= event.interactive  # how a shell exits is no news
            run.job_started = run.started
        for other in earlier:
            self._registry.forget(other)
        if earlier and len(run.parts) == 1:  # mutes and clients know the run by the earlier id
            self._registry.rename(run, earlier[0].id)

    def end_part(self, run: Run, part: Part, outcome: Outcome, time: float) -> None:
        """End a part that its collector has ended or does not list, unless the queue will end it.

        A job's log can show that it failed, but only its scheduler knows any other ending.
        """
        if not run.before_gpus or outcome == "failed":
            self._registry.end_part(run, part, outcome, time)
            return
        queue, job = self._queues.find(run.job, part.node)
        if _is_from_queue(part):
            if queue is None and time - self._over_since.setdefault(part.id, time) > _QUEUE_WAIT_S:
                self._registry.forget(run)  # nothing could ever end it
        elif queue and queue.answering and job and _is_running(run, job):
            self._fully_read.add(part.id)
        else:
            self._registry.end_part(
                run, part, "unknown" if outcome == "finished" else outcome, time
            )

    def _job_runs_of(self, node: Node, event: RunEvent) -> Iterator[Run]:
        """Yield the live job's runs of the attempt that the event is about."""
        if event.job is None:
            return
        _, job = self._queues.find(event.job, node.name)
        ids, granted = {event.job, job.id if job else event.job}, job.gpus if job else {}
        named = (run for key in ids for run in self._registry.kept_in(key) if run.before_gpus)
        for run in sorted(named, key=lambda each: each.id):
            if (
                any(name == node.name or name in granted for name in run.summary.live_nodes)
                and is_published(run, self._nodes) == (node.source == "publisher")
                and not _was_requeued(run, job, event)
            ):
                yield run

    def _has_had_run(self, node: Node, event: RunEvent) -> bool:
        """Whether the attempt that a job's part describes is, or was, a run already."""
        queue, job = self._queues.find(event.job, node.name)
        seen = self._seen.get(queue.poller, {}) if queue else {}
        if seen.get((event.job or "", event.started), _Seen()).had_run:
            return True
        ids = (event.job, *(job.aliases if job else ()))
        return any(
            _is_of_attempt(run, event.started)
            and is_published(run, self._nodes) == (node.source == "publisher")
            for key in ids
            for run in self._registry.kept_in(key)
            if run.user == event.user
        )

    # The queue

    def forget_poller(self, name: str) -> None:
        self._seen.pop(name, None)
        self._first_queue_at.pop(name, None)

    def note_queue(self, poller: Node) -> None:
        """Start a run for each job that lacks one, and end those whose jobs no longer run."""
        queue = self._queues.of_poller(poller.name)
        if queue is None or not self._is_trusted(poller):
            return
        self._first_queue_at.setdefault(poller.name, queue.time)
        self._workload_parts.note_queue()
        by_job: dict[str | None, list[Run]] = defaultdict(list)
        for run in self._registry.runs.values():
            if run.parts and (self.trusts_publishers or not is_published(run, self._nodes)):
                by_job[run.job].append(run)
        before = self._seen.get(poller.name, {})
        seen: dict[_Attempt, _Seen] = {}
        for key, job in queue.jobs.items():
            if key == job.id and job.started and job.holds_gpus and (node := self._node_of(job)):
                attempt = (job.id, job.started)
                # A job that was over before the bot first looked is no news.
                is_news = attempt in before or job.started >= self._first_queue_at[poller.name]
                seen[attempt] = memory = before.get(attempt) or _Seen(job.is_over and not is_news)
                self._note_job(job, node, memory, self._runs_of(job, by_job), queue.time)
        self._seen[poller.name] = seen
        for runs in by_job.values():
            for run in runs:
                if run.before_gpus and run.ended_at is None and self._is_kept(run):
                    self._end_if_over(run, queue)
                if not run.concluded and run.ended_at and (own := queue.jobs.get(run.job or "")):
                    pod_endings.note_queue(run, own, queue.time)
        is_kept = self._registry.run_of
        self._over_since = {key: time for key, time in self._over_since.items() if is_kept(key)}
        self._fully_read = set(filter(is_kept, self._fully_read))

    def _is_trusted(self, node: Node) -> bool:
        return self.trusts_publishers or node.source != "publisher"

    def _is_kept(self, run: Run) -> bool:
        return self._registry.runs.get(run.id) is run

    def _node_of(self, job: JobInfo) -> Node | None:
        """Return the first of the job's nodes whose GPUs gpuward watches."""
        nodes = (self._nodes.get(name) for name in job.gpus)
        return next((n for n in nodes if n and n.gpus and self._is_trusted(n)), None)

    def _runs_of(self, job: JobInfo, by_job: dict[str | None, list[Run]]) -> list[Run]:
        """Return the attempt's runs, live or ended."""
        named = (run for key in (job.id, *job.aliases) for run in by_job.get(key, ()))
        runs = [run for run in named if _is_of_attempt(run, job.started)]
        if any(not run.before_gpus or not _is_from_queue(run.parts[0]) for run in runs):
            return runs
        # A collector with `scheduler = "none"` names no jobs, and follows none. Its runs are
        # matched by their owner, node and start.
        nodes = (self._nodes[name] for name in job.gpus if name in self._nodes)
        nearby = (self._registry.runs[key] for node in nodes for key in node.runs)
        return runs + [
            run
            for run in nearby
            if run.job is None and run.user == job.user and run.started >= (job.started or 0)
        ]

    def _note_job(self, job: JobInfo, node: Node, seen: _Seen, runs: list[Run], at: float) -> None:
        trainings = [run for run in runs if not run.before_gpus]
        if trainings and not job.is_over:
            for run in runs:
                if run.before_gpus and run.ended_at is None:
                    self._registry.forget(run)
        if not all(map(_ended_well, trainings)):
            seen.outlived_runs = False
        elif trainings and not job.is_over:
            last_end = max(run.ended_at or at for run in trainings)
            seen.outlived_runs = at - last_end >= _OWN_FAILURE_AFTER_S
        seen.had_run |= any(r.concluded or not (r.before_gpus or _is_file_only(r)) for r in runs)
        failed = job.state in _FAILURES
        is_unseen = not runs and not seen.had_run and (failed or not job.is_over)
        ended_later = seen.outlived_runs and (failed or job.state == "time_limit")
        failed_alone = failed and bool(runs) and all(map(_exited_with_0, runs))
        if is_unseen or ((ended_later or failed_alone) and not seen.failure_noted):
            seen.outlived_runs, seen.failure_noted = False, job.is_over
            self._start(job, node, at)

    def _start(self, job: JobInfo, node: Node, time: float) -> None:
        # A job without a log prints to its owner's terminal, as after `salloc`.
        is_interactive = not (job.logs or job.workload)
        name = job.id if job.workload else mask(job.name)[:_MAX_NAME_CHARACTERS] or "job"
        event = RunEvent(
            time=time,
            node=node.name,
            run=f"{_queue_part_prefix(node.name)}{job.id}:{job.started:.0f}",
            user=job.user,
            name=name,
            started=job.started,
            job=job.id,
            logs=list(job.logs),
            interactive=is_interactive,
            tuning=Tuning(quiet=is_interactive or tuning_of(job).quiet),
            before_gpus=True,
        )
        self._registry.describe(node, event)
        if run := self._registry.run_of(event.run):
            run.job_started = run.started

    def _end_if_over(self, run: Run, queue: Queue) -> None:
        """End a job's run once the job no longer runs, and collectors have had time to say why."""
        part = run.parts[0]
        node = self._nodes[part.node]
        own_queue, job = self._queues.find(run.job, part.node)
        if own_queue is not queue or queue.time <= run.started + 1:
            return  # a queue from before the attempt says nothing about it
        wait_s = 3 * (node.interval_s or 0) + _CLOCK_SLACK_S
        if job and job.workload and pod_endings.cannot_get_going(job):
            waited_s = queue.time - self._over_since.setdefault(part.id, queue.time)
            if waited_s >= wait_s or not self._queues.awaits_logs(job):
                self._registry.end_part(run, part, "failed", queue.time)
        elif job and _is_running(run, job):
            run.job_nodes = list(job.gpus) or run.job_nodes
            self._over_since.pop(part.id, None)
        elif job or not queue.only_mine:
            waited_s = queue.time - self._over_since.setdefault(part.id, queue.time)
            if part.id in self._fully_read or (waited_s >= wait_s and not node.behind):
                self._registry.end_part(run, part, "unknown", self._over_since[part.id])


def _queue_part_prefix(node: str) -> str:
    return f"{node}:queue:"


def _is_from_queue(part: Part) -> bool:
    return part.id.startswith(_queue_part_prefix(part.node))


def _ended_well(run: Run) -> bool:
    """Whether the run has finished, or has ended without training, as a check of the GPUs does."""
    if run.interactive or run.model_server:
        return False  # the job of a notebook or a server is meant to last until it is stopped
    return run.outcome == "finished" or (run.outcome == "unknown" and not run.rhythm.started)


def _exited_with_0(run: Run) -> bool:
    """Whether the run is watched, and is known not to be the reason that its job failed."""
    is_watched = not (run.quiet or run.ignored)
    return is_watched and run.concluded and run.exit_code == 0 and _ended_well(run)


def _is_file_only(run: Run) -> bool:
    return all(part.from_afar for part in run.parts)


def _is_running(run: Run, job: JobInfo) -> bool:
    """Whether the attempt that a job's run stands for still holds its GPUs."""
    # A job that is completing may already have lost its start time to a requeue.
    return job.state in ("running", "suspended") and job.started in (run.started, None)


def _is_of_attempt(run: Run, started: float | None) -> bool:
    """Whether a run of some job belongs to the attempt of that job which began at `started`."""
    if run.before_gpus:
        return run.started == started
    if run.concluded and run.quiet and _is_file_only(run):
        return False  # a login node followed the job only until its node's collector connected
    return run.ended_at is None or run.started >= (started or 0) - _CLOCK_SLACK_S


def _was_requeued(run: Run, job: JobInfo | None, event: RunEvent) -> bool:
    """Whether a job's run stands for an earlier attempt than the one that the event is about."""
    if event.before_gpus:
        return run.started != event.started
    return job is not None and job.started not in (run.started, None)
