"""Parses the output of `nvidia-smi -q -x`, from driver 430 on.

The report's schema version does not predict which elements it has, so every known spelling of an
element is tried.
"""

import re
from contextlib import suppress
from typing import Literal
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from collectors.events import Gpu, GpuProcess, Health, MigSlice
from collectors.gpus.source import Sample
from collectors.runs.commands import is_desktop_program

_START, _END = "<nvidia_smi_log>", "</nvidia_smi_log>"
_NUMBER = re.compile(r"(-?[0-9]{1,12}(?:\.[0-9]{1,9})?)(?: ?(?:%|MiB|W|C))?")
# nvidia-smi does not escape process names, so they can make the XML invalid.
_PROCESS_NAME = re.compile(r"(?<=<process_name>).*?(?=</process_name>\s*<used_memory>)", re.DOTALL)
_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]|&(?!(?:amp|lt|gt|quot|apos);)")
_NO_VALUE = re.compile(
    r"N/A|\[.*\]|Unknown Error|GPU is lost|GPU requires reset|Insufficient Permissions|"
)
_NO_DRIVER_MESSAGES = (
    "No devices were found",
    "couldn't communicate",
    "couldn't find libnvidia-ml",
)
# Each reason's bit in NVML's mask of clock event reasons.
_CLOCK_REASONS = {
    "gpu_idle": 0x01,
    "applications_clocks_setting": 0x02,
    "sw_power_cap": 0x04,
    "hw_slowdown": 0x08,
    "sync_boost": 0x10,
    "sw_thermal_slowdown": 0x20,
    "hw_thermal_slowdown": 0x40,
    "hw_power_brake_slowdown": 0x80,
    "display_clocks_setting": 0x100,
}
_UNCORRECTED_ECC_COUNTERS = (
    "double_bit/total",
    "dram_uncorrectable",
    "sram_uncorrectable",
    "sram_uncorrectable_parity",
    "sram_uncorrectable_secded",
)
_IMPOSSIBLE_PIDS = (0, 2**32 - 1)
_POWER_LIMITS = (
    "enforced_power_limit",
    "current_power_limit",
    "gpu_ceiling_power_limit/current_power_limit",
    "power_limit",
)
# NVML's number for each recovery action, by its name in lower case.
_RECOVERY_ACTIONS = {
    "none": 0,
    "reset": 1,
    "gpu reset": 1,
    "reboot": 2,
    "node reboot": 2,
    "drain p2p": 3,
    "drain and reset": 4,
    "recover imex domain": 5,
    "bus reset": 6,
    "system reboot": 7,
}


def read_report(text: str) -> Sample:
    """Parse nvidia-smi's combined stdout and stderr, whatever its exit status was."""
    if (root := _document(text)) is None:
        return Sample(health=_failure(text))
    gpus = [_gpu(index, element) for index, element in enumerate(root.findall("gpu"))]
    health = Health(state="ok") if gpus else Health(state="absent", detail="No GPU found")
    return Sample(health=health, gpus=gpus)


def _document(text: str) -> Element | None:
    """Parse the XML, or return None. The prologue is dropped, so no entity can be declared."""
    start, end = text.find(_START), text.rfind(_END)
    if not 0 <= start < end:
        return None
    body = _PROCESS_NAME.sub(lambda name: re.sub("[<>]", " ", name[0]), text[start:end])
    with suppress(ElementTree.ParseError):
        return ElementTree.fromstring(_NOT_XML.sub(" ", body) + _END)
    return None


def _failure(text: str) -> Health:
    """Classify output that holds no usable report."""
    if _START in text:
        return Health(state="blind", detail="nvidia-smi's report is cut short or malformed")
    detail = " ".join(text.split())[:200] or "nvidia-smi printed nothing"
    if "version mismatch" in text:
        return Health(state="mismatch", detail=detail)
    absent = any(message in text for message in _NO_DRIVER_MESSAGES)
    return Health(state="absent" if absent else "blind", detail=detail)


def _text(element: Element, path: str) -> str | None:
    """Return an element's text, or None if it is missing or a placeholder such as `N/A`."""
    text = (element.findtext(path) or "").strip()
    return None if _NO_VALUE.fullmatch(text) else text


def _number(element: Element | None, *paths: str) -> float | None:
    """Return the first number found at `paths`, without its unit, or None."""
    texts = (_text(element, path) or "" for path in paths if element is not None)
    return next((float(found[1]) for found in map(_NUMBER.fullmatch, texts) if found), None)


def _integer(element: Element, path: str) -> int | None:
    number = _number(element, path)
    return None if number is None else int(number)


