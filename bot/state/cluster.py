"""Every node and run, and the time for which each was watched."""

from collections.abc import Iterable

from bot.state.jobs import JobInfo, Queues
from bot.state.load import GpuUse, run_load
from bot.state.node import Node
from bot.state.occupancy import fold_sample
from bot.state.roster import Roster
from bot.state.run import Part, Run
from bot.state.run_events import fold
from bot.state.site import Site
from bot.state.usage import Meter
from collectors.events import (
    AboutRun,
    Event,
    GpuEvent,
    GpuProcess,
    HeartbeatEvent,
    RunEndedEvent,
    RunEvent,
)
from collectors.units import DAY, MINUTE

_KEEP_SILENT_NODE_S = 14 * DAY
_VANISHED_S = 10 * MINUTE


class Cluster:
    def __init__(self, site: Site, *, block_s: float, silent_node_s: float) -> None:
        self.site = site
        self.nodes: dict[str, Node] = {}
        self.queues, self.meter = Queues(), Meter()
        self._roster = Roster(site, self.nodes, self.queues)
        self.runs = self._roster.runs
        self.take_ended, self.in_job = self._roster.take_ended, self._roster.in_job
        self.run_of, self.unconcluded_on = self._roster.run_of, self._roster.unconcluded_on
        self._began = 0.0
        self._block_s, self._silent_node_s = block_s, silent_node_s

    def restore(self, nodes: Iterable[Node], runs: Iterable[Run], now: float) -> None:
        """Take up stored state. The time since it was stored is nobody's silence."""
        self._began = now
        self.nodes |= {node.name: node for node in nodes if node.name not in self.site.ignore_nodes}
        for node in self.nodes.values():
            node.heard_at, node.event_at, node.runs = now, None, set()
            node.backlog_until = now
            if node.source == "ssh":  # it is attached again if it is still listed
                node.source = "publisher"
        self._roster.restore(run for run in runs if self.nodes.keys() >= set(run.nodes))
        for node in self.nodes.values():
            self._forget_loads(node)
            for gpu in node.gpus:
                gpu.occupants = [s for s in gpu.occupants if not s.run or s.run in node.runs]

    def node(self, name: str, now: float) -> Node:
        if name not in self.nodes:
            self.nodes[name] = Node(name, now, backlog_until=self._began)
        return self.nodes[name]

    def runs_on(self, node: Node) -> list[Run]:
        return [self.runs[key] for key in sorted(node.runs)]

    def memory_mib(self, run: Run) -> float:
        """The GPU memory that it is known to hold."""
        gpus = (gpu for name in run.nodes for gpu in self.nodes[name].gpus)
        return sum(s.mem_mib or 0 for gpu in gpus for s in gpu.occupants if s.run == run.id)

    def job_of(self, run: Run) -> JobInfo | None:
        """Its job, while its scheduler answers."""
        queue, job = self.queues.find(run.job, run.parts[0].node)
        return job if queue and queue.answering else None

    def apply(self, event: Event, now: float) -> Node | None:
        """Returns the node that the event changed."""
        if event.node in self.site.ignore_nodes:
            return None
        node = self.node(event.node, now)
        node.heard_at = now
        node.behind = event.stream is not None and self._is_backlog(node, event, now)
        if node.is_repeat(event.stream, event.seq):
            return None
        self._pass_time(node, event.time)
        # By its tag, since isinstance is slow on a pydantic model.
        if event.type == "gpu":
            self._note_gpus(node, event)
        elif event.type == "heartbeat":
            self._note_heartbeat(node, event)
        elif event.type == "jobs":
            self.queues.note(event)
            self._roster.conclude(now)  # the next queue of a backlog may have forgotten the job
        else:
            self._note_about_run(node, event)
        return node

    def prune(self, now: float) -> None:
        for node in list(self.nodes.values()):
            if now - node.heard_at > _KEEP_SILENT_NODE_S:
                for run in self.runs_on(node):
                    for part in run.live_parts:
                        self._roster.end_part(run, part, "unknown", now)
                if not any(node.name in run.nodes for run in self.runs.values()):
                    del self.nodes[node.name]
                    self.queues.forget(node.name)
        self._roster.prune(now)

    # Time.

    def patience_s(self, node: Node) -> float:
        """A longer gap between a node's events was a blind spell."""
        return 3 * node.interval_s + 5 if node.interval_s else max(self._silent_node_s, MINUTE)

    def _is_backlog(self, node: Node, event: Event, now: float) -> bool:
        """A backlog's last events look fresh, so it lasts until one that was made after it came."""
        if now - event.time > self.patience_s(node):
            node.backlog_until = now
        if event.type == "heartbeat":  # the others are dated from before a slow reading
            node.note_lag(now - event.time, now)
        return event.time < node.backlog_until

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
            self.meter.add(run, time, seconds)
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
            run, part = self._roster.part(node, process.run, event.time)
            if run.user is None and process.user:
                run.user = process.user
                self._roster.classify(run)
            if process.pid not in part.pids and not node.interval_s:
                part.pids.append(process.pid)
            return run.id if part.outcome is None else None

        fold_sample(node, event.gpus, run_of)
        for run in self.runs_on(node):
            self._note_use(node, run, event.time)
            if run.gpus and run.ended_at is None and run.live_parts[0].node == node.name:
                run.note_history(event.time)

    def _note_use(self, node: Node, run: Run, time: float) -> None:
        held = [(g, s) for g in node.gpus for s in g.occupants if s.run == run.id and not s.stray]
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
                self._roster.end_part(run, part, "unknown", time)

    def _note_heartbeat(self, node: Node, event: HeartbeatEvent) -> None:
        node.interval_s = event.interval_s or node.interval_s
        if (scheduler := event.sources.get("scheduler")) and scheduler.state != "ok":
            self.queues.note_silence(node.name)
        if health := event.sources.get("gpus"):
            if health.state != node.driver:
                node.driver_changed_s = node.watched_s
            node.driver, node.driver_detail = health.state, health.detail
        for run in self.runs_on(node):
            if not run.gpus or run.parts[0].from_afar:
                run.note_history(event.time)
            for part in run.live_parts:
                if part.node == node.name:
                    part.unreadable = part.id in event.unreadable
                    if event.runs is not None and part.id not in event.runs:
                        self._roster.end_part(run, part, "unknown", event.time)

    def _note_about_run(self, node: Node, event: AboutRun) -> None:
        if isinstance(event, RunEvent):
            self._roster.describe(node, event)
            return
        if isinstance(event, RunEndedEvent) and self.run_of(event.run) is None:
            return
        run, part = self._roster.part(node, event.run, event.time)
        if part.outcome is None:
            part.off_gpus_since_s = part.off_gpus_since_s and node.watched_s
            fold(run, part, event, self._block_s)
            if isinstance(event, RunEndedEvent):
                # A publisher may use one id on several nodes, and end it on one.
                for each in [each for each in run.live_parts if each.id == part.id]:
                    self._roster.end_part(run, each, event.outcome, event.time)
