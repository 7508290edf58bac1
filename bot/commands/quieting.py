"""Mutes, and the buttons that quiet an alert."""

import re
from collections.abc import Sequence
from difflib import get_close_matches

from bot.alerts.alert import Alert
from bot.alerts.board import Mute
from bot.alerts.messages import ACKNOWLEDGE, SNOOZE
from bot.bus import Bus
from bot.cards import Card
from bot.clock import time_of_day
from bot.commands.base import Caller, CommandError, not_allowed
from bot.commands.naming import UnknownRunError, find_node, find_run
from bot.rules.registry import Rules
from bot.state.cluster import Cluster
from bot.state.run import Run
from collectors.units import DAY, HOUR, format_duration, parse_duration

_LONGEST_MUTE_S = 90 * DAY
_MOST_MUTES = 1000
_MOST_DURATION_WORDS = 5  # for 1 hour 30 minutes


def mute(bus: Bus, words: Sequence[str], caller: Caller) -> Card:
    if not words:
        raise CommandError("Name a node, a run or a rule, and for how long: `mute gpu1 2h`.")
    name, rest = _name_and_rest(bus.engine.cluster, words)
    seconds = duration(rest.lower().removeprefix("for "), HOUR, _LONGEST_MUTE_S)
    wanted, board = _mute_of(bus, name, caller, bus.clock() + seconds), bus.engine.board
    board.mutes[:] = [*(m for m in board.mutes if not _is_same(m, wanted)), wanted][-_MOST_MUTES:]
    bus.carry_out([board])
    whose = " for your own runs" * bool(wanted.only_for)
    lines = ("Alerts that were already announced still get their recovery.",)
    return Card(
        f"Muted {wanted.kind} {wanted.label}{whose} until {time_of_day(wanted.until)}", lines=lines
    )


def unmute(bus: Bus, words: Sequence[str], caller: Caller) -> Card:
    board = bus.engine.board
    if not words:
        raise CommandError("Name a node, a run or a rule, or say `all`. `alerts` lists the mutes.")
    ours = [m for m in board.mutes if caller.admin or m.by == caller.name or m.kind == "run"]
    name, _ = _name_and_rest(bus.engine.cluster, words)
    if name.lower() == "all":
        lifted = [each for each in ours if caller.admin or each.by == caller.name]
    else:
        named = _mute_of(bus, name, caller, 0)
        lifted = [each for each in ours if (each.kind, each.target) == (named.kind, named.target)]
    if not lifted:
        raise CommandError(f"You have no mute on `{name}` to lift. `alerts` lists the mutes.")
    board.mutes[:] = [each for each in board.mutes if each not in lifted]
    bus.carry_out([board])
    return Card(f"Unmuted {', '.join(dict.fromkeys(each.label for each in lifted))}")


def press(bus: Bus, action: str, alert_id: str, caller: Caller) -> Card:
    engine, now = bus.engine, bus.clock()
    if (alert := engine.alerts.by_id.get(alert_id)) is None or alert.card is None:
        raise CommandError("That alert is already over.")
    # Whoever is on call may have no run, and be no admin.
    for_oncall = action in (ACKNOWLEDGE, SNOOZE) and (alert.audience == "oncall" or alert.escalated)
    if not (for_oncall or caller.admin or caller.accounts & set(alert.owners)):
        raise CommandError(not_allowed(caller, "that run", ", ".join(alert.owners)))
    if action == ACKNOWLEDGE:
        bus.carry_out(engine.herald.acknowledge(alert, caller.name, now))
        return Card("Acknowledged. It will not be escalated.")
    if action == SNOOZE:
        bus.carry_out(engine.herald.snooze(alert, caller.name, now))
        return Card(f"Snoozed until {time_of_day(alert.snoozed_until or now)}.")
    lesson = _teach(engine.cluster.runs[alert.subject.run or ""], alert)
    bus.carry_out(engine.close(alert, f"{caller.name} says that this is normal. {lesson}"))
    warning = engine.cancels.active_on(alert.subject.run or "")
    if (
        warning
        and warning.policy
        and warning.policy.rule == alert.rule
        and warning.stage == "warning"
    ):
        bus.carry_out(engine.cancels.overrule(warning, caller.name, now, stop=False))
    return Card(f"Noted. {lesson}")


def duration(typed: str, default_s: float, most_s: float) -> float:
    try:
        seconds = parse_duration(typed) if typed else default_s
    except ValueError:
        seconds = 0
    # A bare number could be minutes or hours.
    if not 0 < seconds <= most_s or typed.replace(".", "").isdecimal():
        raise CommandError(
            f"`{typed}` is not a duration up to {format_duration(most_s)}, such as 30m, 2h or 7d. "
            "Nothing was changed."
        )
    return seconds


def _teach(run: Run, alert: Alert) -> str:
    if alert.rule == "stall":
        paused_s = max(run.rhythm.quiet_s, run.rhythm.silence_s * run.rhythm.has_progressed)
        run.rhythm.taught_s = max(run.rhythm.taught_s, paused_s)
        return f"Pauses of {format_duration(paused_s)} are now allowed for, with a margin."
    if alert.rule == "slow":
        run.training.steps.start_afresh()
        run.training.epochs.start_afresh()
        return "Its present speed is now its usual one."
    run.settled.append(alert.rule)
    return "This run will not be reminded again."


def _name_and_rest(cluster: Cluster, words: Sequence[str]) -> tuple[str, str]:
    """A name may have several words, and end like a duration, so the longest known one wins."""
    cuts = range(len(words), max(0, len(words) - _MOST_DURATION_WORDS - 1), -1)
    splits = [(" ".join(words[:cut]), " ".join(words[cut:])) for cut in cuts]
    if known := next((each for each in splits if _is_known(cluster, each[0])), None):
        return known
    timed = (each for each in splits if re.match(r"(?i)(for )?[\d.]+ ?[a-z]", each[1]))
    return [splits[0], *timed][-1]


def _is_known(cluster: Cluster, name: str) -> bool:
    if _as_rule(name) in Rules.model_fields or find_node(cluster, name):
        return True
    try:
        find_run(cluster, name)
    except CommandError as error:
        return not isinstance(error, UnknownRunError)  # it may fit several
    return True


def _as_rule(typed: str) -> str:
    return re.sub("[- ]", "_", typed.lower())


def _mute_of(bus: Bus, typed: str, caller: Caller, until: float) -> Mute:
    cluster, rule = bus.engine.cluster, _as_rule(typed)
    only_for = () if caller.admin else tuple(sorted(caller.accounts))
    node = find_node(cluster, typed)
    if (rule in Rules.model_fields or node) and not (caller.admin or only_for):
        raise CommandError(not_allowed(caller, "a run", None))
    if rule in Rules.model_fields:
        return Mute("rule", rule, rule, until, caller.name, only_for)
    if node:
        return Mute("node", node.name, node.name, until, caller.name, only_for)
    try:
        run = find_run(cluster, typed)
    except UnknownRunError:
        guesses = get_close_matches(rule, [*Rules.model_fields, *cluster.nodes], n=1)
        if guesses:
            raise CommandError(
                f"Nothing is named `{typed}`, so nothing was changed. Did you mean `{guesses[0]}`?"
            ) from None
        raise
    if not caller.may_control(run.user):
        raise CommandError(not_allowed(caller, run.title, run.user))
    return Mute("run", run.id, run.title, until, caller.name)


def _is_same(one: Mute, other: Mute) -> bool:
    return (one.kind, one.target, one.only_for) == (other.kind, other.target, other.only_for)