def _gpu(index: int, gpu: Element) -> Gpu:
    power = gpu.find("gpu_power_readings")
    if power is None:
        power = gpu.find("power_readings")  # older drivers
    values = {
        text.strip() for child in gpu if child.tag != "processes" for text in child.itertext()
    }
    temperature_c = _number(gpu, "temperature/gpu_temp")
    util = _number(gpu, "utilization/gpu_util")
    unresponsive = "Unknown Error" in values and temperature_c is None and util is None
    lost = unresponsive or "GPU is lost" in values
    processes, partial = _processes(gpu, lost=lost)
    return Gpu(
        index=index,
        uuid=_text(gpu, "uuid"),
        name=_text(gpu, "product_name"),
        minor=_integer(gpu, "minor_number"),
        util=util,
        mem_util=_number(gpu, "utilization/memory_util"),
        mem_used_mib=_number(gpu, "fb_memory_usage/used"),
        mem_total_mib=_number(gpu, "fb_memory_usage/total"),
        power_w=_number(power, "power_draw", "average_power_draw", "instant_power_draw"),
        power_limit_w=_number(power, *_POWER_LIMITS),
        temperature_c=temperature_c,
        processes=processes,
        processes_partial=partial,
        slices=_slices(gpu),
        lost=lost,
        clock_reasons=_clock_reasons(gpu),
        ecc_uncorrected=_ecc_uncorrected(gpu),
        remap=_remap(gpu),
        recovery_action=_recovery_action(gpu),
        reset_required=not values.isdisjoint(("GPU requires reset", "[GPU requires reset]")),
    )


def _recovery_action(gpu: Element) -> int | None:
    """Return the recovery action as NVML numbers it. Older drivers give two flags instead."""
    if name := _text(gpu, "gpu_recovery_action"):
        return _RECOVERY_ACTIONS.get(name.lower())
    reset = _text(gpu, "gpu_reset_status/reset_required")
    if reset == "Yes":
        return _RECOVERY_ACTIONS["reset"]
    if _text(gpu, "gpu_reset_status/drain_and_reset_recommended") == "Yes":
        return _RECOVERY_ACTIONS["drain and reset"]
    return _RECOVERY_ACTIONS["none"] if reset == "No" else None


def _processes(gpu: Element, *, lost: bool) -> tuple[list[GpuProcess] | None, bool]:
    """Return the GPU's processes, one per pid and MIG slice, and whether some may be missing."""
    entries = gpu.findall("processes/process_info")
    # If nvidia-smi cannot get the process list, it prints the reason in place of the list.
    if not entries and (lost or gpu.findtext("processes", "N/A").strip() not in ("", "None")):
        return None, False
    found: dict[tuple[int, int | None], GpuProcess] = {}
    partial = False
    for entry in entries:
        pid, instance = _integer(entry, "pid"), _integer(entry, "gpu_instance_id")
        if pid is None or pid in _IMPOSSIBLE_PIDS:
            partial = True
            continue
        mem_mib = _number(entry, "used_memory")
        if (pid, instance) not in found or found[pid, instance].graphics:
            graphics = _is_graphics_only(entry, mem_mib)
            process = GpuProcess(pid=pid, mem_mib=mem_mib, slice=instance, graphics=graphics)
            found[pid, instance] = process
    return list(found.values()), partial


def _is_graphics_only(entry: Element, mem_mib: float | None) -> bool:
    """Return whether the process only draws. Desktop programs may be listed as `C+G`."""
    kind, name = _text(entry, "type"), _text(entry, "process_name")
    return kind == "G" or (kind == "C+G" and name is not None and is_desktop_program(name, mem_mib))


def _slices(gpu: Element) -> list[MigSlice]:
    """Return one slice per MIG GPU instance, since its compute instances share its memory."""
    slices = {
        instance: MigSlice(
            id=instance,
            mem_used_mib=_number(device, "fb_memory_usage/used"),
            mem_total_mib=_number(device, "fb_memory_usage/total"),
        )
        for device in gpu.findall("mig_devices/mig_device")
        if (instance := _integer(device, "gpu_instance_id")) is not None
    }
    return list(slices.values())


def _clock_reasons(gpu: Element) -> int | None:
    states = [
        (bit, _text(gpu, f"clocks_{word}_reasons/clocks_{word}_reason_{name}"))
        for word in ("event", "throttle")
        for name, bit in _CLOCK_REASONS.items()
    ]
    if not any(state in ("Active", "Not Active") for _, state in states):
        return None
    return sum({bit for bit, state in states if state == "Active"})


def _ecc_uncorrected(gpu: Element) -> int | None:
    counts = [_integer(gpu, f"ecc_errors/volatile/{name}") for name in _UNCORRECTED_ECC_COUNTERS]
    return None if set(counts) == {None} else sum(filter(None, counts))


def _remap(gpu: Element) -> Literal["ok", "pending", "failed"] | None:
    """Return the state of row remapping, or of page retirement on older GPUs."""
    if _text(gpu, "remapped_rows/remapped_row_failure") == "Yes":
        return "failed"
    pending = {
        _text(gpu, "remapped_rows/remapped_row_pending"),
        _text(gpu, "retired_pages/pending_retirement"),  # before Ampere
        _text(gpu, "retired_pages/pending_blacklist"),
    }
    if "Yes" in pending:
        return "pending"
    return "ok" if "No" in pending and gpu.findtext("remapped_rows") != "GPU is lost" else None
