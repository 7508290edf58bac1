"""Moves alerts from pending to firing to resolved, in the same way for every rule."""

import uuid
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from bot.alerts import messages
from bot.alerts.alert import Alert, AlertChange, Diagnosis, Subject
from bot.rules.base import Finding, Rule, RunRule, Verdict
from bot.state.run import Run
from bot.text.cards import Card

_MAX_FOLLOW_UPS = 20
# News that comes this soon after an alert has fired is the same incident, so calls nobody again.
_SAME_INCIDENT_S = 600.0
_NO_ALERTS: Mapping[str, Alert] = {}


class Lifecycle:
    """The open alerts, pending or firing. There is at most one for each rule and subject."""

    def __init__(self, open_alerts: Iterable[Alert] = ()) -> None:
        self.by_id: dict[str, Alert] = {}
        self._open: dict[str, dict[str, Alert]] = {}  # by subject, then by rule
        self._users: dict[str, set[str]] = {}  # by node: users whose share has an open alert
        self._on_nodes: dict[str, dict[str, Alert]] = {}  # nodes' own alerts, by rule and then node
        for alert in open_alerts:
            self._keep(alert)

    def __iter__(self) -> Iterator[Alert]:
        return iter(list(self.by_id.values()))

    def get(self, rule: str, subject_key: str) -> Alert | None:
        alerts = self._open.get(subject_key)
        return alerts.get(rule) if alerts else None

    def by_node(self, rule: str) -> Mapping[str, Alert]:
        """The open alerts of a `NodeRule`, by node."""
        return self._on_nodes.get(rule, _NO_ALERTS)

    def firing_on(self, subject_key: str) -> list[str]:
        """The names of the rules that are firing for a subject."""
        alerts = self._open.get(subject_key, {})
        return [rule for rule, alert in alerts.items() if alert.state == "firing"]

    def users_on(self, node: str) -> set[str]:
        """The users with an open `ShareRule` alert on a node."""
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
        """Apply one finding of the rule `name`. `watched_s` is the subject's watched time."""
        alert = self.get(name, subject.key)
        if finding.verdict is Verdict.CLEAR and alert:
            yield self.close(alert, finding.headline, now)
        if finding.verdict is not Verdict.BREACHED:
            return
        if alert and alert.kind != finding.kind:
            yield self.close(alert, "", now)
            alert = None
        if alert and alert.state == "firing":
            if isinstance(rule, RunRule) and not rule.about_training:
                yield from _follow_buttons(alert, finding)
            yield from _follow_up(alert, finding, run, now)
            return
        if self._is_inhibited(rule, subject):
            return
        is_new = alert is None
        audience = finding.audience or rule.audience
        alert = alert or Alert(
            uuid.uuid4().hex, name, subject, "pending", audience, watched_s, finding.kind
        )
        self._keep(alert)
        held_s = watched_s - alert.breached_s if finding.held_s is None else finding.held_s
        if held_s >= (rule.wait_s if finding.wait_s is None else finding.wait_s):
            _fire(alert, messages.alert_card(rule, finding, subject, run, now), finding, run, now)
            alert.subject = subject
            yield AlertChange(alert, "fired")
        elif is_new:
            yield AlertChange(alert, "pending")

    def close(self, alert: Alert, ending: str, now: float, *, urgent: bool = False) -> AlertChange:
        """Resolve an alert with the text `ending`, or drop it if it never fired.

        An edit notifies nobody, so the text is also posted as a reply. If `urgent`, that reply
        mentions the owners.
        """
        if alert.card is None:
            return self.drop(alert, now)
        self._discard(alert, now)
        alert.ending = ending
        text = ending or "This alert is resolved."
        reply = Card(text, "trouble", mention=alert.owners) if urgent else Card(text, "good")
        return AlertChange(alert, "resolved", reply)

    def drop(self, alert: Alert, now: float) -> AlertChange:
        """Close an alert without any message."""
        self._discard(alert, now)
        return AlertChange(alert, "dropped")

    def _is_inhibited(self, rule: Rule, subject: Subject) -> bool:
        # A pending alert inhibits too. Otherwise the rule with the shorter wait would fire first.
        for name in rule.inhibited_by:
            on_nodes = filter(None, map(self.by_node(name).get, subject.nodes))
            if self.get(name, subject.key) or any(subject.run in a.explains for a in on_nodes):
                return True
        return False

    def _keep(self, alert: Alert) -> None:
        self.by_id[alert.id] = self._open.setdefault(alert.subject.key, {})[alert.rule] = alert
        if alert.subject.user:
            self._users.setdefault(alert.subject.nodes[0], set()).add(alert.subject.user)
        elif not alert.subject.run:
            self._on_nodes.setdefault(alert.rule, {})[alert.subject.nodes[0]] = alert

    def _discard(self, alert: Alert, now: float) -> None:
        alert.state, alert.resolved_at = "resolved", now
        del self.by_id[alert.id], self._open[alert.subject.key][alert.rule]
        if not (alert.subject.run or alert.subject.user):
            del self._on_nodes[alert.rule][alert.subject.nodes[0]]
        if not self._open[alert.subject.key]:
            del self._open[alert.subject.key]
            users = self.users_on(node := alert.subject.nodes[0])
            users.discard(alert.subject.user or "")
            if not users:
                self._users.pop(node, None)


