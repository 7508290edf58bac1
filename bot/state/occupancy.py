"""Applies a GPU sample to a node: each GPU's readings, faults and occupants."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from bot.state.gpu_health import fold_health
from bot.state.inventory import Listed, match_sample
from bot.state.node import GpuState, Node, Occupant, Slice
from bot.state.xids import DEFAULT_XID_POLICY, XidPolicy
from collectors.events import Gpu, GpuProcess
from collectors.schedulers.kubernetes.metadata import NO_OWNER

# Ranks often leave a bare CUDA context on GPU 0, which takes up to this much memory.
BARE_CONTEXT_MIB = 1536

# Returns the id of the live run that a process belongs to.
RunOf = Callable[[GpuProcess], str | None]


def fold_sample(node: Node, gpus: Sequence[Gpu], run_of: RunOf) -> None:
    """Update the node from a sample of all its GPUs."""
    fold_listed(node, match_sample(node, gpus), run_of)


def fold_listed(
    node: Node, listed: Listed, run_of: RunOf, xid_policy: XidPolicy = DEFAULT_XID_POLICY
) -> None:
    """Update the node from a sample whose GPUs have been matched with their states."""
    watched_s = node.watched_s
    if node.sampled_s is not None:
        node.sampled_for_s += watched_s - node.sampled_s
    changed = []
    for state, gpu in listed:
        fold_health(state, gpu, watched_s, xid_policy)
        _fold_readings(state, gpu)
        if _update_sole_worker(state, gpu, run_of):
            state.seen_free, state.free_since_s = False, node.sampled_for_s
        else:
            changed.append((state, gpu))
    if changed:
        max_mib = _max_mib_by_pid(gpu for _, gpu in listed)
        for state, gpu in changed:
            _fold_occupants(state, gpu, run_of, max_mib, watched_s)
            _note_free_time(node, state)
    node.sampled_s = watched_s


def _note_free_time(node: Node, state: GpuState) -> None:
    """Record since when the GPU has been free.

    The time counts from the first sample that shows the GPU free, because its run may have ended
    only just before that sample.
    """
    is_free = state.occupants_known and state.occupancy() == "free"
    if not (is_free and state.seen_free):
        state.seen_free, state.free_since_s = is_free, node.sampled_for_s


def _max_mib_by_pid(gpus: Iterable[Gpu]) -> dict[int, float]:
    """Return, by pid, the largest amount of memory that the process holds on any one GPU."""
    max_mib: dict[int, float] = defaultdict(float)
    for gpu in gpus:
        for process in gpu.processes or ():
            max_mib[process.pid] = max(max_mib[process.pid], process.mem_mib or 0)
    return max_mib


def _update_sole_worker(state: GpuState, gpu: Gpu, run_of: RunOf) -> bool:
    """Handle the usual case quickly: the same single process as before is on the GPU.

    Updates only that process's memory. Returns false, changing no occupant, in any other case.
    """
    processes, occupants = gpu.processes, state.occupants
    if not (processes and len(processes) == len(occupants) == 1 and state.occupants_known):
        return False
    process, occupant = processes[0], occupants[0]
    held_mib = process.mem_mib
    if (
        gpu.processes_partial
        or occupant.stray
        or (held_mib is not None and held_mib <= BARE_CONTEXT_MIB)
    ):
        return False
    is_same = (
        occupant.pids == [process.pid]
        and occupant.slice == process.slice
        and process.user in (occupant.user, NO_OWNER)  # the bot may know a pod's owner
    )
    if not (is_same and occupant.run and occupant.run == run_of(process)):
        return False
    occupant.mem_mib = held_mib
    return True


def _fold_readings(state: GpuState, gpu: Gpu) -> None:
    state.index, state.name = gpu.index, gpu.name or state.name
    state.util, state.mem_util, state.temperature_c = gpu.util, gpu.mem_util, gpu.temperature_c
    state.mem_used_mib, state.mem_total_mib = gpu.mem_used_mib, gpu.mem_total_mib
    state.power_w, state.power_limit_w = gpu.power_w, gpu.power_limit_w
    if state.slices or gpu.slices:
        state.slices = [Slice(s.id, s.profile, s.mem_used_mib, s.mem_total_mib) for s in gpu.slices]


def _fold_occupants(
    state: GpuState, gpu: Gpu, run_of: RunOf, max_mib: dict[int, float], watched_s: float
) -> None:
    """Rebuild the GPU's occupants, with one for each run (or other process) on each slice."""
    before = {(old.run or old.pids[0], old.slice): old for old in state.occupants}
    current: dict[tuple[str | int, int | None], Occupant] = {}
    for process in gpu.processes or ():
        run, held_mib = run_of(process), process.mem_mib
        stray = (
            held_mib is not None
            and held_mib <= BARE_CONTEXT_MIB
            and 2 * held_mib < max_mib[process.pid]
        )
        key = (run or process.pid, process.slice)
        if occupant := current.get(key):
            if not stray:
                occupant.pids.append(process.pid)
            occupant.stray &= stray
            if held_mib is not None:
                occupant.mem_mib = (occupant.mem_mib or 0) + held_mib
            continue
        current[key] = Occupant(
            run=run,
            user=process.user,
            slice=process.slice,
            pids=[] if stray and run else [process.pid],
            mem_mib=held_mib,
            since_s=before[key].since_s if key in before else watched_s,
            graphics=process.graphics,
            gone=process.gone,
            stray=stray,
        )
    state.occupants_known = gpu.processes is not None and not gpu.processes_partial
    # After a failed or partial query the previous occupants stay, or all would seem to have left.
    state.occupants = list((current if state.occupants_known else before | current).values())
