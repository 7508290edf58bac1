"""`gpu_fault`: a node's GPUs or driver have a fault.

Faults come in bursts, so all the faults of a node share one alert.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from bot.rules.base import UNKNOWN, EvalContext, Finding, NodeRule, Verdict
from bot.state import xids
from bot.state.inventory import can_retire
from bot.state.node import GpuState, Node
from bot.state.xids import Need, XidPolicy
from bot.text import phrases
from bot.text.cards import Button
from collectors.common.settings import Duration, Items
from collectors.common.units import MINUTE, plural

# The actions of the alert's buttons. Posted messages hold these values, so they must not change.
RETIRE_GPU, GPU_REPAIRED, DRAIN_NODE = "retire_gpu", "gpu_repaired", "drain_node"

# How long the driver must be unreadable, or list no GPU at all, before that is a fault. Both
# happen for a while when a node boots.
_UNREADABLE_AFTER_S = MINUTE
_NO_FAULT = Finding(Verdict.CLEAR, "No fault remains.")
_REMAP_FAULTS = {
    "pending": "has a memory row waiting to be remapped. Reset it when it is free.",
    "failed": "could not remap a bad memory row. It needs replacing.",
}
# For each of NVML's recovery actions: what the GPU needs, and whether its runs stop meanwhile.
_RECOVERY_ACTIONS = {
    1: ("a reset. Stop its processes and the collector, then use `nvidia-smi -r`", True),
    2: ("a reboot of its node", True),
    3: ("its peer-to-peer traffic stopped. End the jobs that use several GPUs", False),
    4: ("a reset once its jobs are done. They can carry on, but start no new ones", False),
    5: ("its IMEX domain recovered", False),
    6: ("a reset of its PCIe bus", True),
    7: ("a reboot of the whole system", True),
}
_MISSING_ADVICE = "Look for the cause in `dmesg`. A reboot or a power cycle may help."


@dataclass(frozen=True)
class _Fault:
    """One fault of a node, and the GPUs on which it stops runs."""

    text: str
    stops: tuple[GpuState, ...] = ()
    urgent: bool = True  # if false, it is a warning, which does not call whoever is on call


class GpuFault(NodeRule):
    """Fires when a GPU is lost, missing, damaged, throttled or due a reset, or the driver fails."""

    throttled_after: Duration = 300
    fatal_xids: Items[int] = xids.FATAL_XIDS
    ignore_xids: Items[int] = xids.IGNORED_XIDS
    missing_after: Duration = 15

    storm_title: ClassVar[str] = "{} nodes have GPU faults"
    overview_note: ClassVar[str] = "{} has a GPU fault."

    @property
    def xid_policy(self) -> XidPolicy:
        return XidPolicy(self.fatal_xids, self.ignore_xids)

    def judge(self, node: Node, at: EvalContext) -> Finding:
        if node.driver == "ok" and node.sampled_s is not None and _shows_nothing(node):
            return _NO_FAULT
        missing = [gpu for gpu in node.gpus if gpu.missing_s]
        faults = [*_driver_faults(node), *self._missing_faults(node, missing)]
        for gpu in node.gpus:
            if not (gpu.missing_s or gpu.retired):
                faults += self._gpu_faults(gpu)
        urgent = any(fault.urgent for fault in faults)
        # While it is unclear whether the GPUs are there, an open alert stays as it is.
        if not urgent and (missing or node.sampled_s is None or node.driver != "ok"):
            return UNKNOWN
        if not faults:
            return _NO_FAULT
        workers = (each for fault in faults for gpu in fault.stops for each in gpu.workers)
        run_ids = dict.fromkeys(worker.run for worker in workers)
        affected = tuple(at.cluster.runs[run_id] for run_id in run_ids if run_id)
        news = tuple(fault.text for fault in faults)
        if node.driver == "blind" and len(faults) == 1:
            headline = "The GPUs cannot be read on"
        else:
            headline = "GPU fault on" if urgent else "GPU warning on"
        return Finding(
            Verdict.BREACHED,
            f"{headline} {node.name}",
            (*news, *(f"This affects {phrases.whose(run)}." for run in affected)),
            kind="" if urgent else "warning",
            involves=affected,
            explains=affected,
            news=news,
            buttons=tuple(_buttons(node)),
            audience=None if urgent else "channel",
            urgent_news=tuple(fault.text for fault in faults if fault.urgent),
        )

    def _missing_faults(self, node: Node, missing: list[GpuState]) -> Iterator[_Fault]:
        if not missing:
            return
        listed, total = len(node.gpus) - len(missing), len(node.gpus)
        wait_s = self.missing_after if listed else max(self.missing_after, _UNREADABLE_AFTER_S)
        overdue = tuple(gpu for gpu in missing if _lasted_s(gpu.missing_s) >= wait_s)
        if not overdue:
            return
        count = f"The driver lists {listed or 'none'} of the node's {plural(total, 'GPU')}."
        if listed and all(gpu.has_uuid for gpu in overdue):
            names = ", ".join(gpu.title for gpu in overdue)
            text = f"{names} {'is' if len(overdue) == 1 else 'are'} missing. {count}"
            if min(gpu.index for gpu in overdue) <= max(g.index for g in node.gpus[:listed]):
                text += " Their numbers may have changed."
        else:
            text = f"{plural(len(missing), 'GPU')} went missing. {count}"
        yield _Fault(f"{text} {_MISSING_ADVICE}", overdue)

    def _gpu_faults(self, gpu: GpuState) -> Iterator[_Fault]:
        if gpu.lost:
            yield _fault(gpu, "is lost. It usually takes a reboot to bring it back.", stops=True)
        if action := gpu.recovery_action or int(gpu.reset_required):
            unknown = (f"recovery action {action}. `nvidia-smi -q` names it", False)
            need, stops = _RECOVERY_ACTIONS.get(action, unknown)
            yield _Fault(f"The driver says that {gpu.title} needs {need}.", (gpu,) * stops)
        for code in gpu.fatal_xids:
            # A site may list a code as fatal for which the table advises less than a reset.
            advice = None if xids.look_up(code).need is Need.REPAIR else "reset the GPU"
            yield _fault(gpu, f"reported {xids.explain(code, advice)}", stops=True)
        for code in gpu.xids_s:
            if code not in gpu.fatal_xids and code not in self.ignore_xids:
                yield from _lesser_xid_faults(gpu, code)
        if gpu.has_damaged_memory:
            yield _fault(gpu, "has new uncorrected ECC errors. Reset it.", stops=True)
        elif gpu.ecc_rose_s is not None and xids.CONTAINED_MEMORY_ERROR not in gpu.xids_s:
            text = "has new uncorrected ECC errors. The driver says that it needs no reset."
            yield _fault(gpu, text, stops=True, urgent=False)
        if gpu.remap in _REMAP_FAULTS:
            yield _fault(gpu, _REMAP_FAULTS[gpu.remap])
        if gpu.throttled_s and _lasted_s(gpu.throttled_s) >= self.throttled_after:
            text = "is in a lasting thermal or hardware slowdown. Check cooling and power."
            yield _fault(gpu, text)


def _shows_nothing(node: Node) -> bool:
    """Whether no GPU has any sign of a fault. This is the usual case, and is quick to check."""
    for gpu in node.gpus:
        if gpu.lost or gpu.missing_s or gpu.recovery_action or gpu.reset_required:
            return False
        if gpu.fatal_xids or gpu.xids_s or gpu.throttled_s:
            return False
        if gpu.ecc_rose_s is not None or gpu.remap in _REMAP_FAULTS:
            return False
    return True


def _fault(gpu: GpuState, text: str, *, stops: bool = False, urgent: bool = True) -> _Fault:
    return _Fault(f"{gpu.title} {text}", (gpu,) if stops else (), urgent)


def _lasted_s(period: tuple[float, float] | None) -> float:
    return period[1] - period[0] if period else 0.0


def _lesser_xid_faults(gpu: GpuState, code: int) -> Iterator[_Fault]:
    """The fault, if any, of a recent Xid that is neither fatal nor ignored."""
    need, text = xids.look_up(code).need, f"reported {xids.explain(code)}"
    if need is Need.RECOVERY_ACTION:
        if gpu.recovery_action != 0:
            needs_recovery = gpu.recovery_action is not None
            yield _fault(gpu, text, stops=needs_recovery, urgent=needs_recovery)
    # A notice is reported only if the site has taken its code out of `ignore_xids`.
    elif need is not Need.NOTHING or code in xids.IGNORED_XIDS:
        yield _fault(gpu, text, stops=need is Need.JOB_RESTART, urgent=need is Need.UNKNOWN)


def _driver_faults(node: Node) -> Iterator[_Fault]:
    detail = node.driver_detail
    if node.driver == "hung":
        yield _Fault(f"The driver has hung. {detail}. It may take a reboot.")
    elif node.driver == "mismatch":
        yield _Fault(
            "Driver and library version mismatch, as after an upgrade. Running jobs carry on, "
            "but new ones cannot start until a reboot."
        )
    elif node.driver != "ok" and node.watched_s - node.driver_changed_s >= _UNREADABLE_AFTER_S:
        if node.driver == "blind":
            remedy = "" if "container" in detail else " In a container, restart the container."
            yield _Fault(f"Its collector gets “{detail}”.{remedy}")
        elif any(not gpu.is_missing for gpu in node.gpus):
            yield _Fault(f"It had GPUs, and now has none: {detail}.")


def _buttons(node: Node) -> Iterator[Button]:
    """The buttons with which an admin settles what no sample can show, or drains the node."""
    if any(_awaits_reset(gpu) for gpu in node.gpus):
        yield Button("It was reset", GPU_REPAIRED, node.name)
    if any(can_retire(node, gpu) for gpu in node.gpus):
        yield Button("Gone for good", RETIRE_GPU, node.name)
    yield Button("Drain", DRAIN_NODE, node.name)


def _awaits_reset(gpu: GpuState) -> bool:
    """Whether the GPU is faulty because of a past error, and its reset may go unnoticed."""
    had_error = bool(gpu.fatal_xids) or gpu.has_damaged_memory
    return had_error and not (gpu.lost or gpu.retired or gpu.recovery_action)
