"""Decides whether the rendezvous of a rank in a container is local to that container's network.

`127.0.0.1`, `172.17.0.2` or `master` can mean a different place in every network namespace. But a
container's address can also be the rendezvous of ranks in other containers, and on other nodes.
"""

import ipaddress
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import Protocol, runtime_checkable

from collectors.host import processes
from collectors.host.processes import Process, ProcessId
from collectors.runs import commands

_LOOPBACK_NAME = re.compile(
    r"(localhost[46]?(\.localdomain[46]?)?|.+\.localhost|ip6-(localhost|loopback))\.?"
    r"|(127|0)(\.\d+){0,3}|"
)
# A row of /proc/net/tcp in state 01 (ESTABLISHED). The groups are its local and remote ends.
_CONNECTION = re.compile(r": (?:0{16}FFFF0000)?(\w+:\w{4}) (?:0{16}FFFF0000)?(\w+:\w{4}) 01 ")
_MAX_REMEMBERED = 1024

# The answer of `local_network` for each recent rank, by its node and id. The bot joins a part only
# when it first hears of it, so a rank that starts later must get the same answer as earlier ones.
_answers: dict[tuple[str, ProcessId], str | None] = {}


@runtime_checkable
class NetworkTable(Protocol):
    """A source of one host's processes and their network namespaces."""

    def pids(self) -> list[int]: ...

    def host_network(self) -> str | None: ...

    def read_process(self, pid: int) -> Process | None: ...

    def read_link(self, pid: int, name: str) -> str | None: ...

    def read_proc(self, pid: int, name: str) -> str | None: ...


class ThisHost:
    """The `NetworkTable` of the host that the collector runs on."""

    read_process = staticmethod(processes.read_process)
    read_link = staticmethod(processes.read_link)
    read_proc = staticmethod(processes.read_proc)

    def pids(self) -> list[int]:
        return [int(name) for name in processes.list_folder("/proc") if name.isdecimal()]

    def host_network(self) -> str | None:
        """Return init's network namespace. Only root can read it, so others take their own."""
        return self.read_link(1, "ns/net") or self.read_link(os.getpid(), "ns/net")


def is_loopback(address: str) -> bool:
    """Whether the address means "this host" wherever it is used. An empty address does."""
    address = address.strip().strip("[]").lower()
    with suppress(ValueError):
        ip = ipaddress.IPv6Address(address)
        return (ip.ipv4_mapped or ip).is_loopback or (ip.ipv4_mapped or ip).is_unspecified
    return bool(_LOOPBACK_NAME.fullmatch(address))


def container_network(pid: int, table: NetworkTable) -> str | None:
    """Return the process's network namespace, or None if that is the host's or is unreadable."""
    network = table.read_link(pid, "ns/net")
    return None if network == table.host_network() else network


def local_network(
    rank: Process, node: str, table: NetworkTable, variables: Sequence[str]
) -> str | None:
    """Return the network namespace that holds the rank's rendezvous, if it is local to this node.

    It is local if the rank's network has no way out, if all the ranks are in that network, or if
    another container here has the same rendezvous and rank number. Otherwise the result is None.
    `variables` are the environment variables that name the rendezvous.
    """
    if not (network := container_network(rank.pid, table)):
        return None
    if _is_isolated(rank.pid, table):
        return network
    ranks = _ranks_in_containers(rank, table, variables) | {rank.id: (rank, network)}
    by_network: dict[str, list[Process]] = defaultdict(list)
    for process, its_network in ranks.values():
        by_network[its_network].append(process)
    homes = {each: _home(each, by_network, table) for each in by_network}
    ours = [process for process, each in ranks.values() if homes[each] == homes[network]]
    others = [process for process, each in ranks.values() if homes[each] != homes[network]]
    numbers = {number for process in ours if (number := _number(process))}
    size = rank.environ.get("WORLD_SIZE") or rank.environ.get("OMPI_COMM_WORLD_SIZE")
    all_here = str(sum(map(str.isdecimal, numbers))) == size
    is_local = all_here or not numbers.isdisjoint(map(_number, others))
    earlier = (_answers[node, each.id] for each in ours if (node, each.id) in _answers)
    answer = _answers[node, rank.id] = next(earlier, homes[network] if is_local else None)
    if len(_answers) > _MAX_REMEMBERED:
        del _answers[next(iter(_answers))]
    return answer


def _is_isolated(pid: int, table: NetworkTable) -> bool:
    """Whether the process's network namespace has no IPv4 route and no outside IPv6 address."""
    ipv6 = (table.read_proc(pid, "net/if_inet6") or "").splitlines()
    return _routes(pid, table) == set() and all(line.endswith(" lo") for line in ipv6)


def _routes(pid: int, table: NetworkTable) -> set[tuple[str, ...]] | None:
    """Return the destination and gateway of each IPv4 route, or None if they are unreadable."""
    if not (text := table.read_proc(pid, "net/route")):
        return None
    return {tuple(line.split()[1:3]) for line in text.splitlines()[1:]}


def _ranks_in_containers(
    rank: Process, table: NetworkTable, variables: Sequence[str]
) -> dict[ProcessId, tuple[Process, str]]:
    """Return the user's processes in containers with this rendezvous, each with its network."""
    found, host = {}, table.host_network()
    for pid in table.pids():
        network = table.read_link(pid, "ns/net")
        if not network or network == host or not (process := table.read_process(pid)):
            continue
        is_alike = all(process.environ.get(name) == rank.environ.get(name) for name in variables)
        is_rank = _number(process) and not commands.is_wrapper(process)
        if is_alike and is_rank and process.uid == rank.uid:
            found[process.id] = process, network
    return found


def _number(process: Process) -> str | None:
    """Return the process's rank in its whole run, else its node's number, or None."""
    numbers = (number for name, number in commands.rank_variables(process) if name != "LOCAL_RANK")
    if (number := next(numbers, None)) is not None:
        return str(number)
    node = process.environ.get("NODE_RANK")
    return commands.option(process.argv, {"rank"}) or (f"node {node}" if node else None)


def _home(network: str, by_network: dict[str, list[Process]], table: NetworkTable) -> str:
    """Return the namespace of the rank 0 that this namespace's ranks meet, or else this one.

    That is the one that it has a connection with, or the only one that has the same routes.
    """
    firsts = {
        each: ranks[0].pid
        for each, ranks in by_network.items()
        if not {"0", "node 0"}.isdisjoint(map(_number, ranks))
    }
    rank = by_network[network][0]
    is_torch = "MASTER_PORT" in rank.environ
    if network in firsts or (is_torch and is_loopback(rank.environ.get("MASTER_ADDR", ""))):
        return network
    reversed_ends = {(remote, local) for local, remote in _connections(rank.pid, table)}
    routes = _routes(rank.pid, table)
    connected = [each for each, pid in firsts.items() if reversed_ends & _connections(pid, table)]
    found = connected or [each for each, pid in firsts.items() if _routes(pid, table) == routes]
    return found[0] if len(found) == 1 else network


def _connections(pid: int, table: NetworkTable) -> set[tuple[str, str]]:
    """Return both ends of each TCP connection between the process's namespace and another."""
    rows = "".join(table.read_proc(pid, f"net/{name}") or "" for name in ("tcp", "tcp6"))
    return {(local, far) for local, far in _CONNECTION.findall(rows) if local[:-5] != far[:-5]}
