"""Finds out from /proc whether a process's main thread waits at a prompt on a terminal.

Only the main thread counts: a run that hangs may well have another thread that listens for keys.
"""

import os
import platform
import re
import termios
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from collectors.host.processes import (
    list_folder,
    open_files,
    read_link,
    read_proc,
    read_short_proc,
    read_stat,
)

# pdb reads its commands with `input()`, so /proc cannot tell the two apart.
_PDB_OR_INPUT = "pdb or input()"
_TERMINALS = ("/dev/pts/", "/dev/tty", "/dev/console")
# System calls by number. "select" includes pselect6, and "epoll" includes epoll_pwait.
_GENERIC_CALLS = {"63": "read", "72": "select", "98": "futex", "22": "epoll"}
_CALLS_BY_MACHINE = {
    "x86_64": {
        "0": "read",
        "23": "select",
        "270": "select",
        "202": "futex",
        "232": "epoll",
        "281": "epoll",
    },
    "aarch64": _GENERIC_CALLS,
    "riscv64": _GENERIC_CALLS,
}
# The kernel functions that /proc/PID/wchan names, which differ between versions and builds.
_READ_WAITS = ("wait_woken", "n_tty_read")
_SELECT_WAITS = ("do_select", "poll_schedule_timeout", "core_sys_select")
_FUTEX_OR_EPOLL_WAITS = ("futex", "ep_poll", "epoll")


def prompt_of(pid: int, *, in_background: bool) -> str | None:
    """Return the name of the prompt at which the process waits, or None.

    `in_background` says that the run is a background job of its shell.
    """
    calls = _CALLS_BY_MACHINE.get(platform.machine())
    if calls is None or not (text := read_short_proc(pid, "syscall")):
        # A background job's terminal shows the state of the shell, and not of the run.
        return None if in_background else _prompt_without_tracing(pid)
    number, *arguments = text.decode().split()
    call = calls.get(number)
    if call == "read":
        return _name_of_reader(pid, int(arguments[0], 16))
    if call == "select":
        # readline waits to read descriptor 0 alone. With a timeout, the call is a loop's pause.
        count, to_read, _, _, timeout = (int(each, 16) for each in arguments[:5])
        return _name_of_reader(pid, 0) if count == 1 and to_read and not timeout else None
    return "ipdb" if call in ("futex", "epoll") and _is_at_ipython_prompt(pid) else None


def _is_terminal(target: str | None) -> bool:
    return target is not None and target.startswith(_TERMINALS)


def _name_of_reader(pid: int, fd: int) -> str | None:
    """Name the prompt of a process that waits to read `fd`. None if that is not a terminal."""
    if not _is_terminal(target := read_link(pid, f"fd/{fd}")):
        return None
    if fd != 0 and target == "/dev/tty":
        return "getpass()"
    return "ipdb" if _runs_ipython(open_files(pid)) else _PDB_OR_INPUT


def _runs_ipython(files: dict[int, str]) -> bool:
    return any(target.endswith("/history.sqlite") for target in files.values())


def _is_at_ipython_prompt(pid: int) -> bool:
    """Whether IPython's event loop watches the terminal, which it does only at a prompt."""
    if not _is_terminal(read_link(pid, "fd/0")) or not _runs_ipython(files := open_files(pid)):
        return False
    loops = (fd for fd, target in files.items() if target == "anon_inode:[eventpoll]")
    return any(re.search(r"tfd:\s+0 ", read_proc(pid, f"fdinfo/{fd}") or "") for fd in loops)


def _prompt_without_tracing(pid: int) -> str | None:
    """Do the work of `prompt_of` where /proc/PID/syscall is denied, as Yama does by default.

    `wchan` is the same for a socket as for a terminal, so the terminal must confirm the wait.
    """
    wait = read_proc(pid, "wchan") or ""
    if any(name in wait for name in _FUTEX_OR_EPOLL_WAITS):
        return "ipdb" if _is_at_ipython_prompt(pid) else None
    if not wait.startswith(_READ_WAITS + _SELECT_WAITS):
        return None
    # Opening a serial line can change its signals, so only pseudo-terminals are opened.
    if not (read_link(pid, "fd/0") or "").startswith("/dev/pts/"):
        return None
    with suppress(OSError, termios.error), _stdin_of(pid) as terminal:
        if wait.startswith(_SELECT_WAITS):
            return _name_of_reader(pid, 0) if _is_set_up_by_readline(terminal) else None
        if _has_blocked_reader(terminal) and not _another_thread_may_read(pid):
            is_getpass = "/dev/tty" in open_files(pid).values()
            return "getpass()" if is_getpass else _name_of_reader(pid, 0)
    return None


@contextmanager
def _stdin_of(pid: int) -> Iterator[int]:
    handle = os.open(f"/proc/{pid}/fd/0", os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
    try:
        yield handle
    finally:
        os.close(handle)


def _is_set_up_by_readline(terminal: int) -> bool:
    """Whether the terminal is in the mode that readline sets while it shows a prompt."""
    input_modes, _, _, local_modes, *_ = termios.tcgetattr(terminal)
    kept = local_modes & (termios.ICANON | termios.ECHO | termios.ISIG)
    return bool(kept == termios.ISIG and not input_modes & termios.ICRNL)


def _has_blocked_reader(terminal: int) -> bool:
    """Whether any process is blocked in reading the terminal.

    Such a reader holds a lock, which makes a non-blocking read fail. A read of no bytes takes
    none of what a person has typed.
    """
    own = read_stat(os.getpid())
    if own is None or own.in_background:
        with suppress(OSError):
            os.tcgetpgrp(terminal)  # fails unless it is this process's controlling terminal
            return False  # the kernel would stop this process for reading it
    try:
        os.read(terminal, 0)
    except BlockingIOError:
        return True
    return False


def _another_thread_may_read(pid: int) -> bool:
    others = (each for each in list_folder(f"/proc/{pid}/task") if each != str(pid))
    waits = (read_proc(pid, f"task/{each}/wchan") or "" for each in others)
    return any(wait.startswith(_READ_WAITS) for wait in waits)
