"""Reads a process's limits, and refuses one whose confinement a new process would not have."""

import os
import re
from contextlib import suppress

from collectors.host.owners import own_rights
from collectors.host.processes import Process, list_folder, read_link, read_proc
from collectors.requests import RefusedError
from collectors.restart.records import Rights

_NAMESPACES = ("mnt", "pid", "user", "net", "ipc", "uts")
_LIMIT = re.compile(r"^Max [a-z ]+? +(\d+|unlimited) +(\d+|unlimited)", re.MULTILINE)
# The innermost slice that the system's manager owns, as in `/user.slice/user-1000.slice/…`.
_SLICE = re.compile(r"^\d+:(?:name=systemd)?:(?:/([\w.:\\-]+\.slice))+", re.MULTILINE)


def read_rights(process: Process, starter_pid: int) -> Rights:
    """Return the process's limits. A new process inherits the rest from `starter_pid`.

    Raises `RefusedError` if the new process would then be less confined than this one.
    """
    pid, status = process.pid, _status(process.pid)
    with own_rights():
        _refuse_if_confined(process, status, starter_pid)
    limits = _LIMIT.findall(read_proc(pid, "limits") or "")
    stat = (read_proc(pid, "stat") or "").rpartition(")")[2].split()
    in_slice = _SLICE.search(read_proc(pid, "cgroup") or "")
    return Rights(
        umask=int(status["Umask"][0], 8),
        limits=[(_limit(soft), _limit(hard)) for soft, hard in limits],
        nice=int(stat[16]),
        oom_score_adj=int(read_proc(pid, "oom_score_adj") or 0),
        cpus=_cpus(pid),
        no_new_privileges=status.get("NoNewPrivs") == ["1"],
        capability_bounds=int(status["CapBnd"][0], 16),
        slice=in_slice[1] if in_slice else None,
    )


def _refuse_if_confined(process: Process, status: dict[str, list[str]], starter_pid: int) -> None:
    pid, starter = process.pid, _status(starter_pid)
    links = ("root", *(f"ns/{name}" for name in _NAMESPACES))
    if any(read_link(pid, link) != read_link(starter_pid, link) for link in links):
        raise RefusedError(
            "it runs in a container, or outside the one that gpuward is in, and gpuward cannot "
            "start a process there"
        )
    # The kernel gives a process's files in /proc to root once that process has changed its user.
    changed_user = os.stat(f"/proc/{pid}/environ").st_uid != process.uid  # noqa: PTH116
    if changed_user or len({*status["Uid"]}) > 1 or len({*status["Gid"]}) > 1:
        raise RefusedError("it changed its user after it began, so its command is not its owner's")
    label = read_proc(pid, "attr/current") or ""
    if (
        _seccomp_filters(status) > _seccomp_filters(starter)
        or (process.uid == 0 and status["CapPrm"] != status["CapBnd"])
        or ("(enforce)" in label and label != read_proc(starter_pid, "attr/current"))
    ):
        raise RefusedError("it runs in a sandbox, which gpuward cannot set up again")


def _status(pid: int) -> dict[str, list[str]]:
    lines = (line.partition(":") for line in (read_proc(pid, "status") or "").split("\n"))
    return {key: rest.split() for key, _, rest in lines}


def _seccomp_filters(status: dict[str, list[str]]) -> int:
    return int((status.get("Seccomp_filters") or status.get("Seccomp") or ["0"])[0])


def _limit(text: str) -> int:
    return int(text) if text.isdecimal() and int(text) < 2**63 else -1


def _cpus(pid: int) -> list[int]:
    """Return the CPUs of all the process's threads, since OpenMP may pin each thread to one."""
    cpus: set[int] = set()
    for thread in list_folder(f"/proc/{pid}/task"):
        with suppress(OSError):
            cpus |= os.sched_getaffinity(int(thread))
    return sorted(cpus)
