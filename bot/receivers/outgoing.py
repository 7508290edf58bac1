"""Turns an alert into the plain values that receivers get, which include its severity."""

from dataclasses import replace
from datetime import UTC, datetime

from bot.alerts.alert import Alert
from bot.alerts.board import Storm
from bot.alerts.messages import storm_summary
from bot.config import Severity
from bot.rules.registry import rule_class
from bot.store.deliveries import OutgoingAlert
from bot.text.cards import shorten, strip_control_chars

# These limits keep a webhook's body near the 20 kB that Standard Webhooks advises.
_MAX_CHARACTERS = 500
_MAX_LINES = 20
_MAX_NODES = 64


def severity(alert: Alert) -> Severity:
    """How urgent an alert is. This does not change while the alert is open."""
    if alert.audience == "direct":
        return "info"
    is_urgent = alert.audience == "oncall" or rule_class(alert.rule).means_halted
    return "critical" if is_urgent else "warning"


def outgoing(alert: Alert) -> OutgoingAlert:
    """The alert as it fires. It holds no more than the alert's message in the chat."""
    card, subject = alert.card, alert.subject
    assert card and alert.fired_at is not None, "only an alert that has fired is sent"
    user = next(iter(alert.owners), None) if subject.run else subject.user
    return OutgoingAlert(
        id=alert.id,
        rule=alert.rule,
        severity=severity(alert),
        nodes=tuple(map(plain, subject.nodes[:_MAX_NODES])),
        title=plain(card.title),
        fired_at=alert.fired_at,
        kind=alert.kind,
        run=subject.run and plain(subject.run),
        user=user and plain(user),
        lines=_plain_lines(card.lines),
        facts=tuple((plain(name), plain(value)) for name, value in card.facts),
        acknowledged_by=alert.acknowledged_by and plain(alert.acknowledged_by),
    )


def outgoing_storm(storm: Storm, alert: Alert) -> OutgoingAlert:
    """One notification for all the alerts of a storm, of which `alert` is the first to be sent."""
    first = replace(outgoing(alert), id=storm.key)
    if storm.thread:
        return replace(first, lines=("More tasks of its array job are affected.", *first.lines))
    card = storm_summary(storm).card
    title, lines = plain(card.title), _plain_lines(card.lines)
    return OutgoingAlert(
        storm.key, first.rule, first.severity, first.nodes, title, first.fired_at, lines=lines
    )


def sample_alert(node: str, now: float) -> OutgoingAlert:
    """The alert that `gpuward doctor --send-test` sends."""
    lines = (f"Someone ran gpuward doctor on {node}. Nothing is wrong.",)
    title = "Test alert from gpuward"
    return OutgoingAlert(f"test-{now:.0f}", "test", "info", (node,), title, now, lines=lines)


def description(alert: OutgoingAlert) -> str:
    """The text below an alert's title: how it ended, or else its evidence and its facts."""
    if alert.ended_at is not None and alert.ending:
        return alert.ending
    return "\n".join([*alert.lines, *(f"{name}: {value}" for name, value in alert.facts)])


def plain(text: str) -> str:
    """The text as one line of a limited length, without control characters."""
    return shorten(strip_control_chars(text), _MAX_CHARACTERS)


def timestamp(moment: float) -> str:
    """Format a Unix time as RFC 3339 does."""
    return datetime.fromtimestamp(moment, UTC).isoformat(timespec="milliseconds")[:-6] + "Z"


def _plain_lines(lines: tuple[str, ...]) -> tuple[str, ...]:
    if len(lines) > _MAX_LINES:
        lines = (*lines[: _MAX_LINES - 1], "…")
    return tuple(map(plain, lines))
