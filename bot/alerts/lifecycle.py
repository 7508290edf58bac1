"""Pending, firing, resolved: keyed by rule and subject."""

import uuid
from collections.abc import Iterable, Iterator
from dataclasses import replace

from bot.alerts import messages
from bot.alerts.alert import Alert, AlertChange, Subject, node_key
from bot.cards import Card
from bot.rules.base import Finding, Rule, Verdict
from bot.state.run import Run

_MOST_FOLLOW_UPS = 20


class Lifecycle:
    def __init__(self, open_alerts: Iterable[Alert] = ()) -> None:
        self.by_id: dict[str, Alert] = {}
        self._open: dict[str, dict[str, Alert]] = {}  # by subject, then by rule
        self._users: dict[str, set[str]] = {}  # by node, those whose share has an open alert
        for alert in open_alerts:
            self._keep(alert)

    def __iter__(self) -> Iterator[Alert]:
        return iter(list(self.by_id.values()))

    def get(self, rule: str, subject_key: str) -> Alert | None:
        alerts = self._open.get(subject_key)
        return alerts.get(rule) if alerts else None

    def firing_on(self, subject_key: str) -> list[str]:
        alerts = self._open.get(subject_key, {})
        return [rule for rule, alert in alerts.items() if alert.state == "firing"]

    def users_on(self, node: str) -> set[str]:
        return self._users.get(node, set())

    def note(
        self,
        name: str,
        rule: Rule,
        subject: Subject,
        finding: Finding,
        run: Run | None,
        watched_s: float,
        now: float,
    ) -> Iterator[AlertChange]:
        """Move the alert on by one finding. `watched_s` is the subject's own clock."""
        alert = self.get(name, subject.key)
        if finding.verdict is Verdict.CLEAR and alert:
            yield self.close(alert, finding.headline, now)
        if finding.verdict is not Verdict.BREACHED:
            return
        if alert and alert.kind != finding.kind:
            yield self.close(alert, "", now)
            alert = None
        if alert and alert.state == "firing":
            yield from _follow_up(alert, finding, run)
            return
        if self._is_inhibited(rule, subject):
            return
        is_new, key = alert is None, uuid.uuid4().hex
        alert = alert or Alert(
            key, name, subject, "pending", rule.audience, watched_s, finding.kind
        )
        self._keep(alert)
        held_s = watched_s - alert.breached_s if finding.held_s is None else finding.held_s
        if held_s >= (rule.wait_s if finding.wait_s is None else finding.wait_s):
            _fire(alert, messages.announcement(rule, finding, subject, run, now), finding, run, now)
            alert.subject = subject
            yield AlertChange(alert, "fired")
        elif is_new:
            yield AlertChange(alert, "pending")

    def close(self, alert: Alert, ending: str, now: float, *, urgent: bool = False) -> AlertChange:
        """Edits notify nobody, so the thread hears too; with a mention, if it is `urgent`."""
        if alert.card is None:
            return self.drop(alert, now)
        self._discard(alert, now)
        alert.ending = ending
        told = Card(ending or "It is over.", "trouble" if urgent else "good")
        return AlertChange(alert, "resolved", replace(told, mention=alert.owners * urgent))

    def drop(self, alert: Alert, now: float) -> AlertChange:
        """Close it without a word."""
        self._discard(alert, now)
        return AlertChange(alert, "dropped")

    def _is_inhibited(self, rule: Rule, subject: Subject) -> bool:
        """A pending alert inhibits too, or the lesser one would win the race to be announced."""
        for name in rule.inhibited_by:
            on_nodes = filter(None, (self.get(name, node_key(node)) for node in subject.nodes))
            if self.get(name, subject.key) or any(subject.run in a.explains for a in on_nodes):
                return True
        return False

    def _keep(self, alert: Alert) -> None:
        self.by_id[alert.id] = self._open.setdefault(alert.subject.key, {})[alert.rule] = alert
        if alert.subject.user:
            self._users.setdefault(alert.subject.nodes[0], set()).add(alert.subject.user)

    def _discard(self, alert: Alert, now: float) -> None:
        alert.state, alert.resolved_at = "resolved", now
        del self.by_id[alert.id], self._open[alert.subject.key][alert.rule]
        if not self._open[alert.subject.key]:
            del self._open[alert.subject.key]
            users = self.users_on(node := alert.subject.nodes[0])
            users.discard(alert.subject.user or "")
            if not users:
                self._users.pop(node, None)


def _fire(alert: Alert, card: Card, finding: Finding, run: Run | None, now: float) -> None:
    alert.state, alert.card, alert.fired_at, alert.said = "firing", card, now, finding.news
    alert.explains = tuple(each.id for each in finding.explains)
    if run:
        alert.gpus, alert.array = len(run.gpus), run.array


def _follow_up(alert: Alert, finding: Finding, run: Run | None) -> Iterator[AlertChange]:
    news = tuple(each for each in finding.news if each not in alert.said)
    if not news or alert.card is None or len(alert.said) >= _MOST_FOLLOW_UPS:
        return
    told = alert.owners
    newcomers = tuple(each for each in messages.owners(run, finding) if each not in told)
    alert.card = replace(
        alert.card, title=finding.headline, lines=finding.evidence, mention=told + newcomers
    )
    alert.said += news
    alert.explains += tuple(each.id for each in finding.explains if each.id not in alert.explains)
    yield AlertChange(alert, "updated", Card(news[0], "trouble", news[1:], mention=newcomers))
