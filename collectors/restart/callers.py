"""Finds what waits for a run, and would go on to other commands or start it again by itself."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from collectors.host.files import printable, read_whole
from collectors.host.masking import mask
from collectors.host.processes import Process, ancestors, read_link
from collectors.requests import RefusedError
from collectors.restart.records import Caller
from collectors.restart.shell_scripts import goes_on_after
from collectors.runs import commands
from collectors.runs.scripts import SELF_STOPPING

# Each of these runs one command, and ends with it.
_PASS_THROUGH = SELF_STOPPING | {"flock", "setsid"}
# Each of these starts its next command, or the same one again, when a command ends.
_DRIVERS = re.compile(
    r"xargs|parallel|make|snakemake|watch|supervisord|runsv|s6-supervise|pueued|tsp"
    r"|wandb|raylet|clearml.agent|celery|dask.*"
)
_OPTIONS_WITH_VALUES = re.compile(r"[-+][a-zA-Z]*[oO]")  # as in `bash -euo pipefail`
_COMMAND_OPTION = re.compile(r"-[a-zA-Z]*c[a-zA-Z]*")
_MAX_SCRIPT_BYTES = 256 * 1024
_MAX_NAME_CHARACTERS = 80


@dataclass
class Callers:
    """What is above a run."""

    going_on: list[Caller] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # sentences on what a restart would leave out


def find_callers(root: Process) -> Callers:
    """Read the scripts above the run, with its owner's rights. Refuses a service's own process."""
    if root.environ.get("SYSTEMD_EXEC_PID") == str(root.pid):
        raise RefusedError("it is a systemd service, so restart it with `systemctl restart`")
    found = Callers()
    child = root
    for parent in ancestors(root):
        program = commands.program(parent.argv)
        if parent.pid == 1 and os.getsid(child.pid) != os.getsid(1):
            break  # it has only adopted the run, although in a container it may be a script
        if _DRIVERS.fullmatch(program):
            found.going_on.append(Caller(process=parent.id, name=f"`{_shown(program)}`"))
        elif commands.is_shell(parent):
            if not commands.runs_a_script(parent) and not _script_on_stdin(parent):
                found.notes.append(
                    "If more commands were typed on the same line, its shell runs them as soon as "
                    "it stops."
                )
                break
            # A subshell is a copy of its parent, whose script has been judged already.
            if parent.argv != child.argv:
                found.going_on += _if_it_goes_on(parent, child)
        elif program == "timeout":
            found.notes.append("It would run without `timeout`.")
        elif not commands.is_wrapper(parent) and program not in _PASS_THROUGH:
            if commands.script_of(parent.argv) and parent.pid != os.getpid():
                found.notes.append(f"`{_shown(program)}` started it, and would see it end.")
            break
        child = parent
    return found


def _if_it_goes_on(shell: Process, child: Process) -> Iterator[Caller]:
    name, text = _script(shell)
    if text is None or goes_on_after(text, child.argv):
        yield Caller(process=shell.id, name=name)


def _script(shell: Process) -> tuple[str, str | None]:
    """Return a name for the shell's script, and its text if that can be read."""
    arguments = iter(shell.argv[1:])
    is_command = False
    for argument in arguments:
        if _OPTIONS_WITH_VALUES.fullmatch(argument):
            next(arguments, None)
        elif argument.startswith(("-", "+")):
            is_command |= bool(_COMMAND_OPTION.fullmatch(argument))
        elif is_command:
            return f"its `{_shown(shell.comm)} -c` command", argument
        else:
            return f"its script `{_shown(argument)}`", _read_script(shell, Path(argument).name)
    return "its script", _read_descriptor(shell, 0)


def _read_script(shell: Process, name: str) -> str | None:
    """Read the script that the shell has open, since the shell may have changed its folder."""
    for fd in (255, *range(10, 20), *range(3, 10)):  # bash's, dash's and zsh's, and then others
        target = (read_link(shell.pid, f"fd/{fd}") or "").removesuffix(" (deleted)")
        if target and (fd == 255 or Path(target).name == name):
            return _read_descriptor(shell, fd)
    return None


def _read_descriptor(shell: Process, fd: int) -> str | None:
    text = read_whole(f"/proc/{shell.pid}/fd/{fd}", _MAX_SCRIPT_BYTES)
    return None if text is None else os.fsdecode(text)


def _script_on_stdin(shell: Process) -> bool:
    return _read_descriptor(shell, 0) is not None


def _shown(name: str) -> str:
    return mask(printable(Path(name).name))[:_MAX_NAME_CHARACTERS]
