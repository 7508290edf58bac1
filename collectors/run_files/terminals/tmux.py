"""Finds a terminal's tmux pane, and captures it through the user's own tmux server."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import PurePath

from collectors.common.units import MIB
from collectors.host.as_user import find_program, run_as
from collectors.host.owners import Owner
from collectors.host.processes import Process, ProcessId, open_files, read_link, read_proc
from collectors.logs.pictures import Picture
from collectors.run_files.terminals.panes import TIMEOUT_S, Capturer

_MAX_OUTPUT_BYTES = 8 * MIB
# Begins each picture. It is random, so that no pane's text can pass for another pane's.
_MARK = os.urandom(8).hex()
_HEADER = re.compile(rf"^{_MARK} (\d*) (\d*) (\d*) (\d*)\n", re.MULTILINE)


@dataclass(frozen=True)
class _Server:
    """A tmux server, and the user as whom it is asked."""

    id: ProcessId
    user: Owner
    program: str
    socket: str

    def ask(self, *words: str) -> str:
        argv = [self.program, "-u", "-S", self.socket, *words]
        result = run_as(self.user, argv, {}, timeout_s=TIMEOUT_S, max_bytes=_MAX_OUTPUT_BYTES)
        if result.status:
            # The output may hold other panes' text, so none of it is quoted.
            raise OSError("tmux refused: the pane has closed, or its server is another version")
        return result.output


@dataclass(frozen=True)
class TmuxCapturer:
    """The `Capturer` of a tmux pane."""

    server: _Server
    pane: str  # such as `%3`
    leader_pid: int

    def capture(self, requests: Sequence[tuple[Capturer, int]]) -> list[Picture | None]:
        words = []
        header = f"{_MARK} #{{pane_pid}} #{{alternate_on}} #{{pane_width}} #{{history_size}}"
        for capturer, rows in requests:
            assert isinstance(capturer, TmuxCapturer)
            words += [";", "display-message", "-p", "-t", capturer.pane, header]
            words += [";", "capture-pane", "-p", "-J", "-S", f"-{rows}", "-t", capturer.pane]
        parts = _HEADER.split(self.server.ask(*words[1:]))[1:]
        if len(parts) != 5 * len(requests):
            raise OSError("tmux's answer cannot be understood")
        pictures: list[Picture | None] = []
        for number, (capturer, rows) in enumerate(requests):
            pid, covered, width, history_rows, text = parts[5 * number : 5 * number + 5]
            # A new server on the same socket numbers its panes from %0 again.
            if not isinstance(capturer, TmuxCapturer) or pid != str(capturer.leader_pid):
                raise OSError("the pane has closed")
            is_whole = int(history_rows or 0) <= rows
            # The first row may be the end of a wrapped line, such as a secret without its name.
            lines = [*filter(None, map(str.rstrip, text.split("\n")[0 if is_whole else 1 :]))]
            pictures.append(None if covered == "1" else Picture(lines, int(width or 0), is_whole))
        return pictures


def tmux_capturer(server: Process, leader: Process) -> TmuxCapturer:
    """Return the capturer of the pane whose command is `leader`. Raises OSError."""
    user = Owner(server.uid, server.gid, server.groups)
    # `TMUX=SOCKET,SERVER_PID,SESSION`. A program that changes its title may overwrite it.
    named = leader.environ.get("TMUX", "").rsplit(",", 2)[0]
    return _find_pane(server.id, user, leader.id, named if named.startswith("/") else None)


@lru_cache(maxsize=256)
def _find_pane(
    process: ProcessId, user: Owner, leader: ProcessId, path: str | None
) -> TmuxCapturer:
    server = _Server(process, user, _client(process.pid, user), path or _socket_of(process.pid))
    listed = server.ask("list-panes", "-a", "-F", "#{pid} #{pane_pid} #{pane_id}")
    if found := re.search(rf"^{process.pid} {leader.pid} (%\d{{1,9}})$", listed, re.MULTILINE):
        return TmuxCapturer(server, found[1], leader.pid)
    raise OSError("tmux does not list the pane")


def _client(server_pid: int, user: Owner) -> str:
    """Return the tmux to run. A server may refuse a client of another version, such as conda's."""
    own = read_link(server_pid, "exe") or ""
    if user.uid == os.geteuid() and own.endswith("/tmux"):
        return own
    return find_program("tmux")


def _socket_of(server_pid: int) -> str:
    held = set(open_files(server_pid).values())
    for row in (read_proc(server_pid, "net/unix") or "").splitlines():
        *_, inode, path = row.split(maxsplit=7)
        if f"socket:[{inode}]" in held:
            return str(PurePath(f"/proc/{server_pid}/cwd", path))  # `-S` takes a relative path too
    raise OSError("the tmux server's socket cannot be found")
