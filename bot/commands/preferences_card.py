"""The card that shows a person's settings, with the menus and buttons that change them."""

import time
from collections.abc import Iterator

from bot.alerts.personal import Preferences
from bot.commands import typed_hours
from bot.commands.base import Caller
from bot.engine import Engine
from bot.people import quiet_hours
from bot.people.readers import TOPICS
from bot.rules.registry import RULES_OF_LOST_WORK
from bot.text.cards import ENDINGS, Button, Card, Menu

_HEAR, _TOPIC, _QUIET = "settings_hear", "settings_topic", "settings_quiet"
_WHERE, _RESET = "settings_where", "settings_reset"
ACTIONS = frozenset({_HEAR, _TOPIC, _QUIET, _WHERE, _RESET})

# The topics that each choice leaves on.
_PRESETS = {
    "Everything": TOPICS,
    "Everything but endings": tuple(topic for topic in TOPICS if topic != ENDINGS),
    "Only stalls and failures": RULES_OF_LOST_WORK,
    "Nothing": (),
}
_USUAL_HOURS = ((22 * 60, 7 * 60), (23 * 60, 8 * 60), (0, 9 * 60), (18 * 60, 9 * 60))


def settings_card(engine: Engine, chosen: Preferences, caller: Caller) -> Card:
    """The caller's settings."""
    facts = (
        ("You hear of", _heard(chosen)),
        ("Alerts come as", "a direct message" if chosen.direct else "a mention in the channel"),
        ("Quiet hours", _quiet(chosen, engine.now)),
    )
    if chosen.direct:
        buttons = [Button("Mention me in the channel", _WHERE, "channel")]
    else:
        buttons = [Button("Send direct messages", _WHERE, "dm")]
    if chosen != Preferences():
        buttons.append(Button("Reset", _RESET, "reset"))
    return Card(
        "Your settings",
        lines=tuple(_notes(engine, chosen, caller)),
        facts=facts,
        menus=(_presets_menu(chosen), _topics_menu(chosen), _quiet_menu(chosen)),
        buttons=tuple(buttons),
    )


def _heard(chosen: Preferences) -> str:
    heard = [topic for topic in TOPICS if topic not in chosen.off]
    if not chosen.off or not heard:
        return "everything" if heard else "nothing"
    if len(heard) < len(chosen.off):
        return f"only {', '.join(heard)}"
    return f"everything but {', '.join(chosen.off)}"


def _quiet(chosen: Preferences, now: float) -> str:
    if chosen.quiet is None:
        return f"none ({chosen.timezone})" if chosen.timezone else "none"
    zone = chosen.timezone or time.strftime("%Z", time.localtime(now))
    state = "; it is quiet now" if quiet_hours.is_quiet(chosen, now) else ""
    return f"{typed_hours.as_text(chosen.quiet)}, {zone}{state}"


def _notes(engine: Engine, chosen: Preferences, caller: Caller) -> Iterator[str]:
    command = f"{engine.config.slack.gpus_command} settings"
    if not caller.accounts:
        yield "You are not linked to a Unix account, so these apply only to runs that you watch."
    if chosen.quiet:
        yield "After your quiet hours, one direct message lists what you have missed."
    else:
        yield f"For quiet hours of your own, type `{command} quiet 21:30-06:00`."
    if chosen.quiet and chosen.timezone is None:
        yield f"Slack gave no time zone for you. To set one: `{command} timezone Europe/Berlin`."
    if chosen.quiet or chosen.off:
        yield (
            "The channel still gets every alert. You always hear if a policy is about to stop your "
            "run, and how something that you asked for has turned out."
        )


def _presets_menu(chosen: Preferences) -> Menu:
    options, selected = [], None
    for label, heard in _PRESETS.items():
        off = [topic for topic in TOPICS if topic not in heard]
        options.append((label, value := _typed_for(heard)))
        if off == list(chosen.off):
            selected = value
    return Menu("Hear of", _HEAR, tuple(options), selected)


def _typed_for(heard: tuple[str, ...]) -> str:
    if heard == TOPICS or not heard:
        return "on all" if heard else "off all"
    return f"only {' '.join(heard)}"


def _topics_menu(chosen: Preferences) -> Menu:
    changes = (f"{'on' if topic in chosen.off else 'off'} {topic}" for topic in TOPICS)
    return Menu("Change one kind", _TOPIC, tuple((f"Turn {each}", each) for each in changes))


def _quiet_menu(chosen: Preferences) -> Menu:
    ranges = dict.fromkeys(filter(None, [*_USUAL_HOURS, chosen.quiet]))
    options = [(text, f"quiet {text}") for text in map(typed_hours.as_text, ranges)]
    selected = f"quiet {typed_hours.as_text(chosen.quiet) if chosen.quiet else 'off'}"
    return Menu("Quiet hours", _QUIET, (("None", "quiet off"), *options), selected)
