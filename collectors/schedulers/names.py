"""Names of hosts and users, as schedulers write them."""

import re
from itertools import islice, product

from collectors.schedulers.base import SchedulerError

_MOST_HOSTS = 100_000
_ENTRY = re.compile(r"(?:[^,\[\]\s]|\[[\d,-]+\])+")


def short_host(name: str) -> str:
    return name if re.fullmatch(r"[\d.]+", name) else name.partition(".")[0]


def expand_hosts(hosts: str) -> list[str]:
    """The short names in a list such as `gpu[01-04,9],rack[1-2]n[1-8]`. Raises ValueError."""
    entries = _ENTRY.findall(hosts)
    if ",".join(entries) != hosts:
        raise ValueError(f"not a list of hosts: {hosts!r}")
    names: list[str] = []
    for entry in entries:
        pieces = re.split(r"\[(.*?)\]", entry)
        choices = [_numbers(piece) if at % 2 else [piece] for at, piece in enumerate(pieces)]
        names += (short_host("".join(each)) for each in islice(product(*choices), _MOST_HOSTS + 1))
        if len(names) > _MOST_HOSTS:
            raise ValueError(f"too many hosts: {hosts!r}")
    return names


def _numbers(ranges: str) -> list[str]:
    numbers: list[str] = []
    for each in ranges.split(","):
        first, _, last = each.partition("-")
        span = range(int(first), int(last or first) + 1)
        if len(numbers) + len(span) > _MOST_HOSTS:
            raise ValueError(f"too many hosts: [{ranges}]")
        numbers += (str(number).zfill(len(first)) for number in span)
    return numbers


def check_owner(job_id: str, owner: str, user: str) -> None:
    """Raises unless `user` is the job's owner, and could not be read as a list or a pattern."""
    if owner != user or not re.fullmatch(r"\w[\w.@$\\-]*", user):
        raise SchedulerError(f"Job {job_id} belongs to {owner}, not {user!r}. It was left alone.")
