"""Decides which events the bot accepts from other machines, and at what rate."""

from collections import defaultdict
from collections.abc import Callable, Iterator

from bot.ingest.light_events import light_event
from bot.ingest.limits import MAX_NODES, trimmed
from bot.state.cluster import Cluster
from bot.state.joining import node_in_id
from collectors.common.units import DAY, MIB
from collectors.events import BadEventError, Event, RunEndedEvent, parse_event
from collectors.link.skew import shifted

MAX_RUNS = 100_000
MAX_RUNS_ON_A_NODE = 4096
MAX_LINES = 16_384  # per message; a collector's holds at most 256 KiB plus one event
MESSAGES_PER_S = 1000
BYTES_PER_S = 4 * MIB
# A sender may use this many seconds of its allowance at once. That covers a collector's whole
# backlog, including the largest `jobs` event.
BURST_S = 10


def accepted_events(
    cluster: Cluster,
    node: str,
    message: bytes,
    now: float,
    complain: Callable[[str], None],
    skew_s: float = 0.0,
    *,
    light: bool = False,
) -> Iterator[Event]:
    """Yield the events in a collector's message that are valid, within limits and about `node`.

    `complain` is called with the reason for each rejection. Times are corrected by `skew_s`.
    With `light`, the most frequent events are those of `light_event`, which cost much less.
    """
    if len(message) > MAX_LINES and message.count(b"\n") > MAX_LINES:
        complain(f"its message holds over {MAX_LINES:,} lines")
        return
    capacity = CapacityCheck(cluster)
    for line in filter(None, message.split(b"\n")):
        try:
            event = (light_event(line) if light else None) or parse_event(trimmed(line))
        except BadEventError as bad:
            complain(str(bad))
            continue
        if event is None:
            continue
        if skew_s:
            event = shifted(event, skew_s)
        if event.node != node:
            complain(f"it is about another node, {event.node}")
        elif problem := too_far_ahead(event, now) or capacity.try_add(event):
            complain(problem)
        else:
            # Over NATS, a collector's events can arrive before its hello.
            known = cluster.nodes.get(node)
            if (known is None or known.source == "publisher") and _is_from_collector(event):
                note_collector(cluster, node, now)
            yield event


def _is_from_collector(event: Event) -> bool:
    """Return whether an event that came over a link holds a collector's queue or run."""
    if event.type == "jobs" or (event.type == "run" and event.from_afar):
        return True
    return any(node_in_id(run) == event.node for run in _runs_in(event))


def note_collector(cluster: Cluster, name: str, now: float) -> None:
    """Record that a node has a collector, and forget what publishers had said about the node."""
    if name in cluster.settings.ignore_nodes:
        return
    is_new = name not in cluster.nodes
    node = cluster.node(name, now)
    if node.source != "publisher":
        return
    if not is_new:
        cluster.drop_parts_on(node)
    for queue in list(cluster.queues):
        is_about_node = name == queue.poller or name in queue.nodes or name in queue.on_node
        if is_about_node and cluster.nodes[queue.poller].source == "publisher":
            cluster.queues.forget(queue.poller)
    node.source = "collector"


def too_far_ahead(event: Event, now: float) -> str | None:
    """Return an error message if the event is dated over a day in the future."""
    return "field `time`: over a day ahead; send Unix seconds" if event.time > now + DAY else None


def published_queue_error(event: Event, has_collector: Callable[[str], bool]) -> str | None:
    """Return an error message if a publisher's `jobs` event covers a node that has a collector."""
    if event.type != "jobs":
        return None
    names = {*event.nodes, *(name for job in event.jobs for name in job.gpus)}
    if name := min(filter(has_collector, names), default=None):
        field = "nodes" if name in event.nodes else "jobs"
        return f"field `{field}`: {name} has a collector; leave that node out of the queue"
    return None


