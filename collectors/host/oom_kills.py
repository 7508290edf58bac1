"""Tells a kill by the kernel's OOM killer from any other SIGKILL, by its cgroup's counters."""

import re
from collections import deque
from pathlib import Path

from collectors.host.processes import read_proc

CGROUPS = Path("/sys/fs/cgroup")
_WHOLE_HOST = Path("/proc/vmstat")
_COUNT = re.compile(r"^oom_kill (\d+)$", re.MULTILINE)


def counter_files(pid: int) -> tuple[Path, ...]:
    """Return the files that would count an OOM kill of this process, the narrowest first.

    A cgroup may be removed as soon as its last process dies, so wider counters follow it.
    """
    entries = [line.split(":", 2) for line in (read_proc(pid, "cgroup") or "").splitlines()]
    paths = {entry[1]: Path(entry[2].lstrip("/")) for entry in entries if len(entry) == 3}
    version_1 = next((path for names, path in paths.items() if "memory" in names.split(",")), None)
    path = version_1 or paths.get("")
    if path is None or ".." in path.parts:  # it is outside this process's cgroup namespace
        return (_WHOLE_HOST,)
    if version_1:  # a parent does not count its children's kills
        files = [CGROUPS / "memory" / path / "memory.oom_control"]
    else:
        files = [CGROUPS / each / "memory.events" for each in (path, *path.parents)]
    return *[file for file in files if _count(file) is not None][:2], _WHOLE_HOST


class OomKills:
    """The recent counts of OOM kills in some files."""

    def __init__(self, files: tuple[Path, ...]) -> None:
        self._files = files
        # A large process takes seconds to die after its kill is counted. The latest sample may
        # therefore include that kill already, and the one before it is compared.
        self._samples: deque[list[int | None]] = deque(maxlen=2)
        self.sample()

    def sample(self) -> None:
        """Read the counts, so that older kills are not blamed for a later death."""
        self._samples.append([_count(file) for file in self._files])

    def have_risen(self) -> bool:
        """Whether the narrowest counter that still exists has counted a recent kill."""
        for file, before in zip(self._files, self._samples[0], strict=True):
            if before is not None and (now := _count(file)) is not None:
                return now > before
        return False


def _count(file: Path) -> int | None:
    try:
        found = _COUNT.search(file.read_text())
    except (OSError, ValueError):
        return None
    return int(found[1]) if found else None
