"""Which processes make one run."""

import hashlib
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import takewhile
from typing import Protocol

from collectors.host import processes
from collectors.host.processes import Process, ProcessId, Stat
from collectors.runs import commands
from collectors.schedulers.membership import Membership

# A CUDA context with nothing in it takes up to this much.
_BARE_CONTEXT_MIB = 1536
_LOOPBACK = ("localhost", "127.", "::1", "0.0.0.0")
_RANK_OPTIONS = frozenset({"rank", "local_rank", "node_rank"})
_RANK_OPTION = re.compile(r"--(local.)?rank[= ]\d+")


class ProcessTable(Protocol):
    """One host's processes: `collectors.host.processes` itself, or a copy of another host's."""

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
    """The topmost process of the run: its launcher, its spawning parent, or the process itself.

    A cancel ends the root and all below it, so an ancestor is included only on evidence.
    """
    root = child = process
    for parent in table.ancestors(process):
        foreign = parent.uid != process.uid or (table is processes and parent.pid == os.getpid())
        if foreign or commands.starts_separate_runs(parent):
            break
        if commands.is_launcher(parent) or _belongs_to(root, child, parent, on_gpus, table):
            root = parent
        elif not _may_be_inside_a_launcher(parent):
            break
        child = parent
    return root


def _may_be_inside_a_launcher(process: Process) -> bool:
    """Only what stands between a launcher and its rank is looked through."""
    if not process.environ:  # another user's, so its rank does not show
        return commands.is_wrapper(process)
    return commands.rank_number(process) is not None


def _belongs_to(
    root: Process, child: Process, parent: Process, on_gpus: Collection[int], table: ProcessTable
) -> bool:
    if commands.is_wrapper(parent):
        return False
    if child is root and (child.argv == parent.argv or _spawned_by(child, parent, table)):
        return True
    numbers = commands.rank_variables(root)
    if numbers != commands.rank_variables(parent):
        return child is root and bool(numbers) and _runs_again(child, parent, table)
    # A rank's helper inherits its variables, and would otherwise pass for one more rank.
    is_rank = bool(numbers) and parent.environ.get("WORLD_SIZE", "1") != "1"
    return (
        is_rank and parent.pid in on_gpus and not commands.is_interactive(parent, table.read_link)
    )


def _spawned_by(child: Process, parent: Process, table: ProcessTable) -> bool:
    """An orphan's parent is whoever adopted it. The true one keeps a pipe to its child."""
    if not commands.is_spawned(child):
        return False
    files = table.open_files(child.pid)
    if not files:  # another user's or another host's, so it cannot be cancelled either
        return parent.pid != 1 and parent.comm != "systemd"
    pipes = {target for fd, target in files.items() if fd > 2 and target.startswith("pipe:")}
    return not pipes.isdisjoint(table.open_files(parent.pid).values())


def _runs_again(child: Process, parent: Process, table: ProcessTable) -> bool:
    """Lightning's first rank starts the others with its own command. Hydra adds to that."""
    given, again = commands.own_arguments(parent.argv), commands.own_arguments(child.argv)
    return (
        commands.program(child.argv) == commands.program(parent.argv)
        and again[: len(given)] == given
        and all(added.startswith("hydra.") for added in again[len(given) :])
        and not commands.is_interactive(parent, table.read_link)
    )


def find_ranks(
    members: Sequence[Process],
    memory_mib: Mapping[int, float],
    root: Process | None = None,
    table: ProcessTable = processes,
) -> list[Process]:
    """Of a run's processes on GPUs, those that train. Lowest rank first.

    Given the root, ranks that are not on a GPU yet are included: signalling only some crashes all.
    """
    ranks = {each.pid: each for each in members if _may_train(each)}
    offspring: dict[int, list[Process]] = defaultdict(list)
    for process in ranks.values() if len(ranks) > 1 else ():
        elder = next((each for each in table.ancestors(process) if each.pid in ranks), None)
        if elder and commands.rank_variables(elder) == commands.rank_variables(process):
            offspring[elder.pid].append(process)
    # Either a trainer with helpers, or a spawning parent that touched CUDA before it spawned.
    spare: set[int] = set()
    for pid, below in offspring.items():
        spawns = _only_spawns(ranks[pid], below, memory_mib)
        spare |= {pid} if spawns else {each.pid for each in below}
    found = [each for pid, each in ranks.items() if pid not in spare]
    if root and found:
        found = _with_root_settled(root, [*found, *_ranks_off_gpus(root, found, table)], table)
    return sorted(found, key=lambda each: (commands.rank_number(each) or 0, each.pid))


def are_all_new(ranks: Sequence[Process], before: Sequence[Process]) -> bool:
    """As when a launcher has restarted its ranks."""
    return bool(ranks) and {each.id for each in ranks}.isdisjoint(each.id for each in before)


def _may_train(process: Process) -> bool:
    return not commands.is_launcher(process) and not commands.is_loader_worker(process.comm)


