"""Finds where a process's output ends up: in files, panes or a container's log."""

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path

from collectors.host.failures import cause_of
from collectors.host.files import as_seen_by
from collectors.host.processes import (
    Process,
    ancestors,
    children,
    is_open_for_writing,
    open_files,
    read_link,
    read_process,
)
from collectors.run_files.containers.find import (
    ContainerLog,
    NoContainerLogError,
    container_log,
    is_logged_in_pod,
    pod_log,
)
from collectors.run_files.containers.records import ContainerRelay
from collectors.run_files.locations import DeadEnd, LogFile, log_at
from collectors.run_files.terminals.find import Terminal, is_terminal, pane_of, terminal_of
from collectors.run_files.terminals.panes import PaneRelay
from collectors.run_files.writers import RunWriter
from collectors.runs import commands
from collectors.runs.local import LocalRun

_MAX_PIPE_STAGES = 4
_NEAREST_ANCESTORS = 6
# These programs give their command a terminal of its own, and copy what it prints to their stdout.
_TERMINAL_RELAYS = frozenset({"script", "sudo", "su", "runuser"})


def held_open(pid: int, fd: int, target: str) -> Iterator[LogFile]:
    """Yield the file that a process has open as `fd`, if it is a regular file.

    `target` is the descriptor's link in /proc, which gives the file its name.
    """
    return log_at(Path(f"/proc/{pid}/fd/{fd}"), as_seen_by(pid, target) or Path(target))


def destinations(process: Process, fd: int, stage: int = 0) -> Iterator[LogFile]:
    """Yield the files that receive what the process writes to `fd`. `stage` counts pipes passed."""
    return OutputSearch().destinations(process, fd, stage)


class OutputSearch:
    """One search for where a run's output goes. Without a `writer` it finds only files."""

    def __init__(self, writer: RunWriter | None = None) -> None:
        self.dead_end: DeadEnd | None = None  # the first place found that cannot be read
        self._writer = writer
        self._on_terminal: dict[str, list[LogFile]] = {}  # stdout and stderr usually share one

    def destinations(self, process: Process, fd: int, stage: int = 0) -> Iterator[LogFile]:
        """Yield the logs that receive what the process writes to `fd`."""
        target = read_link(process.pid, f"fd/{fd}") or ""
        if stage > _MAX_PIPE_STAGES:
            return
        if is_terminal(target):
            if target not in self._on_terminal:
                self._on_terminal[target] = list(self._past_terminal(process, fd, stage))
            yield from self._on_terminal[target]
        elif target.startswith("/"):
            yield from held_open(process.pid, fd, target)
        elif target.startswith("pipe:"):
            readers = list(_readers(process, target))
            for reader in readers:
                yield from self._past_reader(reader, stage + 1)
            if not readers:
                yield from self._in_container(process, fd)

    def _past_reader(self, reader: Process, stage: int) -> Iterator[LogFile]:
        has_file = False
        for fd in _output_fds(reader):
            for log in self.destinations(reader, fd, stage):
                # What tee shows in a pane is in its file too, which is cheaper and loses nothing.
                if not (has_file and log.open_relay):
                    yield log
                has_file |= reader.comm == "tee" and not log.open_relay

    def _past_terminal(self, process: Process, fd: int, stage: int) -> Iterator[LogFile]:
        if self._writer is None:
            return
        terminal = terminal_of(process, fd)
        if terminal and (terminal.is_tmux or terminal.is_screen):
            yield from self._pane(terminal, process, self._writer)
        elif terminal and terminal.holder.comm in _TERMINAL_RELAYS:
            holder = terminal.holder
            panes = list(self.destinations(holder, 1, stage + 1))
            yield from panes
            if holder.comm == "script" and not panes:  # it buffers its file, unless given `-f`
                for own_fd, target in open_files(holder.pid).items():
                    if own_fd > 2 and is_open_for_writing(holder.pid, own_fd):
                        yield from held_open(holder.pid, own_fd, target)
        else:
            yield from self._in_container(process, fd, otherwise=DeadEnd("terminal"))

    def _in_container(
        self, process: Process, fd: int, otherwise: DeadEnd | None = None
    ) -> Iterator[LogFile]:
        if self._writer is None:
            return
        try:
            log = _log_of(process, fd, self._writer.run)
        except NoContainerLogError as error:
            log, otherwise = None, DeadEnd("container", str(error))
        if log is None:
            self.dead_end = self.dead_end or otherwise
            return
        with suppress(OSError), log.open() as file:
            info, relay = os.fstat(file.fileno()), partial(ContainerRelay, log, self._writer)
            file_id = (info.st_dev, info.st_ino)
            yield LogFile(file_id, log.path, log.path, info.st_mtime, open_relay=relay)

    def _pane(self, terminal: Terminal, process: Process, writer: RunWriter) -> Iterator[LogFile]:
        try:
            pane = pane_of(terminal, process, writer.run.owner.uid)
        except OSError as error:
            self.dead_end = self.dead_end or DeadEnd("pane", cause_of(error))
            return
        if pane is None:
            self.dead_end = self.dead_end or DeadEnd("terminal")
            return
        relay = partial(PaneRelay, pane, writer)
        yield LogFile(pane.id, pane.tty, Path(pane.name), time.time(), open_relay=relay)


def _log_of(process: Process, fd: int, run: LocalRun) -> ContainerLog | None:
    if not (run.pod and run.container):
        return container_log(process, fd)
    if not is_logged_in_pod(process, fd, run.container):
        raise NoContainerLogError("its container does not log what `exec` starts")
    return pod_log(run.container)


def _output_fds(reader: Process) -> list[int]:
    """Return the descriptors to which a pipe's reader may copy its input."""
    fds = []
    if reader.comm == "tee":  # tee opens its files after the three standard streams
        fds += [fd for fd in open_files(reader.pid) if fd > 2]
    fds.append(1)
    if commands.is_launcher(reader):  # a launcher relays its ranks' stderr too
        fds.append(2)
    return fds


def _readers(writer: Process, pipe: str) -> Iterator[Process]:
    """Yield the processes that read from the pipe.

    Only the writer's relatives are searched: a launcher above it, and the children and
    grandchildren of the writer and of its nearest ancestors.
    """
    lineage = [writer, *islice(ancestors(writer), _NEAREST_ANCESTORS)]
    for relative in lineage:
        if commands.is_launcher(relative) and any(
            target == pipe and not is_open_for_writing(relative.pid, fd)
            for fd, target in open_files(relative.pid).items()
        ):
            yield relative
            return
        for pid in _near_descendants(relative.pid):
            if read_link(pid, "fd/0") == pipe and (reader := read_process(pid)):
                # With `>(tee log)`, a subshell above tee may hold the pipe too. The search
                # therefore continues after a wrapper.
                yield reader
                if not commands.is_wrapper(reader):
                    return


def _near_descendants(pid: int) -> Iterator[int]:
    """Yield the pids of the children and grandchildren."""
    for child in children(pid):
        yield child
        yield from children(child)
