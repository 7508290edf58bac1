"""Stops and continues processes that run below a wrapper, such as `script`, `su` or `sudo`.

Such a wrapper stops itself when its child stops, and continues the child when it is continued.
"""

import os
import re
import signal
import time
from collections.abc import Callable, Collection, Iterable, Sequence

from collectors.host.processes import (
    ProcessId,
    Stat,
    children,
    live_stat,
    may_signal,
    read_proc,
    read_process,
    read_stat,
    send_signal,
)
from collectors.runs.scripts import SELF_STOPPING, relays_a_terminal, wrappers_of

_REACTION_S = 0.5  # the longest wait for a process to act on a signal
_RETURN_OPTION = re.compile(r"--return|-[a-z]*e[a-z]*")
_SIGCHLD_BIT = 1 << (signal.SIGCHLD - 1)


def above(process: ProcessId, paused: Collection[ProcessId]) -> list[ProcessId]:
    """Return the processes that may stop themselves when `process` stops, innermost first.

    The list ends below the first of the `paused` processes, which has a list of its own.
    """
    found = []
    child = read_process(process.pid)
    for wrapper in wrappers_of(child) if child and child.id == process else ():
        if wrapper.id in paused or wrapper.pid == os.getpid():
            break
        if may_signal(wrapper.id):
            found.append(wrapper.id)
    return found


def oldest_first(processes: Iterable[ProcessId]) -> list[ProcessId]:
    """Sort processes so that each comes before its children."""
    return sorted({*processes}, key=lambda each: (each.start_ticks, each.pid))


def stop_below(wrappers: Sequence[ProcessId], processes: Sequence[ProcessId]) -> None:
    """Stop the processes, and keep running those of their wrappers that relay a terminal.

    A stopped `script` no longer reads the trainer's terminal, so the trainer would block when it
    prints. `script` learns that its child has stopped from the details of a SIGCHLD, and the kernel
    drops a SIGCHLD while another is pending. It is therefore held, with an empty SIGCHLD pending,
    for the moment in which its child stops. The other known wrappers stay stopped.
    """
    stats = filter(None, map(live_stat, oldest_first(wrappers)))
    held = [stat.id for stat in stats if stat.comm in SELF_STOPPING]
    relays = [each for each in held if relays_a_terminal(each.pid)]
    try:
        for wrapper in held:
            send_signal([wrapper], signal.SIGSTOP)
            _wait([wrapper], lambda stat: stat.suspended)
            if wrapper in relays:
                send_signal([wrapper], signal.SIGCHLD)
        # Parents are stopped first. A shell with job control would otherwise see its child stop,
        # and run its next command.
        send_signal(oldest_first(processes), signal.SIGSTOP)
        if relays:
            _wait(processes, lambda stat: stat.suspended)
    finally:
        send_signal(relays[::-1], signal.SIGCONT)
    # Until a relay has read the empty SIGCHLD, it would also miss its child's exit.
    _wait(relays, lambda stat: not _has_pending_sigchld(stat.id.pid))


def wake(wrappers: Sequence[ProcessId]) -> None:
    """Continue the stopped ones among one process's wrappers, which are listed innermost first."""
    may_be_stopping = True
    for wrapper in wrappers:
        if may_be_stopping:  # it may have learnt that its child stopped, and not yet have acted
            _wait([wrapper], lambda stat: stat.state != "R")
        stat = live_stat(wrapper)
        may_be_stopping = stat is not None and stat.suspended
        if may_be_stopping:
            send_signal([wrapper], signal.SIGCONT)
    for wrapper in wrappers:
        if _has_missed_an_exit(wrapper):
            # `script` exits with status 0 on SIGTERM, which must not hide a failure that it was
            # asked to pass on. SIGKILL is not used otherwise, as it loses unflushed output.
            failed = _returns_a_failure(wrapper.pid)
            send_signal([wrapper], signal.SIGKILL if failed else signal.SIGTERM)


def _returns_a_failure(pid: int) -> bool:
    """Whether the process is `script --return`, and its unreaped child has failed."""
    wrapper = read_process(pid)
    if not wrapper or not any(map(_RETURN_OPTION.fullmatch, wrapper.argv)):
        return False
    # The last field of /proc/PID/stat is the exit status.
    return any((read_proc(child, "stat") or "0").split()[-1] != "0" for child in children(pid))


def _has_missed_an_exit(wrapper: ProcessId) -> bool:
    """Whether a wrapper that relays a terminal would wait for ever for a child that has exited.

    If a child exits as soon as it is continued, the kernel drops the SIGCHLD for its exit, because
    the one for its continuing is still pending. `script` then never reaps it.
    """

    def is_idle(stat: Stat) -> bool:
        return stat.state == "S" and not _has_pending_sigchld(stat.id.pid)

    stat = live_stat(wrapper)
    if not stat or stat.comm not in SELF_STOPPING or not relays_a_terminal(wrapper.pid):
        return False
    below = [child.id for child in map(read_stat, children(wrapper.pid)) if child]
    _wait(below, lambda child: child.state != "R")
    _wait([wrapper], is_idle)
    if not below or any(map(live_stat, below)):
        return False
    # A wrapper that has been told of the exit reaps its child before it is idle again.
    _wait([wrapper], lambda _: not children(wrapper.pid))
    stat = live_stat(wrapper)
    return stat is not None and is_idle(stat) and bool(children(wrapper.pid))


def _wait(processes: Sequence[ProcessId], is_done: Callable[[Stat], bool]) -> None:
    """Wait briefly until each of the processes is done or has ended."""
    deadline = time.monotonic() + _REACTION_S
    for process in processes:
        while (stat := live_stat(process)) and not is_done(stat) and time.monotonic() < deadline:
            time.sleep(0.001)


def _has_pending_sigchld(pid: int) -> bool:
    pending = (read_proc(pid, "status") or "").partition("\nShdPnd:")[2].split(maxsplit=1)
    return bool(pending and int(pending[0], 16) & _SIGCHLD_BIT)
