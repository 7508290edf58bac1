"""The board: mutes, the waitlist, account links, storms and people's choices, as one record."""

from dataclasses import dataclass, field
from typing import Literal

from bot.alerts.alert import Alert
from bot.alerts.personal import Follower, Missed, Preferences, Route
from bot.text.cards import Audience

_MAX_MUTES = 1000


@dataclass(frozen=True)
class Mute:
    """Suppresses notifications of new alerts about one target until a set time."""

    kind: Literal["node", "run", "rule", "alert"]  # a snooze is a mute of kind "alert"
    target: str  # a node's or a rule's name, a run's id, or an alert's `identity`
    label: str  # the target as it is shown to people
    until: float
    by: str
    # If set, the mute covers only these accounts' alerts. Only an admin can mute everyone's.
    only_for: tuple[str, ...] = ()
    person: str | None = None  # its author's id in the chat, if that was recorded

    def covers(self, alert: Alert) -> bool:
        subject = alert.subject
        if self.only_for and not (alert.owners and set(alert.owners) <= set(self.only_for)):
            return False
        targets = {"node": subject.nodes, "run": (subject.run,), "rule": (alert.rule,)}
        return self.target in targets.get(self.kind, (alert.identity,))


@dataclass(frozen=True)
class WaitlistEntry:
    """A person's request to be notified when one node has `count` free GPUs."""

    person: str | None  # their id in the chat
    name: str
    count: int
    model: str  # as they typed it; empty for any model
    until: float


@dataclass
class Storm:
    """Many alerts of one rule that are reported in one message."""

    key: str  # also the key of its notice
    family: str  # the grouping key that its alerts share
    rule: str
    audience: Audience
    to: str | None  # the recipient, if the audience is "direct"
    thread: str | None  # for an array job: the first task's alert, under which it is posted
    joined_at: float  # when the latest alert joined
    total: int = 0
    open: int = 0
    listed: dict[str, str] = field(default_factory=dict)  # titles of some open alerts, by their ids
    owners: list[str] = field(default_factory=list)
    owners_told: int = 0  # how many of `owners` have been mentioned
    told_at: float | None = None  # when its message was last posted or edited
    changed: bool = True  # its message is out of date
    escalated: bool = False
    escalation: str | None = None  # the key of its copy in the on-call channel
    acknowledged_by: str | None = None
    traits: list[str] = field(default_factory=list)  # an alert must have all of these to join


@dataclass
class Board:
    """The bot's state that belongs to no single node, run, alert or cancel."""

    mutes: list[Mute] = field(default_factory=list)
    wishes: list[WaitlistEntry] = field(default_factory=list)  # the waitlist
    links: dict[str, str] = field(default_factory=dict)  # ids in the chat, by Unix account
    storms: dict[str, Storm] = field(default_factory=dict)  # by key
    # The accounts that have been told that a plain terminal's output cannot be read.
    told_of_terminal: list[str] = field(default_factory=list)
    preferences: dict[str, Preferences] = field(default_factory=dict)  # by reader
    members: dict[str, str] = field(default_factory=dict)  # the ids of those readers, by email
    followers: list[Follower] = field(default_factory=list)
    routes: dict[str, Route] = field(default_factory=dict)  # by the key of a notice
    # What quiet hours have held back, by reader and then by the key of a notice.
    missed: dict[str, dict[str, Missed]] = field(default_factory=dict)

    def add_mute(self, mute: Mute) -> None:
        """Add a mute, in place of any with the same target and accounts."""
        scope = (mute.kind, mute.target, mute.only_for)
        others = [each for each in self.mutes if (each.kind, each.target, each.only_for) != scope]
        self.mutes[:] = [*others, mute][-_MAX_MUTES:]

    def leave_waitlist(self, person: str | None, name: str) -> None:
        """Remove the person's entry. A name can change, so it counts only outside the chat."""
        self.wishes[:] = [
            each
            for each in self.wishes
            if each.person != person or (person is None and each.name != name)
        ]

    def is_muted(self, alert: Alert, now: float) -> bool:
        return any(mute.until > now and mute.covers(alert) for mute in self.mutes)
