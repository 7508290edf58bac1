"""How an alert reads, from its first message to its last edit."""

from dataclasses import replace

from bot.alerts.alert import Alert, Subject
from bot.alerts.board import Storm
from bot.cards import Button, Card, Notice
from bot.clock import time_of_day
from bot.rules.base import Finding, Rule, RunRule
from bot.state import phrases
from bot.state.run import Run
from collectors.units import format_duration

ACKNOWLEDGE, SNOOZE, NORMAL = "acknowledge", "snooze", "normal"
OFFER_CANCEL, SHOW_LOG = "offer_cancel", "show_log"
TEACHABLE = ("stall", "slow", "idle")

_STORM_TITLES = {
    "node_down": "{} nodes are down or unreachable",
    "gpu_fault": "{} nodes have GPU faults",
    "stall": "{} runs have stalled",
    "slow": "{} runs are slow",
    "failed": "{} runs have failed",
    "clash": "{} GPU clashes",
}


def run_buttons(run: Run) -> tuple[Button, ...]:
    log = Button("Log", SHOW_LOG, run.id)
    return (log,) if run.ended_at else (log, Button("Cancel…", OFFER_CANCEL, run.id))


def announcement(
    rule: Rule, finding: Finding, subject: Subject, run: Run | None, now: float
) -> Card:
    mention = (subject.user,) if subject.user else owners(run, finding)
    card = Card(finding.headline, "trouble", finding.evidence, mention=mention)
    if run is None or not (isinstance(rule, RunRule) and rule.about_training):
        return card
    return replace(card, facts=phrases.summary(run, now), buttons=run_buttons(run))


def owners(run: Run | None, finding: Finding) -> tuple[str, ...]:
    runs = [*filter(None, [run]), *finding.involves]
    return tuple(dict.fromkeys(each.user for each in runs if each.user))


def main_message(alert: Alert) -> Notice:
    """One that has joined a storm is edited if it got out first, and is otherwise never posted."""
    assert alert.card and alert.message, "only an alert that was announced has a message"
    card = _resolved(alert, alert.card) if alert.resolved_at else _firing(alert, alert.card)
    card = replace(card, calls_oncall=alert.audience == "oncall")
    return Notice(alert.message, card, alert.audience, to=to(alert), if_posted=bool(alert.storm))


def follow_up(alert: Alert, name: str, card: Card) -> Notice:
    key = f"alert-{alert.id}-{name}"
    return replace(main_message(alert), key=key, card=card, thread=alert.message)


def to(alert: Alert) -> str | None:
    return alert.owners[0] if alert.audience == "direct" and alert.owners else None


def escalation(alert: Alert, now: float) -> Notice:
    assert alert.card and alert.announced_at is not None
    waited = format_duration((alert.resolved_at or now) - alert.announced_at)
    card = main_message(replace(alert, message="-")).card
    if alert.state == "firing" and not alert.acknowledged_by:
        card = replace(card, title=f"Unacknowledged for {waited}: {card.title}")
    card = replace(card, mention=(), calls_oncall=True)
    return Notice(f"alert-{alert.id}-escalated", card, "oncall")


def summary(storm: Storm) -> Notice:
    template = _STORM_TITLES.get(storm.rule, f"{{}} {storm.rule} alerts")
    title = template.format(storm.total) if not storm.thread else f"{storm.total} more of its tasks"
    lines = list(storm.listed.values())
    if storm.open > len(lines):
        lines.append(f"… and {storm.open - len(lines)} more. The `alerts` subcommand lists them.")
    if storm.open < storm.total:
        lines.insert(0, f"{storm.total - storm.open} of {storm.total} resolved.")
    elif not storm.thread:
        lines.insert(0, "So many at once usually have one cause: a file system, a switch, power.")
    card = Card(
        title if storm.open else f"Resolved: {title}",
        "trouble" if storm.open else "good",
        tuple(lines),
        mention=() if storm.thread else tuple(storm.owners),
        calls_oncall=storm.audience == "oncall",
    )
    return Notice(storm.key, card, storm.audience, storm.thread, storm.to)


def _firing(alert: Alert, card: Card) -> Card:
    notes = []
    if alert.acknowledged_by:
        notes.append(f"Acknowledged by {alert.acknowledged_by}.")
    if alert.snoozed_until:
        notes.append(f"Snoozed until {time_of_day(alert.snoozed_until)}.")
    offered = {
        Button("Acknowledge", ACKNOWLEDGE, alert.id): not alert.acknowledged_by,
        Button("Snooze", SNOOZE, alert.id): not alert.snoozed_until and alert.rule != "failed",
        Button("This is normal", NORMAL, alert.id): alert.rule in TEACHABLE,
    }
    buttons = (*(button for button, applies in offered.items() if applies), *card.buttons)
    return replace(card, lines=(*card.lines, *notes), buttons=buttons)


def _resolved(alert: Alert, card: Card) -> Card:
    now = alert.resolved_at or 0
    lasted = format_duration(now - (alert.fired_at or now))
    closing = f"{alert.ending} This alert was resolved after {lasted}, at {time_of_day(now)}."
    lines = (closing.strip(), *card.lines)
    return Card(f"Resolved: {card.title}", "good", lines, mention=card.mention)