def node_limit_error(node: str, cluster: Cluster) -> str | None:
    """Return an error message if a collector that connects would add one node too many."""
    if node not in cluster.nodes and len(cluster.nodes) >= MAX_NODES:
        fix = "List retired nodes in the bot's runs.ignore_nodes, and restart the bot."
        return f"The bot holds at most {MAX_NODES:,} nodes. {fix}"
    return None


class CapacityCheck:
    """Checks the nodes and runs that one request or message would create against the limits."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._nodes: set[str] = set()
        self._runs: set[str] = set()
        self._live: dict[str, set[str]] = defaultdict(set)  # the new runs, by node

    def try_add(self, event: Event) -> str | None:
        """Count the event's new node and runs, or return the reason for refusing the event.

        An event that only mentions a known node and that node's live runs is never refused.
        """
        cluster, node = self._cluster, self._cluster.nodes.get(event.node)
        runs = _runs_in(event)
        if node and node.runs.issuperset(runs):
            return None
        if node is None and event.node not in self._nodes:
            if len(cluster.nodes) + len(self._nodes) >= MAX_NODES:
                return f"field `node`: the bot holds at most {MAX_NODES:,} nodes; reuse a name"
            self._nodes.add(event.node)
        known = node.runs if node else set()
        live = self._live[event.node]
        for run in runs:
            if run not in known and (owner := _owning_node(run, event.node, cluster)):
                return f"field `run`: it is a run of {owner}, which has a collector; use another id"
            if isinstance(event, RunEndedEvent):
                live.discard(run)
                continue
            if run in known or run in live:
                continue
            if len(known) + len(live) >= MAX_RUNS_ON_A_NODE:
                limit = f"{MAX_RUNS_ON_A_NODE:,}"
                return f"a node has at most {limit} live runs; end some with `run_ended`"
            if run not in cluster.runs and run not in self._runs:
                if len(cluster.runs) + len(self._runs) >= MAX_RUNS:
                    return f"the bot holds at most {MAX_RUNS:,} runs; end some with `run_ended`"
                self._runs.add(run)
            live.add(run)
        return None


def _owning_node(part_id: str, sender: str, cluster: Cluster) -> str | None:
    """Return another node whose collector has the sole right to report on this part, if any.

    A file-only part is not exclusive among collectors, because any login node may follow a job.
    """
    if (name := node_in_id(part_id)) == sender:
        return None
    if name in cluster.nodes and cluster.nodes[name].source != "publisher":
        return name
    if (run := cluster.run_of(part_id)) is None:
        return None
    is_collector = sender in cluster.nodes and cluster.nodes[sender].source == "collector"
    parts = (p for p in run.parts if p.id == part_id and not (p.from_afar and is_collector))
    other_nodes = (cluster.nodes[part.node] for part in parts if part.node != sender)
    return next((node.name for node in other_nodes if node.source != "publisher"), None)


def _runs_in(event: Event) -> list[str]:
    """Return the run ids that the event mentions."""
    if event.type == "gpu":
        return [run for gpu in event.gpus for proc in gpu.processes or () if (run := proc.run)]
    # The type tags are compared, because `isinstance` is slow on an event.
    return [] if event.type == "heartbeat" or event.type == "jobs" else [event.run]


class RateLimiter:
    """A token bucket that limits one sender's messages and bytes per second."""

    def __init__(self) -> None:
        self._now = self._spent_s = 0.0

    def wait_s(self, now: float) -> float:
        """Return the seconds until the sender may send again.

        `now` may come from a NATS server's clock, so it is allowed to step back.
        """
        self._spent_s = max(0.0, self._spent_s - max(0.0, now - self._now))
        self._now = now
        return max(0.0, self._spent_s - BURST_S)

    def spend(self, size_bytes: int = 0, *, allowances: float = 1) -> None:
        """Charge for one message, by count or by size, whichever costs more.

        A sender that speaks for many nodes may have several `allowances`.
        """
        self._spent_s += max(1 / MESSAGES_PER_S, size_bytes / BYTES_PER_S) / allowances
