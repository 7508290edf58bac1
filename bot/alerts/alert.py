"""An alert, and a change to one."""

from dataclasses import dataclass
from typing import Literal

from bot.cards import Audience, Card

State = Literal["pending", "firing", "resolved"]


@dataclass(frozen=True)
class Subject:
    """A run; or else a node, or one user's share of it."""

    run: str | None
    nodes: tuple[str, ...]
    user: str | None = None

    @property
    def key(self) -> str:
        if self.run:
            return run_key(self.run)
        return node_key(self.nodes[0]) + (f" user {self.user}" if self.user else "")


def run_key(run_id: str) -> str:
    return f"run {run_id}"


def node_key(name: str) -> str:
    return f"node {name}"


@dataclass
class Alert:
    id: str
    rule: str
    subject: Subject
    state: State
    audience: Audience
    breached_s: float  # when the breach began, on its subject's watched clock
    kind: str = ""
    card: Card | None = None  # what it says while it fires
    fired_at: float | None = None
    resolved_at: float | None = None
    ending: str = ""
    explains: tuple[str, ...] = ()  # runs
    said: tuple[str, ...] = ()  # the news that its message and thread already hold
    gpus: int = 0
    array: str | None = None  # the array job that its run is a task of

    # How it has been told:
    announced_at: float | None = None
    message: str | None = None  # the key of its own, which a recurrence shares
    recurrence: int = 0
    storm: str | None = None
    acknowledged_by: str | None = None
    snoozed_until: float | None = None
    escalated: bool = False

    @property
    def identity(self) -> str:
        """The same for each recurrence."""
        return f"{self.rule} {self.kind} {self.subject.key}"

    @property
    def owners(self) -> tuple[str, ...]:
        return self.card.mention if self.card else ()


@dataclass(frozen=True)
class AlertChange:
    alert: Alert
    what: Literal["pending", "fired", "updated", "resolved", "dropped", "handled"]
    news: Card | None = None  # for its thread
