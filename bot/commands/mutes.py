"""`/gpus mute`, `/gpus unmute`, and an alert's Acknowledge, Snooze and "This is normal" buttons."""

import re
from collections.abc import Sequence
from difflib import get_close_matches

from bot.alerts.alert import Alert
from bot.alerts.authors import is_named_by
from bot.alerts.board import Mute, Storm
from bot.alerts.messages import ACKNOWLEDGE, SNOOZE
from bot.clock import time_of_day
from bot.commands.base import (
    STALE_BUTTON,
    Caller,
    CommandContext,
    CommandError,
    may_act,
    not_allowed,
)
from bot.commands.lookup import UnknownRunError, find_node, find_run
from bot.engine import Engine
from bot.rules.registry import RULES, RULES_WITH_NORMAL_BUTTON
from bot.state.cluster import Cluster
from bot.text import phrases
from bot.text.cards import Card
from collectors.common.units import DAY, HOUR, format_duration, parse_duration, plural

_MAX_MUTE_S = 90 * DAY
_MAX_DURATION_WORDS = 5  # as in "for 1 hour 30 minutes"


def mute(bus: CommandContext, words: Sequence[str], caller: Caller) -> Card:
    """Handle `mute NODE|RUN|RULE [DURATION]`."""
    if not words:
        raise CommandError("Name a node, a run or a rule, and for how long: `mute gpu1 2h`.")
    name, rest = _name_and_rest(bus.engine.cluster, words)
    seconds = duration(rest.lower().removeprefix("for "), HOUR, _MAX_MUTE_S)
    wanted = _mute_of(bus, name, caller, bus.clock() + seconds)
    bus.commit(bus.engine.mute(wanted))
    whose = " for your own runs" if wanted.only_for else ""
    lines = ("An alert that has already been posted is still reported when it resolves.",)
    return Card(
        f"Muted {wanted.kind} {wanted.label}{whose} until {time_of_day(wanted.until)}", lines=lines
    )


def unmute(bus: CommandContext, words: Sequence[str], caller: Caller) -> Card:
    """Handle `unmute NODE|RUN|RULE|all`."""
    board = bus.engine.board
    if not words:
        raise CommandError("Name a node, a run or a rule, or say `all`. `alerts` lists the mutes.")
    name, _ = _name_and_rest(bus.engine.cluster, words)
    if name.lower() == "all":
        lifted = [each for each in board.mutes if _may_lift(bus, caller, each)]
    else:
        # `_mute_of` refuses a run that is not the caller's, so they may lift any mute on a run.
        named = _mute_of(bus, name, caller, 0)
        allowed = (m for m in board.mutes if m.kind == "run" or _may_lift(bus, caller, m))
        lifted = [
            each for each in allowed if (each.kind, each.target) == (named.kind, named.target)
        ]
    if not lifted:
        raise CommandError(f"You have no mute on `{name}` to lift. `alerts` lists the mutes.")
    bus.commit(bus.engine.unmute(lifted))
    return Card(f"Unmuted {phrases.listed(dict.fromkeys(each.label for each in lifted))}")


def press(bus: CommandContext, action: str, alert_id: str, caller: Caller) -> Card:
    """Handle the Acknowledge, Snooze and "This is normal" buttons."""
    engine, now = bus.engine, bus.clock()
    if action == ACKNOWLEDGE and (storm := engine.board.storms.get(alert_id)):
        return _acknowledge_storm(bus, storm, caller)
    alert = engine.alerts.by_id.get(alert_id) or _later_crash(bus, alert_id)
    if alert is None or alert.card is None:
        raise CommandError("That alert is already over.")
    # The person on call may be neither the owner nor an admin, so anyone may quiet their alerts.
    for_oncall = caller.oncall or alert.audience == "oncall" or alert.escalated
    if not ((for_oncall and action in (ACKNOWLEDGE, SNOOZE)) or may_answer(engine, caller, alert)):
        raise CommandError(not_allowed(caller, "that run", ", ".join(alert.owners)))
    if action == ACKNOWLEDGE:
        bus.commit(engine.acknowledge(alert, caller.name, now))
        return Card("Acknowledged. It will not be escalated.")
    if action == SNOOZE:
        bus.commit(engine.snooze(alert, caller.name, now))
        return Card(f"Snoozed until {time_of_day(alert.snoozed_until or now)}.")
    if alert.rule not in RULES_WITH_NORMAL_BUTTON:
        raise CommandError(STALE_BUTTON)
    effect, changes = engine.accept_as_normal(alert, caller.name, now)
    bus.commit(changes)
    return Card(f"Noted. {effect}")


def _later_crash(bus: CommandContext, alert_id: str) -> Alert | None:
    """The open alert of this closed one's crash loop, which can crash faster than it is edited."""
    if (closed := bus.store.alert(alert_id)) is None:
        return None
    loops = (alert for alert in bus.engine.alerts if alert.crashes > 1 and alert.message)
    return next((alert for alert in loops if alert.message == closed.message), None)


