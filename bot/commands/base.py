"""Who is asking, and how a command says no."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Caller:
    name: str
    accounts: frozenset[str] = frozenset()  # the Unix accounts that the configuration gives them
    admin: bool = False


class CommandError(Exception):
    """Says what was wrong, whether anything changed, and what to type next."""
