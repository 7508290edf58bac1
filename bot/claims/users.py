"""Finds who is using a claimed GPU, and decides whether that is someone other than its holder."""

from collections import ChainMap
from collections.abc import Iterator
from typing import NamedTuple

from bot.config import Config
from bot.state.claim import Holder
from bot.state.cluster import Cluster
from bot.state.node import GpuState, Node, Occupant
from bot.state.occupancy import BARE_CONTEXT_MIB
from bot.state.run import Run

_LOADING_S = 120.0  # the time that a rank is given to load its model onto its own GPU


class GpuUser(NamedTuple):
    """A Unix account that computes on a GPU, and its run there if it is part of one."""

    account: str
    run: Run | None


class GpuUsers:
    """Tells a holder's own processes from other people's."""

    def __init__(self, config: Config, cluster: Cluster, links: dict[str, str]) -> None:
        """`links` holds the board's account links, which admins change while the bot runs."""
        self._cluster, self._settings = cluster, config.runs
        self._members = ChainMap(config.slack.users, links)

    def others_on(self, node: Node, gpu: GpuState, holder: Holder) -> Iterator[GpuUser]:
        """Yield the users of the GPU who are certainly not `holder`."""
        for occupant in gpu.occupants:
            if occupant.graphics or occupant.gone or occupant.stray:
                continue
            run = self._cluster.runs.get(occupant.run or "")
            account = (run and run.user) or occupant.user
            if not account or account in self._settings.ignore_users or (run and run.ignored):
                continue
            if self._is_another(account, holder) and not _may_be_stray(node, gpu, occupant):
                yield GpuUser(account, run)

    def _is_another(self, account: str, holder: Holder) -> bool:
        if account in holder.accounts:
            return False
        if member := self._members.get(account):
            return member != holder.person
        # The holder's own container may run as root, and a holder whose accounts are not known may
        # own any account that is mapped to nobody.
        return bool(holder.accounts) and not self._settings.is_shared(account)


def _may_be_stray(node: Node, gpu: GpuState, occupant: Occupant) -> bool:
    """Whether the occupant may be the bare context of a rank that is starting on another GPU.

    A rank leaves it on the first GPU that it sees. It is recognised as stray only once the rank
    holds more memory on its own GPU.
    """
    is_small = occupant.mem_mib is not None and occupant.mem_mib <= BARE_CONTEXT_MIB
    if not is_small or node.watched_s - occupant.since_s >= _LOADING_S:
        return False
    return all(_is_also_on_one_later_gpu(node, gpu, pid) for pid in occupant.pids)


def _is_also_on_one_later_gpu(node: Node, gpu: GpuState, pid: int) -> bool:
    indexes = [each.index for each in node.gpus if any(pid in o.pids for o in each.occupants)]
    return len(indexes) == 2 and min(indexes) == gpu.index
