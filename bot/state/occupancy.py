"""Folding a GPU sample into a node: its readings, and who is on each GPU."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from bot.state.node import GpuState, Node, Occupant, Slice
from collectors.events import Gpu, GpuProcess

# Ranks leave a bare CUDA context on GPU 0. It takes up to this much.
_BARE_CONTEXT_MIB = 1536
_KEPT_XIDS = 16
# A hot GPU goes in and out of throttling, so a spell ends only after this long without.
_THROTTLE_GAP_S = 60.0

RunOf = Callable[[GpuProcess], str | None]


def fold_sample(node: Node, gpus: Sequence[Gpu], run_of: RunOf) -> None:
    if [gpu.uuid for gpu in gpus] != [state.uuid for state in node.gpus]:
        node.gpus = _matched(node.gpus, gpus)
    for state, gpu in zip(node.gpus, gpus, strict=True):
        _fold_readings(state, gpu)
        _fold_health(state, gpu, node.watched_s)
    pairs = zip(node.gpus, gpus, strict=True)
    if changed := [pair for pair in pairs if not _keeps_its_worker(*pair, run_of)]:
        most_mib = _most_mib(gpus)
        for state, gpu in changed:
            _fold_occupants(state, gpu, run_of, most_mib, node.watched_s)
    node.sampled_s = node.watched_s


def _matched(states: list[GpuState], gpus: Sequence[Gpu]) -> list[GpuState]:
    known = {state.uuid: state for state in states}
    at_index = {state.index: state.uuid for state in states}
    uuids = ((gpu.index, gpu.uuid or at_index.get(gpu.index, f"index-{gpu.index}")) for gpu in gpus)
    return [known.get(uuid) or GpuState(index, uuid) for index, uuid in uuids]


def _most_mib(gpus: Sequence[Gpu]) -> dict[int, float]:
    """What each process holds on the GPU where it holds most."""
    most_mib: dict[int, float] = defaultdict(float)
    for gpu in gpus:
        for process in gpu.processes or ():
            most_mib[process.pid] = max(most_mib[process.pid], process.mem_mib or 0)
    return most_mib


def _keeps_its_worker(state: GpuState, gpu: Gpu, run_of: RunOf) -> bool:
    """The usual case, in which only the memory that it holds has to be noted."""
    processes, seats = gpu.processes, state.occupants
    if not (processes and len(processes) == len(seats) == 1 and state.occupants_known):
        return False
    process, seat = processes[0], seats[0]
    held = process.mem_mib
    if gpu.processes_partial or seat.stray or (held is not None and held <= _BARE_CONTEXT_MIB):
        return False
    is_same = (seat.pids, seat.slice, seat.user) == ([process.pid], process.slice, process.user)
    if not (is_same and seat.run and seat.run == run_of(process)):
        return False
    seat.mem_mib = held
    return True


def _fold_readings(state: GpuState, gpu: Gpu) -> None:
    state.index, state.name, state.lost = gpu.index, gpu.name or state.name, gpu.lost
    state.util, state.temperature_c = gpu.util, gpu.temperature_c
    state.mem_used_mib, state.mem_total_mib = gpu.mem_used_mib, gpu.mem_total_mib
    state.power_w, state.power_limit_w = gpu.power_w, gpu.power_limit_w
    state.clock_reasons = gpu.clock_reasons
    if state.slices or gpu.slices:
        state.slices = [Slice(s.id, s.profile, s.mem_used_mib, s.mem_total_mib) for s in gpu.slices]


def _fold_health(state: GpuState, gpu: Gpu, watched_s: float) -> None:
    state.remap = gpu.remap or state.remap
    if gpu.ecc_uncorrected is not None:
        if state.ecc_uncorrected is not None and gpu.ecc_uncorrected > state.ecc_uncorrected:
            state.ecc_rose_s = watched_s
        state.ecc_uncorrected = gpu.ecc_uncorrected
    if gpu.xids:
        latest = state.xids_s | dict.fromkeys(gpu.xids, watched_s)
        state.xids_s = dict(sorted(latest.items(), key=lambda each: each[1])[-_KEPT_XIDS:])
    spell = state.throttled_s
    if spell and watched_s - spell[1] > _THROTTLE_GAP_S and gpu.clock_reasons is not None:
        spell = None
    state.throttled_s = (spell[0] if spell else watched_s, watched_s) if state.throttling else spell


def _fold_occupants(
    state: GpuState, gpu: Gpu, run_of: RunOf, most_mib: dict[int, float], watched_s: float
) -> None:
    before = {(each.run or each.pids[0], each.slice): each for each in state.occupants}
    now: dict[tuple[str | int, int | None], Occupant] = {}
    for process in gpu.processes or ():
        run, held = run_of(process), process.mem_mib
        stray = held is not None and held <= _BARE_CONTEXT_MIB and 2 * held < most_mib[process.pid]
        key = (run or process.pid, process.slice)
        if occupant := now.get(key):
            occupant.pids += [] if stray else [process.pid]
            occupant.stray &= stray
            if held is not None:
                occupant.mem_mib = (occupant.mem_mib or 0) + held
            continue
        now[key] = Occupant(
            run=run,
            user=process.user,
            slice=process.slice,
            pids=[] if stray and run else [process.pid],
            mem_mib=held,
            since_s=before[key].since_s if key in before else watched_s,
            graphics=process.graphics,
            gone=process.gone,
            stray=stray,
        )
    state.occupants_known = gpu.processes is not None and not gpu.processes_partial
    # A failed query must not look like everyone leaving.
    state.occupants = list((now if state.occupants_known else before | now).values())
