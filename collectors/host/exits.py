"""Learns from the kernel how processes end, although this process is not their parent.

There are three sources. A pidfd gives the status from Linux 6.15 on, once the process is reaped.
The process connector gives it on any kernel, but often only to root. A zombie shows it in /proc, to
its owner and root, until it is reaped. All of them wake the event loop, so nothing is polled.
"""

import asyncio
import fcntl
import logging
import os
import re
import struct
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import count

from collectors.host.exit_status import ExitStatus
from collectors.host.oom_kills import OomKills, counter_files
from collectors.host.process_connector import ProcessConnector
from collectors.host.processes import ProcessId, read_short_proc, read_stat

log = logging.getLogger(__name__)

_PIDFD_GET_INFO, _PIDFD_INFO_EXIT = 0xC040FF0B, 8
_PIDFD_INFO = struct.Struct("=Q52xi")  # the mask of the fields that are set, and the wait status
_OOM_SAMPLE_INTERVAL_S = 30.0


@dataclass(eq=False)
class WatchedProcess:
    """One process whose end is awaited."""

    id: ProcessId
    pidfd: int | None = None
    oom_kills: OomKills | None = None
    wait_status: int | None = None
    died_at: float | None = None
    order: int = 0  # rises with each death that is seen
    after_oom_kill: bool = False  # its cgroup had just counted an OOM kill when it died


class ExitWatcher:
    """Watches for the ends of processes. Use it on the event loop only."""

    def __init__(self, now: Callable[[], float]) -> None:
        self._now = now
        self._watched: dict[int, list[WatchedProcess]] = {}  # by pid
        self._connector: ProcessConnector | None = None
        self._connector_was_tried = False
        self._oom_kills: dict[object, OomKills] = {}  # by the files that they read
        self._oom_sampled_at = now()
        self._order = count(1)
        self._loop: asyncio.AbstractEventLoop | None = None

    def watch(self, process: ProcessId) -> WatchedProcess:
        """Start watching a process. Pass the result to `forget` in the end."""
        self._loop = self._loop or asyncio.get_running_loop()
        watched = WatchedProcess(process)
        with suppress(OSError, AttributeError):  # before Linux 5.3, or a Python without pidfds
            watched.pidfd = os.pidfd_open(process.pid)
        # This is checked after opening, so that the pidfd cannot be of a later process.
        if (stat := read_stat(process.pid)) is None or stat.id != process:
            self._close_pidfd(watched)
            return watched
        files = counter_files(process.pid)
        watched.oom_kills = self._oom_kills.get(files) or OomKills(files)
        self._oom_kills[files] = watched.oom_kills
        self._watched.setdefault(process.pid, []).append(watched)
        if watched.pidfd is not None:
            self._loop.add_reader(watched.pidfd, self._note_death, watched)
        if not self._connector_was_tried and not pidfd_gives_status(watched.pidfd):
            self._open_connector(self._loop)
        self._update_connector()
        return watched

    def forget(self, watched: WatchedProcess) -> None:
        """Stop watching a process, and free its descriptor."""
        self._close_pidfd(watched)
        pid = watched.id.pid
        if others := [each for each in self._watched.pop(pid, ()) if each is not watched]:
            self._watched[pid] = others
        self._update_connector()

    def status(self, watched: WatchedProcess) -> ExitStatus | None:
        """Return how the process ended. None if it is alive, or if that is not known (yet)."""
        self._read_connector()
        # The zombie is read first. Otherwise it could be reaped between the two reads.
        for found in (_zombie_status(watched.id), _pidfd_status(watched.pidfd)):
            if found is not None:
                watched.wait_status = found
        if watched.wait_status is None:
            return None
        self._note_death(watched)
        status = ExitStatus.from_wait_status(watched.wait_status)
        # A shell exits with 137 when its command got SIGKILL.
        was_killed = status.signal == "SIGKILL" or status.code == 137
        return replace(status, out_of_memory=was_killed and watched.after_oom_kill)

    def poll(self) -> None:
        """Refresh the counts of OOM kills, if that is due. Call this at each poll."""
        if self._now() - self._oom_sampled_at < _OOM_SAMPLE_INTERVAL_S:
            return
        self._oom_sampled_at = self._now()
        in_use = {each.oom_kills for group in self._watched.values() for each in group}
        self._oom_kills = {key: each for key, each in self._oom_kills.items() if each in in_use}
        for each in self._oom_kills.values():
            each.sample()

    def close(self) -> None:
        """Free every descriptor."""
        if self._connector and self._loop:
            self._loop.remove_reader(self._connector)
            self._connector.close()
        self._connector = None
        for watched in [each for group in self._watched.values() for each in group]:
            self.forget(watched)

    def _note_death(self, watched: WatchedProcess) -> None:
        """Record what will soon be gone: the zombie's status and its cgroup's count."""
        if watched.died_at is not None:
            return
        if watched.wait_status is None:
            watched.wait_status = _zombie_status(watched.id)
        watched.died_at, watched.order = self._now(), next(self._order)
        watched.after_oom_kill = bool(watched.oom_kills and watched.oom_kills.have_risen())
        if self._loop and watched.pidfd is not None:
            self._loop.remove_reader(watched.pidfd)

    def _close_pidfd(self, watched: WatchedProcess) -> None:
        if self._loop and watched.pidfd is not None:
            self._loop.remove_reader(watched.pidfd)
            os.close(watched.pidfd)
            watched.pidfd = None

    def _open_connector(self, loop: asyncio.AbstractEventLoop) -> None:
        self._connector_was_tried = True
        try:
            self._connector = ProcessConnector()
        except OSError as error:
            log.info(
                "This kernel often hides how a run ended (%s), so its log must show it. Linux"
                " 6.15, or running as root outside a container, gives the exit status.",
                error.strerror,
            )
        else:
            loop.add_reader(self._connector, self._read_connector)

    def _update_connector(self) -> None:
        if self._connector:
            with suppress(OSError):  # the previous filter stays, and the other sources remain
                self._connector.choose(self._watched)

    def _read_connector(self) -> None:
        for pid, wait_status in self._connector.exits() if self._connector else ():
            for watched in self._watched.get(pid, ()):
                if watched.wait_status is None:  # a second exit is that of a reused pid
                    watched.wait_status = wait_status
                    self._note_death(watched)


