"""Processes, straight from /proc.

psutil is not used: it lacks caught signals, lists children by walking every process, and its
start times move when the clock is stepped.
"""

import os
import signal
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")
_READ_BYTES = 2**14
_FORKED_WITHOUT_EXEC = 0x40
_SIGTERM_BIT = 1 << signal.SIGTERM - 1
_KERNEL_LISTS_CHILDREN = Path(f"/proc/self/task/{os.getpid()}/children").exists()


class ProcessId(NamedTuple):
    """A pid alone is reused; with its start time it names one process."""

    pid: int
    start_ticks: int


@dataclass(frozen=True, slots=True)
class Stat:
    """What changes while a process lives. Reading it never waits for the process."""

    id: ProcessId
    parent: int
    comm: str
    state: str
    cpu_s: float  # with the children it has reaped
    catches_sigterm: bool
    ignores_sigterm: bool
    blocks_sigterm: bool = False
    image: tuple[object, ...] = ()  # changes when it executes another program

    @property
    def alive(self) -> bool:
        return self.state not in "ZX"

    @property
    def suspended(self) -> bool:
        return self.state in "Tt"


@dataclass(frozen=True, slots=True)
class Process:
    """What a process was started with. `environ` is empty if it is not ours to read."""

    id: ProcessId
    parent: int
    comm: str
    uid: int
    gid: int
    groups: tuple[int, ...]
    argv: tuple[str, ...]
    environ: dict[str, str]
    image: tuple[object, ...] = ()  # as in `Stat`

    @property
    def pid(self) -> int:
        return self.id.pid

    @property
    def age_s(self) -> float:
        return time.clock_gettime(time.CLOCK_BOOTTIME) - self.id.start_ticks / TICKS_PER_SECOND


def read_proc(pid: int, name: str) -> str | None:
    try:
        handle = os.open(f"/proc/{pid}/{name}", os.O_RDONLY)
        try:  # a file object makes twice the system calls
            data = b""
            while more := os.read(handle, _READ_BYTES):
                data += more
            return os.fsdecode(data)
        finally:
            os.close(handle)
    except OSError:
        return None


def read_link(pid: int, name: str) -> str | None:
    try:
        return os.readlink(f"/proc/{pid}/{name}")  # noqa: PTH115
    except OSError:
        return None


def read_stat(pid: int) -> Stat | None:
    text = read_proc(pid, "stat")
    if not text:
        return None
    # The name may hold spaces and brackets of its own.
    head, _, tail = text.rpartition(")")
    fields = tail.split()
    comm = head.partition("(")[2]
    # Where its code, stack and variables lie. For another user's process only the name shows.
    layout = (fields[23], fields[25], *fields[48:49]) if fields[25] != "0" else comm
    return Stat(
        id=ProcessId(pid, int(fields[19])),
        parent=int(fields[1]),
        comm=comm,
        state=fields[0],
        cpu_s=sum(map(int, fields[11:15])) / TICKS_PER_SECOND,
        catches_sigterm=bool(int(fields[31]) & _SIGTERM_BIT),
        ignores_sigterm=bool(int(fields[30]) & _SIGTERM_BIT),
        blocks_sigterm=bool(int(fields[29]) & _SIGTERM_BIT),
        image=(int(fields[6]) & _FORKED_WITHOUT_EXEC, layout),
    )


def live_stat(process: ProcessId) -> Stat | None:
    """None once that very process is gone or a zombie."""
    stat = read_stat(process.pid)
    return stat if stat and stat.id == process and stat.alive else None


def read_process(pid: int) -> Process | None:
    stat, status = read_stat(pid), read_proc(pid, "status")
    if not stat or not status or not stat.alive:
        return None
    fields = {key: rest.split() for key, _, rest in (x.partition(":") for x in status.split("\n"))}
    variables = (entry.partition("=") for entry in (read_proc(pid, "environ") or "").split("\0"))
    arguments = (read_proc(pid, "cmdline") or "").rstrip("\0 ")
    return Process(
        id=stat.id,
        parent=stat.parent,
        comm=stat.comm,
        uid=int(fields["Uid"][0]),
        gid=int(fields["Gid"][0]),
        groups=tuple(map(int, fields["Groups"])),
        argv=tuple((arguments or stat.comm).split("\0")),
        environ={name: value for name, _, value in variables if name},
        image=stat.image,
    )


