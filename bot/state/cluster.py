"""Applies events to the cluster's nodes and runs, and keeps their watched time.

Watched time is the time during which a node's events were arriving. It advances by the events' own
timestamps, and stands still across an outage, so an outage never looks like a stalled run.
"""

from collections.abc import Iterable

from bot.state.gpu_health import note_origin, reapply_xid_policy
from bot.state.inventory import match_sample
from bot.state.job_runs import JobRuns
from bot.state.jobs import JobInfo, Queues
from bot.state.load import GpuUse
from bot.state.node import Node
from bot.state.occupancy import fold_listed
from bot.state.run import Part, Run
from bot.state.run_events import fold
from bot.state.run_registry import RunRegistry
from bot.state.run_settings import RunSettings
from bot.state.usage import UsageMeter
from bot.state.workload_parts import note_owner
from bot.state.xids import DEFAULT_XID_POLICY, XidPolicy
from collectors.common.units import DAY, MINUTE
from collectors.events import (
    Event,
    GpuEvent,
    GpuProcess,
    HeartbeatEvent,
    JobsEvent,
    PartEvent,
)

_KEEP_SILENT_NODE_S = 14 * DAY
# On a node without heartbeats, a part that has been off its GPUs for this long has ended.
_VANISHED_S = 10 * MINUTE
_KEPT_XIDS = 8  # for each run
# Parts that end one after another advance their run's clock in steps of at least this length,
# because each step checks all of its nodes.
_MIN_HANDOVER_S = 1.0


