"""Every node and run. Only this joins a run's parts, and decides that it has ended."""

from collections.abc import Iterable
from itertools import islice

from bot.state.load import GpuUse, run_load
from bot.state.node import Node
from bot.state.occupancy import fold_sample
from bot.state.run import Failure, Part, Rank, Run
from bot.state.site import Site
from collectors.events import (
    AboutRun,
    ActivityEvent,
    CheckpointEvent,
    DiskEvent,
    EpochEvent,
    ErrorEvent,
    Event,
    GpuEvent,
    GpuProcess,
    HeartbeatEvent,
    Outcome,
    OutputEvent,
    ProgressEvent,
    RunEndedEvent,
    RunError,
    RunEvent,
)
from collectors.units import DAY, HOUR, MINUTE

_KEEP_ENDED_S = HOUR
_KEEP_SILENT_NODE_S = 14 * DAY
_VANISHED_S = 10 * MINUTE
_CPU_MEMORY = 6
_KEPT_METRICS = 12
_WORST_FIRST: tuple[Outcome, ...] = ("cancelled", "failed", "finished", "unknown")


class Cluster:
    def __init__(self, site: Site, *, block_s: float, silent_node_s: float) -> None:
        self.site = site
        self.nodes: dict[str, Node] = {}
        self.runs: dict[str, Run] = {}
        self._block_s, self._silent_node_s = block_s, silent_node_s
        self._by_part: dict[str, Run] = {}
        self._ended: list[Run] = []

    def restore(self, nodes: Iterable[Node], runs: Iterable[Run], now: float) -> None:
        """Take up stored state. The time since it was stored is nobody's silence."""
        self.nodes = {node.name: node for node in nodes if node.name not in self.site.ignore_nodes}
        self.runs = {run.id: run for run in runs if self.nodes.keys() >= set(run.nodes)}
        for node in self.nodes.values():
            node.heard_at, node.event_at, node.sampled_s, node.runs = now, None, None, set()
            for gpu in node.gpus:
                gpu.occupants = [
                    each for each in gpu.occupants if not each.run or each.run in self.runs
                ]
        for run in self.runs.values():
            self._by_part |= {part.id: run for part in run.parts}
            self._classify(run)
            for part in run.live_parts:
                self.nodes[part.node].runs.add(run.id)
        for node in self.nodes.values():
            self._forget_loads(node)

    def node(self, name: str, now: float) -> Node:
        if name not in self.nodes:
            self.nodes[name] = Node(name, now)
        return self.nodes[name]

    def runs_on(self, node: Node) -> list[Run]:
        return [self.runs[key] for key in sorted(node.runs)]

    def memory_mib(self, run: Run) -> float:
        """The GPU memory that it is known to hold."""
        gpus = (gpu for name in run.nodes for gpu in self.nodes[name].gpus)
        return sum(s.mem_mib or 0 for gpu in gpus for s in gpu.occupants if s.run == run.id)

    def take_ended(self) -> list[Run]:
        """The runs that have ended since the last call."""
        ended, self._ended = self._ended, []
        return ended

    def apply(self, event: Event, now: float) -> Node | None:
        """Returns the node that the event changed."""
        if event.node in self.site.ignore_nodes:
            return None
        node = self.node(event.node, now)
        node.heard_at = now
        node.behind = event.stream is not None and now - event.time > self.patience_s(node)
        if node.is_repeat(event.stream, event.seq):
            return None
        self._pass_time(node, event.time)
        if isinstance(event, GpuEvent):
            self._note_gpus(node, event)
        elif isinstance(event, HeartbeatEvent):
            self._note_heartbeat(node, event)
        elif isinstance(event, AboutRun):
            self._note_about_run(node, event)
        return node

    def prune(self, now: float) -> None:
        for node in list(self.nodes.values()):
            if now - node.heard_at > _KEEP_SILENT_NODE_S:
                for run in self.runs_on(node):
                    for part in run.live_parts:
                        self._end_part(run, part, "unknown", now)
                if not any(node.name in run.nodes for run in self.runs.values()):
                    del self.nodes[node.name]
        for run in list(self.runs.values()):
            if run.ended_at is not None and now - run.ended_at > _KEEP_ENDED_S:
                self._forget(run)

    # Time.

    def patience_s(self, node: Node) -> float:
        """A longer gap between a node's events was a blind spell."""
        return 3 * node.interval_s + 5 if node.interval_s else max(self._silent_node_s, MINUTE)

    def _pass_time(self, node: Node, time: float) -> None:
        patience_s = self.patience_s(node)
        seconds = patience_s + 1 if node.event_at is None else time - node.event_at
        if -patience_s <= seconds <= 0:
            return
        node.event_at = time
        blind = abs(seconds) > patience_s
        node.watched_s += 0 if blind else seconds
        if node.sampled_s is not None and (blind or node.watched_s - node.sampled_s > patience_s):
            self._forget_loads(node)
        for run in () if blind else self.runs_on(node):
            parts = run.live_parts
            if parts[0].node != node.name or not self._in_sight(parts, time):
                continue
            run.idle_s += seconds * (run.rhythm.load == "idle")
            if not run.suspended:
                files_seen = not any(part.unreadable for part in parts)
                run.rhythm.pass_time(seconds, files_seen=files_seen, own_work=run.own_work)

    def _in_sight(self, parts: list[Part], time: float) -> bool:
        nodes = (self.nodes[part.node] for part in parts[1:])
        return all(time - (node.event_at or 0) <= self.patience_s(node) for node in nodes)

    def _forget_loads(self, node: Node) -> None:
        node.sampled_s = None
        for run in self.runs_on(node):
            for use in run.gpus.values():
                use.load = None if use.node == node.name else use.load
            run.rhythm.note_load(run_load(run.gpus.values()), own_work=run.own_work)

    # Events about a node.

    def _note_gpus(self, node: Node, event: GpuEvent) -> None:
        def run_of(process: GpuProcess) -> str | None:
            if process.run is None or process.graphics or process.gone:
                return None
            run, part = self._part(node, process.run, event.time)
            if run.user is None and process.user:
                run.user = process.user
                self._classify(run)
            if process.pid not in part.pids and not node.interval_s:
                part.pids.append(process.pid)
            return run.id if part.outcome is None else None

        fold_sample(node, event.gpus, run_of)
        for run in self.runs_on(node):
            self._note_use(node, run, event.time)

    def _note_use(self, node: Node, run: Run, time: float) -> None:
        held = [(gpu, each) for gpu in node.gpus for each in gpu.workers if each.run == run.id]
        had_gpus = any(use.node == node.name for use in run.gpus.values())
        before = run.gpus
        run.gpus = {key: use for key, use in before.items() if use.node != node.name}
        has_peers = len(held) + len(run.gpus) > 1
        for gpu, occupant in held:
            key = f"{node.name}/{gpu.uuid}"
            use = run.gpus[key] = before.get(key) or GpuUse(node.name, gpu.index)
            use.pids = occupant.pids
            use.observe(gpu, has_peers=has_peers)
        run.rhythm.note_load(run_load(run.gpus.values()), own_work=run.own_work)
        if run.rhythm.load not in ("idle", None) or not run.gpus:
            run.idle_s = 0.0
        # A publisher without heartbeats may lose the event that ends a run.
        for part in run.live_parts if not node.interval_s else ():
            if part.node != node.name:
                continue
            if held or had_gpus:
                part.off_gpus_since_s = None if held else node.watched_s
            elif (since := part.off_gpus_since_s) and node.watched_s - since > _VANISHED_S:
                self._end_part(run, part, "unknown", time)

    def _note_heartbeat(self, node: Node, event: HeartbeatEvent) -> None:
        node.interval_s = event.interval_s or node.interval_s
        if health := event.sources.get("gpus"):
            if health.state != node.driver:
                node.driver_changed_s = node.watched_s
            node.driver, node.driver_detail = health.state, health.detail
        for run in self.runs_on(node):
            for part in run.live_parts:
                if part.node == node.name:
                    part.unreadable = part.id in event.unreadable
                    if event.runs is not None and part.id not in event.runs:
                        self._end_part(run, part, "unknown", event.time)

    # Events about a run.

    def _note_about_run(self, node: Node, event: AboutRun) -> None:
        if isinstance(event, RunEvent):
            self._describe(node, event)
            return
        if isinstance(event, RunEndedEvent) and event.run not in self._by_part:
            return
        run, part = self._part(node, event.run, event.time)
        if part.outcome is not None:
            return
        part.off_gpus_since_s = part.off_gpus_since_s and node.watched_s
        advances = run.rhythm.advances
        match event:
            case ErrorEvent() if not event.historic:
                _note_error(run, event.error)
            case DiskEvent():
                run.free_bytes = event.free_bytes
            case RunEndedEvent():
                _note_error(run, event.error)
                run.metrics = dict(islice(event.metrics.items(), _KEPT_METRICS)) or run.metrics
                self._end_part(run, part, event.outcome, event.time)
            case ActivityEvent():
                _note_activity(part, event)
            case OutputEvent() if not event.historic:
                run.rhythm.note_output(working=event.working)
            case CheckpointEvent():
                run.training.note_checkpoint(event, run.rhythm, self._block_s)
            case ProgressEvent() if _reports_for(run, part):
                run.training.note_progress(event, run.rhythm, self._block_s)
            case EpochEvent() if _reports_for(run, part):
                run.training.note_epoch(event, run.rhythm, self._block_s)
        if run.rhythm.advances != advances:
            run.idle_s = 0.0  # a tiny model can train at 0%

    def _describe(self, node: Node, event: RunEvent) -> None:
        known = self._by_part.get(event.run)
        if known and known.ended_at is not None and _is_revived(known, node, event):
            self._forget(known)
        if event.run not in self._by_part and (whole := self._run_it_joins(event)):
            self._by_part[event.run] = whole
        run, part = self._part(node, event.run, event.time)
        part.pids = event.pids or part.pids
        part.logs, part.output_dirs = event.logs, event.output_dirs
        part.blind_spots, part.on_sigterm = event.blind_spots, event.on_sigterm
        if part is run.parts[0]:
            run.user, run.name = event.user or run.user, event.name or run.name
            run.command, run.started = event.command or run.command, event.started or run.started
            run.job, run.group, run.interactive = event.job, event.group, event.interactive
            run.quiet, run.stall_after_s = event.tuning.quiet, event.tuning.stall_after_s
            self._classify(run)

    def _classify(self, run: Run) -> None:
        run.model_server = self.site.is_model_server(run.command)
        run.ignored = self.site.ignores(run.user, run.command)

    def _run_it_joins(self, event: RunEvent) -> Run | None:
        if event.group is None and event.job is None:
            return None
        for run in self.runs.values():
            if run.ended_at is not None or run.user != event.user or run.group != event.group:
                continue
            # With no rendezvous to go by, one job's same command on another node is the same run.
            twin = run.job == event.job and run.command == event.command
            if event.group or (twin and event.node not in run.nodes):
                return run
        return None

    def _part(self, node: Node, part_id: str, time: float) -> tuple[Run, Part]:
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

    def _end_part(self, run: Run, part: Part, outcome: Outcome, time: float) -> None:
        part.outcome = outcome
        if not any(each.node == part.node for each in run.live_parts):
            node = self.nodes[part.node]
            node.runs.discard(run.id)
            for gpu in node.gpus:
                gpu.occupants = [each for each in gpu.occupants if each.run != run.id]
        if not run.live_parts:
            outcomes = {each.outcome for each in run.parts}
            run.ended_at, run.outcome = time, next(o for o in _WORST_FIRST if o in outcomes)
            self._ended.append(run)

    def _forget(self, run: Run) -> None:
        del self.runs[run.id]
        for part in run.parts:
            self._by_part.pop(part.id, None)


