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


@dataclass(frozen=True)
class Alert:
    id: str
    rule: str
    subject: Subject
    state: State
    audience: Audience
    breached_s: float  # when the breach began, on its subject's watched clock
    card: Card | None = None  # as announced
    fired_at: float | None = None
    resolved_at: float | None = None
    kind: str = ""
    explains: tuple[str, ...] = ()  # runs
    said: tuple[str, ...] = ()  # the news that its message and thread already hold


@dataclass(frozen=True)
class AlertChange:
    alert: Alert
    what: Literal["pending", "fired", "updated", "resolved", "dropped"]
