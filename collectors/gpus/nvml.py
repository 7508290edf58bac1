"""Reading GPUs through pynvml. Any call can block for ever, so this runs in a child process.

The child answers each line on its standard input with one JSON line. It imports nothing heavy,
and its dictionaries have the shape of `collectors.events.Gpu`.
"""

import ctypes
import json
import os
import select
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import pynvml

from collectors.units import MIB

Json = dict[str, Any]

# Driver 535.54 changed a struct, and its process lists come back with these in them.
_IMPOSSIBLE_PIDS = (0, 0xFFFFFFFF)
_NO_INSTANCE = 0xFFFFFFFF
_MOST_XIDS_PER_SAMPLE = 256
_NOT_PROVIDED = (pynvml.NVML_ERROR_NOT_SUPPORTED, pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)
_NO_DRIVER = (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)


def _code(error: Exception) -> int | None:
    return getattr(error, "value", None)


class _Device:
    """A GPU or a MIG slice. An unreadable field costs that field alone."""

    def __init__(self, handle: object) -> None:
        self.handle = handle
        self.errors: list[int | None] = []

    def read(self, *calls: str, arguments: tuple[object, ...] = ()) -> Any:
        """The first answer of these calls, given newest first; None if none answers."""
        for call in calls:
            try:
                return getattr(pynvml, f"nvmlDevice{call}")(self.handle, *arguments)
            except Exception as error:  # old drivers and odd names raise more than NVMLError
                self.errors.append(_code(error))
        return None

    def memory(self) -> Json:
        # Version 1 counts the driver's own reserve as used.
        info = self.read("GetMemoryInfo", arguments=(pynvml.nvmlMemory_v2,))
        info = info or self.read("GetMemoryInfo")
        if info is None:
            return {}
        return {"mem_used_mib": info.used // MIB, "mem_total_mib": info.total // MIB}

    def processes(self) -> tuple[list[Json] | None, bool]:
        """The three lists merged by pid, and whether some process may be missing."""
        found: dict[tuple[int, int | None], Json] = {}
        answered = partial = False
        for kind in ("Graphics", "MPSCompute", "Compute"):
            errors_before = len(self.errors)
            listed = self.read(f"Get{kind}RunningProcesses_v3", f"Get{kind}RunningProcesses_v2")
            answered |= listed is not None and kind == "Compute"
            if listed is None and kind != "Graphics":
                failed = not set(self.errors[errors_before:]) <= set(_NOT_PROVIDED)
                partial |= kind == "Compute" or failed
            for entry in listed or ():
                if entry.pid in _IMPOSSIBLE_PIDS:
                    partial = True
                    continue
                instance = None if entry.gpuInstanceId == _NO_INSTANCE else entry.gpuInstanceId
                process = found.setdefault((entry.pid, instance), {"pid": entry.pid})
                draws = kind == "Graphics" or process.get("draws", False)
                process |= {"slice": instance, "graphics": kind == "Graphics", "draws": draws}
                if entry.usedGpuMemory is not None:
                    process["mem_mib"] = entry.usedGpuMemory // MIB
        return (list(found.values()) if answered or found else None), partial

    def slices(self) -> tuple[list["_Device"], bool]:
        """Its MIG slices, and whether some slice may be missing."""
        mode = self.read("GetMigMode")
        if not mode or mode[0] != pynvml.NVML_DEVICE_MIG_ENABLE:
            return [], False
        slots = range(self.read("GetMaxMigDeviceCount") or 0)
        errors_before = len(self.errors)
        handles = [self.read("GetMigDeviceHandleByIndex", arguments=(slot,)) for slot in slots]
        only_empty_slots = set(self.errors[errors_before:]) <= {pynvml.NVML_ERROR_NOT_FOUND}
        return [_Device(handle) for handle in handles if handle], not only_empty_slots

    def remap(self) -> str | None:
        if rows := self.read("GetRemappedRows"):
            return "failed" if rows[3] else "pending" if rows[2] else "ok"
        pending = self.read("GetRetiredPagesPendingStatus")  # before Ampere
        return None if pending is None else "pending" if pending else "ok"


def _watts(milliwatts: int | None) -> float | None:
    return None if milliwatts is None else milliwatts / 1000


def _read_gpu(device: _Device) -> Json:
    uuid = device.read("GetUUID")
    nameless = pynvml.NVML_ERROR_UNKNOWN in device.errors
    rates = device.read("GetUtilizationRates")
    uncorrected = (pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC)
    gpu = {
        "uuid": uuid,
        "name": device.read("GetName"),
        "minor": device.read("GetMinorNumber"),
        "util": rates.gpu if rates else None,
        "power_w": _watts(device.read("GetPowerUsage")),
        "power_limit_w": _watts(device.read("GetEnforcedPowerLimit", "GetPowerManagementLimit")),
        "temperature_c": device.read(
            "GetTemperatureV", "GetTemperature", arguments=(pynvml.NVML_TEMPERATURE_GPU,)
        ),
        "clock_reasons": device.read(
            "GetCurrentClocksEventReasons", "GetCurrentClocksThrottleReasons"
        ),
        "ecc_uncorrected": device.read("GetTotalEccErrors", arguments=uncorrected),
        "remap": device.remap(),
        **device.memory(),
    }
    slices, incomplete = device.slices()
    gpu |= _read_slices(slices, incomplete) if slices else _process_fields(*device.processes())
    mute = nameless and gpu["temperature_c"] is None
    return gpu | {"lost": mute or pynvml.NVML_ERROR_GPU_IS_LOST in device.errors}


def _read_slices(devices: list[_Device], incomplete: bool) -> Json:
    """Without privilege, a partitioned GPU gives memory and processes only slice by slice."""
    slices: dict[int, Json] = {}
    processes: list[Json] = []
    for device in devices:
        instance = device.read("GetGpuInstanceId")
        listed, partial = device.processes()
        incomplete |= partial or instance is None
        if instance is not None:
            profile = (device.read("GetName") or "").partition("MIG ")[2] or None
            about = {"id": instance, "uuid": device.read("GetUUID"), "profile": profile}
            slices.setdefault(instance, about | device.memory())
            processes += [process | {"slice": instance} for process in listed or ()]
    known = processes if processes or not incomplete else None
    return {"slices": list(slices.values())} | _process_fields(known, incomplete)


def _process_fields(processes: list[Json] | None, partial: bool) -> Json:
    return {"processes": processes, "processes_partial": partial}


class _Driver:
    def __init__(self, *, watch_xids: bool) -> None:
        self._watch_xids = watch_xids
        self._open = False
        self._events: object = None
        self._registered: dict[int | None, int] = {}  # GPU indexes, by their handle's address

    def sample(self) -> Json:
        try:
            if not self._open:
                pynvml.nvmlInit()
                self._open = True
            gpus = [self._gpu(index) for index in range(pynvml.nvmlDeviceGetCount())]
        except Exception as error:
            mismatch = _code(error) == pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH
            state = "mismatch" if mismatch else "absent" if _code(error) in _NO_DRIVER else "blind"
            return {"health": {"state": state, "detail": str(error)}}
        if self._watch_xids:
            self._add_xids(gpus)
        else:
            # An open handle blocks GPU resets, and only Xid events need one.
            self._open = False
            _attempt(pynvml.nvmlShutdown)
        health = {"state": "ok"} if gpus else {"state": "absent", "detail": "No GPU found"}
        return {"health": health, "gpus": gpus}

    def _gpu(self, index: int) -> Json:
        try:
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        except Exception as error:
            lost = _code(error) in (pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_UNKNOWN)
            return {"index": index, "lost": lost}
        return {"index": index} | _read_gpu(_Device(handle))

    def _add_xids(self, gpus: list[Json]) -> None:
        self._events = self._events or _attempt(pynvml.nvmlEventSetCreate)
        if not self._events:
            return
        for index in set(range(len(gpus))) - set(self._registered.values()):
            with suppress(Exception):  # it is tried again at the next sample
                handle = pynvml.nvmlDeviceGetHandleByIndex(index)
                kind = pynvml.nvmlEventTypeXidCriticalError
                pynvml.nvmlDeviceRegisterEvents(handle, kind, self._events)
                self._registered[_address(handle)] = index
        for _ in range(_MOST_XIDS_PER_SAMPLE):
            if (event := _attempt(pynvml.nvmlEventSetWait_v2, self._events, 0)) is None:
                break
            # A GPU that fell off the bus no longer says which one it is, but its handle does.
            source = self._registered.get(_address(event.device))
            if source is None:
                source = _Device(event.device).read("GetIndex")
            for gpu in gpus:
                if gpu["index"] == source or (source is None and gpu["lost"]):
                    gpu.setdefault("xids", []).append(event.eventData)


def _address(handle: Any) -> int | None:
    return ctypes.cast(handle, ctypes.c_void_p).value


def _attempt(call: Callable[..., Any], *arguments: object) -> Any:
    try:
        return call(*arguments)
    except Exception:
        return None


def _end_with_parent() -> None:
    """While the main thread hangs in the driver, it cannot notice that its input has closed."""
    watch = select.poll()
    watch.register(sys.stdin, select.POLLHUP)
    watch.poll()
    os._exit(0)


def _serve() -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's business
    # The driver's library may print, so answers go through a descriptor of their own.
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    driver = _Driver(watch_xids="--watch-xids" in sys.argv)
    for _ in sys.stdin:
        print(json.dumps(driver.sample()), file=answers)


if __name__ == "__main__":
    _serve()
