"""Records each GPU's faults, and forgets them on evidence that the GPU has been reset.

NVML does not report a reset, so one is inferred from its effects.
"""

from bot.state.inventory import Listed
from bot.state.node import THROTTLING_BITS, GpuState, Node
from bot.state.xids import OFF_THE_BUS, XidPolicy
from collectors.common.units import HOUR
from collectors.events import Gpu, GpuEvent

_ERROR_LIFETIME_S = HOUR  # how long an ECC error, or an Xid that is not fatal, is remembered
_KEPT_XIDS = 16
# A hot GPU goes in and out of throttling, so a period of it ends only after this long a gap.
_THROTTLE_GAP_S = 60.0
# The recovery actions that end only with a reset or a reboot, as NVML numbers them.
_RESET_ACTIONS = (1, 2, 4, 6, 7)


def note_origin(node: Node, event: GpuEvent, listed: Listed) -> None:
    """Record where a sample comes from, and note the resets that a change of origin shows."""
    rebooted = bool(node.sample_boot and event.boot) and event.boot != node.sample_boot
    if rebooted or event.stream != node.sample_stream:
        for state, gpu in listed:
            # A collector that watches for Xids blocks resets, so it is stopped for one. But it is
            # also stopped for other reasons, so the GPU must show that it is well.
            if rebooted or gpu.recovery_action == 0 or (state.lost and _answers(gpu)):
                note_reset(state)
    node.sample_stream, node.sample_job = event.stream, event.inside_job
    node.sample_boot = event.boot or node.sample_boot


def fold_health(state: GpuState, gpu: Gpu, watched_s: float, xid_policy: XidPolicy) -> None:
    """Update a GPU's faults from its sample. A reading that is unknown changes nothing."""
    if state.lost or state.recovery_action or state.reset_required or state.fatal_xids:
        _fold_recovery(state, gpu)
    elif _is_still_well(state, gpu):
        state.clock_reasons = gpu.clock_reasons
        return
    if _counters_were_cleared(state, gpu):
        note_reset(state)
    state.lost, state.missing_s = gpu.lost, None
    state.reset_required = gpu.reset_required or (state.reset_required and not _answers(gpu))
    if gpu.recovery_action is not None:
        state.recovery_action = gpu.recovery_action
    state.remap = gpu.remap or state.remap
    _fold_ecc(state, gpu, watched_s)
    if gpu.xids or state.xids_s:
        _fold_xids(state, gpu, watched_s, xid_policy)
    _fold_throttling(state, gpu, watched_s)


def note_reset(state: GpuState) -> None:
    """Forget the faults that a reset clears. Those that remain are read again from the driver."""
    state.fatal_xids, state.xids_s, state.ecc_rose_s = [], {}, None
    state.recovery_action, state.reset_required = None, False


def can_mark_repaired(state: GpuState) -> bool:
    """Whether an admin may say that the GPU has been reset or repaired."""
    return state.is_faulty and not state.lost


def mark_repaired(state: GpuState) -> None:
    """Take an admin's word that the GPU has been reset or repaired."""
    note_reset(state)
    state.retired = False


def reapply_xid_policy(state: GpuState, watched_s: float, xid_policy: XidPolicy) -> None:
    """Decide again which of a stored GPU's Xids are fatal, since the settings may have changed."""
    _expire_xids(state, watched_s)
    codes = dict.fromkeys([*state.fatal_xids, *state.xids_s])
    state.fatal_xids = [code for code in codes if xid_policy.is_fatal(code, state.recovery_action)]


def _is_still_well(state: GpuState, gpu: Gpu) -> bool:
    """The usual case, checked quickly: no fault is running out, and the sample shows no change."""
    return (
        not (state.xids_s or state.throttled_s or state.missing_s)
        and state.ecc_rose_s is None
        and not (gpu.lost or gpu.reset_required or gpu.xids)
        and not (gpu.clock_reasons or 0) & THROTTLING_BITS
        and gpu.ecc_uncorrected == state.ecc_uncorrected
        and gpu.remap == state.remap
        and gpu.recovery_action == state.recovery_action
    )


def _answers(gpu: Gpu) -> bool:
    """Whether the GPU gives readings. Without any, nothing is known about it."""
    readings = (gpu.temperature_c, gpu.util, gpu.mem_used_mib)
    return not (gpu.lost or gpu.reset_required) and any(each is not None for each in readings)


def _fold_recovery(state: GpuState, gpu: Gpu) -> None:
    """Note a reset if the GPU is listed again, or if the driver has stopped asking for one."""
    if state.lost and _answers(gpu):
        state.retired = False
    action_done = state.recovery_action in _RESET_ACTIONS and gpu.recovery_action == 0
    if action_done or (_answers(gpu) and (state.is_missing or state.reset_required)):
        note_reset(state)
    elif state.lost and _answers(gpu):
        # A GPU whose firmware has failed may answer only at times. It is still known to be back on
        # the bus, but its other errors stand.
        state.fatal_xids = [code for code in state.fatal_xids if code != OFF_THE_BUS]
        state.xids_s.pop(OFF_THE_BUS, None)


def _counters_were_cleared(state: GpuState, gpu: Gpu) -> bool:
    """Whether the count of ECC errors has fallen or a pending remap is done. Only a reset does."""
    before = state.ecc_uncorrected or 0
    ecc_fell = gpu.ecc_uncorrected is not None and gpu.ecc_uncorrected < before
    return ecc_fell or (state.remap == "pending" and gpu.remap == "ok")


def _fold_ecc(state: GpuState, gpu: Gpu, watched_s: float) -> None:
    if state.ecc_rose_s is not None and watched_s - state.ecc_rose_s >= _ERROR_LIFETIME_S:
        state.ecc_rose_s = None
    if gpu.ecc_uncorrected is not None:
        if state.ecc_uncorrected is not None and gpu.ecc_uncorrected > state.ecc_uncorrected:
            state.ecc_rose_s = watched_s
        state.ecc_uncorrected = gpu.ecc_uncorrected


def _fold_xids(state: GpuState, gpu: Gpu, watched_s: float, xid_policy: XidPolicy) -> None:
    latest = state.xids_s | dict.fromkeys(gpu.xids, watched_s)
    state.xids_s = dict(sorted(latest.items(), key=lambda item: item[1])[-_KEPT_XIDS:])
    _expire_xids(state, watched_s)
    for code in gpu.xids:
        if code not in state.fatal_xids and xid_policy.is_fatal(code, gpu.recovery_action):
            state.fatal_xids.append(code)


def _expire_xids(state: GpuState, watched_s: float) -> None:
    recent = (item for item in state.xids_s.items() if watched_s - item[1] < _ERROR_LIFETIME_S)
    state.xids_s = dict(recent)


def _fold_throttling(state: GpuState, gpu: Gpu, watched_s: float) -> None:
    state.clock_reasons, period = gpu.clock_reasons, state.throttled_s
    if period and watched_s - period[1] > _THROTTLE_GAP_S and gpu.clock_reasons is not None:
        period = None
    if state.throttling:
        period = (period[0] if period else watched_s, watched_s)
    state.throttled_s = period
