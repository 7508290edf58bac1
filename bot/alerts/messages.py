"""How an alert reads, from its first message to its last edit."""

from dataclasses import replace

from bot.alerts.alert import Alert, Subject
from bot.cards import Button, Card, Notice
from bot.clock import time_of_day
from bot.rules.base import Finding, Rule, RunRule
from bot.state import phrases
from bot.state.run import Run
from collectors.units import format_duration

OFFER_CANCEL = "offer_cancel"
SHOW_LOG = "show_log"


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
    assert alert.card, "only an alert that has fired has a message"
    return Notice(f"alert-{alert.id}", alert.card, alert.audience)


def follow_up(alert: Alert, name: str, card: Card) -> Notice:
    thread = main_message(alert).key
    return Notice(f"{thread}-{name}", card, alert.audience, thread)


def resolved(alert: Alert, ending: str, now: float) -> Card:
    assert alert.card and alert.fired_at is not None
    lasted = format_duration(now - alert.fired_at)
    closing = f"{ending} This alert was resolved after {lasted}, at {time_of_day(now)}.".strip()
    return replace(
        alert.card,
        title=f"Resolved: {alert.card.title}",
        tone="good",
        lines=(closing, *alert.card.lines),
        facts=(),
        buttons=(),
    )
