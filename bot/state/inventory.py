"""Keeps track of which GPUs a node has: those that the driver lists, and those that it has dropped.

The driver renumbers the remaining GPUs when one drops out, so GPUs are matched by UUID.
"""

from collections.abc import Collection, Sequence

from bot.state.node import NO_UUID_PREFIX, GpuState, Node
from collectors.events import Gpu

Listed = list[tuple[GpuState, Gpu]]  # each GPU of a sample, with its state

_MIG_UUID_PREFIX = "MIG-"


def match_sample(node: Node, gpus: Sequence[Gpu], *, same_view: bool = True) -> Listed:
    """Pair each sampled GPU with its state, and mark the node's other GPUs as missing.

    `same_view` is false if the collector may see other GPUs than it did in the previous sample,
    because it has moved into, out of or between jobs. A GPU that is left out is then forgotten.
    """
    if [gpu.uuid for gpu in gpus] == [state.uuid for state in node.gpus]:
        return list(zip(node.gpus, gpus, strict=True))
    left = [] if same_view and _is_another_machine(node.gpus, gpus) else list(node.gpus)
    matched = _take_matches(left, gpus)
    if same_view:
        for gpu, state in zip(gpus, matched, strict=True):
            if state is None and left:
                left.remove(_replaced_by(gpu, left))
        missing = [state for state in left if _can_go_missing(state)]
    else:
        missing = [state for state in left if state.is_missing]
    for state in missing:
        _note_missing(state, node.watched_s)
    listed = [
        (state or GpuState(gpu.index, gpu.uuid or f"{NO_UUID_PREFIX}{gpu.index}"), gpu)
        for state, gpu in zip(matched, gpus, strict=True)
    ]
    node.gpus = [*(state for state, _ in listed), *missing]
    return listed


def can_retire(node: Node, gpu: GpuState) -> bool:
    """Whether an admin may say that the GPU is gone for good."""
    return _is_unlisted(node, gpu) or (gpu.is_broken and not gpu.retired)


def retire(node: Node, gpus: Collection[GpuState]) -> None:
    """Forget these GPUs. One that the driver still lists is kept, so that it is never offered."""
    for gpu in gpus:
        gpu.retired = True
    node.gpus = [gpu for gpu in node.gpus if not (gpu in gpus and _is_unlisted(node, gpu))]


def _is_unlisted(node: Node, gpu: GpuState) -> bool:
    return gpu.is_missing or node.driver == "absent"


def _is_another_machine(states: list[GpuState], gpus: Sequence[Gpu]) -> bool:
    """Whether none of the known UUIDs remains, as when a cloud node is created anew."""
    known = {state.uuid for state in states if state.has_uuid}
    sampled = {gpu.uuid for gpu in gpus if gpu.uuid}
    return bool(known and sampled) and known.isdisjoint(sampled)


def _take_matches(left: list[GpuState], gpus: Sequence[Gpu]) -> list[GpuState | None]:
    """Remove from `left`, and return, the state of each sampled GPU. A new GPU gets None."""
    by_uuid = {state.uuid: state for state in left}
    matched = [by_uuid.pop(gpu.uuid or "", None) for gpu in gpus]
    taken = set(map(id, matched))
    left[:] = [state for state in left if id(state) not in taken]
    # A GPU without a UUID takes the state at its own index. Failing that it has been renumbered,
    # and renumbering lowers an index, so it takes the next one above.
    for exact in (True, False):
        for position, gpu in enumerate(gpus):
            if gpu.uuid or matched[position] or not left:
                continue
            state = min(left, key=lambda s: (s.index < gpu.index, s.index, s.is_missing))
            if state.index == gpu.index or not exact:
                matched[position] = state
                left.remove(state)
    return matched


def _replaced_by(new: Gpu, left: list[GpuState]) -> GpuState:
    """Return the GPU whose place a new one has taken: by preference, one that has just left."""
    return min(left, key=lambda state: (state.is_missing, state.index != new.index))


def _can_go_missing(state: GpuState) -> bool:
    # A publisher may list MIG slices as GPUs. Slices come and go as a GPU is partitioned anew.
    return not (state.retired or state.uuid.startswith(_MIG_UUID_PREFIX))


def _note_missing(state: GpuState, watched_s: float) -> None:
    """Mark a GPU as missing. Its runs stay on it until they end, since its fault affects them."""
    state.missing_s = (state.missing_s[0] if state.missing_s else watched_s, watched_s)
    state.lost, state.slices = True, []
    state.util = state.mem_util = state.mem_used_mib = state.power_w = state.temperature_c = None
    state.clock_reasons = state.throttled_s = None
    # Without UUIDs only the count is known to have fallen, so the runs may be on another GPU.
    state.occupants = state.workers if state.has_uuid else []
    state.occupants_known = not state.occupants