def _is_revived(run: Run, node: Node, event: RunEvent) -> bool:
    """A collector describes only live runs. Anyone else may repeat an old description."""
    if run.ended_at is None or event.time <= run.ended_at:
        return False
    return bool(node.interval_s) or (event.started or event.time) > run.started + 1


def _reports_for(run: Run, part: Part) -> bool:
    """Parts see the same steps at different moments, so one of them speaks for the run."""
    name = f"{part.node}/{part.id}"
    fell_silent = run.rhythm.silence_s > max(MINUTE, 3 * run.rhythm.usual_gap_s)
    if run.reporter is None or fell_silent or not run.training.logs_progress:
        run.reporter = name
    return run.reporter == name


def _note_error(run: Run, error: RunError | None) -> None:
    """Only the first counts: the others follow from it."""
    if error and run.error is None:
        run.last_error = Failure(error.kind, error.text, run.rhythm.watched_s, run.rhythm.advances)


def _note_activity(part: Part, event: ActivityEvent) -> None:
    before = {rank.pid: rank.cpu_cores for rank in part.ranks}
    part.suspended, part.ranks = event.suspended, []
    for rank in event.ranks:
        cores, earlier = rank.cpu_cores, before.get(rank.pid)
        if cores is not None and earlier is not None:
            cores = earlier + (cores - earlier) / _CPU_MEMORY
        part.ranks.append(Rank(rank.pid, rank.rank, cores))
