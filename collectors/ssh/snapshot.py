"""Another host's processes at one moment, with the questions that grouping asks of /proc."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from collectors.host.processes import Process, ProcessId, Stat

_RECORD = re.compile(r"/proc/([0-9]+)/([a-z/0]+):(.*)", re.DOTALL)
_PS_LINE = re.compile(r"^ *([0-9]+) +[0-9]+ +([0-9]+) +(\S.*?) *$", re.MULTILINE)
_SHEPHERD = re.compile(r"([^\0]*/active_jobs/[0-9]+\.[0-9]+)/pid:([0-9]{1,9})\b")
_USUAL_TICKS_PER_SECOND = 100


@dataclass
class Snapshot:
    hostname: str
    uptime_s: float
    ticks_per_second: int
    described: bool  # whether the command lines of GPU processes and their ancestors arrived
    stats: dict[int, Stat] = field(default_factory=dict)
    owners: dict[int, tuple[int, str]] = field(default_factory=dict)  # uid and name
    offspring: dict[int, list[int]] = field(default_factory=lambda: defaultdict(list))
    files: dict[tuple[int, str], list[str]] = field(default_factory=lambda: defaultdict(list))

    @property
    def hides_others(self) -> bool:
        """As with hidepid. A pid that is missing may then well be alive."""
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
            gid=-1,  # groups serve only to open a user's files
            groups=(),
            argv=tuple((arguments or stat.comm).split("\0")),
            environ={name: value for name, _, value in variables},
        )

    def live_stat(self, process: ProcessId) -> Stat | None:
        stat = self.stats.get(process.pid)
        return stat if stat and stat.id == process and stat.alive else None

    def ancestors(self, process: Process) -> Iterator[Process]:
        seen = {process.pid}  # the table was not read in one instant, so it may hold a loop
        while process.parent not in seen and (parent := self.read_process(process.parent)):
            seen.add(parent.pid)
            yield (process := parent)

    def children(self, pid: int) -> list[int]:
        return list(self.offspring.get(pid, ()))

    def descendants(self, pid: int, without: Collection[int] = ()) -> Iterator[Stat]:
        waiting, passed = self.children(pid), {pid, *without}
        while waiting:
            if (stat := self.stats[waiting.pop()]).alive and stat.id.pid not in passed:
                yield stat
                waiting += self.children(stat.id.pid)

    def open_files(self, pid: int) -> dict[int, str]:
        """They are not fetched: most belong to other users."""
        return {}

    def read_link(self, pid: int, name: str) -> str | None:
        return next(iter(self.files.get((pid, name), ())), None) or None


def read_snapshot(
    about: str, stats: str, table: str, details: Iterable[str], shepherds: str, described: bool
) -> Snapshot | None:
    """From the probe's sections. None unless they list some process."""
    found = re.fullmatch(r"([1-9][0-9]*)? ([0-9]+\.[0-9]+) (.*)\n", about)
    if not found:
        return None
    ticks = int(found[1] or _USUAL_TICKS_PER_SECOND)
    snapshot = Snapshot(found[3], float(found[2]), ticks, described)
    for pid, _, text in _records(stats):
        with suppress(ValueError, IndexError):
            stat = snapshot.stats[pid] = _stat(pid, text, ticks)
            snapshot.offspring[stat.parent].append(pid)
    snapshot.owners = {int(pid): (int(uid), name) for pid, uid, name in _PS_LINE.findall(table)}
    for section in details:
        for pid, name, text in _records(section):
            snapshot.files[pid, name].append(text)
    # A shepherd works in its job's folder, though only root may read that from /proc.
    for found in filter(None, map(_SHEPHERD.match, shepherds.split("\0"))):
        if not snapshot.read_link(int(found[2]), "cwd"):
            snapshot.files[int(found[2]), "cwd"] = [found[1]]
    return snapshot if snapshot.stats and snapshot.owners else None


def _records(section: str) -> Iterator[tuple[int, str, str]]:
    """Each starts with its file's path and ends with a NUL, which no argument can hold."""
    for found in filter(None, map(_RECORD.fullmatch, section.split("\0"))):
        yield int(found[1]), found[2], found[3]


def _stat(pid: int, text: str, ticks_per_second: int) -> Stat:
    head, _, tail = text.rpartition(")")  # the name may hold brackets of its own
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
