"""Holds another host's process table, parsed from the output of the probe script."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from collectors.host.processes import Process, ProcessId, Stat

_RECORD = re.compile(r"/proc/([0-9]+)/([a-z/06_]+):(.*)", re.DOTALL)
_PS_LINE = re.compile(r"^ *([0-9]+) +[0-9]+ +([0-9]+) +(\S.*?) *$", re.MULTILINE)
_SHEPHERD = re.compile(r"([^\0]*/active_jobs/[0-9]+\.[0-9]+)/pid:([0-9]{1,9})\b")
_DEFAULT_TICKS_PER_SECOND = 100


@dataclass
class Snapshot:
    """A remote host's processes at one moment.

    Its methods mirror the functions of `host.processes`, so the code that groups local processes
    into runs works on a snapshot too.
    """

    hostname: str
    uptime_s: float
    ticks_per_second: int
    described: bool  # whether the command lines of GPU processes and their ancestors arrived
    stats: dict[int, Stat] = field(default_factory=dict)
    owners: dict[int, tuple[int, str]] = field(default_factory=dict)  # uid and name
    # The pids of each pid's children.
    offspring: dict[int, list[int]] = field(default_factory=lambda: defaultdict(list))
    # The records of /proc/PID/NAME, or a link's target, by (PID, NAME).
    files: dict[tuple[int, str], list[str]] = field(default_factory=lambda: defaultdict(list))

    @property
    def hides_others(self) -> bool:
        """Whether /proc hides others' processes (hidepid). If so, a missing pid may be alive."""
        return 1 not in self.stats

    def age_s(self, process: ProcessId) -> float:
        return max(0, self.uptime_s - process.start_ticks / self.ticks_per_second)

    def user(self, pid: int) -> str | None:
        return self.owners[pid][1] if pid in self.owners else None

    def cgroup(self, pid: int) -> str:
        return "".join(self.files.get((pid, "cgroup"), ()))

    def read_process(self, pid: int) -> Process | None:
        stat = self.stats.get(pid)
        if not stat or not stat.alive or pid not in self.owners:
            return None
        arguments = "\0".join(self.files.get((pid, "cmdline"), ())).rstrip("\0 ")
        variables = (entry.partition("=") for entry in self.files.get((pid, "environ"), ()))
        return Process(
            id=stat.id,
            parent=stat.parent,
            comm=stat.comm,
            uid=self.owners[pid][0],
            gid=-1,  # groups are needed only to open a user's files, which ssh mode never does
            groups=(),
            argv=tuple((arguments or stat.comm).split("\0")),
            environ={name: value for name, _, value in variables},
        )

    def live_stat(self, process: ProcessId) -> Stat | None:
        """Return the process's `Stat`, or None if it has ended or its pid was reused."""
        stat = self.stats.get(process.pid)
        return stat if stat and stat.id == process and stat.alive else None

    def ancestors(self, process: Process) -> Iterator[Process]:
        """Yield the process's parent, then its grandparent, and so on."""
        seen = {process.pid}  # the table was not read in one instant, so it may hold a loop
        while process.parent not in seen and (parent := self.read_process(process.parent)):
            seen.add(parent.pid)
            yield (process := parent)

    def children(self, pid: int) -> list[int]:
        return list(self.offspring.get(pid, ()))

    def descendants(self, pid: int, without: Collection[int] = ()) -> Iterator[Stat]:
        """Yield the living descendants of `pid`, skipping the subtrees rooted at `without`."""
        waiting = self.children(pid)
        excluded = {pid, *without}
        while waiting:
            if (stat := self.stats[waiting.pop()]).alive and stat.id.pid not in excluded:
                yield stat
                waiting += self.children(stat.id.pid)

    def open_files(self, pid: int) -> dict[int, str]:
        """Return nothing. The probe skips open files, since most belong to other users."""
        return {}

    def read_link(self, pid: int, name: str) -> str | None:
        """Return the target of /proc/PID/NAME. The probe fetches `cwd`, `fd/0` and `ns/net`."""
        return next(iter(self.files.get((pid, name), ())), None) or None

    def read_proc(self, pid: int, name: str) -> str | None:
        """Return the text of /proc/PID/NAME. The probe fetches a container's routes."""
        return "".join(self.files.get((pid, name), ())) or None

    def pids(self) -> list[int]:
        return list(self.stats)

    def host_network(self) -> str | None:
        """Return None, since the probe reports `ns/net` only for processes in containers."""
        return None


def read_snapshot(
    about: str, stats: str, table: str, details: Iterable[str], shepherds: str, described: bool
) -> Snapshot | None:
    """Build a snapshot from the probe's sections, or return None if they list no process.

    `about` holds the clock ticks per second, the uptime and the hostname. `table` is ps's output.
    """
    found = re.fullmatch(r"([1-9][0-9]*)? ([0-9]+\.[0-9]+) (.*)\n", about)
    if not found:
        return None
    ticks = int(found[1] or _DEFAULT_TICKS_PER_SECOND)
    snapshot = Snapshot(found[3], float(found[2]), ticks, described)
    for pid, _, text in _records(stats):
        with suppress(ValueError, IndexError):
            stat = snapshot.stats[pid] = _stat(pid, text, ticks)
            snapshot.offspring[stat.parent].append(pid)
    snapshot.owners = {int(pid): (int(uid), name) for pid, uid, name in _PS_LINE.findall(table)}
    for section in details:
        for pid, name, text in _records(section):
            snapshot.files[pid, name].append(text)
    # A Grid Engine shepherd's working folder names its job, but only root may read that link in
    # /proc. The shepherd's pid file lies in the same folder, so its path stands in for the link.
    for found in filter(None, map(_SHEPHERD.match, shepherds.split("\0"))):
        if not snapshot.read_link(int(found[2]), "cwd"):
            snapshot.files[int(found[2]), "cwd"] = [found[1]]
    return snapshot if snapshot.stats and snapshot.owners else None


def _records(section: str) -> Iterator[tuple[int, str, str]]:
    """Yield the pid, file name and text of each `/proc/PID/NAME:TEXT` record.

    A record ends with a NUL, which no argument or variable can hold.
    """
    for found in filter(None, map(_RECORD.fullmatch, section.split("\0"))):
        yield int(found[1]), found[2], found[3]


def _stat(pid: int, text: str, ticks_per_second: int) -> Stat:
    head, _, tail = text.rpartition(")")  # the process name may itself contain brackets
    fields = tail.split()
    return Stat(
        id=ProcessId(pid, int(fields[19])),
        parent=int(fields[1]),
        comm=head.partition("(")[2],
        state=fields[0],
        cpu_s=sum(map(int, fields[11:15])) / ticks_per_second,
        catches_sigterm=False,  # nothing is signalled through ssh
        ignores_sigterm=False,
    )
