"""What every command is given, and the error with which it refuses."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Protocol

from bot.alerts.authors import is_named_by, with_member_id
from bot.clock import Clock
from bot.engine import Change, Engine
from bot.people.roster import reader_for
from bot.store.records import Store
from collectors.link.base import Ask
from collectors.requests import Answer, Request
from collectors.schedulers.kubernetes.metadata import NO_OWNER

STALE_BUTTON = "That button no longer does anything."


class CommandContext(Protocol):
    """The part of `Bus` that a command may use."""

    @property
    def engine(self) -> Engine:
        """To change state, call one of its methods and pass the result to `commit`."""

    @property
    def store(self) -> Store:
        """For reading what is kept only in the database, such as the audit log."""

    @property
    def clock(self) -> Clock: ...

    @property
    def collectors(self) -> Mapping[str, Ask]:
        """The connected collectors, by node."""

    def commit(self, changes: Iterable[Change]) -> None:
        """Store the changes, then deliver their notices and send their requests."""

    async def ask(self, node: str, request: Request) -> Answer:
        """Send a request to a node's collector, and wait for the answer."""


@dataclass(frozen=True)
class Caller:
    """The person who typed a command or pressed a button.

    Rights come from `accounts`, `admin`, `oncall` and `person`, and never from `name`.
    """

    name: str  # as it is shown in messages and recorded in the audit log
    accounts: frozenset[str] = frozenset()  # the Unix accounts that are mapped to them
    admin: bool = False
    person: str | None = None  # their id in the chat, for direct messages
    oncall: bool = False  # a member of `slack.oncall`, who may read logs and acknowledge alerts
    timezone: str | None = None  # from their profile in the chat, such as "Europe/Berlin"

    def __post_init__(self) -> None:
        # A member of the chat chooses their own name, so it could pass for a Unix account, for the
        # bot or for a policy. Unless a mapping gave them the name, their id is added to it.
        if self.person and not is_named_by(self.name, self.accounts, self.person):
            object.__setattr__(self, "name", with_member_id(self.name, self.person))

    def may_control(self, owner: str | None) -> bool:
        """Whether they are an admin or have this account. `may_act` also admits deputies."""
        return self.admin or owner in self.accounts

    @property
    def reader(self) -> str | None:
        """The reader that stands for them, if they are a member of the chat."""
        return reader_for(self.person) if self.person else None

    @property
    def readers(self) -> frozenset[str]:
        """Everything under which they may be recorded as a watcher or a deputy."""
        return self.accounts | {self.reader} if self.reader else self.accounts


def may_act(engine: Engine, caller: Caller, owner: str | None, run_id: str | None) -> bool:
    """Whether the caller is the owner, an admin, or a deputy for this run or for all of theirs."""
    if caller.may_control(owner):
        return True
    return engine.people.followers.is_deputy(caller.readers, owner, run_id, engine.now)


class CommandError(Exception):
    """A refusal. Its text says what was wrong, whether anything changed, and what to type next."""


def not_allowed(caller: Caller, title: str, owner: str | None) -> str:
    """The refusal for someone who is neither an admin nor the owner of `title`."""
    if owner == NO_OWNER:
        return f"That is not allowed: {title} names no owner, so only an admin can."
    whose = f"{owner}, who owns {title}," if owner else f"the owner of {title}"
    text = f"That is not allowed: only {whose} or an admin can."
    if not caller.accounts:
        text += " Your Slack account is not linked to a Unix account; an admin can link it."
    return text
