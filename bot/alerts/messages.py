"""The wording and buttons of an alert's messages: firing, follow-up, escalation and resolved."""

import re
from dataclasses import replace
from itertools import chain

from bot.alerts import feedback
from bot.alerts.alert import Alert, Diagnosis, Subject
from bot.alerts.board import Storm
from bot.clock import time_of_day
from bot.rules.base import Finding, Rule, RunRule
from bot.rules.registry import RULES_WITH_NORMAL_BUTTON, rule_class
from bot.state.run import Run
from bot.text import phrases
from bot.text.cards import Button, Card, Notice, shorten
from collectors.common.units import format_duration

# The actions of buttons. Posted messages hold these values, so they must not change.
ACKNOWLEDGE, SNOOZE, NORMAL = "acknowledge", "snooze", "normal"
OFFER_CANCEL, OFFER_RESTART, SHOW_LOG = "offer_cancel", "offer_restart", "show_log"

_MAX_SUMMARY_CHARACTERS = 160
_NAMED_RANKS = re.compile(r"\brank (\d+(?:, \d+)*)", re.IGNORECASE)


def run_buttons(run: Run) -> tuple[Button, ...]:
    """The Log button, and the Cancel button while the run is live."""
    log = Button("Log", SHOW_LOG, run.id)
    return (log,) if run.ended_at else (log, Button("Cancel…", OFFER_CANCEL, run.id))


def alert_card(rule: Rule, finding: Finding, subject: Subject, run: Run | None, now: float) -> Card:
    """The card of an alert that has just fired."""
    mention = (subject.user,) if subject.user else owners(run, finding)
    card = Card(
        finding.headline, "trouble", finding.evidence, mention=mention, buttons=finding.buttons
    )
    if run is None or not (isinstance(rule, RunRule) and rule.about_training):
        return card
    buttons = (*card.buttons, *run_buttons(run))
    has_collector = any(part.has_collector for part in run.parts)
    if rule.offers_restart and has_collector and not (run.interactive or run.before_gpus):
        buttons += (Button("Restart…", OFFER_RESTART, run.id),)
    return replace(card, facts=phrases.summary(run, now), buttons=buttons)


def with_diagnosis(evidence: tuple[str, ...], diagnosis: Diagnosis | None) -> tuple[str, ...]:
    """An alert's lines: the suspect, the rule's evidence, and the diagnosis's notes.

    A rule can only infer a rank from the load on the GPUs. If the diagnosis has a suspect, a line
    that names another rank is left out.
    """
    if diagnosis is None or diagnosis.suspect is None:
        return (*evidence, *(diagnosis.notes if diagnosis else ()))
    agreeing = (
        line for line in evidence if set(_NAMED_RANKS.findall(line)) <= {str(diagnosis.rank)}
    )
    return (diagnosis.suspect, *agreeing, *diagnosis.notes)


def with_crash_count(alert: Alert) -> Card:
    """The card of a failure that has just continued a crash loop."""
    assert alert.card
    title = f"{alert.card.title}, {alert.crashes:,} times in a row"
    note = "It is in a crash loop. This message shows its latest crash."
    return replace(alert.card, title=title, lines=(*alert.card.lines, note))


def owners(run: Run | None, finding: Finding) -> tuple[str, ...]:
    """The accounts to mention: the run's owner, then the owners of the other runs involved."""
    runs = (run, *finding.involves) if run else finding.involves
    return tuple(dict.fromkeys(each.user for each in runs if each.user))


def main_message(alert: Alert) -> Notice:
    """The current version of an alert's own message.

    For an alert in a storm, the notice only edits a message that was posted before the storm began.
    """
    assert alert.card and alert.message, "only an alert that was announced has a message"
    card = _resolved(alert, alert.card) if alert.resolved_at else _firing(alert, alert.card)
    card = replace(card, calls_oncall=alert.audience == "oncall", menus=feedback.question(alert))
    return Notice(
        alert.message,
        card,
        alert.audience,
        to=recipient(alert),
        if_posted=bool(alert.storm),
        topic=alert.rule,
        runs=(alert.subject.run,) if alert.subject.run else alert.explains,
    )


def follow_up(alert: Alert, name: str, card: Card) -> Notice:
    """A reply in the alert's thread. `name` tells it from the alert's other replies."""
    key = f"alert-{alert.id}-{name}"
    if alert.card and (card.mention or card.calls_oncall):
        # The reply reaches a phone without the message above it.
        card = replace(card, summary=alert.card.title)
    return replace(main_message(alert), key=key, card=card, thread=alert.message)


def recipient(alert: Alert) -> str | None:
    """The account that gets the alert as a direct message, or None if it goes to a channel."""
    return alert.owners[0] if alert.audience == "direct" and alert.owners else None


