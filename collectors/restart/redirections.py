"""Decides which files a restarted run gets in place of the original's standard streams."""

import os
import stat
from collections.abc import Sequence
from pathlib import Path

from collectors.host.processes import Process, ancestors, read_link
from collectors.requests import RefusedError
from collectors.restart.records import Redirections
from collectors.run_files.terminals.find import is_terminal
from collectors.runs import commands


def read_redirections(process: Process, folders: Sequence[str]) -> Redirections:
    """Read them with the owner's rights. A new log goes in the first writable one of `folders`.

    Raises `RefusedError` for a pipe or the like, whose other end cannot be started again.
    """
    stdout, stderr = _output(process, 1), _output(process, 2)
    target = read_link(process.pid, "fd/1") or ""
    is_plain = stdout or is_terminal(target) or _is_regular(process, 1)
    if not is_plain and not _is_the_sessions(process, 1, target):
        raise RefusedError(
            "its output goes into a pipeline, as with `| tee`, which gpuward cannot set up again. "
            "Start it with `> train.log 2>&1` instead"
        )
    stdin = _input(process)
    if stdout and stderr:
        return Redirections(stdin=stdin, stdout=stdout, stderr=stderr)
    writable = (each for each in folders if os.access(each, os.W_OK, effective_ids=True))
    new_log = str(Path(next(writable, folders[0]), f"gpuward-{process.pid}.log"))
    return Redirections(
        stdin=stdin, stdout=stdout or new_log, stderr=stderr or new_log, new_log=new_log
    )


def _output(process: Process, fd: int) -> str | None:
    """Return the file that the process writes to as `fd`, or None if it needs a new one."""
    target = read_link(process.pid, f"fd/{fd}") or os.devnull
    return target if target == os.devnull or _is_named_file(process, fd, target) else None


def _input(process: Process) -> str:
    target = read_link(process.pid, "fd/0") or os.devnull
    if _is_named_file(process, 0, target):
        return target
    is_unused = target == os.devnull or is_terminal(target) or _is_the_sessions(process, 0, target)
    if not is_unused or commands.reads_code_from_stdin(process.argv):
        raise RefusedError(
            "its standard input came from a pipeline or a here-document, which gpuward cannot "
            "give to it again. Start it with `< FILE` or `< /dev/null` instead"
        )
    return os.devnull


def _is_named_file(process: Process, fd: int, target: str) -> bool:
    return _is_regular(process, fd) and not target.endswith(" (deleted)")


def _is_regular(process: Process, fd: int) -> bool:
    try:
        return stat.S_ISREG(Path(f"/proc/{process.pid}/fd/{fd}").stat().st_mode)
    except OSError:
        return False


def _is_the_sessions(process: Process, fd: int, target: str) -> bool:
    """Whether a pipe or socket was merely inherited, as from `ssh HOST COMMAND` or a service."""
    if not target.startswith(("pipe:", "socket:")):
        return False
    for parent in ancestors(process):
        if parent.comm.startswith("sshd"):
            return True
        if read_link(parent.pid, f"fd/{fd}") != target:
            return False
        if not commands.is_wrapper(parent) or _is_a_prompt(parent):
            return True
    return False


def _is_a_prompt(process: Process) -> bool:
    return commands.is_shell(process) and not commands.runs_a_script(process)
