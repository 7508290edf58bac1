"""Pending, firing, resolved: keyed by rule and subject."""

import uuid
from collections.abc import Iterable, Iterator
from dataclasses import replace

from bot.alerts import messages
from bot.alerts.alert import Alert, AlertChange, Subject, node_key
from bot.cards import Card, Notice
from bot.rules.base import Finding, Rule, Verdict
from bot.state.run import Run

Outcome = Iterator[AlertChange | Notice]

_MOST_FOLLOW_UPS = 20


class Lifecycle:
    def __init__(self, open_alerts: Iterable[Alert] = ()) -> None:
        self._open: dict[str, dict[str, Alert]] = {}  # by subject, then by rule
        self._users: dict[str, set[str]] = {}  # by node, those whose share has an open alert
        for alert in open_alerts:
            self._keep(alert)

    def __iter__(self) -> Iterator[Alert]:
        return iter([alert for alerts in self._open.values() for alert in alerts.values()])

    def get(self, rule: str, subject_key: str) -> Alert | None:
        alerts = self._open.get(subject_key)
        return alerts.get(rule) if alerts else None

    def firing_on(self, subject_key: str) -> list[str]:
        alerts = self._open.get(subject_key, {})
        return [rule for rule, alert in alerts.items() if alert.state == "firing"]

    def users_on(self, node: str) -> set[str]:
        return self._users.get(node, set())

    def _is_inhibited(self, rule: Rule, subject: Subject) -> bool:
        """A pending alert inhibits too, or the lesser one would win the race to be announced."""
        for name in rule.inhibited_by:
            on_nodes = (self.get(name, node_key(node)) for node in subject.nodes)
            if self.get(name, subject.key) or any(
                a and subject.run in a.explains for a in on_nodes
            ):
                return True
        return False

    def note(
        self,
        name: str,
        rule: Rule,
        subject: Subject,
        finding: Finding,
        *,
        run: Run | None,
        watched_s: float,
        now: float,
    ) -> Outcome:
        """Move the alert on by one finding. `watched_s` is the subject's own clock."""
        alert = self.get(name, subject.key)
        if finding.verdict is Verdict.CLEAR and alert:
            yield from self.close(alert, finding.headline, now)
        if finding.verdict is not Verdict.BREACHED:
            return
        if alert and alert.kind != finding.kind:
            yield from self.close(alert, "", now)
            alert = None
        if alert and alert.state == "firing":
            yield from self._follow_up(alert, finding, run)
            return
        if self._is_inhibited(rule, subject):
            return
        pending = alert or Alert(
            uuid.uuid4().hex, name, subject, "pending", rule.audience, watched_s, kind=finding.kind
        )
        held_s = watched_s - pending.breached_s if finding.held_s is None else finding.held_s
        if held_s >= (rule.wait_s if finding.wait_s is None else finding.wait_s):
            card = messages.announcement(rule, finding, subject, run, now)
            fired = replace(
                pending, subject=subject, state="firing", card=card, fired_at=now, said=finding.news
            )
            fired = replace(fired, explains=tuple(each.id for each in finding.explains))
            yield AlertChange(self._keep(fired), "fired")
            yield messages.main_message(fired)
        elif alert is None:
            yield AlertChange(self._keep(pending), "pending")

    def close(self, alert: Alert, ending: str, now: float, *, urgent: bool = False) -> Outcome:
        """Edits notify nobody, so the thread hears too; with a mention, if it is `urgent`."""
        if alert.card is None:
            yield from self.drop(alert, now)
            return
        self._discard(alert)
        card = messages.resolved(alert, ending, now)
        closed = replace(alert, state="resolved", resolved_at=now, card=card)
        yield AlertChange(closed, "resolved")
        yield messages.main_message(closed)
        told = Card(ending or "It is over.", "trouble" if urgent else "good")
        yield messages.follow_up(closed, "end", replace(told, mention=card.mention * urgent))

    def drop(self, alert: Alert, now: float) -> Outcome:
        """Close it without a word."""
        self._discard(alert)
        yield AlertChange(replace(alert, state="resolved", resolved_at=now), "dropped")

    def _follow_up(self, alert: Alert, finding: Finding, run: Run | None) -> Outcome:
        news = tuple(each for each in finding.news if each not in alert.said)
        if not news or alert.card is None or len(alert.said) >= _MOST_FOLLOW_UPS:
            return
        told = alert.card.mention
        newcomers = tuple(each for each in messages.owners(run, finding) if each not in told)
        card = replace(
            alert.card, title=finding.headline, lines=finding.evidence, mention=told + newcomers
        )
        explains = tuple(dict.fromkeys([*alert.explains, *(each.id for each in finding.explains)]))
        updated = self._keep(replace(alert, card=card, said=alert.said + news, explains=explains))
        yield AlertChange(updated, "updated")
        yield messages.main_message(updated)
        reply = Card(news[0], "trouble", news[1:], mention=newcomers)
        yield messages.follow_up(updated, str(len(updated.said)), reply)

    def _keep(self, alert: Alert) -> Alert:
        self._open.setdefault(alert.subject.key, {})[alert.rule] = alert
        if alert.subject.user:
            self._users.setdefault(alert.subject.nodes[0], set()).add(alert.subject.user)
        return alert

    def _discard(self, alert: Alert) -> None:
        del self._open[alert.subject.key][alert.rule]
        if not self._open[alert.subject.key]:
            del self._open[alert.subject.key]
            self.users_on(alert.subject.nodes[0]).discard(alert.subject.user or "")
