"""Groups many alerts of one rule into one message, called a storm.

A storm begins when `alerts.storm_size` alerts fire within a minute. The alerts of an array job's
tasks are grouped too, under the first task's alert. A storm of failures takes only those with the
owner, sweep and cause that its first ones share, so that another failure is not hidden among them.
"""

from collections import Counter
from collections.abc import Iterator

from bot.alerts import messages
from bot.alerts.alert import Alert
from bot.alerts.board import Board, Storm
from bot.alerts.crash_loops import cause_of
from bot.alerts.ending_groups import name_without_numbers
from bot.state.run import Run
from bot.text.cards import Card, Notice
from collectors.common.units import DAY, MINUTE

_WINDOW_S = MINUTE
_EDIT_EVERY_S = 5.0  # Slack allows 50 edits a minute, for the whole workspace
# These two bound the messages of a flood of unlike failures. Beside an open storm, a few alerts
# make another, and the last storm takes every alert.
_NEXT_STORM_SIZE = 4
_MAX_STORMS_AT_ONCE = 3
_MAX_LISTED = 40
_MAX_MENTIONS = 20
_ALL_RESOLVED = Card("All of these alerts are resolved.", "good")


def traits_of(run: Run) -> tuple[str, ...]:
    """What a run's failure may have in common with others."""
    return f"owner {run.user}", f"name {name_without_numbers(run)}", f"cause {cause_of(run)}"


class Storms:
    """Decides which alerts join a storm, and keeps each storm's message up to date."""

    def __init__(self, board: Board, size: int) -> None:
        self._board, self._size = board, size
        self._recent: dict[str, list[Alert]] = {}  # alerts with their own message, by grouping key
        self._first_tasks: dict[str, Alert] = {}  # each array job's first alert, by grouping key
        self._owners: dict[str, set[str]] = {}  # by a storm's key: its `owners`, to look them up

    def remember(self, alert: Alert) -> None:
        """Count an alert that got its own message towards a future storm."""
        self._recent.setdefault(_family(alert), []).append(alert)
        if alert.array:
            self._first_tasks.setdefault(_array_family(alert), alert)

    def absorb(self, alert: Alert, now: float) -> list[Alert] | None:
        """Add the alert to a storm, and return the earlier alerts that join the storm with it.

        Returns None, and adds nothing, if the alert should have its own message.
        """
        first = self._first_tasks.get(_array_family(alert)) if alert.array else None
        in_thread = first is not None and first.storm is None and first.subject != alert.subject
        family = _array_family(alert) if in_thread else _family(alert)
        window_s = DAY if in_thread else _WINDOW_S
        storms = [
            each
            for each in self._board.storms.values()
            if each.family == family and now - each.joined_at < window_s
        ]
        storm = next((each for each in storms if _has(alert, each.traits)), None)
        earlier: list[Alert] = []
        traits: list[str] = []
        if storm is None and not in_thread:
            recent = self._recent[family] = [
                each
                for each in self._recent.get(family, ())
                if each.state == "firing" and now - (each.announced_at or 0) < window_s
            ]
            if len(storms) + 1 < _MAX_STORMS_AT_ONCE:
                traits = _usual_traits([*recent, alert])
            earlier = [each for each in recent if _has(each, traits)]
            size = min(self._size, _NEXT_STORM_SIZE) if storms else self._size
            if len(earlier) + 1 < size or not _has(alert, traits):
                return None
            self._recent[family] = [each for each in recent if not _has(each, traits)]
        if storm is None:
            thread = first.message if first and in_thread else None
            key, to = f"storm-{alert.id}", messages.recipient(alert)
            storm = Storm(key, family, alert.rule, alert.audience, to, thread, now, traits=traits)
            self._board.storms[key] = storm
        for each in (*earlier, alert):
            _join(storm, each, now)
            self._add_owners(storm, each)
        return earlier

    def leave(self, alert: Alert, *, recovered: bool) -> None:
        """Count a closed alert as resolved in its storm, if it `recovered`."""
        if (storm := self._board.storms.get(alert.storm or "")) and recovered:
            storm.open, storm.changed = storm.open - 1, True
            storm.listed.pop(alert.id, None)
            if storm.open <= 0:
                # A second wave of alerts must escalate again.
                storm.escalated, storm.acknowledged_by = False, None

    def tick(self, now: float) -> Iterator[Notice]:
        """Post or edit the messages of the storms that have changed."""
        for storm in list(self._board.storms.values()):
            if storm.changed and (storm.told_at is None or now - storm.told_at >= _EDIT_EVERY_S):
                yield from _notices(storm, now)

    def prune(self, now: float, live: set[str | None]) -> None:
        """Forget old storms and alerts. `live` holds the keys of storms with an open alert."""
        for key, storm in list(self._board.storms.items()):
            if key not in live and not storm.changed and now - storm.joined_at > DAY:
                del self._board.storms[key]
                self._owners.pop(key, None)
        for family, alerts in list(self._recent.items()):
            self._recent[family] = [a for a in alerts if now - (a.announced_at or 0) < _WINDOW_S]
            if not self._recent[family]:
                del self._recent[family]
        tasks = self._first_tasks.items()
        self._first_tasks = {k: a for k, a in tasks if now - (a.announced_at or 0) < DAY}

    def _add_owners(self, storm: Storm, alert: Alert) -> None:
        if (known := self._owners.get(storm.key)) is None:
            known = self._owners[storm.key] = set(storm.owners)
        storm.owners += [each for each in alert.owners if each not in known]
        known.update(alert.owners)


