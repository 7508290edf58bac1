"""Runs a short command as a user, from a thread, within limits of time and output."""

import os
import selectors
import shutil
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from collectors.common.units import MIB
from collectors.host.children import CommandResult, OutputTooLargeError
from collectors.host.owners import Owner

_READ_BYTES = 64 * 1024
_KILL_WAIT_S = 1.0


def run_as(
    user: Owner, argv: Sequence[str], env: Mapping[str, str], *, timeout_s: float, max_bytes: int
) -> CommandResult:
    """Run a command to its end with only the user's rights. Its errors are part of its output.

    Bytes that are not UTF-8 are kept as surrogates. Raises TimeoutError after `timeout_s`,
    `OutputTooLargeError` after `max_bytes`, and OSError if the command cannot start.
    """
    child = subprocess.Popen(
        [*_dropping_rights(user), *argv],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=env,
        cwd="/",
        start_new_session=True,
    )
    assert child.stdout is not None
    deadline = time.monotonic() + timeout_s
    try:
        output = _read_all(child.stdout.fileno(), deadline, max_bytes)
        status = child.wait(max(0, deadline - time.monotonic()))
    except subprocess.TimeoutExpired:
        raise TimeoutError(f"{Path(argv[0]).name} did not answer") from None
    finally:
        child.stdout.close()
        if child.returncode is None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(child.pid, signal.SIGKILL)
            with suppress(subprocess.TimeoutExpired):
                child.wait(_KILL_WAIT_S)
    return CommandResult(status, output.decode(errors="surrogateescape"), "")


def find_program(name: str) -> str:
    """Return the path of a program on this process's PATH. Raises FileNotFoundError."""
    if path := shutil.which(name) or shutil.which(name, path=os.defpath):
        return path
    raise FileNotFoundError(f"`{name}` is not on gpuward's PATH")


def _dropping_rights(user: Owner) -> list[str]:
    """Return the words to put before a command so that it runs as the user.

    `Popen(user=...)` would copy this whole process for each command, at several times the cost.
    """
    if user.uid == os.geteuid():
        return []
    groups = f"--groups={','.join(map(str, user.groups))}" if user.groups else "--clear-groups"
    setpriv = [find_program("setpriv"), f"--reuid={user.uid}", f"--regid={user.gid}", groups]
    # A tmux client runs whatever its server tells it to. Unable to fork, it cannot leave a process
    # behind in the collector's cgroup, outside the limits of the user's job.
    return [*setpriv, "--", find_program("prlimit"), "--nproc=0", "--"]


def _read_all(pipe: int, deadline: float, max_bytes: int) -> bytearray:
    """Read to the pipe's end. A stopped server that was handed the pipe never closes it."""
    output = bytearray()
    with selectors.PollSelector() as selector:
        selector.register(pipe, selectors.EVENT_READ)
        while time.monotonic() < deadline and selector.select(deadline - time.monotonic()):
            if not (more := os.read(pipe, _READ_BYTES)):
                return output
            output += more
            if len(output) > max_bytes:
                raise OutputTooLargeError(f"printed more than {max_bytes / MIB:g} MiB")
    raise subprocess.TimeoutExpired("", 0)