def add_diagnosis(alert: Alert, diagnosis: Diagnosis, *, reply: bool) -> AlertChange:
    """Put a diagnosis in a firing alert's message, in place of any earlier one.

    An edit notifies nobody, so with `reply` a suspect is also named in the alert's thread.
    """
    assert alert.card, "only a firing alert has a diagnosis"
    earlier = alert.diagnosis.lines if alert.diagnosis else ()
    evidence = tuple(line for line in alert.card.lines if line not in earlier)
    alert.card = replace(alert.card, lines=messages.with_diagnosis(evidence, diagnosis))
    alert.diagnosis = diagnosis
    if not (reply and diagnosis.suspect):
        return AlertChange(alert, "updated")
    alert.said += (diagnosis.suspect,)
    return AlertChange(alert, "updated", Card(diagnosis.suspect, "trouble", diagnosis.notes))


def _fire(alert: Alert, card: Card, finding: Finding, run: Run | None, now: float) -> None:
    alert.state, alert.card, alert.fired_at, alert.said = "firing", card, now, finding.news
    alert.explains = tuple(each.id for each in finding.explains)
    if run:
        alert.gpus, alert.array = len(run.gpus or run.last_gpus), run.array


def _follow_buttons(alert: Alert, finding: Finding) -> Iterator[AlertChange]:
    """Edit an alert whose buttons are all its finding's, if those have changed.

    A clash has a button for each newcomer, and a newcomer can leave without any news.
    """
    if alert.card and alert.card.buttons != finding.buttons:
        alert.card = replace(
            alert.card, title=finding.headline, lines=finding.evidence, buttons=finding.buttons
        )
        yield AlertChange(alert, "updated")


def _follow_up(
    alert: Alert, finding: Finding, run: Run | None, now: float
) -> Iterator[AlertChange]:
    """Update a firing alert with the finding's news that has not been posted yet."""
    news = tuple(each for each in finding.news if each not in alert.said)
    if not news or alert.card is None or len(alert.said) >= _MAX_FOLLOW_UPS:
        return
    mentioned = alert.owners
    new_owners = tuple(each for each in messages.owners(run, finding) if each not in mentioned)
    lines = messages.with_diagnosis(finding.evidence, alert.diagnosis)
    alert.card = replace(
        alert.card, title=finding.headline, lines=lines, mention=mentioned + new_owners
    )
    if run is None:  # a run's alert keeps the run's buttons
        alert.card = replace(alert.card, buttons=finding.buttons)
    alert.said += news
    alert.explains += tuple(each.id for each in finding.explains if each.id not in alert.explains)
    is_later = now - (alert.fired_at or now) > _SAME_INCIDENT_S
    calls_oncall = is_later and any(each in finding.urgent_news for each in news)
    reply = Card(news[0], "trouble", news[1:], mention=new_owners, calls_oncall=calls_oncall)
    yield AlertChange(alert, "updated", reply)
