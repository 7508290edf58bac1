"""`gpu_fault`: trouble with a node's GPUs or driver. Faults come in bursts, so one alert a node."""

from collections.abc import Iterator
from dataclasses import dataclass

from bot.rules.base import UNKNOWN, Finding, Moment, NodeRule, Verdict
from bot.state import phrases
from bot.state.node import GpuState, Node
from collectors.settings import Duration, Items
from collectors.units import HOUR, MINUTE

# NVIDIA's own tools disagree about a few codes, which is why these are settings.
_FATAL_XIDS = (46, 48, 54, 62, 64, 74, 79, 95, 109, 110, 119, 120, 136, 140, 143, 155, 156, 158)
_APPLICATION_XIDS = (8, 11, 13, 25, 31, 32, 43, 45, 68, 69, 80, 154)
_CONTAINED_MEMORY_XID = 94
_ERRORS_STAND_S = HOUR
_BLIND_S = MINUTE
_SOUND = Finding(Verdict.CLEAR, "No fault shows now. An error counts for an hour.")
_REMAPS = {
    "pending": "has a memory row waiting to be remapped. Reset it when it is free.",
    "failed": "could not remap a bad memory row. It needs replacing.",
}


@dataclass(frozen=True)
class _Fault:
    text: str
    gpu: GpuState | None = None
    stops_runs: bool = False


class GpuFault(NodeRule):
    throttled_after: Duration = 300
    fatal_xids: Items[int] = _FATAL_XIDS
    ignore_xids: Items[int] = _APPLICATION_XIDS

    def judge(self, node: Node, at: Moment) -> Finding:
        suspects = filter(_has_a_record, node.gpus)
        faults = [*_of_driver(node), *(f for gpu in suspects for f in self._of_gpu(node, gpu))]
        if not faults:
            return UNKNOWN if node.sampled_s is None or node.driver != "ok" else _SOUND
        seats = (seat for f in faults if f.gpu and f.stops_runs for seat in f.gpu.workers)
        stopped = tuple(at.cluster.runs[key] for key in dict.fromkeys(s.run for s in seats) if key)
        news = tuple(fault.text for fault in faults)
        victims = [f"This affects {phrases.whose(run)}." for run in stopped]
        only_blind = node.driver == "blind" and len(faults) == 1
        headline = "The GPUs cannot be read on" if only_blind else "GPU fault on"
        return Finding(
            Verdict.BREACHED,
            f"{headline} {node.name}",
            (*news, *victims),
            involves=stopped,
            explains=stopped,
            news=news,
        )

    def _of_gpu(self, node: Node, gpu: GpuState) -> Iterator[_Fault]:
        def fault(text: str, *, stops_runs: bool = False) -> _Fault:
            return _Fault(f"GPU {gpu.index} ({gpu.uuid}) {text}", gpu, stops_runs)

        if gpu.lost:
            yield fault("is lost. It usually takes a reboot to bring it back.", stops_runs=True)
        for code, at_s in gpu.xids_s.items():
            if node.watched_s - at_s >= _ERRORS_STAND_S or code in self.ignore_xids:
                continue
            if code in self.fatal_xids:
                text = f"reported Xid {code}, which usually needs a reset or a reboot."
                yield fault(text, stops_runs=True)
            else:
                contained = code == _CONTAINED_MEMORY_XID
                yield fault(f"reported Xid {code}, a warning.", stops_runs=contained)
        if gpu.ecc_rose_s is not None and node.watched_s - gpu.ecc_rose_s < _ERRORS_STAND_S:
            yield fault("has new uncorrected ECC errors. Reset it.", stops_runs=True)
        if gpu.remap in _REMAPS:
            yield fault(_REMAPS[gpu.remap])
        if gpu.throttled_s and gpu.throttled_s[1] - gpu.throttled_s[0] >= self.throttled_after:
            yield fault("is in a lasting thermal or hardware slowdown. Check cooling and power.")


def _has_a_record(gpu: GpuState) -> bool:
    has_errors = bool(gpu.xids_s) or gpu.ecc_rose_s is not None or gpu.remap in _REMAPS
    return has_errors or gpu.lost or gpu.throttled_s is not None


def _of_driver(node: Node) -> Iterator[_Fault]:
    detail = node.driver_detail
    if node.driver == "hung":
        yield _Fault(f"The driver has hung. {detail}. It may take a reboot.")
    elif node.driver == "mismatch":
        yield _Fault(
            "Driver and library version mismatch, as after an upgrade. Running jobs carry on, "
            "but new ones cannot start until a reboot."
        )
    elif node.driver != "ok" and node.watched_s - node.driver_changed_s >= _BLIND_S:
        if node.driver == "blind":
            yield _Fault(f"Its collector gets “{detail}”. In a container, restart the container.")
        elif node.gpus:
            yield _Fault(f"It had GPUs, and now has none: {detail}.")
