"""Finds the shell scripts that wait for a run, and will run their next command when it exits."""

import re
from collections.abc import Iterable, Iterator
from itertools import takewhile

from collectors.host.processes import (
    Process,
    ancestors,
    children,
    descendants,
    is_open_for_writing,
    may_signal,
    open_files,
    read_link,
    read_proc,
    read_process,
    read_stat,
)
from collectors.runs import commands
from collectors.schedulers.kubernetes.containers import MONITORS
from collectors.schedulers.membership import job_in_title

# The daemons below which Slurm and Grid Engine run a job's processes.
_JOB_DAEMONS = ("slurmstepd", "sge_shepherd")
# These programs stop themselves when their child stops.
SELF_STOPPING = frozenset({"script", "su", "runuser", "sudo"})


def calling_script(root: Process) -> Process | None:
    """Return the script or `sh -c` that waits for the run. An interactive shell does not count."""
    wrappers = takewhile(commands.is_wrapper, ancestors(root))
    return next((wrapper for wrapper in wrappers if commands.runs_a_script(wrapper)), None)


def job_scripts(root: Process) -> list[Process]:
    """Return the batch job's shells on this node that wait for the run, or for its srun."""
    waited_for = filter(None, (root, srun_of(root)))
    return [shell for process in waited_for for shell in _shells_in_job(process)]


def container_scripts(root: Process) -> list[Process]:
    """Return the shells in the run's container that wait for the run."""
    return list(_shells_in_job(root, MONITORS))


def _shells_in_job(process: Process, daemons: tuple[str, ...] = _JOB_DAEMONS) -> Iterable[Process]:
    """Return the batch job's shells above the process that are safe to pause.

    There are none if the process is not in a job, or if the job is interactive.
    """
    above = list(ancestors(process))
    inside = list(takewhile(lambda each: each.comm not in daemons, above))
    shells = [each for each in inside if commands.is_shell(each) and each.uid == process.uid]
    is_batch = len(inside) < len(above) and not any(map(_is_a_prompt, shells))
    if not is_batch:
        return ()
    return [each for each in shells if not _captures_output(each) and not _stalls_a_wrapper(each)]


def wrappers_of(process: Process) -> Iterator[Process]:
    """Yield the ancestors that may stop themselves when the process stops, innermost first.

    They end at the first shell or job daemon, since neither stops with its child.
    """
    for each in ancestors(process):
        if commands.is_shell(each) or each.comm in (*_JOB_DAEMONS, *MONITORS) or each.pid == 1:
            return
        yield each


def relays_a_terminal(pid: int) -> bool:
    """Whether the process holds the master side of a terminal, as `script` and `su --pty` do."""
    return any(target.endswith("/ptmx") for target in open_files(pid).values())


def _stalls_a_wrapper(shell: Process) -> bool:
    """Whether pausing the shell would stop a wrapper that must keep running.

    That is a wrapper which this collector may not continue, or a `sudo` that relays the run's
    output. Unlike `script`, `sudo` cannot be kept running while its child is stopped.
    """
    for wrapper in wrappers_of(shell):
        if wrapper.comm in SELF_STOPPING and not may_signal(wrapper.id):
            return True
        if wrapper.comm == "sudo" and (relays_a_terminal(wrapper.pid) or _captures_output(wrapper)):
            return True
    return False


def _is_a_prompt(shell: Process) -> bool:
    on_terminal = (read_link(shell.pid, "fd/0") or "").startswith(("/dev/pts/", "/dev/tty"))
    return on_terminal and not commands.runs_a_script(shell)


def _captures_output(shell: Process) -> bool:
    """Whether the shell reads a descendant's output through a pipe, as in `$(train)`.

    Pausing such a shell would let the pipe fill, which would block the run's save.
    """
    below = (stat.id.pid for stat in descendants(shell.pid))
    written = {read_link(pid, f"fd/{fd}") for pid in below for fd in (1, 2)}
    return any(
        target in written and target.startswith("pipe:") and not is_open_for_writing(shell.pid, fd)
        for fd, target in open_files(shell.pid).items()
    )


def srun_of(task: Process) -> Process | None:
    """Return the srun that started a task, if that srun is in a batch script on this node.

    The srun is not an ancestor of the task, so it is identified by the port that it listens on.
    """
    port = task.environ.get("SLURM_SRUN_COMM_PORT", "")
    step_daemons = (each for each in ancestors(task) if each.comm == "slurmstepd")
    if not re.fullmatch("[0-9]{1,5}", port) or (step_daemon := next(step_daemons, None)) is None:
        return None
    for other_daemon in _other_step_daemons(step_daemon):
        for stat in descendants(other_daemon.pid):
            if stat.comm == "srun" and _listens_on(stat.id.pid, int(port)):
                return read_process(stat.id.pid)
    return None


def _other_step_daemons(daemon: Process) -> Iterator[Process]:
    """Yield the slurmstepd of each other step of the same job on this node.

    Every slurmstepd is a daemon, so they all have the same parent.
    """
    job = job_in_title(" ".join(daemon.argv))
    if not job:
        return
    for pid in children(daemon.parent):
        if pid == daemon.pid or not (stat := read_stat(pid)) or stat.comm != daemon.comm:
            continue
        if (step := read_process(pid)) and job_in_title(" ".join(step.argv)) == job:
            yield step


def _listens_on(pid: int, port: int) -> bool:
    tables = "".join(read_proc(pid, f"net/{name}") or "" for name in ("tcp", "tcp6"))
    # A row has the local port in hex, an empty remote address, state 0A (LISTEN) and the inode.
    inodes = re.findall(rf":{port:04X} 0+:0000 0A(?: +\S+){{5}} +(\d+)", tables)
    return not {f"socket:[{inode}]" for inode in inodes}.isdisjoint(open_files(pid).values())
