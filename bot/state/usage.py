"""Holds GPU time until it is stored, and sums it by user."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from bot.state.gpu_time import Account, Charge, split_period
from bot.state.node import Node
from bot.state.run import Run
from collectors.common.units import HOUR


@dataclass
class Usage:
    """An amount of GPU time, in GPU-seconds."""

    held_s: float = 0.0  # used by a run, or granted to a job
    idle_s: float = 0.0  # the part of `held_s` in which the GPU did no work
    hung_s: float = 0.0  # the part of `idle_s` in which the run was hung
    granted_s: float = 0.0  # the part of `idle_s` in which a job had the GPU, and no process on it

    def add(self, other: "Usage") -> None:
        self.held_s += other.held_s
        self.idle_s += other.idle_s
        self.hung_s += other.hung_s
        self.granted_s += other.granted_s

    def add_charge(self, charge: Charge, seconds: float) -> None:
        """Add this many seconds of the charge."""
        gpus = charge.gpus
        hung, granted = gpus.get("hung", 0), gpus.get("granted_unused", 0)
        paused = gpus.get("held_idle", 0) + gpus.get("starting_and_saving", 0)
        self.held_s += seconds * sum(gpus.values())
        self.idle_s += seconds * (paused + hung + granted)
        self.hung_s += seconds * hung
        self.granted_s += seconds * granted


def usage_by_hour(charges: Iterable[Charge]) -> dict[tuple[int, str], Usage]:
    """Sum the charges that have a user, by Unix hour and user."""
    totals: dict[tuple[int, str], Usage] = {}
    for charge in charges:
        if charge.user:
            for hour, seconds in split_period(charge.start, charge.end, HOUR):
                totals.setdefault((hour, charge.user), Usage()).add_charge(charge, seconds)
    return totals


class UsageMeter:
    """The GPU time that the store's totals do not include yet."""

    def __init__(self, nodes: Mapping[str, Node] | None = None) -> None:
        self._nodes = {} if nodes is None else nodes
        # By node. It is stored in the same transaction as the node whose accounts it has left.
        self.settled: dict[str, list[Charge]] = {}
        self.unstored: dict[tuple[int, str], Usage] = {}  # from `add`, by Unix hour and user

    def settle(self, node: Node, account: Account, until: float) -> None:
        """Make the account's time before `until` final."""
        if taken := account.take_until(until):
            charges = (account.charge(node.name, stretch) for stretch in taken)
            self.settled.setdefault(node.name, []).extend(charges)

    def settle_node(self, node: Node) -> None:
        """Make all of a node's time final, before the node is forgotten."""
        for account in node.accounts.values():
            self.settle(node, account, float("inf"))

    def pending(self) -> Iterator[Charge]:
        """Yield the settled time that awaits the store, and the unsettled time as it now stands."""
        for charges in self.settled.values():
            yield from charges
        for node in self._nodes.values():
            for account in node.accounts.values():
                for stretch in account.stretches:
                    yield account.charge(node.name, stretch)

    def pending_usage(self, first_hour: int) -> dict[str, Usage]:
        """Return the pending time by user, from the start of a Unix hour."""
        totals: dict[str, Usage] = {}
        for (hour, user), usage in self.unstored.items():
            if hour >= first_hour:
                totals.setdefault(user, Usage()).add(usage)
        for charge in self.pending():
            seconds = charge.end - max(charge.start, first_hour * HOUR)
            if charge.user and seconds > 0:
                totals.setdefault(charge.user, Usage()).add_charge(charge, seconds)
        return totals

    def add(self, run: Run, time: float, seconds: float) -> None:
        """Charge the run's owner for `seconds` on each of its GPUs, in `usage` but in no report.

        The engine does not call this: its time comes through the nodes' accounts.
        """
        if run.gpus and run.user:
            usage = self.unstored.setdefault((int(time // HOUR), run.user), Usage())
            # Runs that share a GPU share its time.
            for use in run.gpus.values():
                usage.held_s += seconds / use.sharers
                if use.load in ("idle", "spin"):
                    usage.idle_s += seconds / use.sharers