def escalation(alert: Alert, now: float, *, dropped: bool = False) -> Notice:
    """The copy of an unacknowledged alert that goes to whoever is on call.

    A storm has a copy of its own, so for an alert in a storm the notice only edits.
    """
    assert alert.card and alert.announced_at is not None
    waited = format_duration((alert.resolved_at or now) - alert.announced_at)
    card = main_message(replace(alert, message="-")).card
    if alert.state == "firing" and not alert.acknowledged_by:
        card = replace(card, title=f"Unacknowledged for {waited}: {card.title}")
    elif dropped:  # a failure, which has no recovery to report
        card = Card(f"Closed: {alert.card.title}", lines=alert.card.lines, facts=alert.card.facts)
    card = replace(card, mention=(), calls_oncall=True)
    # All alerts of a crash loop share the first one's message.
    first = alert.message if alert.crashes > 1 else f"alert-{alert.id}"
    key = f"{first}-escalated"
    return Notice(key, card, "oncall", if_posted=bool(alert.storm), topic=alert.rule)


def storm_escalation(storm: Storm) -> Notice:
    """The copy of a storm's message that goes to whoever is on call."""
    assert storm.escalation
    card = replace(storm_summary(storm).card, mention=(), calls_oncall=True)
    if storm.open and not storm.acknowledged_by:
        card = replace(card, title=f"Unacknowledged: {card.title}")
    return Notice(storm.escalation, card, "oncall")


def storm_summary(storm: Storm) -> Notice:
    """The current version of a storm's message."""
    if storm.thread:
        title = f"{storm.total} more of its tasks"
    elif template := rule_class(storm.rule).storm_title:
        title = template.format(storm.total)
    else:
        title = f"{storm.total} {storm.rule} alerts"
    lines = list(storm.listed.values())
    if storm.open > len(lines):
        lines.append(f"… and {storm.open - len(lines)} more. The `alerts` subcommand lists them.")
    if storm.open < storm.total:
        lines.insert(0, f"{storm.total - storm.open} of {storm.total} resolved.")
    elif not storm.thread:
        lines.insert(0, "So many at once usually have one cause: a file system, a switch, power.")
    buttons: tuple[Button, ...] = ()
    if storm.acknowledged_by:
        lines.append(f"Acknowledged by {storm.acknowledged_by}.")
    elif storm.open:
        buttons = (Button("Acknowledge", ACKNOWLEDGE, storm.key),)
    whose = f"Owners: {phrases.listed(storm.owners)}." if storm.owners else ""
    example = next((f"Among them: {each}" for each in storm.listed.values()), "")
    card = Card(
        title if storm.open else f"Resolved: {title}",
        "trouble" if storm.open else "good",
        tuple(lines),
        mention=() if storm.thread else tuple(storm.owners),
        calls_oncall=storm.audience == "oncall",
        buttons=buttons,
        summary=" ".join(filter(None, (whose, example))),
    )
    return Notice(storm.key, card, storm.audience, storm.thread, storm.to, topic=storm.rule)


def _firing(alert: Alert, card: Card) -> Card:
    notes, buttons = [], []
    if alert.acknowledged_by:
        notes.append(f"Acknowledged by {alert.acknowledged_by}.")
    else:
        buttons.append(Button("Acknowledge", ACKNOWLEDGE, alert.id))
    if alert.snoozed_until:
        notes.append(f"Snoozed until {time_of_day(alert.snoozed_until)}.")
    elif rule_class(alert.rule).can_snooze:
        buttons.append(Button("Snooze", SNOOZE, alert.id))
    if alert.rule in RULES_WITH_NORMAL_BUTTON:
        buttons.append(Button("This is normal", NORMAL, alert.id))
    return replace(
        card,
        lines=(*card.lines, *notes),
        buttons=(*buttons, *card.buttons),
        summary=_summary(card),
    )


def _summary(card: Card) -> str:
    """The line that a push notification adds to the title: the suspect, or the first evidence."""
    suspects = (line for line in card.lines if line.startswith("Suspect"))
    line = next(chain(suspects, card.lines), "")
    if line.startswith("Cause:"):  # it names only the kind of error, and the next line quotes it
        line = " ".join(card.lines[:2])
    return shorten(line, _MAX_SUMMARY_CHARACTERS)


def _resolved(alert: Alert, card: Card) -> Card:
    now = alert.resolved_at or 0
    lasted = format_duration(now - (alert.fired_at or now))
    closing = f"{alert.ending} This alert was resolved after {lasted}, at {time_of_day(now)}."
    lines = (closing.strip(), *card.lines)
    return Card(f"Resolved: {card.title}", "good", lines, mention=card.mention)
