"""Who hears of an alert, and when: mutes, recurrences, storms, snoozes and escalation."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from bot.alerts import messages
from bot.alerts.alert import Alert, AlertChange
from bot.alerts.board import Board, Mute
from bot.alerts.lifecycle import Lifecycle
from bot.alerts.storms import Storms
from bot.cards import Card, Notice
from bot.config import AlertSettings
from collectors.units import HOUR

Told = Iterator[AlertChange | Notice | Board]

SAME_THREAD_S = HOUR
_RECURRENCES_TOLD = 2  # after that a flapping alert only edits its message


class Herald:
    def __init__(
        self, settings: AlertSettings, alerts: Lifecycle, board: Board, past: Iterable[Alert]
    ) -> None:
        """`past` holds the open alerts, and those that closed lately."""
        self._settings, self._alerts, self._board = settings, alerts, board
        self._storms = Storms(board, settings.storm_size)
        self._closed: dict[str, Alert] = {}  # by identity
        for alert in sorted(past, key=lambda each: each.announced_at or 0):
            if alert.message and not alert.storm:
                self._storms.remember(alert)
                self._closed |= {alert.identity: alert} if alert.resolved_at else {}
        self._look_at = 0.0

    def tell(self, change: AlertChange, now: float) -> Told:
        """The change itself, and what people are told of it."""
        alert = change.alert
        yield change
        if change.what == "fired":
            yield from self._announce(alert, now)
        if change.what == "fired" or alert.announced_at is None:
            return
        is_over = change.what in ("resolved", "dropped")
        if alert.storm and is_over:
            self._storms.leave(alert, recovered=change.what == "resolved")
            yield self._board
        if change.what == "dropped":
            return
        if alert.escalated:
            yield messages.escalation(alert, now)
        if alert.message is None:
            return
        yield messages.main_message(alert)
        if is_over and not alert.storm:
            self._closed[alert.identity] = alert
        # Whoever heard of the trouble hears of its end, muted or not.
        heard = is_over or not self._board.is_muted(alert, now)
        if change.news and heard and (alert.recurrence <= _RECURRENCES_TOLD or change.news.mention):
            yield messages.follow_up(alert, "end" if is_over else str(len(alert.said)), change.news)

    def acknowledge(self, alert: Alert, by: str, now: float) -> Told:
        alert.acknowledged_by = alert.acknowledged_by or by
        return self.tell(AlertChange(alert, "handled"), now)

    def snooze(self, alert: Alert, by: str, now: float) -> Told:
        until = alert.snoozed_until = now + self._settings.snooze
        label = alert.card.title if alert.card else alert.rule
        self._board.mutes.append(Mute("alert", alert.identity, label, until, by))
        yield self._board
        yield from self.acknowledge(alert, by, now)

    def tick(self, now: float) -> Told:
        if now >= self._look_at:
            self._look_at = now + 1
            for alert in self._alerts:
                if alert.state == "firing":
                    yield from self._revisit(alert, now)
        if notices := list(self._storms.tick(now)):
            yield from notices
            yield self._board

    def prune(self, now: float) -> None:
        self._board.mutes[:] = [mute for mute in self._board.mutes if mute.until > now]
        self._storms.prune(now, {alert.storm for alert in self._alerts})
        closed = self._closed.items()
        self._closed = {k: a for k, a in closed if now - (a.resolved_at or 0) < SAME_THREAD_S}

    def _announce(self, alert: Alert, now: float) -> Told:
        if self._board.is_muted(alert, now):
            return
        alert.announced_at = now
        before = self._closed.pop(alert.identity, None)
        if (
            before
            and now - (before.resolved_at or 0) < SAME_THREAD_S
            and before.owners == alert.owners
        ):
            alert.message, alert.recurrence = before.message, before.recurrence + 1
            alert.acknowledged_by = before.acknowledged_by
            yield messages.main_message(alert)
            if alert.recurrence <= _RECURRENCES_TOLD + 1:
                yield messages.follow_up(alert, "again", _again(alert))
        elif (earlier := self._storms.absorb(alert, now)) is not None:
            for each in earlier:
                yield AlertChange(each, "handled")
                yield messages.main_message(each)
            yield self._board
        else:
            alert.message = f"alert-{alert.id}"
            self._storms.remember(alert)
            yield messages.main_message(alert)

    def _revisit(self, alert: Alert, now: float) -> Told:
        if alert.announced_at is None:  # it was muted
            yield from self._announce(alert, now)
            yield from [AlertChange(alert, "handled")] * (alert.announced_at is not None)
        elif alert.snoozed_until and now >= alert.snoozed_until:
            name, alert.snoozed_until = f"woke-{alert.snoozed_until:.0f}", None
            yield from self.tell(AlertChange(alert, "handled"), now)
            if alert.message and not self._board.is_muted(alert, now):
                card = Card("The snooze is over, and this is not.", "trouble", mention=alert.owners)
                yield messages.follow_up(alert, name, replace(card, calls_oncall=not alert.owners))
        elif self._is_due_to_escalate(alert, now):
            alert.escalated = True
            if storm := self._board.storms.get(alert.storm or ""):
                storm.escalated = True
                yield self._board
            yield from self.tell(AlertChange(alert, "handled"), now)

    def _is_due_to_escalate(self, alert: Alert, now: float) -> bool:
        settings = self._settings
        if alert.rule not in settings.escalate or alert.escalated or alert.acknowledged_by:
            return False
        big_enough = alert.subject.run is None or alert.gpus >= settings.escalate_min_gpus
        overdue = now - (alert.announced_at or now) >= settings.escalate_after
        return (
            big_enough and overdue and not self._board.is_muted(alert, now) and self._speaks(alert)
        )

    def _speaks(self, alert: Alert) -> bool:
        """One alert escalates for a whole storm."""
        storm = self._board.storms.get(alert.storm or "")
        return storm is None or not storm.escalated


def _again(alert: Alert) -> Card:
    if alert.recurrence > _RECURRENCES_TOLD:
        return Card("This keeps coming and going. From now on, only the message above changes.")
    oncall = alert.audience == "oncall"
    return Card("It has happened again.", "trouble", mention=alert.owners, calls_oncall=oncall)
