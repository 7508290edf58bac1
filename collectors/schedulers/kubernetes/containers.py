"""Finds the container and the pod of a local process."""

import re
from dataclasses import dataclass, field

from collectors.host.processes import Process, ProcessId, ancestors, children, read_proc, read_stat
from collectors.schedulers.kubernetes.pods import Mounts

# The cgroupfs driver writes `pod<UID>/<ID>`. The systemd driver writes `_` for `-` in the UID, and
# a runtime's name before the id. The first match is the kubelet's: a container can only add more.
_CGROUP = re.compile(r"pod([0-9a-f_-]{32,36})(?:\.slice)?[/:][a-z:-]*([0-9a-f]{64})")
# The programs below which a container runs, by the first 15 characters of their names.
MONITORS = ("containerd-shim", "conmon")


@dataclass(frozen=True)
class Container:
    """A container of a pod on this node, as /proc shows it."""

    pod_uid: str
    id: str
    first: ProcessId | None = None  # the process whose exit is the container's
    monitor: ProcessId | None = None  # the runtime's process that started it


@dataclass(frozen=True)
class PodFacts:
    """What the API says of one container's pod."""

    job: str
    group: str  # the same for all pods of the workload
    user: str
    settings: dict[str, str] = field(default_factory=dict)
    mounts: Mounts = ()


def container_in_cgroup(text: str) -> Container | None:
    """Return the container that the text of /proc/PID/cgroup names, or None."""
    # A user can give any name to a cgroup below `user.slice`.
    lines = (line for line in text.splitlines() if ":/user.slice/" not in line)
    found = next(filter(None, map(_CGROUP.search, lines)), None)
    return Container(found[1].replace("_", "-"), found[2]) if found else None


def container_of(process: Process) -> Container | None:
    """Return the process's container, or None if it is in no pod."""
    if (container := _container_of(process.pid)) is None:
        return None
    outside = next((up for up in ancestors(process) if _container_of(up.pid) != container), None)
    if outside is None or outside.uid != 0 or outside.comm not in MONITORS:
        return container
    # The monitor's later children are what `kubectl exec` has started.
    inside = (read_stat(pid) for pid in children(outside.pid) if _container_of(pid) == container)
    first = min((stat.id for stat in inside if stat), key=lambda each: each[::-1], default=None)
    return Container(container.pod_uid, container.id, first, outside.id)


def _container_of(pid: int) -> Container | None:
    return container_in_cgroup(read_proc(pid, "cgroup") or "")