def _family(alert: Alert) -> str:
    """The grouping key: alerts share a storm if they have the same rule and recipient."""
    return f"{alert.rule} {alert.audience} {messages.recipient(alert)}"


def _usual_traits(alerts: list[Alert]) -> list[str]:
    """The traits of all these alerts, or of all but one if the others are a clear majority."""
    needed = len(alerts) - 1 if len(alerts) >= _NEXT_STORM_SIZE else len(alerts)
    counts = Counter(trait for alert in alerts for trait in alert.traits)
    return [trait for trait, count in counts.items() if count >= needed]


def _has(alert: Alert, traits: list[str]) -> bool:
    return all(trait in alert.traits for trait in traits)


def _array_family(alert: Alert) -> str:
    return f"{alert.rule} {alert.owners} array {alert.array}"


def _join(storm: Storm, alert: Alert, now: float) -> None:
    alert.storm = storm.key
    storm.total, storm.open = storm.total + 1, storm.open + 1
    storm.joined_at, storm.changed = now, True
    storm.escalated |= alert.escalated
    alert.acknowledged_by = alert.acknowledged_by or storm.acknowledged_by
    if alert.card and len(storm.listed) < _MAX_LISTED:
        storm.listed[alert.id] = alert.card.title


def _escalation_notices(storm: Storm) -> Iterator[Notice]:
    copy = messages.storm_escalation(storm)
    yield copy
    if not storm.open:
        yield Notice(f"{copy.key}-end", _ALL_RESOLVED, "oncall", copy.key)
        storm.escalation = None


def _notices(storm: Storm, now: float) -> Iterator[Notice]:
    """The storm's message, and the replies that mention new owners or report its end."""
    notice, is_first = messages.storm_summary(storm), storm.told_at is None
    storm.changed, storm.told_at = False, now
    yield notice
    if storm.escalation:
        yield from _escalation_notices(storm)
    new_owners = tuple(storm.owners[storm.owners_told :][:_MAX_MENTIONS])
    storm.owners_told += len(new_owners)
    storm.changed = storm.owners_told < len(storm.owners) and not storm.thread
    if storm.thread:
        return
    if new_owners and not is_first:  # a mention in an edit notifies nobody
        card = Card("This affects you too.", mention=new_owners, summary=notice.card.title)
        yield Notice(f"{storm.key}-{storm.owners_told}", card, storm.audience, storm.key, storm.to)
    if not storm.open:
        key = f"{storm.key}-end-{storm.total}"
        yield Notice(key, _ALL_RESOLVED, storm.audience, storm.key, storm.to)
