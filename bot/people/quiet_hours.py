"""Quiet hours: when they are, and the summary of what they have held back."""

from datetime import datetime
from functools import cache
from zoneinfo import ZoneInfo

from bot.alerts.personal import Missed, Preferences
from bot.text.cards import Card
from collectors.common.units import plural

_MAX_KEPT = 40  # for each person
_MAX_SHOWN = 10


@cache
def zone(name: str | None) -> ZoneInfo | None:
    """The time zone with this name, or None if this machine does not know it."""
    try:
        return ZoneInfo(name) if name else None
    except (KeyError, ValueError, OSError):
        return None


def is_quiet(preferences: Preferences, now: float) -> bool:
    """Whether the person's quiet hours include this moment."""
    if preferences.quiet is None:
        return False
    start, end = preferences.quiet
    local = _local_time(preferences, now)
    minute = local.hour * 60 + local.minute
    return start <= minute < end if start < end else not end <= minute < start


def keep(missed: dict[str, Missed], key: str, entry: Missed) -> None:
    """Add or replace an entry. If there are too many, drop the oldest, sparing any trouble."""
    missed[key] = entry
    if len(missed) > _MAX_KEPT:
        del missed[min(missed, key=lambda each: missed[each].is_trouble)]


def summary(missed: dict[str, Missed], preferences: Preferences) -> Card:
    """The card that lists what someone has missed, with trouble first."""
    entries = sorted(missed.values(), key=lambda each: (not each.is_trouble, each.at))
    lines = [
        f"{_local_time(preferences, each.at):%a %H:%M}  {each.title}"
        + (f" ({each.reply})" if each.reply else "")
        for each in entries[:_MAX_SHOWN]
    ]
    at_least = "at least " if len(entries) == _MAX_KEPT else ""
    if more := len(entries) - len(lines):
        lines.append(f"… and {at_least}{more} more. `alerts` and `history me` list them.")
    return Card(
        f"During your quiet hours you missed {at_least}{plural(len(entries), 'message')}",
        "trouble" if entries[0].is_trouble else "info",
        tuple(lines),
        summary=entries[0].title,
    )


def _local_time(preferences: Preferences, moment: float) -> datetime:
    return datetime.fromtimestamp(moment, zone(preferences.timezone))
