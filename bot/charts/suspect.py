"""Finds, among a run's GPUs, the one that its alert names as the suspect."""

import re
from typing import NamedTuple

from bot.alerts.alert import Alert
from bot.charts.chart import GpuBar, Suspect
from bot.state.cluster import Cluster
from bot.state.run import Run

# The suspect is read from the alert's own words, so that the chart cannot name another one. The
# first form is a diagnosis's, which is the alert's first line. The second is the stall rule's.
_BY_DIAGNOSIS = re.compile(r"Suspect: (?P<who>(?:rank|pid) \d+) on (?P<node>\S+)")
_BY_RULE = re.compile(r"Suspect (?P<node>\S+) GPU (?P<index>\d+)(?: \((?P<who>rank \d+)\))?:")


class Named(NamedTuple):
    """A suspect as an alert names it: by its process, by its GPU, or by both."""

    node: str
    who: str | None  # "rank 2" or "pid 4100"
    gpu: int | None = None  # its index


def named_in(alert: Alert) -> Named | None:
    """Return the suspect that the alert names, if it names one."""
    for line in alert.card.lines if alert.card else ():
        if found := _BY_DIAGNOSIS.match(line):
            return Named(found["node"], found["who"])
        if found := _BY_RULE.match(line):
            return Named(found["node"], found["who"], int(found["index"]))
    return None


def locate(named: Named, run: Run, cluster: Cluster) -> Suspect:
    """Return the suspect, with the latest utilisation of each of the run's GPUs."""
    utils = {(use.node, use.index): use.util for use in run.gpus.values()}
    indexes = _indexes_of(named, run)
    # A rank that has exited is on no GPU. If the run has left just one GPU there, that was its own.
    node = cluster.nodes.get(named.node)
    left_keys = set(run.last_gpus) - run.gpus.keys()
    left = [gpu for gpu in node.gpus if f"{node.name}/{gpu.uuid}" in left_keys] if node else []
    if not indexes and len(left) == 1:
        indexes, utils[named.node, left[0].index] = [left[0].index], left[0].util
    place = f"{named.node} GPU {','.join(map(str, indexes))}" if indexes else named.node
    marked = {(named.node, index) for index in indexes}
    order = {name: position for position, name in enumerate(run.nodes)}
    gpus = sorted(utils.keys() | marked, key=lambda gpu: (order.get(gpu[0], 0), gpu))
    bars = tuple(GpuBar(*gpu, utils.get(gpu), is_suspect=gpu in marked) for gpu in gpus)
    return Suspect(f"{named.who} on {place}" if named.who else place, bars if marked else ())


def _indexes_of(named: Named, run: Run) -> list[int]:
    """Return the indexes of the suspect's GPUs on its node."""
    if named.gpu is not None:
        return [named.gpu]
    return sorted(
        use.index
        for use in run.gpus.values()
        if use.node == named.node
        and (
            any(named.who == f"pid {pid}" for pid in use.pids)
            or any(named.who == f"rank {rank.number}" for rank in run.ranks_on(use))
        )
    )
