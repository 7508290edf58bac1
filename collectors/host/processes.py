"""Reads and signals local processes, directly through /proc.

psutil is not used: it lacks caught signals, lists children by walking every process, and its start
times move when the clock is stepped.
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
_EXITING = 0x4  # the kernel's PF_EXITING flag
_FORKED_WITHOUT_EXEC = 0x40  # the kernel's PF_FORKNOEXEC flag
_SIGTERM_BIT = 1 << (signal.SIGTERM - 1)
_KERNEL_LISTS_CHILDREN = Path(f"/proc/self/task/{os.getpid()}/children").exists()


class ProcessId(NamedTuple):
    """Identifies one process. Pids are reused, so the start time is part of the identity."""

    pid: int
    start_ticks: int


@dataclass(frozen=True, slots=True)
class Stat:
    """A process's changing state, from /proc/PID/stat. Reading it never waits for the process."""

    id: ProcessId
    parent: int
    comm: str
    state: str
    cpu_s: float  # includes the children that the process has reaped
    catches_sigterm: bool
    ignores_sigterm: bool
    blocks_sigterm: bool = False
    image: tuple[object, ...] = ()  # an opaque value that changes when the process calls exec
    reaped_cpu_s: float = 0  # the part of `cpu_s` that its reaped children used
    in_background: bool = False  # it has a controlling terminal, and another job is in front
    threads: int = 1
    exiting: bool = False  # it is freeing its memory, and shows no command line or environment

    @property
    def alive(self) -> bool:
        return self.state not in "ZX"

    @property
    def suspended(self) -> bool:
        return self.state in "Tt"


@dataclass(frozen=True, slots=True)
class Process:
    """A process's owner, command line and environment. `environ` is empty if unreadable."""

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
    """Return the text of /proc/PID/NAME, or None if it cannot be read."""
    try:
        handle = os.open(f"/proc/{pid}/{name}", os.O_RDONLY)
        try:  # os.read is used because a file object makes twice as many system calls
            data = b""
            while more := os.read(handle, _READ_BYTES):
                data += more
            return os.fsdecode(data)
        finally:
            os.close(handle)
    except OSError:
        return None


def read_short_proc(pid: int, name: str) -> bytes | None:
    """Return a /proc file that the kernel hands over in one read, such as `stat` or `io`."""
    try:
        handle = os.open(f"/proc/{pid}/{name}", os.O_RDONLY)
        try:
            return os.read(handle, _READ_BYTES)
        finally:
            os.close(handle)
    except OSError:
        return None


def read_link(pid: int, name: str) -> str | None:
    """Return the target of the link /proc/PID/NAME, or None if it cannot be read."""
    try:
        return os.readlink(f"/proc/{pid}/{name}")  # noqa: PTH115
    except OSError:
        return None


def read_stat(pid: int) -> Stat | None:
    """Return the process's `Stat`, even for a zombie, or None if it is gone."""
    text = read_short_proc(pid, "stat")
    if not text:
        return None
    # The process name may itself contain spaces and brackets.
    head, _, tail = os.fsdecode(text).rpartition(")")
    fields = tail.split()  # fields[N] is field N + 3 in proc(5)
    comm = head.partition("(")[2]
    # The addresses of the code, stack and environment change at exec. The kernel hides them for
    # another user's process, so the name is used instead.
    layout = (fields[23], fields[25], *fields[48:49]) if fields[25] != "0" else comm
    reaped_ticks = int(fields[13]) + int(fields[14])
    return Stat(
        id=ProcessId(pid, int(fields[19])),
        parent=int(fields[1]),
        comm=comm,
        state=fields[0],
        cpu_s=(int(fields[11]) + int(fields[12]) + reaped_ticks) / TICKS_PER_SECOND,
        catches_sigterm=bool(int(fields[31]) & _SIGTERM_BIT),
        ignores_sigterm=bool(int(fields[30]) & _SIGTERM_BIT),
        blocks_sigterm=bool(int(fields[29]) & _SIGTERM_BIT),
        image=(int(fields[6]) & _FORKED_WITHOUT_EXEC, layout),
        reaped_cpu_s=reaped_ticks / TICKS_PER_SECOND,
        in_background=fields[5] not in ("-1", fields[2]),
        threads=int(fields[17]),
        exiting=bool(int(fields[6]) & _EXITING),
    )


def live_stat(process: ProcessId) -> Stat | None:
    """Return the process's `Stat`, or None if it is gone, a zombie, or its pid was reused."""
    stat = read_stat(process.pid)
    return stat if stat and stat.id == process and stat.alive else None


