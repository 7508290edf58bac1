"""Parses and checks the names of hosts and users, as schedulers write them."""

import re

from collectors.common.hostlist import TooManyHostsError, expand_pattern
from collectors.schedulers.base import SchedulerError

_MAX_HOSTS = 100_000
_ENTRY = re.compile(r"(?:[^,\[\]\s]|\[[\d,-]+\])+")


def short_host(name: str) -> str:
    """Return a host name without its domain. An IPv4 address is returned whole."""
    return name if re.fullmatch(r"[\d.]+", name) else name.partition(".")[0]


def expand_hosts(hosts: str) -> list[str]:
    """Expand a list like `gpu[01-04,9],rack[1-2]n[1-8]` to short names. Raises ValueError."""
    entries = _ENTRY.findall(hosts)
    if ",".join(entries) != hosts:
        raise ValueError(f"not a list of hosts: {hosts!r}")
    names: list[str] = []
    try:
        for entry in entries:
            names += map(short_host, expand_pattern(entry, _MAX_HOSTS - len(names)))
    except TooManyHostsError:
        raise ValueError(f"too many hosts: {hosts!r}") from None
    return names


def check_owner(job_id: str, owner: str, user: str) -> None:
    """Raise `SchedulerError` unless `user` is the job's owner and a plain user name.

    scancel and qdel would read other text as a list of users or a pattern.
    """
    if owner != user or not re.fullmatch(r"\w[\w.@$\\-]*", user):
        raise SchedulerError(f"Job {job_id} belongs to {owner}, not {user!r}. It was left alone.")
