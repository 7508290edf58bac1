"""Reads a process's exact arguments, its program, and the folder in which it began."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from collectors.host.processes import Process, read_link, read_proc, read_process
from collectors.requests import RefusedError
from collectors.runs import commands

_WIPED = (
    "its command line was overwritten, as setproctitle does, so gpuward does not know what to run"
)
_MAX_PATHS_TRIED = 40


@dataclass(frozen=True)
class Invocation:
    """What was run, and where."""

    program: str
    argv: list[str]
    folder: str
    working_folder: str
    script: str | None


def read_invocation(process: Process) -> Invocation:
    """Read it with the owner's rights. Raises `RefusedError` if it cannot be known."""
    # `Process.argv` has lost any empty arguments at its end.
    argv = (read_proc(process.pid, "cmdline") or "").removesuffix("\0").split("\0")
    variables = (read_proc(process.pid, "environ") or "").split("\0")[:-1]
    is_padded = len(argv) > 1 and not any(word.strip() for word in argv[1:])
    if is_padded or not all(entry.strip() for entry in variables):
        raise RefusedError(_WIPED)
    working = read_link(process.pid, "cwd") or ""
    script = commands.script_of(argv)
    folder = _starting_folder(process, argv, script, working)
    program = _find_program(process, argv[0], folder)
    return Invocation(program, argv, folder, working, script and str(Path(folder, script)))


def _starting_folder(process: Process, argv: list[str], script: str | None, working: str) -> str:
    """Choose between the present folder and PWD, which is the first one if a shell has set it."""
    named = process.environ.get("PWD", "")
    if not named.startswith("/") or not os.path.isdir(named):  # noqa: PTH112
        return working
    if _is_same(named, working):
        return working
    parent = read_process(process.parent)
    was_set = parent is None or commands.is_shell(parent) or parent.environ.get("PWD") != named
    likeliest_first = [named, working] if was_set else [working, named]
    paths = [word.rpartition("=")[2] for word in argv[:_MAX_PATHS_TRIED]]

    def evidence(folder: str) -> tuple[int, int]:
        return _count_existing(folder, [script or ""]), _count_existing(folder, paths)

    return max(likeliest_first, key=evidence)


def _count_existing(folder: str, paths: Sequence[str]) -> int:
    return sum(os.path.exists(Path(folder, path)) for path in paths if path)  # noqa: PTH110


def _find_program(process: Process, name: str, folder: str) -> str:
    """Find the program as the shell did. The kernel's own link would bypass a virtualenv."""
    places = [""] if "/" in name else process.environ.get("PATH", os.defpath).split(":")
    paths = [str(Path(folder, place, name)) for place in places]
    found = [path for path in paths if os.path.isfile(path)]  # noqa: PTH113
    running = f"/proc/{process.pid}/exe"
    if (read_link(process.pid, "exe") or "").endswith(" (deleted)") and found:
        return found[0]  # it has been upgraded since
    if program := next((path for path in found if _is_same(path, running)), None):
        return program
    raise RefusedError(
        "its command line does not name the program that is running, which happens when a "
        "process changes its title, so gpuward does not know what to run"
    )


def _is_same(path: str, other: str) -> bool:
    with suppress(OSError):
        return Path(path).samefile(other)
    return False
