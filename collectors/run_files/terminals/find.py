"""Finds the program at the other end of a terminal, and the pane if that is tmux or screen."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from collectors.host.processes import (
    Process,
    ancestors,
    children,
    read_link,
    read_process,
    read_short_proc,
)
from collectors.run_files.terminals.panes import Capturer, Pane
from collectors.run_files.terminals.screen import screen_capturer
from collectors.run_files.terminals.tmux import tmux_capturer


@dataclass(frozen=True)
class Terminal:
    """A pseudo-terminal, and the processes at its two ends."""

    path: Path
    leader: Process  # the first program that was started on it
    holder: Process  # the program that started the leader, and receives what is printed

    @property
    def is_tmux(self) -> bool:
        return self.holder.comm.startswith("tmux")

    @property
    def is_screen(self) -> bool:
        return self.holder.argv[0] == "SCREEN"


def is_terminal(target: str) -> bool:
    """Whether a descriptor's link in /proc names a terminal."""
    return target.startswith(("/dev/pts/", "/dev/tty")) or target == "/dev/console"


def terminal_of(process: Process, fd: int) -> Terminal | None:
    """Return the terminal that a process has open as `fd`, if its other end can be found."""
    try:
        device = Path(f"/proc/{process.pid}/fd/{fd}").stat().st_rdev
    except OSError:
        return None
    # A launcher gives its ranks sessions of their own, which have no terminal. After `setsid`, the
    # run has no ancestor on the terminal either, but it still knows its server.
    lineage = (each.pid for each in chain([process], ancestors(process)))
    for pid in chain(lineage, _panes_named_by(process)):
        session, terminal = _session_of(pid)
        leader = read_process(session) if terminal == device else None
        if leader and (holder := read_process(leader.parent)):
            path = Path(read_link(process.pid, f"fd/{fd}") or "")
            return Terminal(path, leader, holder)
    return None


def pane_of(terminal: Terminal, process: Process, uid: int) -> Pane | None:
    """Return the terminal's pane, if user `uid` may read it. Raises OSError if its server fails."""
    server, leader = terminal.holder, terminal.leader
    # A client does what its server tells it to. It therefore runs as the server's user, and never
    # for a server in a container, which could use it to get out.
    same_mounts = read_link(leader.pid, "ns/mnt") == read_link(os.getpid(), "ns/mnt")
    if not same_mounts or uid not in (0, server.uid):
        return None
    capturer: Capturer
    if terminal.is_tmux:
        capturer = tmux = tmux_capturer(server, leader)
        name = f"tmux pane {tmux.pane}"
    else:
        capturer = screen = screen_capturer(server, leader, process, terminal.path)
        name = f"screen {server.pid} window {screen.window}"
    # No device has a negative number, so this is no file's id.
    return Pane((-server.pid, leader.pid), name, terminal.path, leader, capturer)


def _session_of(pid: int) -> tuple[int, int]:
    """Return the process's session, and the device number of its controlling terminal."""
    fields = (read_short_proc(pid, "stat") or b"").rpartition(b")")[2].split()
    return (int(fields[3]), int(fields[4])) if fields else (0, 0)


def _panes_named_by(process: Process) -> Iterator[int]:
    """Yield the pids of the panes' commands, in the servers that the process's variables name."""
    tmux = process.environ.get("TMUX", "").rsplit(",", 2)[1:2]
    for server in (*tmux, process.environ.get("STY", "").partition(".")[0]):
        with suppress(ValueError):
            yield from children(int(server))