def pidfd_gives_status(pidfd: int | None) -> bool:
    """Whether this pidfd will give an exit status. Linux 6.13 and 6.14 answer, but omit it."""
    version = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))
    return version >= (6, 15) and _pidfd_info(pidfd) is not None


def _pidfd_info(pidfd: int | None) -> tuple[int, int] | None:
    if pidfd is None:
        return None
    buffer = bytearray(_PIDFD_INFO.pack(_PIDFD_INFO_EXIT, 0))
    try:
        fcntl.ioctl(pidfd, _PIDFD_GET_INFO, buffer)
    except OSError:
        return None
    return _PIDFD_INFO.unpack(buffer)


def _pidfd_status(pidfd: int | None) -> int | None:
    mask, wait_status = _pidfd_info(pidfd) or (0, 0)
    return wait_status if mask & _PIDFD_INFO_EXIT else None


def _zombie_status(process: ProcessId) -> int | None:
    """Return the wait status in a zombie's /proc/PID/stat, if it can be trusted.

    The kernel shows 0 to a reader who may not see the status. That reader also gets 0 for `wchan`,
    so a status of 0 counts only beside a `wchan` that is set.
    """
    text = read_short_proc(process.pid, "stat") or b""
    fields = text.rpartition(b")")[2].split()  # fields[N] is field N + 3 in proc(5)
    if len(fields) < 50 or fields[0] != b"Z" or int(fields[19]) != process.start_ticks:
        return None
    wait_status, wchan = int(fields[49]), int(fields[32])
    return wait_status if wait_status or wchan else None
