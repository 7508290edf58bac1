"""Reads GPUs through pynvml. Any call can block forever, so this runs in a child process.

The child answers each line on its standard input with one line of JSON. It avoids heavy imports
such as pydantic, so it builds plain dictionaries in the shape of `collectors.events.Gpu`.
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

from collectors.common.units import MIB

Json = dict[str, Any]

# Driver 535.54 changed a struct, so its process lists can contain these pids.
_IMPOSSIBLE_PIDS = (0, 0xFFFFFFFF)
_NO_INSTANCE = 0xFFFFFFFF  # the GPU instance id of a process that is not in a MIG slice
_MAX_XIDS_PER_SAMPLE = 256
_UNSUPPORTED_ERRORS = (pynvml.NVML_ERROR_NOT_SUPPORTED, pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)
_NO_DRIVER_ERRORS = (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)


def _error_code(error: Exception) -> int | None:
    return getattr(error, "value", None)


def _driver_state(error: Exception) -> str:
    if _error_code(error) == pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH:
        return "mismatch"
    return "absent" if _error_code(error) in _NO_DRIVER_ERRORS else "blind"


class _Device:
    """A GPU or a MIG slice. A query that fails leaves only its own field unknown."""

    def __init__(self, handle: object) -> None:
        self.handle = handle
        self.errors: list[int | None] = []  # the NVML code of each failed query, in order

    def read(self, *calls: str, arguments: tuple[object, ...] = ()) -> Any:
        """Try each `nvmlDevice*` function in turn, and return the first result, or None.

        List the newest version of a function first.
        """
        for call in calls:
            try:
                return getattr(pynvml, f"nvmlDevice{call}")(self.handle, *arguments)
            except Exception as error:  # old drivers and undecodable names raise other errors too
                self.errors.append(_error_code(error))
        return None

    def memory(self) -> Json:
        # Prefer version 2 of the query: version 1 counts the driver's reserved memory as used.
        info = self.read("GetMemoryInfo", arguments=(pynvml.nvmlMemory_v2,))
        info = info or self.read("GetMemoryInfo")
        if info is None:
            return {}
        return {"mem_used_mib": info.used // MIB, "mem_total_mib": info.total // MIB}

    def processes(self) -> tuple[list[Json] | None, bool]:
        """Return the graphics, MPS and compute processes, and whether some may be missing.

        The three lists are merged by pid and MIG slice. The result is None if nothing is known.
        """
        found: dict[tuple[int, int | None], Json] = {}
        compute_list_read = partial = False
        for kind in ("Graphics", "MPSCompute", "Compute"):
            errors_before = len(self.errors)
            listed = self.read(f"Get{kind}RunningProcesses_v3", f"Get{kind}RunningProcesses_v2")
            compute_list_read |= listed is not None and kind == "Compute"
            if listed is None and kind != "Graphics":
                failed = not set(self.errors[errors_before:]) <= set(_UNSUPPORTED_ERRORS)
                partial |= kind == "Compute" or failed
            for entry in listed or ():
                if entry.pid in _IMPOSSIBLE_PIDS:
                    partial = True
                    continue
                instance = None if entry.gpuInstanceId == _NO_INSTANCE else entry.gpuInstanceId
                process = found.setdefault((entry.pid, instance), {"pid": entry.pid})
                # "draws": the process is in the graphics list. "graphics": it is in no other.
                draws = kind == "Graphics" or process.get("draws", False)
                process |= {"slice": instance, "graphics": kind == "Graphics", "draws": draws}
                if entry.usedGpuMemory is not None:
                    process["mem_mib"] = entry.usedGpuMemory // MIB
        return (list(found.values()) if compute_list_read or found else None), partial

    def slices(self) -> tuple[list["_Device"], bool]:
        """Return the GPU's MIG slices, and whether some may be missing."""
        mode = self.read("GetMigMode")
        if not mode or mode[0] != pynvml.NVML_DEVICE_MIG_ENABLE:
            return [], False
        slots = range(self.read("GetMaxMigDeviceCount") or 0)
        errors_before = len(self.errors)
        handles = [self.read("GetMigDeviceHandleByIndex", arguments=(slot,)) for slot in slots]
        only_empty_slots = set(self.errors[errors_before:]) <= {pynvml.NVML_ERROR_NOT_FOUND}
        return [_Device(handle) for handle in handles if handle], not only_empty_slots

    def remap(self) -> str | None:
        """Return the state of row remapping, or of page retirement on older GPUs."""
        if rows := self.read("GetRemappedRows"):
            _, _, pending, failed = rows
            if failed:
                return "failed"
        else:
            pending = self.read("GetRetiredPagesPendingStatus")  # before Ampere
            if pending is None:
                return None
        return "pending" if pending else "ok"

    def recovery_action(self) -> int | None:
        """Return what the driver says that the GPU needs. Older drivers do not say."""
        wanted = [pynvml.NVML_FI_DEV_GET_GPU_RECOVERY_ACTION]
        if (fields := self.read("GetFieldValues", arguments=(wanted,))) is None:
            return None
        # The call succeeds even if the field could not be read, and its value is then undefined.
        if fields[0].nvmlReturn != pynvml.NVML_SUCCESS:
            self.errors.append(fields[0].nvmlReturn)
            return None
        return int(fields[0].value.uiVal)


def _watts(milliwatts: int | None) -> float | None:
    return None if milliwatts is None else milliwatts / 1000


