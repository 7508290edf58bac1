"""Parses the lists of ssh hosts that users write in settings and on the command line."""

import ipaddress
import re
from collections.abc import Iterable

from collectors.common.hostlist import TooManyHostsError, expand_pattern, ranges_in

MAX_HOSTS = 4096

_RANGE = re.compile(r"([0-9]{1,9})(?:-([0-9]{1,9}))?")
# Commas and spaces separate patterns, except within brackets.
_PATTERN = re.compile(r"(?:\[[^\]]*\]|[^,\s])+")
# No leading dash, so that ssh cannot take a host for an option.
_USER = re.compile(r"\w[\w.@-]{0,99}", re.ASCII)
_NAME = re.compile(r"\w[\w.-]{0,199}", re.ASCII)


def expand_hosts(patterns: Iterable[str]) -> list[str]:
    """Expand patterns such as `ana@gpu[01-16]` into hosts, in order and without repeats.

    Raises ValueError with a message for the user.
    """
    by_node: dict[str, str] = {}
    # An entry may hold several patterns, or half of a pattern that was split at a comma within
    # its brackets. Joining the entries first handles both.
    for pattern in _PATTERN.findall(",".join(patterns)):
        for host in _expand(pattern):
            if (other := by_node.setdefault(node_name(host), host)) != host:
                raise ValueError(
                    f"`{other}` and `{host}` would both be the node `{node_name(host)}`. "
                    "List it once, or give one of them another name in ~/.ssh/config."
                )
            if len(by_node) > MAX_HOSTS:
                raise ValueError(f"There are over {MAX_HOSTS} hosts with `{pattern}`. List fewer.")
    return list(by_node.values())


def node_name(host: str) -> str:
    """Return the host's node name: its IP address, or its short name as schedulers use it."""
    name = host.rpartition("@")[2]
    return name if _is_address(name) else name.partition(".")[0]


def _expand(pattern: str) -> list[str]:
    for text in ranges_in(pattern):
        if not _is_rising_range(text):
            raise ValueError(
                f"`{pattern}` has a bad range, `{text}`. Write rising numbers, as in gpu[1-3,7]."
            )
    try:
        hosts = expand_pattern(pattern, MAX_HOSTS)
    except TooManyHostsError:
        raise ValueError(f"`{pattern}` makes more than {MAX_HOSTS} hosts. Narrow it.") from None
    if not all(map(_is_host, hosts)):
        raise ValueError(
            f"`{pattern}` is not a host. Write it as gpu1, ana@gpu1 or gpu[01-16]; "
            "ports and other options belong in ~/.ssh/config."
        )
    return hosts


def _is_rising_range(text: str) -> bool:
    found = _RANGE.fullmatch(text)
    return found is not None and int(found[1]) <= int(found[2] or found[1])


def _is_host(host: str) -> bool:
    user, at, name = host.rpartition("@")
    if at and not _USER.fullmatch(user):
        return False
    return bool(_NAME.fullmatch(name)) or _is_address(name)


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return "%" not in name  # an IPv6 zone (`fe80::1%eth0`) may hold any text, so it is refused
