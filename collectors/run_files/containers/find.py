"""Finds the file in which Docker, Podman, CRI-O or containerd logs a container's output.

Only the runtime's own user can read that file, so it is opened with more rights than the run's
owner has. Nothing that the run can choose may therefore lead to it: not its variables, its
arguments or its mounts. The container is known by its monitor, which is the conmon or containerd
shim that started it, and by its cgroup.
"""

import os
import re
import stat
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from io import FileIO
from pathlib import Path

from collectors.host.files import as_seen_by, open_regular
from collectors.host.owners import Owner, become, own_rights
from collectors.host.processes import (
    Process,
    ancestors,
    children,
    is_open_for_writing,
    list_folder,
    open_files,
    read_link,
    read_proc,
    read_process,
    read_short_proc,
    read_stat,
)
from collectors.runs import commands
from collectors.schedulers.kubernetes.containers import Container, container_in_cgroup

_DOCKER_LOGS = Path("/var/lib/docker/containers")
_KUBELET_LINKS = "/var/log/containers"  # `POD_NAMESPACE_CONTAINER-ID.log` links to each log
_ID = re.compile(r"[0-9a-f]{64}")
# Only root can make a cgroup in these places. A user can give any name to one below `user.slice`.
_ROOTS_CGROUP = re.compile(
    r"^\d+:[^:\n]*:/(?:docker/|system\.slice/docker-|kubepods\S*?[/-])([0-9a-f]{64})", re.MULTILINE
)
_ROOT = Owner(0, 0, ())
_DAEMON_SEARCH_GAP_S = 30
_RUNTIMES = (b"containerd\n", b"crio\n")  # as in /proc/PID/comm


class NoContainerLogError(Exception):
    """The output has no log that can be read. The message says why, as a clause."""


@dataclass(frozen=True)
class ContainerLog:
    """A runtime's log of one container."""

    path: Path
    rights: Owner  # those of the runtime
    # Set if a user may have chosen the path: only a file that this process writes is opened.
    written_by: int | None = None
    is_plain: bool = False  # it holds the output as printed, and not in records

    def open(self) -> FileIO:
        """Open the file that now has the log's name. Raises OSError."""
        with _rights_of(self.rights):
            file = open_regular(self.path)
            if self.written_by is None or _writes(self.written_by, os.fstat(file.fileno())):
                return file
        file.close()
        raise PermissionError("the container's runtime does not write to it")


def container_log(process: Process, fd: int) -> ContainerLog | None:
    """Return the log that receives what a process writes to `fd`, or None outside a container.

    Raises `NoContainerLogError` if the process is in a container that does not log that output.
    """
    lineage = [process, *ancestors(process)]
    # The outermost monitor is the real one. A container can start programs of any name.
    monitor = next(filter(_is_monitor, reversed(lineage[1:])), None)
    in_cgroup = _ROOTS_CGROUP.search(read_proc(process.pid, "cgroup") or "")
    if monitor is None and in_cgroup is None:
        return None
    if monitor is None and _same_cgroup(process.pid, os.getpid()):
        return None  # gpuward runs in that container too
    rights = Owner(monitor.uid, monitor.gid, monitor.groups) if monitor else _ROOT
    if not rights.can_impersonate:
        raise NoContainerLogError("only a gpuward that runs as root can read its container's log")
    with own_rights():
        if monitor:
            top = lineage[lineage.index(monitor) - 1]
            if not _is_logged(process, fd, monitor, top):
                raise NoContainerLogError("its container does not log what `exec` starts")
            found = _logs_by_monitor(monitor, top, rights)
        else:
            found = _logs_by_id(in_cgroup[1] if in_cgroup else "", os.getpid(), rights)
        if log := next(found, None):
            return log
    raise NoContainerLogError(
        "its container's log driver leaves no file (`json-file` and `k8s-file` do)"
    )


def pod_log(container: Container) -> ContainerLog:
    """Return the kubelet's log of a container that the API has confirmed.

    It is looked for as the container's monitor sees it, since the node may have mounts of its own.
    Raises `NoContainerLogError`.
    """
    if not _ROOT.can_impersonate:
        raise NoContainerLogError("only a gpuward that runs as root can read its container's log")
    seen_by = container.monitor.pid if container.monitor else os.getpid()
    with own_rights():
        if log := next(_logs_by_id(container.id, seen_by, _ROOT), None):
            return log
    raise NoContainerLogError(f"the kubelet lists no log of its container in {_KUBELET_LINKS}")


def ended_container_logs(ids: Collection[str]) -> dict[str, ContainerLog]:
    """Return the kubelet's logs of containers that the API has named, as far as they remain.

    Their monitors may have exited, so the logs are looked for as the node's runtime sees them.
    """
    if not ids or not _ROOT.can_impersonate:
        return {}
    with own_rights():
        viewers = [os.getpid(), *_node_runtimes()]
        logs = ((key, _logs_by_id(key, pid, _ROOT)) for key in ids for pid in viewers)
        return {key: log for key, found in logs for log in found}


def _node_runtimes() -> Iterator[int]:
    """Yield the pids of root's containerd and CRI-O. A pod can start a program of either name."""
    for pid in (int(name) for name in list_folder("/proc") if name.isdecimal()):
        process = read_process(pid) if read_short_proc(pid, "comm") in _RUNTIMES else None
        is_roots = process is not None and process.uid == 0 and not _is_setuid(process)
        if is_roots and container_in_cgroup(read_proc(pid, "cgroup") or "") is None:
            yield pid


