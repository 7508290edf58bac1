"""`/gpus settings`: what a person hears of, where, and their quiet hours.

The value of each button and menu option is what the person could have typed.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from difflib import get_close_matches

from bot.alerts.personal import Preferences
from bot.commands import typed_hours
from bot.commands.base import Caller, CommandContext, CommandError
from bot.commands.preferences_card import ACTIONS, settings_card
from bot.people import quiet_hours
from bot.people.readers import TOPICS
from bot.rules.registry import CLASH, RULES
from bot.text.cards import CANCELS, ENDINGS, Card

__all__ = ["ACTIONS", "press", "settings"]

_DIRECT = ("dm", "dms", "direct")
_CHANNEL = ("channel", "mention", "mentions")
_ON = ("on", "unmute", "enable", "hear")
_OFF = ("off", "mute", "disable", "no", "none")
_RESET = ("reset", "default", "defaults")
_FILLER = ("set", "where", "by", "in", "a", "the", "me", "of", "and", "message", "messages")
_TOPIC_WORDS: dict[str, Iterable[str]] = {
    **{form: (topic,) for topic in TOPICS for form in (topic, f"{topic}s", topic.rstrip("s"))},
    **dict.fromkeys(("all", "everything"), TOPICS),
    **dict.fromkeys(("finished", "finishes"), (ENDINGS,)),
    **dict.fromkeys(("failure", "failures"), ("failed",)),
    **dict.fromkeys(("restart", "restarts"), (CANCELS,)),
    "alerts": RULES,
    "clashes": (CLASH,),
}
_USAGE = (
    "After `/gpus settings`, type `dm`, `channel`, `quiet 22:00-07:00`, `quiet off`, "
    "`timezone Europe/Berlin`, `off endings`, `on endings`, `only stall failed` or `reset`."
)


async def press(bus: CommandContext, action: str, value: str, caller: Caller) -> Card:
    """Handle one of `ACTIONS`, and return the updated card."""
    return settings(bus, value.split(), caller)


def settings(bus: CommandContext, words: Sequence[str], caller: Caller) -> Card:
    """Handle `settings [CHANGE]`, and return the card of the caller's settings."""
    if caller.person is None:
        raise CommandError("Settings belong to a member of Slack, so type `/gpus settings` there.")
    people = bus.engine.people
    chosen = people.preferences(caller.person)
    if words:
        chosen = _changed(chosen, re.sub(r"[,=]|:(?!\d)", " ", " ".join(words).lower()).split())
    if not chosen.timezone_typed:
        # The zone is stored only with quiet hours. Without an answer from the chat, it is kept.
        known = caller.timezone if quiet_hours.zone(caller.timezone) else chosen.timezone
        chosen = replace(chosen, timezone=known if chosen.quiet else None)
    if changes := people.set_preferences(caller.person, caller.accounts, chosen):
        bus.commit(changes)
    return settings_card(bus.engine, chosen, caller)


def _changed(before: Preferences, typed: list[str]) -> Preferences:
    """Apply one typed change. Raises `CommandError`."""
    first, *rest = [word for word in typed if word not in _FILLER] or [""]
    if first in ("quiet", "quiet-hours", "quiet_hours"):
        return _with_quiet_hours(before, [word for word in rest if word != "hours"])
    if first in ("timezone", "tz", "zone", "time"):
        return _with_timezone(before, " ".join(word for word in rest if word != "zone"))
    if first in _RESET and not rest:
        return Preferences()
    if first in (*_DIRECT, *_CHANNEL) and rest in ([], ["on"], ["only"], ["off"], ["channel"]):
        return replace(before, direct=(first in _DIRECT) != (rest == ["off"]))
    if rest and rest[-1] in (*_ON, *_OFF, "only"):  # as in `endings off`
        first, rest = rest[-1], [first, *rest[:-1]]
    if first == "hear" and rest[:1] == ["only"]:
        first, *rest = rest
    if first in _ON:
        off = set(before.off) - _topics(rest)
    elif first in _OFF:
        off = set(before.off) | _topics(rest)
    elif first == "only":
        off = set(TOPICS) - _topics(rest)
    else:
        raise CommandError(f"`{' '.join(typed)}` is not a setting. Nothing was changed. {_USAGE}")
    return replace(before, off=tuple(topic for topic in TOPICS if topic in off))


def _with_quiet_hours(before: Preferences, words: list[str]) -> Preferences:
    if len(words) == 1 and words[0] in (*_OFF, "never", "clear"):
        return replace(before, quiet=None)
    if words and typed_hours.find_timezone(words[-1]):
        before = _with_timezone(before, words.pop())
    return replace(before, quiet=typed_hours.hours(" ".join(words)))


def _with_timezone(before: Preferences, typed: str) -> Preferences:
    if typed in ("auto", "slack", *_RESET):
        return replace(before, timezone_typed=False)
    if (name := typed_hours.find_timezone(typed)) is None:
        raise CommandError(
            "Name a time zone, as in `/gpus settings timezone Europe/Berlin`, or say `timezone "
            "auto` for that of your Slack profile. Nothing was changed."
        )
    return replace(before, timezone=name, timezone_typed=True)


def _topics(words: list[str]) -> set[str]:
    """The topics that the words name. A rule's name may be typed with a space or a hyphen."""
    text = " ".join(words).replace("-", "_")
    for topic in TOPICS:
        text = text.replace(topic.replace("_", " "), topic)
    names = text.split()
    if len(names) > 1 and names[-1] == "alerts" and names[-2] in (*RULES, "all"):
        names.pop()  # as in `off slow alerts`
    if names and all(name in _TOPIC_WORDS for name in names):
        return {topic for name in names for topic in _TOPIC_WORDS[name]}
    problem = "Say what to turn on or off."
    if unknown := next((name for name in names if name not in _TOPIC_WORDS), None):
        guesses = get_close_matches(unknown, TOPICS, n=1)
        hint = f" Did you mean `{guesses[0]}`?" if guesses else ""
        problem = f"There are no `{unknown}` messages.{hint}"
    raise CommandError(f"{problem} Nothing was changed. Choose from: all, {', '.join(TOPICS)}.")
