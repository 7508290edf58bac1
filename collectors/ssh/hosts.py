"""Lists of hosts, as people write them."""

import ipaddress
import re
from collections.abc import Iterable, Iterator
from itertools import islice, product

MOST_HOSTS = 4096

_BRACKETS = re.compile(r"\[([^\[\]]*)\]")
_RANGE = re.compile(r"([0-9]{1,9})(?:-([0-9]{1,9}))?")
_OUTSIDE_BRACKETS = re.compile(r"(?:\[[^\]]*\]|[^,\s])+")
# No leading dash, so that ssh cannot take a host for an option.
_USER, _NAME = re.compile(r"\w[\w.@-]{0,99}", re.ASCII), re.compile(r"\w[\w.-]{0,199}", re.ASCII)


def expand_hosts(patterns: Iterable[str]) -> list[str]:
    """Each host once, in order. Raises ValueError."""
    by_node: dict[str, str] = {}
    # An entry may be a list itself, or a piece of one that was split within its brackets.
    for pattern in _OUTSIDE_BRACKETS.findall(",".join(patterns)):
        for host in _expand(pattern):
            if (other := by_node.setdefault(node_name(host), host)) != host:
                raise ValueError(
                    f"`{other}` and `{host}` would both be the node `{node_name(host)}`. "
                    "List it once, or give one of them another name in ~/.ssh/config."
                )
            if len(by_node) > MOST_HOSTS:
                raise ValueError(f"There are over {MOST_HOSTS} hosts with `{pattern}`. List fewer.")
    return list(by_node.values())


def node_name(host: str) -> str:
    """Its short name, by which a scheduler knows it too."""
    name = host.rpartition("@")[2]
    return name if _is_address(name) else name.partition(".")[0]


def _expand(pattern: str) -> Iterator[str]:
    pieces = _BRACKETS.split(pattern)  # text, then what is in brackets, in turn
    choices = [
        list(islice(_numbers(piece, pattern), MOST_HOSTS + 1)) if position % 2 else [piece]
        for position, piece in enumerate(pieces)
    ]
    for count, host in enumerate(map("".join, product(*choices))):
        user, at, name = host.rpartition("@")
        if (at and not _USER.fullmatch(user)) or not (_NAME.fullmatch(name) or _is_address(name)):
            raise ValueError(
                f"`{pattern}` is not a host. Write it as gpu1, ana@gpu1 or gpu[01-16]; "
                "ports and other options belong in ~/.ssh/config."
            )
        if count >= MOST_HOSTS:
            raise ValueError(f"`{pattern}` makes more than {MOST_HOSTS} hosts. Narrow it.")
        yield host


def _numbers(ranges: str, pattern: str) -> Iterator[str]:
    for part in ranges.split(","):
        found = _RANGE.fullmatch(part.strip())
        if not found or int(found[2] or found[1]) < int(found[1]):
            raise ValueError(
                f"`{pattern}` has a bad range, `{part}`. Write rising numbers, as in gpu[1-3,7]."
            )
        for number in range(int(found[1]), int(found[2] or found[1]) + 1):
            yield str(number).zfill(len(found[1]))


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return "%" not in name  # a zone may hold any text