def _only_spawns(parent: Process, below: list[Process], memory_mib: Mapping[int, float]) -> bool:
    copies = [each for each in below if each.argv == parent.argv or commands.is_spawned(each)]
    held, theirs = memory_mib.get(parent.pid, 0), [memory_mib.get(each.pid, 0) for each in copies]
    if not copies or held > _BARE_CONTEXT_MIB:
        return False
    return max(theirs) > _BARE_CONTEXT_MIB or (len(copies) > 1 and min(theirs) >= held)


def _ranks_off_gpus(root: Process, ranks: list[Process], table: ProcessTable) -> list[Process]:
    taken = {(), *map(commands.rank_variables, (root, *ranks))}
    programs = {commands.program(each.argv) for each in ranks}
    # Ranks start no ranks, unless they are the root. Parents come before their children.
    below = table.descendants(root.pid, without={each.pid for each in ranks})
    found = []
    for process in filter(None, (table.read_process(stat.id.pid) for stat in below)):
        numbers = commands.rank_variables(process)
        alike = commands.program(process.argv) in programs and _may_train(process)
        if alike and numbers not in taken and find_root(process, (), table).id == root.id:
            taken.add(numbers)
            found.append(process)
    return found


def _with_root_settled(root: Process, ranks: list[Process], table: ProcessTable) -> list[Process]:
    """A script that runs itself again is rank 0, unless it started a rank 0 as well."""
    others = [each for each in ranks if each.id != root.id]
    numbers = [
        each.environ.get("LOCAL_RANK", str(commands.rank_number(each)))
        for each in others
        if each.parent == root.pid
        and commands.rank_variables(each) != commands.rank_variables(root)
        and _runs_again(each, root, table)
    ]
    if not numbers or commands.is_launcher(root):
        return ranks
    return [root, *others] if min(numbers) == "1" and table.live_stat(root.id) else others


def group_key(
    rank: Process, root: Process, job: Membership | None, node: str, table: ProcessTable = processes
) -> str | None:
    """What the parts of one distributed run have in common, on whichever node they are."""
    if commands.is_interactive(rank, table.read_link):
        return None
    variables = rank.environ
    size, port = variables.get("WORLD_SIZE", "1"), variables.get("MASTER_PORT")
    address = variables.get("MASTER_ADDR", "localhost")
    if commands.is_launcher(root) and variables.get("LOCAL_WORLD_SIZE") == size:
        return None  # all of it is here
    # These variables are often exported for good, and then do not make a process a rank.
    numbered = commands.rank_variables(rank) or commands.option(rank.argv, _RANK_OPTIONS)
    if size != "1" and port and (numbered or "NODE_RANK" in variables or root.id != rank.id):
        # Within a job, the first node often says localhost where the others give its name.
        place = f"job {job.job}" if job else node if address.startswith(_LOOPBACK) else address
        return f"{place} port {port} of {size}"
    if job and job.step and variables.get("SLURM_STEP_NUM_TASKS", "1") != "1":
        return f"job {job.job} step {job.step}"
    if world := variables.get("PMIX_NAMESPACE") or variables.get("OMPI_MCA_ess_base_jobid"):
        return f"job {job.job} mpi {world}" if job else f"mpi {world}"
    if root.id == rank.id and variables.get("WORLD_SIZE") != "1":
        return (key := _key_among_siblings(rank, table)) and f"{node} {key}"
    return None


def _key_among_siblings(rank: Process, table: ProcessTable) -> str | None:
    """Ranks with no rendezvous have only their parent in common. It may start other runs too."""
    numbers = commands.rank_variables(rank)
    inherited = takewhile(
        lambda each: commands.rank_variables(each) == numbers, table.ancestors(rank)
    )
    top = [rank, *inherited][-1] if numbers else None
    if top is None or not top.parent:
        return None
    name, arguments = commands.program(rank.argv), _shared_arguments(rank)
    cousins = (
        table.read_process(each.id.pid) for each in table.descendants(top.pid, without={rank.pid})
    )
    if top is not rank and any(each and commands.program(each.argv) == name for each in cousins):
        return None  # the number was merely exported in a shell
    siblings = filter(None, map(table.read_process, set(table.children(top.parent)) - {top.pid}))
    # Two processes with one number are in two runs.
    rivals = [
        each
        for each in siblings
        if commands.rank_variables(each) == numbers
        and (commands.is_wrapper(each) or commands.program(each.argv) == name)
    ]
    if any(_shared_arguments(each) == _shared_arguments(top) for each in rivals):
        return None
    # Sweeps use LOCAL_RANK alone to pick a GPU, so it needs the same arguments as well.
    weak = bool(rivals) or not {"RANK", "WORLD_SIZE"} & rank.environ.keys()
    digest = hashlib.sha256(os.fsencode(f"{name} {arguments * weak}")).hexdigest()[:12]
    return f"parent {top.parent} command {digest}"


def _shared_arguments(rank: Process) -> str:
    return _RANK_OPTION.sub("", " ".join(commands.own_arguments(rank.argv)))
