"""Telling many alerts in one message: a storm, or an array job's tasks."""

from collections.abc import Iterator

from bot.alerts import messages
from bot.alerts.alert import Alert
from bot.alerts.board import Board, Storm
from bot.cards import Card, Notice
from collectors.units import DAY, MINUTE

_WINDOW_S = MINUTE
_EDIT_EVERY_S = 5.0  # Slack allows 50 edits a minute, for the whole workspace
_MOST_LISTED = 40
_MOST_MENTIONS = 20


class Storms:
    def __init__(self, board: Board, size: int) -> None:
        self._board, self._size = board, size
        self._recent: dict[str, list[Alert]] = {}  # told singly, by family
        self._first_tasks: dict[str, Alert] = {}

    def remember(self, alert: Alert) -> None:
        """It was told in a message of its own."""
        self._recent.setdefault(_family(alert), []).append(alert)
        if alert.array:
            self._first_tasks.setdefault(_array_family(alert), alert)

    def absorb(self, alert: Alert, now: float) -> list[Alert] | None:
        """If it belongs in a storm, add it, and return any earlier alerts that go in with it."""
        first = self._first_tasks.get(_array_family(alert)) if alert.array else None
        in_thread = first is not None and first.storm is None and first.subject != alert.subject
        family = _array_family(alert) if in_thread else _family(alert)
        window_s = DAY if in_thread else _WINDOW_S
        storms = self._board.storms.values()
        storm = next(
            (s for s in storms if s.family == family and now - s.joined_at < window_s), None
        )
        earlier: list[Alert] = []
        if storm is None and not in_thread:
            recent = (
                a for a in self._recent.get(family, ()) if now - (a.announced_at or 0) < window_s
            )
            earlier = self._recent[family] = [each for each in recent if each.state == "firing"]
            if len(earlier) + 1 < self._size:
                return None
            del self._recent[family]
        if storm is None:
            thread = first.message if first and in_thread else None
            key, to = f"storm-{alert.id}", messages.to(alert)
            storm = Storm(key, family, alert.rule, alert.audience, to, thread, now)
            self._board.storms[key] = storm
        for each in (*earlier, alert):
            _join(storm, each, now)
        return earlier

    def leave(self, alert: Alert, *, recovered: bool) -> None:
        if (storm := self._board.storms.get(alert.storm or "")) and recovered:
            storm.open, storm.changed = storm.open - 1, True
            storm.listed.pop(alert.id, None)
            storm.escalated &= storm.open > 0  # a second wave is news

    def tick(self, now: float) -> Iterator[Notice]:
        for storm in list(self._board.storms.values()):
            if storm.changed and (storm.told_at is None or now - storm.told_at >= _EDIT_EVERY_S):
                yield from _tell(storm, now)

    def prune(self, now: float, live: set[str | None]) -> None:
        """`live` holds the storms that still have an open alert."""
        for key, storm in list(self._board.storms.items()):
            if key not in live and not storm.changed and now - storm.joined_at > DAY:
                del self._board.storms[key]
        for family, alerts in list(self._recent.items()):
            self._recent[family] = [a for a in alerts if now - (a.announced_at or 0) < _WINDOW_S]
            if not self._recent[family]:
                del self._recent[family]
        tasks = self._first_tasks.items()
        self._first_tasks = {k: a for k, a in tasks if now - (a.announced_at or 0) < DAY}


def _family(alert: Alert) -> str:
    return f"{alert.rule} {messages.to(alert)}"


def _array_family(alert: Alert) -> str:
    return f"{alert.rule} {alert.owners} array {alert.array}"


def _join(storm: Storm, alert: Alert, now: float) -> None:
    alert.storm = storm.key
    storm.total, storm.open = storm.total + 1, storm.open + 1
    storm.joined_at, storm.changed = now, True
    storm.escalated |= alert.escalated
    storm.owners += [each for each in alert.owners if each not in storm.owners]
    if alert.card and len(storm.listed) < _MOST_LISTED:
        storm.listed[alert.id] = alert.card.title


def _tell(storm: Storm, now: float) -> Iterator[Notice]:
    notice, is_first = messages.summary(storm), storm.told_at is None
    storm.changed, storm.told_at = False, now
    yield notice
    untold = tuple(storm.owners[storm.owners_told :][:_MOST_MENTIONS])
    storm.owners_told += len(untold)
    storm.changed = storm.owners_told < len(storm.owners) and not storm.thread
    if storm.thread:
        return
    if untold and not is_first:  # an edit would notify nobody
        card = Card("This affects you too.", mention=untold)
        yield Notice(f"{storm.key}-{storm.owners_told}", card, storm.audience, storm.key, storm.to)
    if not storm.open:
        card = Card("All of these are over.", "good")
        yield Notice(f"{storm.key}-end-{storm.total}", card, storm.audience, storm.key, storm.to)
