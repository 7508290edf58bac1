"""Starts child processes and captures their output."""

import asyncio
import os
import signal
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from collectors.common.units import MIB

Capture = TypeVar("Capture", bound=asyncio.SubprocessProtocol)

_STDIN, _STDOUT, _STDERR = 0, 1, 2
_KILL_WAIT_S = 1.0


@dataclass(frozen=True)
class CommandResult:
    """A finished command's exit status, standard output and standard error."""

    status: int
    output: str
    errors: str


class OutputTooLargeError(OSError):
    """A command printed more than its caller allows. None of its output is returned."""


class _BoundedCapture(asyncio.SubprocessProtocol):
    """Collects a child's output, up to `max_bytes` of each stream."""

    def __init__(self, max_bytes: int, *, wait_for_pipes: bool) -> None:
        self.streams = {_STDOUT: bytearray(), _STDERR: bytearray()}
        self.overflowed = False
        self.pipes_closed = asyncio.Event()
        self.finished = asyncio.Event()  # exited, and with `wait_for_pipes` both pipes are closed
        self.finished_or_overflowed = asyncio.Event()
        self._max_bytes = max_bytes
        self._wait_for_pipes = wait_for_pipes
        self._open_pipes = {_STDOUT, _STDERR}
        self._exited = False

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        if len(self.streams[fd]) + len(data) <= self._max_bytes:
            self.streams[fd] += data
        else:
            self.overflowed = True
            self.finished_or_overflowed.set()

    def pipe_connection_lost(self, fd: int, exc: Exception | None) -> None:
        self._open_pipes.discard(fd)
        if not self._open_pipes:
            self.pipes_closed.set()
        self._check_finished()

    def process_exited(self) -> None:
        self._exited = True
        self._check_finished()

    def _check_finished(self) -> None:
        if self._exited and not (self._wait_for_pipes and self._open_pipes):
            self.finished.set()
            self.finished_or_overflowed.set()


async def capture_output(
    argv: Sequence[str],
    env: Mapping[str, str],
    *,
    timeout_s: float,
    max_bytes: int,
    stdin: bytes | None = None,
    drain_s: float | None = None,
    has_paths: bool = False,
) -> CommandResult:
    """Run a command to its end, and return its status and its output as text.

    Raises TimeoutError after `timeout_s`, `OutputTooLargeError` if either stream exceeds
    `max_bytes`, and OSError if the command cannot start. A command that is abandoned, by an error
    or by cancellation, is killed with its whole process group.

    By default the command has ended once it has exited and its pipes have closed. Pass `drain_s`
    if it may leave behind a process that holds the pipes: reading then stops that long after the
    exit, and the other process is left running.

    Bytes that are not UTF-8 are replaced. With `has_paths`, standard output keeps them as
    `os.fsdecode` does, so that a path in it can be opened.
    """
    transport, capture = await start_group(
        lambda: _BoundedCapture(max_bytes, wait_for_pipes=drain_s is None),
        argv,
        env,
        asyncio.subprocess.DEVNULL if stdin is None else asyncio.subprocess.PIPE,
    )
    with closing(transport):
        try:
            if stdin is not None:
                pipe = transport.get_pipe_transport(_STDIN)
                assert isinstance(pipe, asyncio.WriteTransport)
                pipe.write(stdin)
                pipe.write_eof()
            await asyncio.wait_for(capture.finished_or_overflowed.wait(), timeout_s)
        finally:
            if not capture.finished.is_set():
                await _kill_group(transport.get_pid(), capture.finished)
        if drain_s is not None:
            with suppress(TimeoutError):
                await asyncio.wait_for(capture.pipes_closed.wait(), drain_s)
    if capture.overflowed:
        raise OutputTooLargeError(f"printed more than {max_bytes / MIB:g} MiB")
    return CommandResult(
        status=transport.get_returncode() or 0,
        output=capture.streams[_STDOUT].decode(
            errors="surrogateescape" if has_paths else "replace"
        ),
        errors=capture.streams[_STDERR].decode(errors="replace"),
    )


async def _kill_group(pid: int, finished: asyncio.Event) -> None:
    # Sites wrap scheduler commands in scripts, and ssh starts a second ssh for a jump host.
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)
    with suppress(TimeoutError):  # a process stuck on a file server outlives SIGKILL
        await asyncio.wait_for(finished.wait(), _KILL_WAIT_S)


async def start_group(
    capture: Callable[[], Capture], argv: Sequence[str], env: Mapping[str, str], stdin: int
) -> tuple[asyncio.SubprocessTransport, Capture]:
    """Start a command in a process group of its own, and return its transport and protocol.

    This uses asyncio's low-level API, because only the transport can close pipes that a stuck child
    still holds.
    """
    start = asyncio.get_running_loop().subprocess_exec
    starting = asyncio.ensure_future(
        start(capture, *argv, env=env, stdin=stdin, start_new_session=True)
    )
    try:
        return await asyncio.shield(starting)
    except asyncio.CancelledError:
        # If the start itself were cancelled, asyncio would kill only the command, and then wait
        # for the command's children to close the pipes.
        with suppress(OSError):
            transport, _ = await starting
            with closing(transport):
                os.killpg(transport.get_pid(), signal.SIGKILL)
        raise


def python_module(name: str) -> list[str]:
    """Return the command line that runs one of gpuward's modules in a new interpreter.

    `-I` keeps a user's own `bot.py` or `collectors.py` from shadowing gpuward's packages. It also
    ignores PYTHONPATH and the user's site-packages, so this process's `sys.path` is passed on.
    """
    search = [entry for entry in sys.path if not _is_working_folder(entry)]
    search.append(str(Path(__file__).parents[2]))
    program = (
        f"import runpy, sys; sys.path[:] = {search!r}; "
        f"runpy.run_module({name!r}, run_name='__main__')"
    )
    return [sys.executable, "-I", "-c", program]


def _is_working_folder(entry: str) -> bool:
    try:
        return Path(entry).samefile(".")
    except OSError:
        return False