def is_logged_in_pod(process: Process, fd: int, container: Container) -> bool:
    """Whether `fd` is the output of the container itself, and not of a `kubectl exec`."""
    if container.first is None:
        return True
    with own_rights():
        outputs = {read_link(container.first.pid, f"fd/{each}") for each in (1, 2)}
        return read_link(process.pid, f"fd/{fd}") in outputs


def _is_monitor(process: Process) -> bool:
    return process.comm.startswith(("conmon", "containerd-shim")) and _is_trusted(process)


def _is_trusted(process: Process) -> bool:
    """Whether the process may lend its user's rights. Not every process of root's may."""
    if process.uid != 0:
        return True
    if _is_setuid(process):
        return False
    pids = re.search(r"NSpid:(.*)", read_proc(process.pid, "status") or "")
    return not pids or len(pids[1].split()) == 1  # or else it is root only inside a container


def _is_setuid(process: Process) -> bool:
    """Any user can start a setuid program, and give it a name and arguments."""
    with suppress(OSError), own_rights():
        return bool(Path(f"/proc/{process.pid}/exe").stat().st_mode & stat.S_ISUID)
    return False


def _is_logged(process: Process, fd: int, monitor: Process, top: Process) -> bool:
    """Whether `fd` is the stdout or stderr of the container's first process.

    `top` is the monitor's child above the process. Each `exec` is another child, with other pipes.
    """
    in_container = (pid for pid in children(monitor.pid) if _same_cgroup(pid, top.pid))
    started = sorted(each.id[::-1] for each in map(read_stat, in_container) if each)
    output = Path(f"/proc/{process.pid}/fd/{fd}")
    for first_fd in (1, 2):
        with suppress(OSError, IndexError):
            if output.samefile(f"/proc/{started[0][1]}/fd/{first_fd}"):
                return True
    return False


def _same_cgroup(pid: int, other: int) -> bool:
    return read_proc(pid, "cgroup") == read_proc(other, "cgroup")


def _logs_by_monitor(monitor: Process, top: Process, rights: Owner) -> Iterator[ContainerLog]:
    if monitor.comm.startswith("conmon"):
        for flag, value in zip(monitor.argv, monitor.argv[1:], strict=False):
            path = value.removeprefix("k8s-file:")
            if flag in ("-l", "--log-path") and path.startswith("/"):
                yield from _log_at(monitor.pid, path, rights, written_by=monitor.pid)
        return
    if commands.option(monitor.argv, {"namespace"}) == "k8s.io":  # one shim serves a whole pod
        if found := _ID.search(read_proc(top.pid, "cgroup") or ""):
            yield from _logs_by_id(found[0], monitor.pid, rights)
        return
    container = commands.option(monitor.argv, {"id"}) or ""
    # Docker's daemon writes the log. nerdctl has the shim start a program that does.
    helpers = [pid for pid in children(monitor.pid) if not _same_cgroup(pid, top.pid)]
    for pid in (*helpers, *_docker_daemons(int(time.monotonic() // _DAEMON_SEARCH_GAP_S))):
        if (writer := read_process(pid)) and writer.uid == monitor.uid and _is_trusted(writer):
            for path in _written_files(pid):
                if path.endswith(f"/{container}-json.log"):
                    yield from _log_at(pid, path, rights)
    if _ID.fullmatch(container):
        yield from _logs_by_id(container, monitor.pid, rights)
    bundle = read_link(monitor.pid, "cwd") or "/"
    for path in _written_files(monitor.pid):  # as with `ctr run --log-uri file://PATH`
        if not path.startswith((bundle, "/sys/", "/proc/")):
            yield from _log_at(monitor.pid, path, rights, written_by=monitor.pid, is_plain=True)


def _logs_by_id(container: str, seen_by: int, rights: Owner) -> Iterator[ContainerLog]:
    """Yield the container's log if it is where Docker or the kubelet keeps one by default."""
    yield from _log_at(seen_by, str(_DOCKER_LOGS / container / f"{container}-json.log"), rights)
    links = as_seen_by(seen_by, _KUBELET_LINKS)
    for name in list_folder(str(links)) if links else ():
        if links and name.endswith(f"-{container}.log"):
            with suppress(OSError):
                yield from _log_at(seen_by, str((links / name).readlink()), rights)


def _log_at(
    seen_by: int, named: str, rights: Owner, written_by: int | None = None, is_plain: bool = False
) -> Iterator[ContainerLog]:
    with suppress(OSError):
        with _rights_of(rights):
            path = as_seen_by(seen_by, named)
        if path:
            log = ContainerLog(path, rights, written_by, is_plain)
            log.open().close()
            yield log


@lru_cache(maxsize=1)
def _docker_daemons(_period: int) -> list[int]:
    """Return the pids of the Docker daemons. Walking every process is slow, so it is cached."""
    pids = (int(name) for name in list_folder("/proc") if name.isdecimal())
    return [pid for pid in pids if read_short_proc(pid, "comm") == b"dockerd\n"]


def _written_files(pid: int) -> list[str]:
    named = ((fd, path) for fd, path in open_files(pid).items() if path.startswith("/"))
    return [path for fd, path in named if fd > 2 and is_open_for_writing(pid, fd)]


def _writes(pid: int, file: os.stat_result) -> bool:
    for fd, target in open_files(pid).items():
        with suppress(OSError):
            held = target.startswith("/") and Path(f"/proc/{pid}/fd/{fd}").stat()
            if held and os.path.samestat(held, file) and is_open_for_writing(pid, fd):
                return True
    return False


@contextmanager
def _rights_of(owner: Owner) -> Iterator[None]:
    with own_rights():  # which also restores the thread's rights afterwards
        become(owner)
        yield
