"""Keeps the kubelet from seeing a container's exit until the container's workload is suspended.

A save must come before the suspend, which would kill it at the end of the pod's grace period. But
a trainer exits when it has saved, and Kubernetes would then call its Job complete, count a failure,
or start it again. The kernel tells a traced process's parent of its exit only once the tracer lets
go. So the container's first process is traced, and nothing else is done to it.
"""

import ctypes
import logging
import os
import signal
import threading
import time

from collectors.host.processes import ProcessId, live_stat

log = logging.getLogger(__name__)

_LAPSE_S = 90.0  # unless it is renewed, so that losing the bot leaves no pod stuck
_POLL_S = 0.01
_ATTACH_WAIT_S = 1.0
# From ptrace(2) and wait(2).
_CONT, _SEIZE, _LISTEN, _EVENT_STOP, _WALL = 7, 0x4206, 0x4208, 128, 0x40000000

_libc = ctypes.CDLL(None, use_errno=True)


class ContainerHolds:
    """The holds of this collector. The kernel ends them all if the collector dies."""

    def __init__(self) -> None:
        self._tracers: dict[ProcessId, _Tracer] = {}

    def hold(self, process: ProcessId) -> None:
        """Hold back the exit of a container's first process, or renew that hold."""
        self._tracers = {key: each for key, each in self._tracers.items() if not each.has_lapsed}
        if process not in self._tracers and live_stat(process):
            self._tracers[process] = _Tracer(process)
        if tracer := self._tracers.get(process):
            tracer.until = time.monotonic() + _LAPSE_S

    def release(self, process: ProcessId) -> None:
        if tracer := self._tracers.pop(process, None):
            tracer.end()

    def close(self) -> None:
        for process in list(self._tracers):
            self.release(process)


class _Tracer:
    """A thread that traces one process. The kernel detaches the process when the thread ends."""

    def __init__(self, process: ProcessId) -> None:
        self.until = time.monotonic() + _LAPSE_S
        self._process, self._tried = process, threading.Event()
        self._thread = threading.Thread(target=self._trace, name="container hold", daemon=True)
        self._thread.start()
        self._tried.wait(_ATTACH_WAIT_S)

    @property
    def has_lapsed(self) -> bool:
        return time.monotonic() >= self.until

    def end(self) -> None:
        self.until = 0
        self._thread.join(_ATTACH_WAIT_S)

    def _trace(self) -> None:
        pid = self._process.pid
        is_attached = _ptrace(_SEIZE, pid)
        self._tried.set()
        if not is_attached:
            log.warning(
                "Cannot hold the container of pid %s (%s), so Kubernetes may see it exit before "
                "its workload is suspended. The collector needs the capability SYS_PTRACE.",
                pid,
                os.strerror(ctypes.get_errno()),
            )
            return
        while not self.has_lapsed:
            if not _pass_on_signal(pid):
                time.sleep(_POLL_S)


def _pass_on_signal(pid: int) -> bool:
    """Let a signal take its usual effect, since a traced process waits at each. False if none."""
    try:
        # Exits are not waited for, because that would hand them on to the parent.
        stop = os.waitid(os.P_PID, pid, os.WSTOPPED | os.WNOHANG | _WALL)
    except ChildProcessError:
        return False
    if stop is None:
        return False
    event, number = divmod(stop.si_status, 256)
    if event != _EVENT_STOP:
        _ptrace(_CONT, pid, number)
    elif number == signal.SIGTRAP:  # it has been continued
        _ptrace(_CONT, pid)
    else:  # it has been stopped, and is to stay so until SIGCONT
        _ptrace(_LISTEN, pid)
    return True


def _ptrace(request: int, pid: int, data: int = 0) -> bool:
    return bool(_libc.ptrace(request, pid, None, ctypes.c_long(data)) == 0)