def _read_gpu(device: _Device) -> Json:
    uuid = device.read("GetUUID")
    uuid_failed = pynvml.NVML_ERROR_UNKNOWN in device.errors
    rates = device.read("GetUtilizationRates")
    uncorrected = (pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC)
    gpu = {
        "uuid": uuid,
        "name": device.read("GetName"),
        "minor": device.read("GetMinorNumber"),
        "util": rates.gpu if rates else None,
        "mem_util": rates.memory if rates else None,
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
        "recovery_action": device.recovery_action(),
        **device.memory(),
    }
    slices, incomplete = device.slices()
    if slices:
        gpu |= _read_slices(slices, incomplete)
    else:
        gpu |= _process_fields(*device.processes())
    unresponsive = uuid_failed and gpu["temperature_c"] is None
    return gpu | {
        "lost": unresponsive or pynvml.NVML_ERROR_GPU_IS_LOST in device.errors,
        "reset_required": pynvml.NVML_ERROR_RESET_REQUIRED in device.errors,
    }


def _read_slices(devices: list[_Device], incomplete: bool) -> Json:
    """Read a MIG GPU. Without privilege, NVML gives memory and processes only per slice."""
    slices: dict[int, Json] = {}
    processes: list[Json] = []
    for device in devices:
        instance = device.read("GetGpuInstanceId")
        listed, partial = device.processes()
        incomplete |= partial or instance is None
        if instance is not None:
            profile = (device.read("GetName") or "").partition("MIG ")[2] or None
            identity = {"id": instance, "uuid": device.read("GetUUID"), "profile": profile}
            slices.setdefault(instance, identity | device.memory())
            processes += [process | {"slice": instance} for process in listed or ()]
    known = processes if processes or not incomplete else None
    return {"slices": list(slices.values())} | _process_fields(known, incomplete)


def _process_fields(processes: list[Json] | None, partial: bool) -> Json:
    return {"processes": processes, "processes_partial": partial}


class _Driver:
    """The NVML session, from which samples of all GPUs are taken."""

    def __init__(self, *, watch_xids: bool) -> None:
        self._watch_xids = watch_xids
        self._initialised = False
        self._event_set: object = None
        self._registered: dict[int | None, int] = {}  # GPU indexes, by their handle's address
        self._count = 0  # the number of GPUs for which `_registered` holds

    def sample(self) -> Json:
        """Return the driver's health and, if it works, every GPU, in the shape of `Sample`."""
        try:
            if not self._initialised:
                pynvml.nvmlInit()
                self._initialised = True
            gpus = [self._gpu(index) for index in range(pynvml.nvmlDeviceGetCount())]
        except Exception as error:
            return {"health": {"state": _driver_state(error), "detail": str(error)}}
        if self._watch_xids:
            self._add_xids(gpus)
        else:
            # An open NVML session blocks GPU resets, and only Xid events need it to stay open.
            self._initialised = False
            _call_or_none(pynvml.nvmlShutdown)
        health = {"state": "ok"} if gpus else {"state": "absent", "detail": "No GPU found"}
        return {"health": health, "gpus": gpus}

    def _gpu(self, index: int) -> Json:
        try:
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        except Exception as error:
            lost = _error_code(error) in (pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_UNKNOWN)
            reset_required = _error_code(error) == pynvml.NVML_ERROR_RESET_REQUIRED
            return {"index": index, "lost": lost, "reset_required": reset_required}
        return {"index": index} | _read_gpu(_Device(handle))

    def _add_xids(self, gpus: list[Json]) -> None:
        """Add the Xid errors that arrived since the previous sample to their GPUs."""
        self._event_set = self._event_set or _call_or_none(pynvml.nvmlEventSetCreate)
        if not self._event_set:
            return
        if len(gpus) != self._count:  # the GPUs may have been renumbered
            self._registered, self._count = {}, len(gpus)
        for index in set(range(len(gpus))) - set(self._registered.values()):
            with suppress(Exception):  # registration is tried again at the next sample
                handle = pynvml.nvmlDeviceGetHandleByIndex(index)
                kind = pynvml.nvmlEventTypeXidCriticalError
                pynvml.nvmlDeviceRegisterEvents(handle, kind, self._event_set)
                self._registered[_address(handle)] = index
        for _ in range(_MAX_XIDS_PER_SAMPLE):
            if (event := _call_or_none(pynvml.nvmlEventSetWait_v2, self._event_set, 0)) is None:
                break
            # A GPU that fell off the bus cannot report its index, but its handle identifies it.
            source = self._registered.get(_address(event.device))
            if source is None:
                source = _Device(event.device).read("GetIndex")
            for gpu in gpus:
                if gpu["index"] == source or (source is None and gpu["lost"]):
                    gpu.setdefault("xids", []).append(event.eventData)


def _address(handle: Any) -> int | None:
    return ctypes.cast(handle, ctypes.c_void_p).value


def _call_or_none(call: Callable[..., Any], *arguments: object) -> Any:
    try:
        return call(*arguments)
    except Exception:
        return None


def _exit_with_parent() -> None:
    """Exit once the parent closes standard input.

    This runs in its own thread, because the main thread may be hung in the driver.
    """
    poller = select.poll()
    poller.register(sys.stdin, select.POLLHUP)
    poller.poll()
    os._exit(0)


def _serve() -> None:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C
    # The driver's library may print to stdout. Keep the real stdout for answers alone, and send
    # everything else to stderr.
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    driver = _Driver(watch_xids="--watch-xids" in sys.argv)
    for _ in sys.stdin:
        print(json.dumps(driver.sample()), file=answers)


if __name__ == "__main__":
    _serve()
