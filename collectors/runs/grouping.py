"""Decides which processes make up one run.

`find_root` finds the top of a run's process tree, and `find_ranks` picks the processes that train.
`group_key` gives the value by which the bot joins the parts of a distributed run.
"""

import hashlib
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import takewhile
from typing import Protocol

from collectors.host import processes
from collectors.host.processes import Process, ProcessId, Stat
from collectors.runs import commands, networks
from collectors.schedulers.membership import Membership

# An empty CUDA context takes up to this much GPU memory.
_BARE_CONTEXT_MIB = 1536
# Ranks that meet each other have the same values of these variables.
_TORCH_RENDEZVOUS = ("MASTER_ADDR", "MASTER_PORT", "WORLD_SIZE", "SLURM_JOB_ID", "JOB_ID")
_MPI_RENDEZVOUS = ("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "SLURM_JOB_ID", "JOB_ID")
_RANK_OPTIONS = frozenset({"rank", "local_rank", "node_rank"})
_RANK_OPTION = re.compile(r"--(local.)?rank[= ]\d+")


class ProcessTable(Protocol):
    """A source of one host's processes.

    It is either the module `collectors.host.processes`, or a snapshot of another host's processes.
    """

    def read_process(self, pid: int) -> Process | None: ...

    def live_stat(self, process: ProcessId) -> Stat | None: ...

    def ancestors(self, process: Process) -> Iterator[Process]: ...

    def children(self, pid: int) -> list[int]: ...

    def descendants(self, pid: int, without: Collection[int] = ()) -> Iterator[Stat]: ...

    def open_files(self, pid: int) -> dict[int, str]: ...

    def read_link(self, pid: int, name: str) -> str | None: ...


def find_root(
    process: Process, on_gpus: Collection[int], table: ProcessTable = processes
) -> Process:
    """Return the run's topmost process: its launcher, its spawning parent, or `process` itself.

    A cancel ends the root and everything below it, so an ancestor is included only on evidence.
    """
    root = child = process
    for parent in table.ancestors(process):
        is_gpuward = table is processes and parent.pid == os.getpid()
        if parent.uid != process.uid or is_gpuward or commands.starts_separate_runs(parent):
            break
        if commands.is_launcher(parent) or _is_in_same_run(root, child, parent, on_gpus, table):
            root = parent
        elif not _may_be_inside_a_launcher(parent):
            break
        child = parent
    return root


def _may_be_inside_a_launcher(process: Process) -> bool:
    """Whether the process could stand between a launcher and a rank, as a wrapper script does.

    The search for the root continues upwards only through such processes.
    """
    if not process.environ:  # another user's environment, and so its rank, is unreadable
        return commands.is_wrapper(process)
    return commands.rank_number(process) is not None


def _is_in_same_run(
    root: Process, child: Process, parent: Process, on_gpus: Collection[int], table: ProcessTable
) -> bool:
    """Whether `parent`, which is not a launcher, is in the same run as the root found so far.

    `child` is the process directly below `parent` on the way down to `root`, and may be `root`.
    """
    if commands.is_wrapper(parent):
        return False
    if child is root and (child.argv == parent.argv or _spawned_by(child, parent, table)):
        return True
    numbers = commands.rank_variables(root)
    if numbers != commands.rank_variables(parent):
        return child is root and bool(numbers) and _reruns_parent(child, parent, table)
    # A rank's helper inherits the rank variables. Unless it is joined to its parent here, it would
    # be taken for one more rank.
    is_rank = bool(numbers) and parent.environ.get("WORLD_SIZE", "1") != "1"
    return (
        is_rank and parent.pid in on_gpus and not commands.is_interactive(parent, table.read_link)
    )


def _spawned_by(child: Process, parent: Process, table: ProcessTable) -> bool:
    """Whether `parent` started `child` through `multiprocessing` or as a worker.

    An orphan's parent is whichever process adopted it. The true parent shares a pipe with its
    child.
    """
    if not commands.is_spawned(child):
        return False
    files = table.open_files(child.pid)
    if not files:
        # The child is another user's or on another host. A guess is acceptable, because such a
        # process cannot be signalled either.
        return parent.pid != 1 and parent.comm != "systemd"
    pipes = {target for fd, target in files.items() if fd > 2 and target.startswith("pipe:")}
    return not pipes.isdisjoint(table.open_files(parent.pid).values())


def _reruns_parent(child: Process, parent: Process, table: ProcessTable) -> bool:
    """Whether `child` runs the same program with the same arguments as `parent`.

    Lightning's first rank starts the other ranks like this. Hydra appends `hydra.*` arguments.
    """
    parent_args = commands.own_arguments(parent.argv)
    child_args = commands.own_arguments(child.argv)
    return (
        commands.program(child.argv) == commands.program(parent.argv)
        and child_args[: len(parent_args)] == parent_args
        and all(added.startswith("hydra.") for added in child_args[len(parent_args) :])
        and not commands.is_interactive(parent, table.read_link)
    )


def find_ranks(
    members: Sequence[Process],
    memory_mib: Mapping[int, float],
    root: Process | None = None,
    table: ProcessTable = processes,
) -> list[Process]:
    """Return the processes that train, lowest rank first, from a run's processes on GPUs.

    If `root` is given, ranks that are not on a GPU yet are included. A cancel needs them, because
    signalling only some of the ranks crashes them all.
    """
    candidates = {member.pid: member for member in members if _may_train(member)}
    # By the pid of a candidate: the candidates below it that have inherited its rank variables.
    inheritors: dict[int, list[Process]] = defaultdict(list)
    if len(candidates) > 1:
        for process in candidates.values():
            above = next((p for p in table.ancestors(process) if p.pid in candidates), None)
            if above and commands.rank_variables(above) == commands.rank_variables(process):
                inheritors[above.pid].append(process)
    not_ranks: set[int] = set()
    for pid, below in inheritors.items():
        if _only_spawns(candidates[pid], below, memory_mib):
            not_ranks.add(pid)  # a parent that touched CUDA before it spawned the ranks
        else:
            not_ranks.update(helper.pid for helper in below)  # a trainer's helpers
    found = [process for pid, process in candidates.items() if pid not in not_ranks]
    if root and found:
        found = _with_root_if_rank_zero(root, [*found, *_ranks_off_gpus(root, found, table)], table)
    return sorted(found, key=lambda rank: (commands.rank_number(rank) or 0, rank.pid))


def are_all_new(ranks: Sequence[Process], before: Sequence[Process]) -> bool:
    """Whether there are ranks and none was there before, as after a launcher restarts them."""
    return bool(ranks) and {rank.id for rank in ranks}.isdisjoint(rank.id for rank in before)


def _may_train(process: Process) -> bool:
    return not commands.is_launcher(process) and not commands.is_loader_worker(process.comm)


def _only_spawns(parent: Process, below: list[Process], memory_mib: Mapping[int, float]) -> bool:
    """Whether `parent` only spawned the ranks in `below` and does not train, going by memory."""
    copies = [child for child in below if child.argv == parent.argv or commands.is_spawned(child)]
    parent_mib = memory_mib.get(parent.pid, 0)
    copies_mib = [memory_mib.get(child.pid, 0) for child in copies]
    if not copies or parent_mib > _BARE_CONTEXT_MIB:
        return False
    return max(copies_mib) > _BARE_CONTEXT_MIB or (
        len(copies) > 1 and min(copies_mib) >= parent_mib
    )


def _ranks_off_gpus(root: Process, ranks: list[Process], table: ProcessTable) -> list[Process]:
    """Return the ranks below `root` that the driver does not list on any GPU yet."""
    numbers_in_use = {(), *map(commands.rank_variables, (root, *ranks))}
    programs = {commands.program(rank.argv) for rank in ranks}
    # A rank starts no other ranks unless it is the root, so its subtree is skipped. Parents are
    # listed before their children, so a rank is found before its helpers.
    below = table.descendants(root.pid, without={rank.pid for rank in ranks})
    found = []
    for process in filter(None, (table.read_process(stat.id.pid) for stat in below)):
        numbers = commands.rank_variables(process)
        looks_like_rank = commands.program(process.argv) in programs and _may_train(process)
        if (
            looks_like_rank
            and numbers not in numbers_in_use
            and find_root(process, (), table).id == root.id
        ):
            numbers_in_use.add(numbers)
            found.append(process)
    return found


def _with_root_if_rank_zero(
    root: Process, ranks: list[Process], table: ProcessTable
) -> list[Process]:
    """Add the root to the ranks, or remove it, if it started them by running its own command.

    Such a root is itself rank 0, unless it started a rank 0 as well.
    """
    others = [rank for rank in ranks if rank.id != root.id]
    numbers = [
        rank.environ.get("LOCAL_RANK", str(commands.rank_number(rank)))
        for rank in others
        if rank.parent == root.pid
        and commands.rank_variables(rank) != commands.rank_variables(root)
        and _reruns_parent(rank, root, table)
    ]
    if not numbers or commands.is_launcher(root):
        return ranks
    return [root, *others] if min(numbers) == "1" and table.live_stat(root.id) else others


def group_key(
    rank: Process, root: Process, job: Membership | None, node: str, table: ProcessTable = processes
) -> str | None:
    """Return a key that all parts of one distributed run share, on whichever node they are.

    The result is None if the run has no other parts, as far as its variables show.
    """
    if commands.is_interactive(rank, table.read_link):
        return None
    variables = rank.environ
    size, port = variables.get("WORLD_SIZE", "1"), variables.get("MASTER_PORT")
    hosts = table if isinstance(table, networks.NetworkTable) else networks.ThisHost()
    if commands.is_launcher(root) and variables.get("LOCAL_WORLD_SIZE") == size:
        return None  # every rank is on this node, below this launcher
    # Users often export WORLD_SIZE and MASTER_PORT permanently, so those two alone do not make a
    # process a rank.
    numbered = commands.rank_variables(rank) or commands.option(rank.argv, _RANK_OPTIONS)
    if size != "1" and port and (numbered or "NODE_RANK" in variables or root.id != rank.id):
        return f"{_rendezvous_place(rank, job, node, hosts)} port {port} of {size}"
    if job and job.step and variables.get("SLURM_STEP_NUM_TASKS", "1") != "1":
        return f"job {job.job} step {job.step}"
    if world := variables.get("PMIX_NAMESPACE") or variables.get("OMPI_MCA_ess_base_jobid"):
        # MPI names a world after its launcher's host name and pid, which containers can share.
        local_size = variables.get("OMPI_COMM_WORLD_LOCAL_SIZE")
        all_here = local_size is not None and local_size == variables.get("OMPI_COMM_WORLD_SIZE")
        if all_here and commands.is_launcher(root):
            return f"{node} launcher {root.pid} mpi {world}"
        if network := networks.local_network(rank, node, hosts, _MPI_RENDEZVOUS):
            return f"{node} {network} mpi {world}"
        return f"job {job.job} mpi {world}" if job else f"mpi {world}"
    if root.id == rank.id and variables.get("WORLD_SIZE") != "1":
        key = _key_among_siblings(rank, table)
        return f"{node} {key}" if key else None
    return None


def _rendezvous_place(
    rank: Process, job: Membership | None, node: str, table: networks.NetworkTable
) -> str:
    """Return a name for the place that the rank's MASTER_ADDR means.

    The names for runs that can span nodes must not change, since older collectors send them too.
    """
    address = rank.environ.get("MASTER_ADDR", "")
    # In a job, MASTER_ADDR is often localhost on the first node and a name on the others.
    if networks.is_loopback(address) and not job:
        network = networks.container_network(rank.pid, table)
        return f"{node} {network}" if network else node
    if network := networks.local_network(rank, node, table, _TORCH_RENDEZVOUS):
        return f"{node} {network}"
    return f"job {job.job}" if job else address


def _key_among_siblings(rank: Process, table: ProcessTable) -> str | None:
    """Return a group key for a rank that has no rendezvous address, or None.

    Such ranks have only their parent in common. That parent may start other runs too, so the key
    includes the command.
    """
    numbers = commands.rank_variables(rank)
    inherited = takewhile(
        lambda each: commands.rank_variables(each) == numbers, table.ancestors(rank)
    )
    # The topmost process with this rank's numbers: the rank itself, or a wrapper above it.
    top = [rank, *inherited][-1] if numbers else None
    if top is None or not top.parent:
        return None
    name, arguments = commands.program(rank.argv), _shared_arguments(rank)
    below_top = (
        table.read_process(each.id.pid) for each in table.descendants(top.pid, without={rank.pid})
    )
    if top is not rank and any(each and commands.program(each.argv) == name for each in below_top):
        return None  # the rank variable was merely exported in a shell
    siblings = filter(None, map(table.read_process, set(table.children(top.parent)) - {top.pid}))
    # Two processes with the same rank number belong to different runs.
    same_numbered = [
        each
        for each in siblings
        if commands.rank_variables(each) == numbers
        and (commands.is_wrapper(each) or commands.program(each.argv) == name)
    ]
    if any(_shared_arguments(each) == _shared_arguments(top) for each in same_numbered):
        return None
    # A sweep sets LOCAL_RANK alone to pick a GPU for each of its runs. In that case, or if a
    # sibling has the same number, only processes with the same arguments are grouped.
    needs_arguments = bool(same_numbered) or {"RANK", "WORLD_SIZE"}.isdisjoint(rank.environ)
    command = f"{name} {arguments if needs_arguments else ''}"
    digest = hashlib.sha256(os.fsencode(command)).hexdigest()[:12]
    return f"parent {top.parent} command {digest}"


def _shared_arguments(rank: Process) -> str:
    """Return the rank's arguments without `--rank N` or `--local_rank N`, which differ by rank."""
    return _RANK_OPTION.sub("", " ".join(commands.own_arguments(rank.argv)))
