"""Which processes make one run."""

from collections.abc import Collection, Mapping, Sequence

from collectors.host.processes import Process, ancestors, children, read_process
from collectors.runs import commands
from collectors.schedulers.membership import Membership

# A CUDA context with nothing in it takes up to this much.
_BARE_CONTEXT_MIB = 1536
_LOOPBACK = ("localhost", "127.", "::1", "0.0.0.0")


def find_root(process: Process, on_gpus: Collection[int]) -> Process:
    """The topmost process of the run: its launcher, its spawning parent, or the process itself.

    A cancel ends the root and all below it, so an ancestor is included only on evidence.
    """
    root = child = process
    for parent in ancestors(process):
        if parent.uid != process.uid or commands.starts_separate_runs(parent):
            break
        if commands.is_launcher(parent):
            root = parent
        elif commands.is_wrapper(parent):
            # Only a script that stands between a launcher and its rank is looked through.
            if commands.rank_number(parent) is None:
                break
        elif child is root and _spawned_by(child, parent, on_gpus):
            root = parent
        else:
            break
        child = parent
    return root


def _spawned_by(child: Process, parent: Process, on_gpus: Collection[int]) -> bool:
    if child.argv == parent.argv or commands.is_spawned(child):
        return True
    # Lightning's first rank starts the others by running its own script again.
    same_script = commands.program(child.argv) == commands.program(parent.argv) and (
        child.argv[2:] == parent.argv[2:] and len(child.argv) > 1
    )
    return commands.rank_number(child) is not None and (same_script or parent.pid in on_gpus)


def find_ranks(members: Sequence[Process], memory_mib: Mapping[int, float]) -> list[Process]:
    """Of a run's processes on GPUs, those that train. Lowest rank first."""
    by_pid = {each.pid: each for each in members if not commands.is_launcher(each)}
    ranks = {pid: each for pid, each in by_pid.items() if not commands.is_loader_worker(each.comm)}
    for process in list(ranks.values()):
        parent = by_pid.get(process.parent)
        if parent is None or commands.rank_number(process) != commands.rank_number(parent):
            continue
        # Either a trainer with a helper, or a spawning parent that touched CUDA before it spawned.
        held, child_held = memory_mib.get(parent.pid, 0), memory_mib.get(process.pid, 0)
        parent_only_spawns = held <= _BARE_CONTEXT_MIB < child_held
        ranks.pop(parent.pid if parent_only_spawns else process.pid, None)
    for process in list(ranks.values()):
        ranks |= {sibling.pid: sibling for sibling in _sibling_ranks(process)}
    return sorted(ranks.values(), key=lambda each: (commands.rank_number(each) or 0, each.pid))


def _sibling_ranks(rank: Process) -> list[Process]:
    """A rank that is not on a GPU yet is still a rank: signalling only some crashes them all."""
    launcher = read_process(rank.parent) if commands.rank_number(rank) is not None else None
    if launcher is None or not commands.is_launcher(launcher):
        return []
    siblings = filter(None, map(read_process, children(launcher.pid)))
    return [
        each
        for each in siblings
        if each.uid == rank.uid
        and commands.rank_number(each) is not None
        and commands.program(each.argv) == commands.program(rank.argv)
    ]


def group_key(rank: Process, root: Process, job: Membership | None, node: str) -> str | None:
    """What the parts of one distributed run have in common, on whichever node they are."""
    variables = rank.environ
    size, port = variables.get("WORLD_SIZE", "1"), variables.get("MASTER_PORT")
    address = variables.get("MASTER_ADDR", "localhost")
    if commands.is_launcher(root) and variables.get("LOCAL_WORLD_SIZE") == size:
        return None  # all of it is here
    if size != "1" and port:
        # Within a job, the first node often says localhost where the others give its name.
        place = f"job {job.job}" if job else node if address.startswith(_LOOPBACK) else address
        return f"{place} port {port} of {size}"
    if job and job.step and variables.get("SLURM_STEP_NUM_TASKS", "1") != "1":
        return f"job {job.job} step {job.step}"
    if world := variables.get("PMIX_NAMESPACE") or variables.get("OMPI_MCA_ess_base_jobid"):
        return f"job {job.job} mpi {world}" if job else f"mpi {world}"
    if size != "1" and root.id == rank.id and commands.rank_number(rank) is not None:
        return f"{node} parent {rank.parent} of {size}"
    return None
