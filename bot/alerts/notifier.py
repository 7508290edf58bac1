"""Decides who is notified of an alert and when: mutes, recurrences, storms and escalation."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace

from bot.alerts import messages
from bot.alerts.alert import Alert, AlertChange
from bot.alerts.board import Board, Mute, Storm
from bot.alerts.lifecycle import Lifecycle
from bot.alerts.mute_index import MuteIndex
from bot.alerts.storms import Storms
from bot.config import AlertSettings
from bot.text.cards import Card, Notice
from collectors.common.units import HOUR

NotifierChanges = Iterator[AlertChange | Notice | Board]

# An alert that fires again within this time of resolving reuses its message and thread.
SAME_THREAD_S = HOUR
# After this many recurrences, a flapping alert only edits its message and posts no reply.
_MAX_RECURRENCE_REPLIES = 2


class Notifier:
    """Turns changes to alerts into notices. Each method yields the changes that must be stored."""

    def __init__(
        self, settings: AlertSettings, alerts: Lifecycle, board: Board, past: Iterable[Alert]
    ) -> None:
        """`past` holds the stored alerts: the open ones, and the recently resolved ones."""
        self._settings, self._alerts, self._board = settings, alerts, board
        self._storms = Storms(board, settings.storm_size)
        self._mutes = MuteIndex(board)
        self._closed: dict[str, Alert] = {}  # recently resolved alerts, by identity
        for alert in sorted(past, key=lambda each: each.announced_at or 0):
            if alert.message and not alert.storm:
                self._storms.remember(alert)
                if alert.resolved_at:
                    self._closed[alert.identity] = alert
        self._revisit_at = 0.0
        # The alerts for which a message may still become due. Others may stay open for weeks.
        self._to_revisit = {alert.id: alert for alert in alerts}
        # The alerts that fired while muted. They are revisited only when these mutes change.
        self._muted: dict[str, Alert] = {}
        self._active_mutes: list[Mute] = []

    def notify(self, change: AlertChange, now: float) -> NotifierChanges:
        """Yield the change itself, followed by the notices that it causes."""
        alert = self._to_revisit[change.alert.id] = change.alert
        self._muted.pop(alert.id, None)
        yield change
        if change.what == "fired":
            yield from self._announce(alert, now)
        if change.what == "fired" or alert.announced_at is None:
            return
        is_over = change.what in ("resolved", "dropped")
        if alert.storm and is_over:
            self._storms.leave(alert, recovered=change.what == "resolved")
            yield self._board
        if alert.escalated:
            yield from _escalation_notices(change, now)
        if change.what == "dropped":
            return
        if alert.message is None:
            return
        yield messages.main_message(alert)
        if is_over and not alert.storm:
            self._closed[alert.identity] = alert
        # An alert that was announced is also reported as resolved, even if it is muted by then.
        if change.news is None or (not is_over and self._mutes.is_muted(alert, now)):
            return
        if alert.recurrence <= _MAX_RECURRENCE_REPLIES or change.news.mention:
            yield messages.follow_up(alert, "end" if is_over else str(len(alert.said)), change.news)

    def continue_loop(self, earlier: Alert, alert: Alert, now: float) -> AlertChange:
        """Let a crash loop's new alert take over the earlier one's message, before `notify`."""
        alert.message, alert.crashes = earlier.message, earlier.crashes + 1
        alert.card = messages.with_crash_count(alert)
        # The wait for an acknowledgement goes on, so that a loop escalates, and only once.
        alert.announced_at, alert.escalated = earlier.announced_at, earlier.escalated
        alert.acknowledged_by = earlier.acknowledged_by
        return self._alerts.drop(earlier, now)

    def acknowledge(self, alert: Alert, by: str, now: float) -> NotifierChanges:
        """Record the first person to acknowledge the alert, which stops it from escalating."""
        alert.acknowledged_by = alert.acknowledged_by or by
        alert.answered_at = alert.answered_at or now
        return self.notify(AlertChange(alert, "handled"), now)

    def acknowledge_storm(
        self, storm: Storm, alerts: Collection[Alert], by: str, now: float
    ) -> NotifierChanges:
        """Acknowledge these alerts of the storm. If that is all of them, later ones count too."""
        for alert in alerts:
            yield from self.acknowledge(alert, by, now)
        if all(each.acknowledged_by for each in self._alerts if each.storm == storm.key):
            storm.acknowledged_by, storm.changed = storm.acknowledged_by or by, True
            yield self._board

    def snooze(self, alert: Alert, by: str, now: float) -> NotifierChanges:
        """Acknowledge the alert, and mute it and its recurrences for `alerts.snooze`."""
        until = alert.snoozed_until = now + self._settings.snooze
        label = alert.card.title if alert.card else alert.rule
        self._board.mutes.append(Mute("alert", alert.identity, label, until, by))
        yield self._board
        yield from self.acknowledge(alert, by, now)

    def tick(self, now: float) -> NotifierChanges:
        """Send what has become due: ended mutes and snoozes, escalations and storms' updates."""
        if now >= self._revisit_at:
            self._revisit_at = now + 1
            active = [mute for mute in self._board.mutes if mute.until > now]
            if active != self._active_mutes:
                self._to_revisit |= self._muted
                self._active_mutes, self._muted = active, {}
            for alert in list(self._to_revisit.values()):
                if alert.state == "firing":
                    yield from self._revisit(alert, now)
                if alert.state != "firing" or not self._may_become_due(alert):
                    del self._to_revisit[alert.id]
                elif alert.announced_at is None and self._mutes.is_muted(alert, now):
                    self._muted[alert.id] = self._to_revisit.pop(alert.id)
        if notices := list(self._storms.tick(now)):
            yield from notices
            yield self._board

    def prune(self, now: float) -> None:
        """Forget expired mutes, finished storms, and alerts that are too old to recur."""
        self._board.mutes[:] = [mute for mute in self._board.mutes if mute.until > now]
        self._storms.prune(now, {alert.storm for alert in self._alerts})
        closed = self._closed.items()
        self._closed = {k: a for k, a in closed if now - (a.resolved_at or 0) < SAME_THREAD_S}

    def _announce(self, alert: Alert, now: float) -> NotifierChanges:
        """Report a firing alert as a recurrence, as part of a storm, or in a new message."""
        if self._mutes.is_muted(alert, now):
            return
        if alert.crashes > 1 and alert.message:
            yield from _crash_loop_notices(alert, now)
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
            if alert.recurrence <= _MAX_RECURRENCE_REPLIES + 1:
                yield messages.follow_up(alert, "again", _recurrence_card(alert))
        elif (earlier := self._storms.absorb(alert, now)) is not None:
            for each in earlier:
                yield AlertChange(each, "handled")
                yield messages.main_message(each)
            yield self._board
        else:
            alert.message = f"alert-{alert.id}"
            self._storms.remember(alert)
            yield messages.main_message(alert)

    def _revisit(self, alert: Alert, now: float) -> NotifierChanges:
        if alert.announced_at is None:  # it fired while muted, and the mute may have ended
            yield from self._announce(alert, now)
            if alert.announced_at is not None:
                yield AlertChange(alert, "handled")
        elif alert.snoozed_until and now >= alert.snoozed_until:
            name, alert.snoozed_until = f"woke-{alert.snoozed_until:.0f}", None
            yield from self.notify(AlertChange(alert, "handled"), now)
            if alert.message and not self._mutes.is_muted(alert, now):
                text = "The snooze is over. This alert is still firing."
                card = Card(text, "trouble", mention=alert.owners, calls_oncall=not alert.owners)
                yield messages.follow_up(alert, name, card)
        elif self._is_due_to_escalate(alert, now):
            alert.escalated = True
            if storm := self._board.storms.get(alert.storm or ""):
                storm.escalated = storm.changed = True
                storm.escalation = f"{storm.key}-escalated-{alert.id}"
                yield self._board
            yield from self.notify(AlertChange(alert, "handled"), now)

    def _may_become_due(self, alert: Alert) -> bool:
        return alert.announced_at is None or bool(alert.snoozed_until) or self._may_escalate(alert)

    def _may_escalate(self, alert: Alert) -> bool:
        # A storm escalates once, through the first of its alerts to become due.
        storm = self._board.storms.get(alert.storm or "")
        is_handled = alert.escalated or alert.acknowledged_by or (storm and storm.escalated)
        return alert.rule in self._settings.escalate and not is_handled

    def _is_due_to_escalate(self, alert: Alert, now: float) -> bool:
        settings = self._settings
        if not self._may_escalate(alert):
            return False
        big_enough = alert.subject.run is None or alert.gpus >= settings.escalate_min_gpus
        overdue = now - (alert.announced_at or now) >= settings.escalate_after
        return big_enough and overdue and not self._mutes.is_muted(alert, now)


def _escalation_notices(change: AlertChange, now: float) -> Iterator[Notice]:
    """The alert's copy in the on-call channel, and at its end a reply, as an edit tells nobody."""
    copy = messages.escalation(change.alert, now, dropped=change.what == "dropped")
    yield copy
    if change.what == "resolved" and change.news:
        card = replace(change.news, mention=())
        yield replace(copy, key=f"{copy.key}-end", card=card, thread=copy.key)


def _crash_loop_notices(alert: Alert, now: float) -> Iterator[Notice]:
    yield messages.main_message(alert)
    if alert.escalated:
        yield messages.escalation(alert, now)
    if alert.crashes == 2:
        text = "It was started again, and crashed in the same way."
        lines = ("From now on, only the count in the message above changes.",)
        yield messages.follow_up(alert, "loop", Card(text, "trouble", lines, mention=alert.owners))


def _recurrence_card(alert: Alert) -> Card:
    if alert.recurrence > _MAX_RECURRENCE_REPLIES:
        return Card("This keeps coming and going. From now on, only the message above changes.")
    oncall = alert.audience == "oncall"
    return Card("It has happened again.", "trouble", mention=alert.owners, calls_oncall=oncall)
