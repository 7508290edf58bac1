"""How much a publisher may send. Every limit is far above real use."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress

from pydantic_core import from_json

from bot.clock import Clock
from bot.state.cluster import Cluster
from collectors.events import AboutRun, Event, GpuEvent, RunEndedEvent
from collectors.units import MIB

MOST_EVENT_BYTES = MIB  # but a `jobs` event may fill a request
MOST_DEPTH = 16
MOST_CHARACTERS = 4096
MOST_ITEMS = 4096
MOST_NODES = 16_384
MOST_RUNS = 100_000
MOST_RUNS_ON_A_NODE = 4096
REQUESTS_PER_S = 1000
BURST_S = 10
MOST_BYTES_IN_FLIGHT = 256 * MIB

_MOST_BRACKETS = 1_000_000  # each costs some 60 bytes once parsed
_MOST_ITEMS_IN = {"jobs": 100_000, "nodes": MOST_NODES, "gpus": MOST_NODES, "runs": MOST_NODES}
_MOST_GPUS = 256
_CUT_INSTEAD = ("command", "text")


def excess(line: str) -> str | None:
    """The limit that one line breaks. It names fields, and never their values."""
    if line.count("[") + line.count("{") > _MOST_BRACKETS:
        return f"the event holds over {_MOST_BRACKETS:,} lists and objects"
    with suppress(ValueError):  # the event's own parser says what is wrong
        event = from_json(line)
        kind = event.get("type") if isinstance(event, dict) else None
        if kind != "jobs" and len(line.encode()) > MOST_EVENT_BYTES:
            return f"the event is over {MOST_EVENT_BYTES // MIB} MiB"
        if kind == "gpu" and isinstance(gpus := event.get("gpus"), list) and gpus[_MOST_GPUS:]:
            return f"field `gpus`: over {_MOST_GPUS} GPUs"
        if isinstance(event, dict):
            return _excess_within(event, ())
    return None


def _excess_within(
    value: dict[str, object] | list[object], path: tuple[str | int, ...]
) -> str | None:
    if len(path) >= MOST_DEPTH:
        return _at(path[:1], f"nested over {MOST_DEPTH} deep")
    if len(value) > MOST_ITEMS and len(value) > (most := _most_items(path)):
        return _at(path, f"over {most:,} items")
    if isinstance(value, dict) and max(map(len, value), default=0) > MOST_CHARACTERS:
        return _at(path, f"a key of over {MOST_CHARACTERS:,} characters")
    for key, each in value.items() if isinstance(value, dict) else enumerate(value):
        if isinstance(each, str):
            if len(each) > MOST_CHARACTERS and key not in _CUT_INSTEAD:
                return _at((*path, key), f"over {MOST_CHARACTERS:,} characters")
        elif isinstance(each, dict | list) and (problem := _excess_within(each, (*path, key))):
            return problem
    return None


def _most_items(path: tuple[str | int, ...]) -> int:
    return _MOST_ITEMS_IN.get(str(path[-1]), MOST_ITEMS) if path else MOST_ITEMS


def _at(path: tuple[str | int, ...], problem: str) -> str:
    return f"field `{'.'.join(map(str, path))[:100]}`: {problem}" if path else problem


class Newcomers:
    """The nodes and runs that one request would create."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._nodes: set[str] = set()
        self._runs: set[str] = set()
        self._live: dict[str, set[str]] = defaultdict(set)  # the new runs, by node

    def excess(self, event: Event) -> str | None:
        """Count the event in. What is already known is never refused."""
        cluster, node = self._cluster, self._cluster.nodes.get(event.node)
        if node is None:
            self._nodes.add(event.node)
            if len(cluster.nodes) + len(self._nodes) > MOST_NODES:
                return f"field `node`: the bot holds at most {MOST_NODES:,} nodes; reuse a name"
        known, live = node.runs if node else set(), self._live[event.node]
        if isinstance(event, RunEndedEvent):
            live.discard(event.run)
            return None
        for run in _runs_in(event):
            if run in known:
                continue
            if run not in cluster.runs:
                self._runs.add(run)
                if len(cluster.runs) + len(self._runs) > MOST_RUNS:
                    return f"the bot holds at most {MOST_RUNS:,} runs; end some with `run_ended`"
            live.add(run)
            if len(known) + len(live) > MOST_RUNS_ON_A_NODE:
                most = f"{MOST_RUNS_ON_A_NODE:,}"
                return f"a node has at most {most} live runs; end some with `run_ended`"
        return None


def _runs_in(event: Event) -> Iterator[str]:
    if isinstance(event, AboutRun):
        yield event.run
    elif isinstance(event, GpuEvent):
        yield from (each.run for gpu in event.gpus for each in gpu.processes or () if each.run)


class Pace:
    """A token bucket for requests."""

    def __init__(self, clock: Clock) -> None:
        self._clock, self._spent_until = clock, 0.0

    def admits(self) -> bool:
        now = self._clock()
        if self._spent_until - now >= BURST_S:
            return False
        self._spent_until = max(now, self._spent_until) + 1 / REQUESTS_PER_S
        return True
