"""What people have asked of the bot, and the threads that it keeps. It is stored as one record."""

from dataclasses import dataclass, field
from typing import Literal

from bot.alerts.alert import Alert
from bot.cards import Audience


@dataclass(frozen=True)
class Mute:
    kind: Literal["node", "run", "rule", "alert"]
    target: str  # a name, a run's id, or an alert's `identity`
    label: str
    until: float
    by: str
    only_for: tuple[str, ...] = ()  # accounts; someone who is no admin mutes only their own

    def covers(self, alert: Alert) -> bool:
        subject = alert.subject
        if self.only_for and not (alert.owners and set(alert.owners) <= set(self.only_for)):
            return False
        targets = {"node": subject.nodes, "run": (subject.run,), "rule": (alert.rule,)}
        return self.target in targets.get(self.kind, (alert.identity,))


@dataclass(frozen=True)
class Wish:
    """Someone waits for this many free GPUs on one node."""

    person: str | None
    name: str
    count: int
    model: str
    until: float


@dataclass
class Storm:
    """Many alerts of one rule, told in one message."""

    key: str
    family: str
    rule: str
    audience: Audience
    to: str | None
    thread: str | None  # an array's failures go under its first
    joined_at: float
    total: int = 0
    open: int = 0
    listed: dict[str, str] = field(default_factory=dict)  # some of those open, by alert id
    owners: list[str] = field(default_factory=list)
    owners_told: int = 0
    told_at: float | None = None
    changed: bool = True
    escalated: bool = False


@dataclass
class Board:
    mutes: list[Mute] = field(default_factory=list)
    wishes: list[Wish] = field(default_factory=list)
    links: dict[str, str] = field(default_factory=dict)  # Unix accounts' ids in the chat
    storms: dict[str, Storm] = field(default_factory=dict)  # by key

    def is_muted(self, alert: Alert, now: float) -> bool:
        return any(mute.until > now and mute.covers(alert) for mute in self.mutes)
