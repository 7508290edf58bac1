"""An alert, its subject, and a change to an alert."""

from dataclasses import dataclass
from typing import Literal

from bot.text.cards import Audience, Card

State = Literal["pending", "firing", "resolved"]


@dataclass(frozen=True)
class Subject:
    """What an alert is about: a run, a node, or one user's share of a node."""

    run: str | None
    nodes: tuple[str, ...]
    user: str | None = None

    @property
    def key(self) -> str:
        """A string that identifies the subject. Each rule has at most one open alert per key."""
        if self.run:
            return run_key(self.run)
        return node_key(self.nodes[0]) + (f" user {self.user}" if self.user else "")


def run_key(run_id: str) -> str:
    """The `Subject.key` of a run."""
    return f"run {run_id}"


def node_key(name: str) -> str:
    """The `Subject.key` of a node."""
    return f"node {name}"


@dataclass(frozen=True)
class Diagnosis:
    """What a comparison of a run's ranks has shown. Anyone may read it, so it holds no code."""

    suspect: str | None = None  # the sentence that names the stuck rank, if one stands out
    rank: int | None = None  # that rank's number, if it is known
    notes: tuple[str, ...] = ()
    complete: bool = True  # false if a rank or a node could not be read

    @property
    def lines(self) -> tuple[str, ...]:
        return (self.suspect, *self.notes) if self.suspect else self.notes


@dataclass(frozen=True)
class Feedback:
    """A person's answer to "Was this right?"."""

    right: bool
    by: str


@dataclass
class Alert:
    """One breach of one rule by one subject, from pending to resolved. It is stored."""

    id: str
    rule: str
    subject: Subject
    state: State
    audience: Audience
    breached_s: float  # when the breach began, in the subject's watched time
    kind: str = ""  # see `Finding.kind`
    card: Card | None = None  # its message while it fires; None while it is pending
    fired_at: float | None = None
    resolved_at: float | None = None
    ending: str = ""  # the sentence that says how it was resolved
    explains: tuple[str, ...] = ()  # ids of the runs whose own alerts it inhibits
    said: tuple[str, ...] = ()  # the items of `Finding.news` that have been posted
    gpus: int = 0  # how many GPUs its run held when it fired
    array: str | None = None  # the array job that its run is a task of

    # Notification state:
    announced_at: float | None = None  # None while it is pending, or if it fired while muted
    message: str | None = None  # the key of its notice, which a recurrence reuses
    recurrence: int = 0  # how many earlier alerts used that notice
    storm: str | None = None  # the key of the storm that it is reported in
    acknowledged_by: str | None = None
    snoozed_until: float | None = None
    escalated: bool = False

    diagnosis: Diagnosis | None = None  # its lines are also in `card`
    answered_at: float | None = None  # when a person first pressed one of its buttons
    asks_feedback: bool = False  # its messages ask "Was this right?"
    feedback: Feedback | None = None  # the latest answer
    called_normal: bool = False  # "This is normal" resolved it, so the breach may have gone on
    traits: tuple[str, ...] = ()  # for a failure: its owner, its sweep and its cause
    crashes: int = 1  # for a failure: its number in a crash loop

    @property
    def identity(self) -> str:
        """A key that stays the same when the alert resolves and fires again, unlike `id`."""
        return f"{self.rule} {self.kind} {self.subject.key}"

    @property
    def owners(self) -> tuple[str, ...]:
        """The Unix accounts that the alert mentions."""
        return self.card.mention if self.card else ()


@dataclass(frozen=True)
class AlertChange:
    """A change to an alert, to be stored and perhaps notified.

    "dropped" closes the alert with no message. "handled" changes only its notification state.
    """

    alert: Alert
    what: Literal["pending", "fired", "updated", "resolved", "dropped", "handled"]
    news: Card | None = None  # a reply to post in the alert's thread