def is_in_background(process: ProcessId) -> bool | None:
    """Return `Stat.in_background`, or None where `live_stat` does. It is faster than that."""
    # The main thread's file is read, because for the process's the kernel visits every thread.
    text = read_short_proc(process.pid, f"task/{process.pid}/stat")
    if not text:
        return None
    fields = text.rpartition(b")")[2].split(maxsplit=20)
    if fields[0] in b"ZX" or int(fields[19]) != process.start_ticks:
        return None
    return fields[5] not in (b"-1", fields[2])


def read_process(pid: int) -> Process | None:
    """Return the process, or None if it is gone or a zombie."""
    stat, status = read_stat(pid), read_proc(pid, "status")
    if not stat or not status or not stat.alive:
        return None
    lines = (line.partition(":") for line in status.split("\n"))
    fields = {key: rest.split() for key, _, rest in lines}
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
    """Yield the process's parent, then its grandparent, and so on."""
    while process.parent and (parent := read_process(process.parent)):
        yield (process := parent)


def children_by_thread(pid: int, threads: Iterable[int] | None = None) -> dict[int, list[int]]:
    """Return the pids of the process's children, by the thread that started them.

    Threads without children are left out. If the kernel does not list children, every process is
    scanned and all children are listed under `pid`.
    """
    if not _KERNEL_LISTS_CHILDREN:
        stats = (read_stat(int(name)) for name in list_folder("/proc") if name.isdigit())
        return {pid: [stat.id.pid for stat in stats if stat and stat.parent == pid]}
    if threads is None:
        threads = map(int, list_folder(f"/proc/{pid}/task"))
    lists = ((thread, read_proc(pid, f"task/{thread}/children")) for thread in threads)
    return {thread: [*map(int, text.split())] for thread, text in lists if text}


def children(pid: int) -> list[int]:
    return [child for listed in children_by_thread(pid).values() for child in listed]


def descendants(
    pid: int, without: Collection[int] = (), children: Callable[[int], list[int]] = children
) -> Iterator[Stat]:
    """Yield the living descendants of `pid`, skipping the subtrees rooted at `without`."""
    waiting = children(pid)
    while waiting:
        if (stat := read_stat(waiting.pop())) and stat.alive and stat.id.pid not in without:
            yield stat
            waiting += children(stat.id.pid)


def open_files(pid: int) -> dict[int, str]:
    """Return the target of each open descriptor: a path, or a name such as `pipe:[123]`."""
    targets = {int(fd): read_link(pid, f"fd/{fd}") for fd in list_folder(f"/proc/{pid}/fd")}
    return {fd: target for fd, target in sorted(targets.items()) if target}


def is_open_for_writing(pid: int, fd: int) -> bool:
    info = (read_proc(pid, f"fdinfo/{fd}") or "").split()
    if "flags:" not in info:
        return False
    flags = int(info[info.index("flags:") + 1], 8)
    return flags & os.O_ACCMODE != os.O_RDONLY


def list_folder(path: str) -> list[str]:
    """Return the names in a folder, or an empty list if it cannot be read."""
    try:
        return os.listdir(path)  # noqa: PTH208
    except OSError:
        return []


def may_signal(process: ProcessId) -> bool:
    """Return whether this process is permitted to signal `process`. True if it has ended."""
    try:
        os.kill(process.pid, 0)
    except PermissionError:
        return False
    except ProcessLookupError:
        pass
    return True


def send_signal(processes: Iterable[ProcessId], number: signal.Signals) -> None:
    """Signal the processes in one burst, and never a later process that reuses one of the pids."""
    handles: list[tuple[int, int | None]] = []
    try:
        for process in processes:
            handle = _open_pidfd(process.pid)
            # Check after opening, so that the pidfd cannot refer to another process.
            if live_stat(process):
                handles.append((process.pid, handle))
            elif handle is not None:
                os.close(handle)
        for pid, handle in handles:
            with suppress(ProcessLookupError):
                if handle is None:
                    os.kill(pid, number)
                else:
                    signal.pidfd_send_signal(handle, number)
    finally:
        for _, handle in handles:
            if handle is not None:
                os.close(handle)


def _open_pidfd(pid: int) -> int | None:
    try:
        return os.pidfd_open(pid)
    except (OSError, AttributeError):  # before Linux 5.3, or a Python built without pidfd
        return None


def writers_of(files: Collection[tuple[int, int]]) -> set[ProcessId]:
    """Return the processes that have any of these (device, inode) files open for writing.

    This is slow, because it walks every process.
    """
    found = set()
    for pid in (int(name) for name in list_folder("/proc") if name.isdecimal()):
        for fd, target in open_files(pid).items():
            with suppress(OSError):
                if target.startswith("/") and is_open_for_writing(pid, fd):
                    file = os.stat(f"/proc/{pid}/fd/{fd}")  # noqa: PTH116
                    if (file.st_dev, file.st_ino) in files and (stat := read_stat(pid)):
                        found.add(stat.id)
    return found
