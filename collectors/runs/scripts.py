"""The scripts that started a run, which go on to their next command when it exits."""

import re
from collections.abc import Iterable, Iterator
from itertools import takewhile

from collectors.host.processes import (
    Process,
    ancestors,
    children,
    descendants,
    is_open_for_writing,
    open_files,
    read_link,
    read_proc,
    read_process,
    read_stat,
)
from collectors.runs import commands
from collectors.schedulers.membership import job_in_title

_JOB_KEEPERS = ("slurmstepd", "sge_shepherd")


def calling_script(root: Process) -> Process | None:
    """The script or `sh -c` that waits for it. A prompt is none."""
    wrappers = takewhile(commands.is_wrapper, ancestors(root))
    return next((each for each in wrappers if commands.runs_a_script(each)), None)


def job_scripts(root: Process) -> list[Process]:
    """Its batch job's shells on this node that wait for it, or for its srun."""
    waited_for = filter(None, (root, srun_of(root)))
    return [shell for process in waited_for for shell in _shells_in_job(process)]


def _shells_in_job(process: Process) -> Iterable[Process]:
    above = list(ancestors(process))
    inside = list(takewhile(lambda each: each.comm not in _JOB_KEEPERS, above))
    shells = [each for each in inside if commands.is_shell(each) and each.uid == process.uid]
    is_batch = len(inside) < len(above) and not any(map(_is_a_prompt, shells))
    return [shell for shell in shells if not _reads_from_below(shell)] if is_batch else ()


def _is_a_prompt(shell: Process) -> bool:
    on_terminal = (read_link(shell.pid, "fd/0") or "").startswith(("/dev/pts/", "/dev/tty"))
    return on_terminal and not commands.runs_a_script(shell)


def _reads_from_below(shell: Process) -> bool:
    """As in `$(train)`. Paused, it would let the pipe fill, and so block the save."""
    below = (stat.id.pid for stat in descendants(shell.pid))
    written = {read_link(pid, f"fd/{fd}") for pid in below for fd in (1, 2)}
    return any(
        target in written and target.startswith("pipe:") and not is_open_for_writing(shell.pid, fd)
        for fd, target in open_files(shell.pid).items()
    )


def srun_of(task: Process) -> Process | None:
    """The srun that started it, if that is in a batch script on this node. It is no ancestor."""
    port = task.environ.get("SLURM_SRUN_COMM_PORT", "")
    keepers = (each for each in ancestors(task) if each.comm == "slurmstepd")
    if not re.fullmatch("[0-9]{1,5}", port) or (keeper := next(keepers, None)) is None:
        return None
    for batch in _other_steps(keeper):
        for stat in descendants(batch.pid):
            if stat.comm == "srun" and _listens_on(stat.id.pid, int(port)):
                return read_process(stat.id.pid)
    return None


def _other_steps(keeper: Process) -> Iterator[Process]:
    """Every slurmstepd is a daemon, so they have one parent."""
    job = job_in_title(" ".join(keeper.argv))
    for pid in children(keeper.parent) if job else ():
        alike = pid != keeper.pid and (stat := read_stat(pid)) and stat.comm == keeper.comm
        if alike and (step := read_process(pid)) and job_in_title(" ".join(step.argv)) == job:
            yield step


def _listens_on(pid: int, port: int) -> bool:
    tables = "".join(read_proc(pid, f"net/{name}") or "" for name in ("tcp", "tcp6"))
    inodes = re.findall(rf":{port:04X} 0+:0000 0A(?: +\S+){{5}} +(\d+)", tables)
    return not {f"socket:[{each}]" for each in inodes}.isdisjoint(open_files(pid).values())