class Cluster:
    """Everything that the bot knows about nodes, runs, scheduler queues and GPU usage."""

    def __init__(
        self,
        site: RunSettings,
        *,
        block_s: float,
        silent_node_s: float,
        xid_policy: XidPolicy = DEFAULT_XID_POLICY,
    ) -> None:
        """`block_s` is the length of a speed block. `silent_node_s` is the node-down delay."""
        self.settings, self._ignored_nodes = site, frozenset(site.ignore_nodes)
        self.nodes: dict[str, Node] = {}
        self.behind: set[str] = set()  # the nodes that are sending a backlog
        self.queues, self.meter = Queues(), UsageMeter(self.nodes)
        self._registry = RunRegistry(site, self.nodes, self.queues)
        self._job_runs = JobRuns(self._registry, self.nodes, self.queues)
        self.runs, self.hooks = self._registry.runs, self._registry.hooks
        self.take_ended, self.in_job = self._registry.take_ended, self._registry.in_job
        self.run_of, self.unconcluded_on = self._registry.run_of, self._registry.unconcluded_on
        self.drop_parts_on = self._registry.drop_parts_on
        self._restored_at = 0.0
        self._block_s, self._silent_node_s = block_s, silent_node_s
        self._xid_policy = xid_policy

    def trust_publishers(self) -> None:
        """Let any node's queue start runs. A recording does not say which nodes had collectors."""
        self._job_runs.trusts_publishers = True

    def restore(self, nodes: Iterable[Node], runs: Iterable[Run], now: float) -> None:
        """Load stored nodes and runs. The bot's downtime does not count as any node's silence."""
        self._restored_at = now
        self.nodes |= {
            node.name: node for node in nodes if node.name not in self.settings.ignore_nodes
        }
        for node in self.nodes.values():
            node.heard_at, node.event_at, node.runs = now, None, set()
            node.backlog_until = now
            if node.behind:
                self.behind.add(node.name)
            if node.source == "ssh":  # set to "ssh" again on connecting, if it is still configured
                node.source = "publisher"
        self._registry.restore(run for run in runs if self.nodes.keys() >= set(run.nodes))
        for node in self.nodes.values():
            self._forget_loads(node)
            for gpu in node.gpus:
                gpu.occupants = [o for o in gpu.occupants if not o.run or o.run in node.runs]
                reapply_xid_policy(gpu, node.watched_s, self._xid_policy)

    def node(self, name: str, now: float) -> Node:
        """Return the named node, creating it if it is new."""
        if name not in self.nodes:
            self.nodes[name] = Node(name, now, backlog_until=self._restored_at)
        return self.nodes[name]

    def runs_on(self, node: Node) -> list[Run]:
        """Return the node's live runs, sorted by id."""
        return list(map(self.runs.__getitem__, sorted(node.runs)))

    def memory_mib(self, run: Run) -> float:
        """Return the GPU memory that the run is known to hold."""
        gpus = (gpu for name in run.nodes for gpu in self.nodes[name].gpus)
        return sum(o.mem_mib or 0 for gpu in gpus for o in gpu.occupants if o.run == run.id)

    def job_of(self, run: Run) -> JobInfo | None:
        """Return the run's job, or `None` if it has none or its scheduler is not answering."""
        queue, job = self.queues.find(run.job, run.parts[0].node)
        return job if queue and queue.answering else None

    def apply(self, event: Event, now: float) -> Node | None:
        """Apply one event and return its node, or `None` if the event is ignored or a repeat."""
        if event.node in self._ignored_nodes:
            return None
        node = self.nodes.get(event.node) or self.node(event.node, now)
        node.heard_at = now
        if event.stream is not None and self._is_backlog(node, event, now):
            node.behind = True
            self.behind.add(node.name)
        elif node.behind:
            node.behind = False
            self.behind.discard(node.name)
        if node.check_and_record_seq(event.stream, event.seq):
            return None
        self._pass_time(node, event.time)
        # Dispatch on the type tag, because `isinstance` is slow on a pydantic model.
        if event.type == "gpu":
            self.hooks.before_sample(node, event.time)
            self._note_gpus(node, event)
        elif event.type == "heartbeat":
            self._note_heartbeat(node, event)
        elif event.type == "run":
            self._job_runs.describe(node, event)
        elif event.type == "jobs":
            self.queues.note(event)
            self._note_gpu_shares(event)
            self._job_runs.note_queue(node)
            # Conclude runs at once: in a backlog, the next queue may no longer list their jobs.
            self._registry.conclude(now)
        else:
            self._note_about_run(node, event)
        return node

    def prune(self, now: float) -> None:
        """Drop old ended runs and long-silent nodes. A silent node's runs are ended first."""
        for node in list(self.nodes.values()):
            if now - node.heard_at > _KEEP_SILENT_NODE_S:
                for run in self.runs_on(node):
                    for part in run.live_parts:
                        self._registry.end_part(run, part, "unknown", now)
                if not self._registry.kept_on(node.name):
                    self.behind.discard(node.name)
                    self.meter.settle_node(node)
                    del self.nodes[node.name]
                    self.queues.forget(node.name)
                    self._job_runs.forget_poller(node.name)
        self._registry.prune(now)

    # Watched time.

    def max_silence_s(self, node: Node) -> float:
        """Return the longest gap between the node's events that still counts as watched time."""
        return 3 * node.interval_s + 5 if node.interval_s else max(self._silent_node_s, MINUTE)

    def _is_backlog(self, node: Node, event: Event, now: float) -> bool:
        """Return whether the event is part of a backlog, and update the node's backlog state.

        A backlog's last events look fresh. The backlog therefore lasts until an event arrives that
        was created after the latest late event was received.
        """
        if now - event.time > self.max_silence_s(node):
            node.backlog_until = now
        # Only a heartbeat measures lag. Other events are dated from before a possibly slow read.
        if event.type == "heartbeat":
            node.note_lag(now - event.time, now)
        return event.time < node.backlog_until

    def _pass_time(self, node: Node, time: float) -> None:
        """Advance the watched time of the node and its runs to an event's timestamp."""
        if time == node.event_at:
            return
        max_gap_s = self.max_silence_s(node)
        # The first event after a restart is treated as following an outage.
        seconds = max_gap_s + 1 if node.event_at is None else time - node.event_at
        if -max_gap_s <= seconds <= 0:
            return  # the event is slightly out of order
        node.event_at = time
        unwatched = abs(seconds) > max_gap_s  # an outage, or a step of the node's clock
        if not unwatched:
            node.watched_s += seconds
        if node.sampled_s is not None and (
            unwatched or node.watched_s - node.sampled_s > max_gap_s
        ):
            self._forget_loads(node)
        if unwatched:
            return
        for key in node.runs:
            self._pass_run_time(self.runs[key], node, time, seconds)

    def _pass_run_time(self, run: Run, node: Node, time: float, seconds: float) -> None:
        # A run's time follows its first live part's node, so that it is counted only once.
        summary = run.summary
        if summary.lead is None or summary.lead.node != node.name:
            return
        if summary.timed and summary.timed[0] != node.name:
            # The node has taken over from a part that ended, and that counted some of this time.
            uncounted_s = time - summary.timed[1]
            if -self.max_silence_s(node) <= uncounted_s < _MIN_HANDOVER_S:
                return
            seconds = max(0.0, min(seconds, uncounted_s))
        summary.timed = node.name, time
        if len(summary.live_nodes) > 1 and not self._all_reporting(summary.live_nodes, time):
            return
        if run.rhythm.load == "idle":
            run.idle_s += seconds
        if summary.flags.suspended:
            return
        if summary.waiting_in and run.waiting_in:
            run.rhythm.pass_time_at_prompt(seconds)
        else:
            files_seen = not summary.flags.unreadable
            run.rhythm.pass_time(seconds, files_seen=files_seen, own_work=summary.own_work)

    def _all_reporting(self, names: Iterable[str], time: float) -> bool:
        nodes = map(self.nodes.__getitem__, names)
        return all(time - (node.event_at or 0) <= self.max_silence_s(node) for node in nodes)

    def _forget_loads(self, node: Node) -> None:
        """Mark the node's GPU sample as stale, and its runs' loads there as unknown."""
        node.sampled_s = None
        for run in self.runs_on(node):
            for use in run.summary.on(node.name).uses.values():
                use.load = None
            run.note_loads(node.name)

    # Events about a node.

    def _note_gpu_shares(self, event: JobsEvent) -> None:
        """Mark the runs of jobs that may share a GPU. A run can outlast its job's queue entry."""
        for key in (key for job in event.jobs if job.shares_gpus for key in (job.id, *job.aliases)):
            for run in self._registry.kept_in(key):
                _, job = self.queues.find(key, run.parts[0].node)
                run.has_gpu_share |= bool(job and job.shares_gpus)

    def _note_gpus(self, node: Node, event: GpuEvent) -> None:
        found: dict[str, tuple[Run, Part]] = {}  # a part usually has a process on each GPU

        def run_of(process: GpuProcess) -> str | None:
            """Return the id of the process's live run, creating the run if it is new."""
            if process.run is None or process.graphics or process.gone:
                return None
            if (part_id := process.run) not in found:
                found.clear()  # finding one part may drop another
                found[part_id] = self._registry.get_or_create_part(node, part_id, event.time)
            run, part = found[part_id]
            if run.user is None and process.user:
                run.user = process.user
                self._registry.classify(run)
            if not node.interval_s and process.pid not in part.pids:
                part.pids.append(process.pid)
            return run.id if part.outcome is None else None

        listed = match_sample(node, event.gpus, same_view=event.inside_job == node.sample_job)
        note_origin(node, event, listed)
        # A run that an Xid has killed may have left its GPU by the sample that carries the Xid.
        with_xids = [(state, gpu.xids, state.workers) for state, gpu in listed if gpu.xids]
        fold_listed(node, listed, run_of, self._xid_policy)
        for state, codes, earlier in with_xids:
            self._note_xids(codes, {worker.run for worker in (*earlier, *state.workers)})
        for run in self.runs_on(node):
            self._note_use(node, run, event.time)
            note_owner(node, run)
            if run.gpus and (lead := run.summary.lead) and lead.node == node.name:
                run.note_history(event.time)

    def _note_xids(self, codes: list[int], run_ids: set[str | None]) -> None:
        """Record a GPU's Xids against its run. An Xid does not say which of several it is about."""
        if len(run_ids) == 1 and (run := self.runs.get(run_ids.pop() or "")):
            latest = run.xids_s | dict.fromkeys(codes, run.rhythm.watched_s)
            run.xids_s = dict(sorted(latest.items(), key=lambda item: item[1])[-_KEPT_XIDS:])

    def _note_use(self, node: Node, run: Run, time: float) -> None:
        """Update the run's use of this node's GPUs from the node's latest sample."""
        summary, name = run.summary, node.name
        held = [
            (gpu, occupant)
            for gpu in node.gpus
            for occupant in gpu.occupants
            if occupant.run == run.id and not occupant.stray
        ]
        before = summary.on(name).uses
        had_gpus, has_peers = bool(before), len(held) + len(run.gpus) - len(before) > 1
        has_progressed, overdue = run.rhythm.has_progressed, run.rhythm.overdue
        uses: dict[str, GpuUse] = {}
        for gpu, occupant in held:
            key = f"{name}/{gpu.uuid}"
            use = uses[key] = before.get(key) or GpuUse(name, gpu.index)
            use.pids = occupant.pids
            use.observe(gpu, has_peers=has_peers, has_progressed=has_progressed, overdue=overdue)
        if len(uses) < len(before):
            summary.record_gpus(run.last_gpus)
        summary.set_gpus(name, uses)
        run.note_summary()
        if run.rhythm.load not in ("idle", None) or not run.gpus:
            run.idle_s = 0.0
        if node.interval_s:
            return
        # A publisher without heartbeats may lose the event that ends a run. Such a run is ended
        # once it has been off its GPUs for long enough.
        for part in run.live_parts_on(name):
            if held or had_gpus:
                part.off_gpus_since_s = None if held else node.watched_s
            elif (since := part.off_gpus_since_s) and node.watched_s - since > _VANISHED_S:
                self._registry.end_part(run, part, "unknown", time)

    def _note_heartbeat(self, node: Node, event: HeartbeatEvent) -> None:
        node.interval_s = event.interval_s or node.interval_s
        sources = event.sources
        if event.container_errors and node.source == "collector":
            self.queues.note_container_errors(event.container_errors)
        node.failing_sources = {
            name: source.detail or source.state
            for name, source in sources.items()
            if source.state not in ("ok", "absent")
        }
        if (scheduler := sources.get("scheduler")) and scheduler.state != "ok":
            self.queues.note_silence(node.name)
        if health := sources.get("gpus"):
            if health.state != node.driver:
                node.driver_changed_s = node.watched_s
            node.driver, node.driver_detail = health.state, health.detail
        for run in self.runs_on(node):
            if not run.gpus or run.parts[0].from_afar:
                run.note_history(event.time)
            for part in run.live_parts_on(node.name):
                if part.unreadable != (part.id in event.unreadable):
                    part.unreadable = not part.unreadable
                    run.summary.note_parts(node.name)
                if event.runs is not None and part.id not in event.runs:
                    self._job_runs.end_part(run, part, "unknown", event.time)

    def _note_about_run(self, node: Node, event: PartEvent) -> None:
        if self.run_of(event.run) is None and (
            event.type == "run_ended" or self._job_runs.ignores(node, event.run)
        ):
            return
        run, part = self._registry.get_or_create_part(node, event.run, event.time)
        if part.outcome is None:
            if part.off_gpus_since_s:  # any event shows that the part is still alive
                part.off_gpus_since_s = node.watched_s
            fold(run, part, event, self._block_s)
            if event.type == "run_ended":
                # A publisher may use one id on several nodes, and report the end from only one.
                for other in run.summary.with_id(part.id):
                    if other.outcome is None:
                        self._job_runs.end_part(run, other, event.outcome, event.time)