def ancestors(process: Process) -> Iterator[Process]:
    """Its parent, then that one's parent, and so on."""
    while process.parent and (parent := read_process(process.parent)):
        yield (process := parent)


def children_by_thread(pid: int, threads: Iterable[int] | None = None) -> dict[int, list[int]]:
    """A child is listed under the thread that started it. Threads with none are left out."""
    if not _KERNEL_LISTS_CHILDREN:
        stats = (read_stat(int(name)) for name in list_folder("/proc") if name.isdigit())
        return {pid: [stat.id.pid for stat in stats if stat and stat.parent == pid]}
    threads = map(int, list_folder(f"/proc/{pid}/task")) if threads is None else threads
    lists = ((thread, read_proc(pid, f"task/{thread}/children")) for thread in threads)
    return {thread: [*map(int, text.split())] for thread, text in lists if text}


def children(pid: int) -> list[int]:
    return [child for listed in children_by_thread(pid).values() for child in listed]


def descendants(
    pid: int, without: Collection[int] = (), children: Callable[[int], list[int]] = children
) -> Iterator[Stat]:
    """The living ones, less the branches that start at `without`."""
    waiting = children(pid)
    while waiting:
        if (stat := read_stat(waiting.pop())) and stat.alive and stat.id.pid not in without:
            yield stat
            waiting += children(stat.id.pid)


def open_files(pid: int) -> dict[int, str]:
    """Where each descriptor leads: a path, or a name such as `pipe:[123]`."""
    targets = {int(fd): read_link(pid, f"fd/{fd}") for fd in list_folder(f"/proc/{pid}/fd")}
    return {fd: target for fd, target in sorted(targets.items()) if target}


def is_open_for_writing(pid: int, fd: int) -> bool:
    info = (read_proc(pid, f"fdinfo/{fd}") or "").split()
    return "flags:" in info and int(info[info.index("flags:") + 1], 8) & os.O_ACCMODE != os.O_RDONLY


def list_folder(path: str) -> list[str]:
    try:
        return os.listdir(path)  # noqa: PTH208
    except OSError:
        return []


def may_signal(process: ProcessId) -> bool:
    try:
        os.kill(process.pid, 0)
    except PermissionError:
        return False
    except ProcessLookupError:
        pass
    return True


def send_signal(processes: Iterable[ProcessId], number: signal.Signals) -> None:
    """Signal those very processes in one burst, and never a later holder of the same pid."""
    handles: list[tuple[int, int | None]] = []
    try:
        for process in processes:
            handle = _open_pidfd(process.pid)
            if live_stat(process):  # checked after opening, so the handle cannot be a stranger's
                handles.append((process.pid, handle))
            elif handle is not None:
                os.close(handle)
        for pid, handle in handles:
            with suppress(ProcessLookupError):
                os.kill(pid, number) if handle is None else signal.pidfd_send_signal(handle, number)
    finally:
        for _, handle in handles:
            if handle is not None:
                os.close(handle)


def _open_pidfd(pid: int) -> int | None:
    try:
        return os.pidfd_open(pid)
    except (OSError, AttributeError):  # before Linux 5.3, or a Python built without it
        return None


def writers_of(files: Collection[tuple[int, int]]) -> set[ProcessId]:
    """Who holds these (device, inode) files open for writing. It walks every process."""
    found = set()
    for pid in (int(name) for name in list_folder("/proc") if name.isdecimal()):
        for fd, target in open_files(pid).items():
            with suppress(OSError):
                if target.startswith("/") and is_open_for_writing(pid, fd):
                    about = os.stat(f"/proc/{pid}/fd/{fd}")  # noqa: PTH116
                    if (about.st_dev, about.st_ino) in files and (stat := read_stat(pid)):
                        found.add(stat.id)
    return found
