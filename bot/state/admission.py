"""Which events the cluster takes from other machines, and how fast."""

from collections import defaultdict
from collections.abc import Callable, Iterator

from bot.state.cluster import Cluster
from bot.state.limits import MOST_NODES, trimmed
from collectors.events import AboutRun, BadEventError, Event, RunEndedEvent, parse_event
from collectors.link.skew import shifted
from collectors.units import DAY, MIB

MOST_RUNS = 100_000
MOST_RUNS_ON_A_NODE = 4096
MOST_LINES = 16_384  # in a collector's message, which holds 256 KiB or one event more
MESSAGES_PER_S = 1000
BYTES_PER_S = 4 * MIB
BURST_S = 10  # enough for a collector's whole backlog, with the longest queue of jobs


def own_events(
    cluster: Cluster,
    node: str,
    message: bytes,
    now: float,
    complain: Callable[[str], None],
    skew_s: float = 0.0,
) -> Iterator[Event]:
    """The valid events, within the limits, in which a collector speaks for its own node."""
    if message.count(b"\n") > MOST_LINES:
        complain(f"its message holds over {MOST_LINES:,} lines")
        return
    newcomers = Newcomers(cluster)
    for line in filter(None, message.split(b"\n")):
        try:
            event = parse_event(trimmed(line))
        except BadEventError as bad:
            complain(str(bad))
            continue
        if event is None:
            continue
        event = shifted(event, skew_s) if skew_s else event
        if event.node != node:
            complain(f"it is about another node, {event.node}")
        elif problem := too_far_ahead(event, now) or newcomers.excess(event):
            complain(problem)
        else:
            yield event


def too_far_ahead(event: Event, now: float) -> str | None:
    return "field `time`: over a day ahead; send Unix seconds" if event.time > now + DAY else None


def no_room_for(node: str, cluster: Cluster) -> str | None:
    """The objection to a collector's hello, which creates its node."""
    if node not in cluster.nodes and len(cluster.nodes) >= MOST_NODES:
        mend = "List retired ones in its runs.ignore_nodes, and restart it."
        return f"The bot holds at most {MOST_NODES:,} nodes. {mend}"
    return None


class Newcomers:
    """The nodes and runs that one request or message would create."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._nodes: set[str] = set()
        self._runs: set[str] = set()
        self._live: dict[str, set[str]] = defaultdict(set)  # the new runs, by node

    def excess(self, event: Event) -> str | None:
        """Count the event in, unless it is refused. What is already known never is."""
        cluster, node = self._cluster, self._cluster.nodes.get(event.node)
        runs = _runs_in(event)
        if node and node.runs.issuperset(runs):
            return None
        if node is None and event.node not in self._nodes:
            if len(cluster.nodes) + len(self._nodes) >= MOST_NODES:
                return f"field `node`: the bot holds at most {MOST_NODES:,} nodes; reuse a name"
            self._nodes.add(event.node)
        known, live = node.runs if node else set(), self._live[event.node]
        for run in runs:
            if run not in known and (home := _other_home(run, event.node, cluster)):
                return f"field `run`: it is a run of {home}, which has a collector; use another id"
            if isinstance(event, RunEndedEvent):
                live.discard(run)
                continue
            if run in known or run in live:
                continue
            if len(known) + len(live) >= MOST_RUNS_ON_A_NODE:
                most = f"{MOST_RUNS_ON_A_NODE:,}"
                return f"a node has at most {most} live runs; end some with `run_ended`"
            if run not in cluster.runs and run not in self._runs:
                if len(cluster.runs) + len(self._runs) >= MOST_RUNS:
                    return f"the bot holds at most {MOST_RUNS:,} runs; end some with `run_ended`"
                self._runs.add(run)
            live.add(run)
        return None


def _other_home(part_id: str, sender: str, cluster: Cluster) -> str | None:
    """The other node whose collector alone may speak of it. Any login node may follow a job."""
    if (run := cluster.run_of(part_id)) is None:
        return None
    is_collector = sender in cluster.nodes and cluster.nodes[sender].source == "collector"
    parts = (x for x in run.parts if x.id == part_id and not (x.from_afar and is_collector))
    homes = (cluster.nodes[part.node] for part in parts if part.node != sender)
    return next((node.name for node in homes if node.source != "publisher"), None)


def _runs_in(event: Event) -> list[str]:
    if event.type == "gpu":
        return [run for gpu in event.gpus for each in gpu.processes or () if (run := each.run)]
    return [event.run] if isinstance(event, AboutRun) else []


class Pace:
    """A token bucket for one sender."""

    def __init__(self) -> None:
        self._now = self._spent_s = 0.0

    def wait_s(self, now: float) -> float:
        """Until it may send again. The clock may be a NATS server's, which can step back."""
        self._spent_s = max(0.0, self._spent_s - max(0.0, now - self._now))
        self._now = now
        return max(0.0, self._spent_s - BURST_S)

    def spend(self, size_bytes: int = 0) -> None:
        self._spent_s += max(1 / MESSAGES_PER_S, size_bytes / BYTES_PER_S)
