"""What a report needs to know of alerts, and of how soon a person acted on them."""

from dataclasses import dataclass
from typing import Literal

from bot.alerts.alert import Alert
from bot.cancel.record import Cancel


@dataclass(frozen=True)
class AlertRecord:
    """The state of an alert that has fired. A later record with the same id replaces it."""

    id: str
    rule: str
    kind: str
    run: str | None
    node: str
    fired_at: float
    announced_at: float | None  # None if nobody was told, or if the wait cannot be timed
    answered_at: float | None
    closed_at: float | None
    feedback: Literal["right", "wrong", "unanswered"] | None = None  # None if nobody was asked


@dataclass(frozen=True)
class RunAnswer:
    """A person's decision about a run, which answers every alert that was open on it."""

    run: str
    time: float


def alert_record(alert: Alert) -> AlertRecord | None:
    """Return the alert's record, or None if it has not fired."""
    if alert.fired_at is None:
        return None
    # A recurrence inherits its acknowledgement, and an earlier release did not note the time.
    is_untimed = alert.acknowledged_by and alert.answered_at is None
    return AlertRecord(
        id=alert.id,
        rule=alert.rule,
        kind=alert.kind,
        run=alert.subject.run,
        node=alert.subject.nodes[0],
        fired_at=alert.fired_at,
        announced_at=None if is_untimed else alert.announced_at,
        answered_at=alert.answered_at,
        closed_at=alert.resolved_at,
        feedback=_feedback(alert),
    )


def _feedback(alert: Alert) -> Literal["right", "wrong", "unanswered"] | None:
    if alert.feedback:
        return "right" if alert.feedback.right else "wrong"
    # An alert that was muted, or only listed in a storm's message, has put no question to anyone.
    return "unanswered" if alert.asks_feedback and (alert.message or alert.escalated) else None


def answer_in(cancel: Cancel, now: float) -> RunAnswer | None:
    """Return the decision that a cancel shows, unless it is only a policy's."""
    if cancel.run is None or (cancel.policy and not cancel.overruled_by):
        return None
    return RunAnswer(cancel.run, now if cancel.policy else cancel.asked_at)
