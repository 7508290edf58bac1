"""Who is asking, and how a command says no."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Caller:
    name: str
    accounts: frozenset[str] = frozenset()  # the Unix accounts that are known to be theirs
    admin: bool = False
    person: str | None = None  # their id in the chat, for direct messages

    def may_control(self, owner: str | None) -> bool:
        """A shared account has an owner only if the configuration maps it to someone."""
        return self.admin or owner in self.accounts


class CommandError(Exception):
    """Says what was wrong, whether anything changed, and what to type next."""


def not_allowed(caller: Caller, title: str, owner: str | None) -> str:
    whose = f"{owner}, who owns {title}," if owner else f"the owner of {title}"
    unmapped = " Your Slack account is not linked to a Unix account; an admin can link it."
    return f"That is not allowed: only {whose} or an admin can.{unmapped * (not caller.accounts)}"
