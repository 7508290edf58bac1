"""Keeps the runs. No other module joins parts into a run, or decides that a run has ended.

A run *ends* when its last part ends. It is *concluded* once its outcome is final, which may first
need an answer from its scheduler.
"""

from collections.abc import Collection, Iterable, Sequence

from bot.state import endings, joining
from bot.state.hooks import Hooks
from bot.state.jobs import Queues
from bot.state.node import Node
from bot.state.pod_endings import is_in_workload
from bot.state.run import Part, Run
from bot.state.run_settings import RunSettings
from bot.state.sweeps import Sweeps
from collectors.common.units import DAY, HOUR, MINUTE
from collectors.events import Outcome, RunEvent

_Key = tuple[str | None, str]  # a user, and a job or a group
_Index = dict[str, dict[int, Run]]

KEEP_ENDED_S = HOUR
_KEEP_RESTARTABLE_S = DAY
_KEPT_ENDED_PODS = 32
_SCHEDULER_WAIT_S = 2 * MINUTE  # how long an ended run waits for its job's final state
_CHECK_ENDED_EVERY_S = 1.0  # for the end of that wait. A new queue is checked at once


class RunRegistry:
    """All live and recently ended runs, indexed by id, by part, and by job or group."""

    def __init__(self, site: RunSettings, nodes: dict[str, Node], queues: Queues) -> None:
        self.runs: dict[str, Run] = {}
        self.hooks = Hooks()
        self._settings, self._nodes, self._queues = site, nodes, queues
        self._by_part: dict[str, Run] = {}
        self._by_key: dict[_Key, list[Run]] = {}  # the live runs
        # These hold live and ended runs. They go by a run's identity, because its id can change.
        self._by_node: _Index = {}
        self._by_job: _Index = {}
        self._ended: dict[int, Run] = {}  # not yet returned by `take_ended`
        self._unchecked: list[Run] = []  # those of them that `take_ended` must look at next
        self._check_all_at = 0.0
        self._sweeps = Sweeps()

    def restore(self, runs: Iterable[Run]) -> None:
        """Add stored runs and rebuild the indexes. Their nodes must already be restored."""
        for run in runs:
            self.runs[run.id] = run
            self._by_part |= {part.id: run for part in run.parts}
            self.classify(run)
            for part in run.live_parts:
                self._nodes[part.node].runs.add(run.id)
            for name in run.nodes:
                _add(self._by_node, name, run)
            _add(self._by_job, run.job, run)
            if run.ended_at is None:
                self._index(run)
            elif not run.concluded:
                self._ended[id(run)] = run
        self._sweeps.restore(self.runs.values())

    def in_job(self, user: str | None, job: str | None) -> list[Run]:
        """Return the user's live runs in one job.

        Beside a collector's run, a published run counts only on a node that the job was given.
        """
        runs = [run for run in self._by_key.get((user, f"job {job}"), ()) if run.ended_at is None]
        watched = [run for run in runs if not joining.is_published(run, self._nodes)]
        if not watched:
            return runs
        _, info = self._queues.find(job, watched[0].parts[0].node)
        granted = info.gpus.keys() if info else set()
        published = (run for run in runs if joining.is_published(run, self._nodes))
        return watched + [run for run in published if granted >= set(run.nodes)]

    def unconcluded_on(self, names: Collection[str]) -> set[str]:
        """Return the ids of the unconcluded runs with a part, live or ended, on these nodes."""
        return {run.id for name in names for run in self.kept_on(name) if not run.concluded}

    def kept_on(self, name: str) -> list[Run]:
        """Return the runs, live or ended, that have a part on the node."""
        return list(self._by_node.get(name, {}).values())

    def kept_in(self, job: str | None) -> list[Run]:
        """Return the runs, live or ended and of any user, that name this job."""
        return list(self._by_job.get(job or "", {}).values())

    def run_of(self, part_id: str) -> Run | None:
        return self._by_part.get(part_id)

    def get_or_create_part(self, node: Node, part_id: str, time: float) -> tuple[Run, Part]:
        """Return a part and its run, creating either if it is new.

        The `run` event that describes a part may be lost or late, so any event creates the part.
        If the id belongs to another node, the result is an ended part of a run that is not kept.
        """
        run = self._by_part.get(part_id)
        # The usual case comes first, because this is called for every event and GPU process.
        needs_no_claim = run and (node.source != "publisher" or len(run.parts) == 1)
        if run and needs_no_claim and (part := _part_of(run, node, part_id)):
            if run.is_wide:
                joining.note_source(run, node)
            return run, part
        if not self._claim_id(node, part_id):
            part = Part(node.name, part_id, outcome="unknown")
            return Run(part_id, started=time, parts=[part]), part
        return self._add_part(node, part_id, time)

    def describe(self, node: Node, event: RunEvent) -> None:
        """Apply a `run` event. A new part may join an existing run; the first part names it."""
        if not self._claim_id(node, event.run, event):
            return
        known = self._by_part.get(event.run)
        tally = None
        if known and _is_id_reused(known, node, event):
            self._forget(known)
            if abs((event.started or event.time) - known.started) <= 1:  # it was alive after all
                tally = known.tally
        elif known and node.source != "publisher" and self._must_leave(known, event):
            self._drop(known, [p for p in known.summary.with_id(event.run) if p.node == node.name])
            if event.run in self._by_part:  # another login node still reports under this id
                return
        if event.run not in self._by_part and (existing := self._run_to_join(node, event)):
            self._by_part[event.run] = existing
            self._drop_replaced_pods(existing)
        run, part = self._add_part(node, event.run, event.time)
        part.pids, part.from_afar = event.pids or part.pids, event.from_afar
        part.logs, part.output_dirs = event.logs, event.output_dirs
        part.blind_spots, part.on_sigterm = event.blind_spots, event.on_sigterm
        part.depends_on = event.depends_on
        part.has_collector = node.source == "collector" and not event.from_afar
        part.before_gpus, part.bare_terminal = event.before_gpus, event.bare_terminal
        run.summary.note_parts(node.name)
        # Once a collector's part has joined another, no part alone can change what they joined on.
        is_joined = len(run.parts) > 1 and node.source != "publisher"
        if is_joined and not event.from_afar:
            joining.keep_agreed_settings(run, event)
        if part is run.parts[0]:
            keys, job_before = _keys(run.user, run.group, run.job), run.job
            run.name, run.started = event.name or run.name, event.started or run.started
            run.tally = tally or run.tally
            run.quiet, run.log_in_doubt = event.tuning.quiet, event.log_in_doubt
            if not is_joined:
                joining.take_description(run, event)
                run.job = event.job
            queue, job = self._queues.find(run.job or event.job, node.name)
            if job and (run.job or job.gpus.keys() >= set(run.nodes)):
                run.job = job.id
                # An older queue may still show the attempt before this one.
                if queue and queue.time > run.started:
                    endings.note_attempt(run, job)
                if event.from_afar:
                    run.job_nodes = list(job.gpus)
            if run.job != job_before:
                _discard(self._by_job, job_before, run)
                _add(self._by_job, run.job, run)
            self.classify(run)
            self._unindex(run, set(keys) - set(_keys(run.user, run.group, run.job)))
            self._index(run)
            self._sweeps.note(run)

    def forget(self, run: Run) -> None:
        """Remove a run without ending it."""
        self._drop(run, run.parts)

    def rename(self, run: Run, run_id: str) -> None:
        """Give a run that was only just created the id of a forgotten one."""
        self.runs[run_id] = self.runs.pop(run.id)
        for part in run.live_parts:
            self._nodes[part.node].runs.discard(run.id)
            self._nodes[part.node].runs.add(run_id)
        run.id = run_id

    def drop_parts_on(self, node: Node) -> None:
        """Forget every part that has been reported from this node."""
        for run in self.kept_on(node.name):
            self._drop(run, run.summary.on(node.name).parts)

    def classify(self, run: Run) -> None:
        """Set the run's flags that depend on the `[runs]` settings."""
        run.model_server = self._settings.is_model_server(run.command)
        run.ignored = self._settings.ignores(run.user, run.command)
        run.outsider = not self._settings.includes_user(run.user)

    def end_part(self, run: Run, part: Part, outcome: Outcome, time: float) -> None:
        """End a part. If it was the last, the run ends with the worst of its parts' outcomes."""
        self.hooks.before_part_ends(run, part, time)
        summary = run.summary
        summary.end_part(part, outcome)
        if part.node not in summary.live_nodes:
            self._remove_from_node(run, part.node)
        if summary.lead is None:
            run.ended_at = time
            endings.combine_parts(run)
            self._ended[id(run)] = run
            self._unchecked.append(run)
            self._unindex(run)

    def take_ended(self, now: float) -> list[Run]:
        """Return the runs whose outcome has become final since the last call."""
        if not self._ended:
            return []
        if now >= self._check_all_at:
            self._check_all_at = now + _CHECK_ENDED_EVERY_S
            self._unchecked = list(self._ended.values())
        checked, self._unchecked = self._unchecked, []
        concluded = []
        for run in checked:
            if id(run) in self._ended and (run.concluded or self._conclude(run, now)):
                run.concluded = True
                concluded.append(self._ended.pop(id(run)))
        return concluded

    def conclude(self, now: float) -> None:
        """Mark as concluded each ended run whose outcome can no longer change."""
        for run in self._ended.values():
            run.concluded = run.concluded or self._conclude(run, now)
        self._unchecked = list(self._ended.values())

    def prune(self, now: float) -> None:
        """Drop the runs that ended long enough ago, and that `take_ended` has returned."""
        for run in list(self.runs.values()):
            if (
                run.concluded
                and now - (run.ended_at or 0) > self._keep_s(run)
                and id(run) not in self._ended
            ):
                self._forget(run)

    def _keep_s(self, run: Run) -> float:
        """How long an ended run is kept: for longer if someone may yet restart it."""
        if run.ended_early and run.training.last_save and not run.job:
            return KEEP_ENDED_S if joining.is_published(run, self._nodes) else _KEEP_RESTARTABLE_S
        return KEEP_ENDED_S

    def _conclude(self, run: Run, now: float) -> bool:
        """Return whether the run's outcome is final, taking it from the scheduler if necessary.

        If its status and its log leave that open, the scheduler's next answer may settle it.
        """
        ended_at, file_only = run.ended_at or now, run.parts[0].from_afar
        queue, job = self._queues.find(run.job, run.parts[0].node)
        if not endings.scheduler_may_know_more(run):
            return True
        # If the end arrived in a backlog, the scheduler's answer is in that backlog too. The wait
        # then starts when the backlog arrived, even if a restarted bot has no queue yet.
        backlog_at = max(self._nodes[part.node].backlog_until for part in run.parts)
        answer_may_come = now < max(ended_at, backlog_at) + _SCHEDULER_WAIT_S
        if queue is None:
            return not (run.job and ended_at < backlog_at and answer_may_come)
        if job and endings.is_requeued(run, job, queue.time):
            endings.take_requeue(run)
        elif job and job.is_over:
            endings.take_job_outcome(run, job)
        elif file_only:
            # Unless its log says why it has ended, a collector on its node has taken over.
            run.quiet |= run.outcome in ("unknown", "finished")
        elif queue.time < ended_at + endings.wind_up_s(run, job) and answer_may_come:
            return False
        return True

    def _index(self, run: Run) -> None:
        # No part joins a job's own run, and that run is no training that a cancel must consider.
        if run.ended_at is not None or run.before_gpus:
            return
        for key in _keys(run.user, run.group, run.job):
            if not any(other is run for other in self._by_key.setdefault(key, [])):
                self._by_key[key].append(run)

    def _unindex(self, run: Run, keys: Iterable[_Key] | None = None) -> None:
        """Remove the run from the index under these keys, or else under all its present keys."""
        for key in _keys(run.user, run.group, run.job) if keys is None else keys:
            if others := [other for other in self._by_key.pop(key, []) if other is not run]:
                self._by_key[key] = others

    def _add_part(self, node: Node, part_id: str, time: float) -> tuple[Run, Part]:
        """Like `get_or_create_part`, for an id that the node is known to be allowed to use."""
        run = self._by_part.get(part_id)
        if run is None:
            run_id = part_id
            while run_id in self.runs:  # a run keeps its id when its first part is dropped
                run_id += "+"
            run = self._by_part[part_id] = self.runs[run_id] = Run(run_id, started=time)
        joining.note_source(run, node)
        if part := _part_of(run, node, part_id):
            return run, part
        run.summary.add_part(part := Part(node.name, part_id, outcome=run.outcome))
        _add(self._by_node, node.name, run)
        if part.outcome is None:
            node.runs.add(run.id)
        return run, part

    def _claim_id(self, node: Node, part_id: str, event: RunEvent | None = None) -> bool:
        """Return whether the node may use this id, after dropping the parts with less right to it.

        Publishers may share an id. So may login nodes that describe the same user's job.
        """
        # An earlier release may have stored a run that has both kinds of part.
        if (run := self._by_part.get(part_id)) and _part_of(run, node, part_id):
            joining.note_source(run, node)
        if run and joining.is_mixed(run, self._nodes):
            self._drop(run, [p for p in run.parts if self._nodes[p.node].source == "publisher"])
        if (run := self._by_part.get(part_id)) is None:
            return True
        if _part_of(run, node, part_id):
            return True
        holders = run.summary.with_id(part_id)
        is_published = joining.is_published(run, self._nodes)
        if node.source == "publisher":
            return is_published
        if is_published or joining.node_in_id(part_id) == node.name:
            self._drop(run, holders)
            return True
        if event is None or not all(part.from_afar for part in holders):
            return False
        return event.from_afar and event.user == run.user

    def _must_leave(self, run: Run, event: RunEvent) -> bool:
        """Return whether a collector's part no longer fits its run, and must be joined afresh."""
        if event.user and run.user and event.user != run.user:
            # Ranks that drop root together leave their run one by one, and join each other again.
            return len(run.parts) > 1 or bool(self._run_to_join(self._nodes[event.node], event))
        # Until the queue is known, two different ids may be aliases of one job.
        _, job = self._queues.find(event.job, event.node)
        return len(run.parts) > 1 and job is not None and not self._is_in_job_of(run, event)

    def _is_in_job_of(self, run: Run, event: RunEvent) -> bool:
        """Return whether the part is in the run's job, or the run has no job."""
        if run.job in (None, event.job):
            return True
        for node in (event.node, run.parts[0].node):
            _, job = self._queues.find(event.job, node)
            if job and job is self._queues.find(run.job, node)[1]:
                return True
        return False

    def _run_to_join(self, node: Node, event: RunEvent) -> Run | None:
        """Return the live run that a newly described part belongs to, if any."""
        _, job = self._queues.find(event.job, event.node)
        keys = _keys(event.user, event.group, job.id if job else event.job)
        is_publisher = node.source == "publisher"
        for key in keys:
            for run in self._by_key.get(key, ()):
                if (
                    run.ended_at is None
                    and joining.is_published(run, self._nodes) == is_publisher
                    and (is_publisher or self._is_in_job_of(run, event))
                    and joining.is_same_training(run, event)
                ):
                    return run
        return None

    def _drop_replaced_pods(self, run: Run) -> None:
        """Keep few ended parts of a workload, which can replace its pods for months."""
        if is_in_workload(run) and len(run.parts) % _KEPT_ENDED_PODS == 0:
            ended = [part for part in run.parts[1:] if part.outcome]
            self._drop(run, ended[:-_KEPT_ENDED_PODS])

    def _drop(self, run: Run, parts: Sequence[Part]) -> None:
        """Remove parts from a run without ending it. A run that would be left dead is forgotten."""
        if not (dropped := {id(part): part for part in parts}):
            return
        summary, first = run.summary, run.parts[0]
        is_live = run.ended_at is None
        if all(id(part) in dropped or (is_live and part.outcome) for part in run.parts):
            for name in run.nodes:
                self._remove_from_node(run, name)
                summary.set_gpus(name, {})
            self._forget(run)
            return
        for part in dropped.values():
            summary.remove_part(part)
            if not summary.with_id(part.id):
                del self._by_part[part.id]
            if not summary.on(part.node).parts:
                _discard(self._by_node, part.node, run)
            if part.node not in summary.live_nodes:
                self._remove_from_node(run, part.node)
                summary.set_gpus(part.node, {})
        for name in {part.node for part in run.parts if part.outcome}:
            if name not in summary.live_nodes:
                summary.set_gpus(name, {})
        run.reporter = None
        if id(first) in dropped:  # the settings came from that part
            run.auto_cancel, run.keep_under_s, run.cancel_over_s = [], None, None
            run.auto_restart = []

    def _remove_from_node(self, run: Run, name: str) -> None:
        node = self._nodes[name]
        node.runs.discard(run.id)
        for gpu in node.gpus:
            gpu.occupants = [occupant for occupant in gpu.occupants if occupant.run != run.id]

    def _forget(self, run: Run) -> None:
        if id(run) in self._ended:
            self.hooks.ending_skipped(run)
        del self.runs[run.id]
        self._sweeps.forget(run)
        self._unindex(run)
        self._ended.pop(id(run), None)
        _discard(self._by_job, run.job, run)
        for part in run.parts:
            self._by_part.pop(part.id, None)
            _discard(self._by_node, part.node, run)


def _add(index: _Index, key: str | None, run: Run) -> None:
    if key:
        index.setdefault(key, {})[id(run)] = run


def _discard(index: _Index, key: str | None, run: Run) -> None:
    if key in index:
        index[key].pop(id(run), None)
        if not index[key]:
            del index[key]


def _part_of(run: Run, node: Node, part_id: str) -> Part | None:
    for part in run.summary.on(node.name).parts:
        if part.id == part_id:
            return part
    return None


def _keys(user: str | None, group: str | None, job: str | None) -> list[_Key]:
    """Return the index keys under which other parts of the same run would look for it."""
    job_key = f"job {job}" if job else None
    return [(user, key) for key in (group, job_key) if key]


def _is_id_reused(run: Run, node: Node, event: RunEvent) -> bool:
    """Return whether the event describes a new run that reuses an ended run's id.

    A collector describes only live runs. A publisher may repeat an old description, so its event
    must also show a later start.
    """
    if run.ended_at is None or event.time <= run.ended_at:
        return False
    return bool(node.interval_s) or (event.started or event.time) > run.started + 1