def _acknowledge_storm(bus: CommandContext, storm: Storm, caller: Caller) -> Card:
    """Acknowledge those of a storm's alerts that the caller could acknowledge one by one."""
    engine = bus.engine
    if not (alerts := [alert for alert in engine.alerts if alert.storm == storm.key]):
        raise CommandError("Those alerts are already over.")
    for_oncall = caller.oncall or storm.audience == "oncall" or storm.escalated
    allowed = [alert for alert in alerts if for_oncall or may_answer(engine, caller, alert)]
    if not allowed:
        raise CommandError(not_allowed(caller, "those runs", phrases.listed(storm.owners)))
    bus.commit(engine.acknowledge_storm(storm, allowed, caller.name, bus.clock()))
    return Card(f"Acknowledged {len(allowed):,} of {plural(len(alerts), 'alert')}.")


def may_answer(engine: Engine, caller: Caller, alert: Alert) -> bool:
    """Whether the caller is an admin, one of the alert's owners, or an owner's deputy."""
    runs = (alert.subject.run, *alert.explains)
    owners = alert.owners or (None,)
    return any(may_act(engine, caller, owner, run) for owner in owners for run in runs)


def duration(typed: str, default_s: float, most_s: float) -> float:
    """Parse a typed duration of at most `most_s` seconds. Raises `CommandError`."""
    try:
        seconds = parse_duration(typed) if typed else default_s
    except ValueError:
        seconds = 0
    # A number with no unit is refused, because it could mean minutes or hours.
    if not 0 < seconds <= most_s or typed.replace(".", "").isdecimal():
        raise CommandError(
            f"`{typed}` is not a duration up to {format_duration(most_s)}, such as 30m, 2h or 7d. "
            "Nothing was changed."
        )
    return seconds


def _may_lift(bus: CommandContext, caller: Caller, mute: Mute) -> bool:
    """Whether the caller is an admin, set the mute, or owns all the accounts that it is for."""
    if caller.admin or (mute.person is not None and mute.person == caller.person):
        return True
    if mute.kind in ("node", "rule"):
        return bool(mute.only_for) and caller.accounts.issuperset(mute.only_for)
    if mute.person is not None or not is_named_by(mute.by, caller.accounts, caller.person):
        return False
    # An earlier release recorded an unmapped admin by their bare name, which may be an account's.
    run = bus.engine.cluster.runs.get(mute.target)
    return run is None or caller.may_control(run.user)


def _name_and_rest(cluster: Cluster, words: Sequence[str]) -> tuple[str, str]:
    """Split the words into a name and a duration.

    A name may have several words and may end like a duration, so the longest known name wins.
    """
    cuts = range(len(words), max(0, len(words) - _MAX_DURATION_WORDS - 1), -1)
    splits = [(" ".join(words[:cut]), " ".join(words[cut:])) for cut in cuts]
    if known := next((each for each in splits if _is_known(cluster, each[0])), None):
        return known
    timed = (each for each in splits if re.match(r"(?i)(for )?[\d.]+ ?[a-z]", each[1]))
    return [splits[0], *timed][-1]


def _is_known(cluster: Cluster, name: str) -> bool:
    if _as_rule(name) in RULES or find_node(cluster, name):
        return True
    try:
        find_run(cluster, name)
    except CommandError as error:
        return not isinstance(error, UnknownRunError)  # an ambiguous name is still a known one
    return True


def _as_rule(typed: str) -> str:
    return re.sub("[- ]", "_", typed.lower())


def _mute_of(bus: CommandContext, typed: str, caller: Caller, until: float) -> Mute:
    """The mute for a typed rule, node or run. Raises `CommandError` if the caller may not."""
    cluster, rule = bus.engine.cluster, _as_rule(typed)
    only_for = () if caller.admin else tuple(sorted(caller.accounts))
    node = find_node(cluster, typed)
    if (rule in RULES or node) and not (caller.admin or only_for):
        raise CommandError(not_allowed(caller, "a run", None))
    if rule in RULES:
        return Mute("rule", rule, rule, until, caller.name, only_for, caller.person)
    if node:
        return Mute("node", node.name, node.name, until, caller.name, only_for, caller.person)
    try:
        run = find_run(cluster, typed)
    except UnknownRunError:
        guesses = get_close_matches(rule, [*RULES, *cluster.nodes], n=1)
        if guesses:
            raise CommandError(
                f"Nothing is named `{typed}`, so nothing was changed. Did you mean `{guesses[0]}`?"
            ) from None
        raise
    if not may_act(bus.engine, caller, run.user, run.id):
        raise CommandError(not_allowed(caller, run.title, run.user))
    return Mute("run", run.id, run.title, until, caller.name, person=caller.person)
