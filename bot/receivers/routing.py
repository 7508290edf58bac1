"""Decides which receivers are told of an alert and when, and queues what they are told."""

from dataclasses import replace
from typing import get_args

from bot.alerts.alert import Alert, AlertChange
from bot.config import ReceiverSettings, Severity
from bot.engine import Engine
from bot.receivers.outgoing import outgoing, outgoing_storm, plain, severity
from bot.store.deliveries import AlertEvent, Deliveries, OutgoingAlert
from collectors.common.units import MINUTE

# Once an alert has come back this often, people are notified only if it lasts `_FLAPPING_WAIT_S`.
_FLAPPING_RECURRENCES = 3
_FLAPPING_WAIT_S = 15 * MINUTE


class Route:
    """Queues the alerts that match one receiver. Call its methods inside a transaction.

    What the receiver has been told is read from the store each time, so neither a restart nor a
    transaction that is rolled back and tried again can repeat or lose a delivery.
    """

    def __init__(self, settings: ReceiverSettings, engine: Engine, deliveries: Deliveries) -> None:
        self._settings, self._engine, self._deliveries = settings, engine, deliveries
        self._name = settings.name
        # Programs get every alert, and group them as they wish. Apprise's messages go straight to
        # people, so they are grouped here as they are in the chat.
        self._is_for_people = settings.type == "apprise"
        self._waiting: dict[str, Alert] = {}  # matching alerts that are not due yet, by id

    def catch_up(self, now: float) -> None:
        """Compare the receiver's alerts with the engine's, as the settings may have changed."""
        for alert_id, sent in self._deliveries.open_alerts(self._name).items():
            if alert_id not in self._engine.alerts.by_id:
                self._end(alert_id, "expired", replace(sent, ended_at=now), now)
        for alert in self._engine.alerts:
            if alert.state == "firing":
                self.note(AlertChange(alert, "handled"), now)

    def note(self, change: AlertChange, now: float) -> None:
        """Queue what the receiver must be told of this change, if anything."""
        alert = change.alert
        if alert.announced_at is None:  # it is pending, or has been muted since it fired
            return
        sent = self._deliveries.open_alert(self._name, alert.id)
        if change.what in ("resolved", "dropped"):
            self._waiting.pop(alert.id, None)
            if sent and (successor := self._successor(change)):
                self._deliveries.close(self._name, alert.id)
                self._deliveries.keep_open(self._name, successor.id, sent)
            elif sent:
                event: AlertEvent = "resolved" if change.what == "resolved" else "expired"
                self._end(alert.id, event, _ended(sent, change), now)
        elif sent:
            self._update(change, sent, now)
        # An alert that fires and resolves within one transaction is already marked as resolved.
        elif (change.what == "fired" or alert.state == "firing") and self._matches(alert):
            if self._is_due(alert, now):
                self.fire(alert, now)
            else:
                self._waiting[alert.id] = alert

    def due(self, now: float) -> list[Alert]:
        """Return the waiting alerts that it is time to `fire`."""
        self._waiting = {
            key: alert
            for key, alert in self._waiting.items()
            if alert.state == "firing" and not self._is_answered(alert)
        }
        due = [alert for alert in self._waiting.values() if self._is_due(alert, now)]
        # An alert leaves only once it is seen in the store, in case its transaction fails.
        for alert in due:
            if self._deliveries.open_alert(self._name, alert.id):
                del self._waiting[alert.id]
        return [alert for alert in due if alert.id in self._waiting]

    def fire(self, alert: Alert, now: float) -> None:
        """Queue the first notification of an alert, unless it joins one that is open."""
        sent = outgoing(alert)
        if self._is_for_people:
            storm = self._engine.board.storms.get(alert.storm or "")
            # A recurrence has the same message in the chat, and so the same id here.
            alone = replace(sent, id=alert.message or alert.id)
            sent = outgoing_storm(storm, alert) if storm else alone
        if not self._deliveries.is_open(self._name, sent.id):
            self._deliveries.put(self._name, "fired", sent, now)
        self._deliveries.keep_open(self._name, alert.id, sent)

    def _update(self, change: AlertChange, sent: OutgoingAlert, now: float) -> None:
        alert = change.alert
        # Alertmanager identifies an alert by its labels, so the values behind them never change.
        fresh = outgoing(alert)
        latest = replace(sent, title=fresh.title, lines=fresh.lines, facts=fresh.facts)
        latest = replace(latest, acknowledged_by=fresh.acknowledged_by)
        if latest == sent or sent.id == alert.storm:
            return
        self._deliveries.keep_open(self._name, alert.id, latest)
        if self._is_for_people:
            self._deliveries.revise(self._name, latest)
            if change.news and not self._engine.board.is_muted(alert, now):
                self._deliveries.put(self._name, "updated", latest, now)
        elif latest.acknowledged_by != sent.acknowledged_by:
            self._deliveries.put(self._name, "acknowledged", latest, now)
        else:
            self._deliveries.put(self._name, "updated", latest, now)

    def _end(self, alert_id: str, event: AlertEvent, ended: OutgoingAlert, now: float) -> None:
        self._deliveries.close(self._name, alert_id)
        if self._deliveries.is_open(self._name, ended.id):
            return  # other alerts share the notification
        # People are not told of an expiry, which is neither news nor a recovery.
        if not (self._is_for_people and event == "expired"):
            self._deliveries.put(self._name, event, ended, now)

    def _successor(self, change: AlertChange) -> Alert | None:
        """The alert that has taken over a dropped alert's message, as in a crash loop."""
        if change.what != "dropped" or change.alert.message is None:
            return None
        for alert in self._engine.alerts:
            if alert.message == change.alert.message:
                return None if self._deliveries.open_alert(self._name, alert.id) else alert
        return None

    def _matches(self, alert: Alert) -> bool:
        settings, rank = self._settings, get_args(Severity).index
        if self._engine.config.alerts.shadow or (
            settings.rules and alert.rule not in settings.rules
        ):
            return False
        return rank(severity(alert)) >= rank(settings.min_severity)

    def _wait_s(self, alert: Alert) -> float:
        is_flapping = self._is_for_people and alert.recurrence >= _FLAPPING_RECURRENCES
        return max(self._settings.unacknowledged_for, _FLAPPING_WAIT_S if is_flapping else 0)

    def _is_answered(self, alert: Alert) -> bool:
        return bool(alert.acknowledged_by and self._wait_s(alert))

    def _is_due(self, alert: Alert, now: float) -> bool:
        wait_s = self._wait_s(alert)
        if wait_s and now - (alert.announced_at or now) < wait_s:
            return False
        return not self._is_answered(alert) and not self._engine.board.is_muted(alert, now)


def _ended(sent: OutgoingAlert, change: AlertChange) -> OutgoingAlert:
    alert = change.alert
    # The reply that resolves an alert is troubling if the alert ended because its run failed.
    has_failed = change.news is not None and change.news.tone == "trouble"
    ending = "All of these alerts have ended." if sent.id == alert.storm else plain(alert.ending)
    recovered = change.what == "resolved" and not has_failed
    return replace(sent, ended_at=alert.resolved_at, ending=ending, recovered=recovered)
