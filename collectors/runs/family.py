"""Separates a run's processes from the other runs that it has started, as a notebook may."""

import os
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from itertools import takewhile

from collectors.host.processes import (
    Process,
    ProcessId,
    ancestors,
    children,
    descendants,
    is_open_for_writing,
    live_stat,
    open_files,
    read_link,
    read_proc,
    read_process,
)
from collectors.runs import commands
from collectors.runs.local import LocalRun


def family(known: Sequence[ProcessId], uid: int, without: Collection[int] = ()) -> list[ProcessId]:
    """The known processes that are alive, then their descendants that `uid` owns.

    The pids in `without` are left out, with everything below them.
    """
    living = [each for each in known if each.pid not in without and live_stat(each)]
    skipped = {os.getpid(), *without}
    below = (stat.id for each in living for stat in descendants(each.pid, without=skipped))
    owned = (each for each in below if (p := read_process(each.pid)) and p.uid == uid)
    return list(dict.fromkeys([*living, *owned]))


def foreign_branches(run: LocalRun, others: Sequence[LocalRun]) -> list[ProcessId]:
    """The processes below the run that are not part of it, so that its cancel must spare them.

    They are the other runs, each with the shell or `tee` around it. Below a notebook they are also
    any other programs, which may be trainings that have not reached a GPU yet.
    """
    tops = [top for other in others if (top := _branch_top(other, run))]
    if run.interactive:
        started = (read_process(pid) for each in run.processes for pid in children(each.pid))
        tops += [
            each
            for each in started
            if each and each.id not in run.processes and not _is_worker_of(each, run)
        ]
    below = (stat.id for top in tops for stat in descendants(top.pid))
    return list(dict.fromkeys([*(top.id for top in tops), *below]))


def would_die_with(other: LocalRun, run: LocalRun) -> bool:
    """Whether killing `run` would probably end `other` too, although it is not signalled."""
    if (top := _branch_top(other, run)) is None:
        return False
    if _is_init_of_a_container(run.root):
        return True
    branch = family([top.id], top.uid)
    killed = family(run.processes, run.owner.uid, without={top.pid})
    outputs = {read_link(each.pid, f"fd/{fd}") for each in branch for fd in (1, 2)}
    # A write to a pipe with no reader kills the writer, and a terminal that closes sends SIGHUP.
    if not outputs.isdisjoint(end for each in killed for end in _outputs_read_by(each.pid)):
        return True
    on_terminal = any(output and output.startswith("/dev/pts/") for output in outputs)
    with suppress(OSError):
        return on_terminal and os.getsid(other.root.pid) in {each.pid for each in killed}
    return False


def _branch_top(other: LocalRun, run: LocalRun) -> Process | None:
    """The top of the branch below `run` that holds `other`, or None if `other` is not below it."""
    if set(run.processes).isdisjoint(other.ancestors):
        return None
    root = read_process(other.root.pid)
    above = list(ancestors(root)) if root else []
    between = list(takewhile(lambda each: each.id not in run.processes, above))
    if root is None or len(between) == len(above):
        return None  # its parent has exited since, and init has adopted it
    return [root, *takewhile(lambda each: not _is_worker_of(each, run), between)][-1]


def _is_worker_of(process: Process, run: LocalRun) -> bool:
    """Whether the process is a fork of the run's own program, or was started by multiprocessing."""
    return process.argv in (run.main.argv, run.root.argv) or commands.is_spawned(process)


def _is_init_of_a_container(process: Process) -> bool:
    """Whether it is pid 1 of a pid namespace. The kernel kills the namespace when that exits."""
    return bool(re.search(r"^NSpid:.*\t1$", read_proc(process.pid, "status") or "", re.MULTILINE))


def _outputs_read_by(pid: int) -> Iterator[str]:
    """The pipes and terminals that a process reads, under the names that their writers have."""
    for fd, target in open_files(pid).items():
        if target.startswith("pipe:") and not is_open_for_writing(pid, fd):
            yield target
        elif target.endswith("/ptmx"):
            info = read_proc(pid, f"fdinfo/{fd}") or ""
            yield from (f"/dev/pts/{n}" for n in re.findall(r"tty-index:\s+(\d+)", info))
