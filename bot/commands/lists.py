"""The subcommands that show a list: free GPUs, runs, users, clashes, alerts and usage."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import cache

from bot.alerts.alert import Alert
from bot.alerts.messages import ACKNOWLEDGE
from bot.clock import time_of_day
from bot.commands.base import CommandError
from bot.commands.overview import (
    Row,
    alerts_first,
    closed_notes,
    natural_sort_key,
    run_cells,
    run_item,
)
from bot.commands.run_actions import details_button, listed_run_actions
from bot.engine import Engine
from bot.rules.registry import CLASH
from bot.state.availability import is_model
from bot.state.node import GpuState
from bot.state.status_cache import all_statuses
from bot.state.usage import Usage
from bot.text import phrases
from bot.text.cards import Button, Card, Item, joined, shorten
from collectors.common.units import HOUR, format_duration, plural

_MAX_MUTES = 20  # in the chat, where more would leave no room for the alerts
_MAX_ROWS = 40
_MAX_NODES_AT_HOME = 8
_COUNT = re.compile(r"[x×]?(\d{1,2})[x×]?", re.IGNORECASE)


def count_and_model(engine: Engine, words: Sequence[str]) -> tuple[int, str]:
    """Parse `[N] [MODEL]`, in either order. 4090 is a model, and so is the 80 of `a100 80`."""
    gpus = [node.gpus for node in engine.cluster.nodes.values()]
    models = {gpu.name for each in gpus for gpu in each}
    max_count = max(map(len, gpus), default=0)
    count, rest = 1, [word for word in words if word.lower() not in ("gpu", "gpus")]
    for index, word in enumerate(rest):
        if (number := _COUNT.fullmatch(word)) is None:
            continue
        could_be_model = index > 0 and any(is_model(name, word) for name in models)
        if int(number[1]) <= max_count or not could_be_model:
            count, rest = int(number[1]), rest[:index] + rest[index + 1 :]
            break
    model = " ".join(rest)
    if not (models or model):
        raise CommandError("No GPU is known yet. `gpuward doctor` checks the collectors.")
    if not any(is_model(name, model) for name in models):
        raise CommandError(
            f"No GPU here is a `{model}`. There are: {phrases.listed(sorted(models)) or 'none'}."
        )
    if not 0 < count <= max_count:
        raise CommandError(f"Ask for 1 to {max_count} GPUs: no node has more.")
    return count, model


def free(engine: Engine, words: Sequence[str]) -> Card:
    """The nodes with enough free GPUs, those with the most first."""
    count, model = count_and_model(engine, words)
    found = _free_by_node(engine, count, model)
    wanted = plural(count, f"free {model} GPU" if model else "free GPU")
    if not found:
        closed = closed_notes(engine, engine.cluster.nodes.values())
        hint = "`notify` in place of `free` tells you when one does."
        return Card(f"No node has {wanted}", lines=(*closed, hint))
    return _free_table(f"{plural(len(found), 'node')} with at least {wanted}", found)


def all_free(engine: Engine) -> Card:
    """How many GPUs are free, and on which nodes."""
    found = _free_by_node(engine, 1, "")
    total = sum(len(node.gpus) for node in engine.cluster.nodes.values())
    title = f"{sum(len(gpus) for _, gpus in found):,} of {plural(total, 'GPU')} free"
    return _free_table(title, found, _MAX_NODES_AT_HOME)


def _free_by_node(engine: Engine, count: int, model: str) -> list[tuple[str, list[GpuState]]]:
    matches_model = cache(lambda name: is_model(name, model))
    found = []
    for node, states in all_statuses(engine.cluster, engine.now).items():
        if states.count("free") >= count:
            pairs = zip(engine.cluster.nodes[node].gpus, states, strict=True)
            gpus = [gpu for gpu, state in pairs if state == "free" and matches_model(gpu.name)]
            if len(gpus) >= count:
                found.append((node, gpus))
    return sorted(found, key=lambda each: (-len(each[1]), natural_sort_key(each[0])))


def _free_table(
    title: str, found: Sequence[tuple[str, list[GpuState]]], most: int = _MAX_ROWS
) -> Card:
    rows, items = [], []
    for node, gpus in found[:most]:
        which = f"GPU {','.join(str(gpu.index) for gpu in gpus)}"
        models = phrases.listed(dict.fromkeys(gpu.name for gpu in gpus))
        rows.append((node, str(len(gpus)), which, models))
        items.append(Item(joined(node, f"{len(gpus)} free"), joined(which, models)))
    card = _table(title, ("NODE", "FREE", "WHICH", "MODEL"), rows, len(found))
    return replace(card, items=tuple(items))


def runs(engine: Engine, accounts: Collection[str] | None = None) -> Card:
    """The live runs of these accounts, or of everyone. Runs with alerts come first."""
    live = [run for run in engine.cluster.runs.values() if run.ended_at is None]
    chosen = alerts_first(engine, (r for r in live if accounts is None or r.user in accounts))
    rows = [
        (phrases.owner(run), phrases.place(run), *run_cells(engine, run))
        for run in chosen[:_MAX_ROWS]
    ]
    whose = "" if accounts is None else f" of {phrases.listed(sorted(accounts))}"
    headings = ("USER", "WHERE", "RUN", "STEP", "ETA", "")
    card = _table(plural(len(chosen), "run") + whose, headings, rows, len(chosen))
    return replace(card, items=tuple(run_item(engine, run) for run in chosen[:_MAX_ROWS]))


def users(engine: Engine) -> Card:
    """How many GPUs, idle GPUs and runs each user has."""
    held: dict[str, dict[str, bool]] = {}  # by user, then by GPU: whether it is idle
    counts: Counter[str] = Counter()
    for run in engine.cluster.runs.values():
        if run.ended_at is None:
            counts[user := phrases.owner(run)] += 1
            held.setdefault(user, {}).update({k: use.load == "idle" for k, use in run.gpus.items()})
    rows = [
        (user, str(len(gpus)), str(sum(gpus.values())), str(counts[user]))
        for user, gpus in sorted(held.items(), key=lambda each: -len(each[1]))
    ]
    return _table(f"{plural(len(rows), 'user')} on GPUs", ("USER", "GPUS", "IDLE", "RUNS"), rows)


def alerts(engine: Engine, rule: str | None = None, *, as_items: bool = False) -> Card:
    """The firing alerts and the mutes; or, with their evidence, the alerts of one rule.

    With `as_items`, the alerts are a list with buttons instead of lines.
    """
    firing = [alert for alert in _firing(engine) if rule in (None, alert.rule)]
    items = [_alert_item(engine, alert, evidence=bool(rule)) for alert in firing[:_MAX_ROWS]]
    lines = []
    if not as_items:
        for item in items:
            lines += [f"{item.text} ({item.details})", *(f"  {note}" for note in item.notes)]
    if len(firing) > _MAX_ROWS:
        counts = Counter(alert.rule for alert in firing)
        lines.insert(0, ", ".join(f"{n} {name}" for name, n in counts.items()) + ". The newest:")
    mutes = [mute for mute in engine.board.mutes if mute.until > engine.now and rule is None]
    facts = [
        (f"Muted {m.kind}", f"{m.label}, by {m.by}, until {time_of_day(m.until)}")
        for m in (mutes[-_MAX_MUTES:] if as_items else mutes)
    ]
    if older := len(mutes) - len(facts):
        facts.append(("Older mutes", f"{older:,}"))
    return Card(
        plural(len(firing), f"open {rule} alert" if rule else "open alert"),
        lines=tuple(lines),
        facts=tuple(facts),
        items=tuple(items) if as_items else (),
    )


def alerts_to_answer(engine: Engine, is_wanted: Callable[[Alert], bool]) -> Card:
    """The firing alerts that `is_wanted` selects, each with Acknowledge and its run's actions."""
    firing = list(filter(is_wanted, _firing(engine)))
    items = []
    for alert in firing:
        item = _alert_item(engine, alert)
        buttons = dict.fromkeys((*_acknowledge(alert), *item.buttons))
        items.append(replace(item, buttons=tuple(buttons)))
    return Card(plural(len(firing), "open alert"), items=tuple(items))


def _firing(engine: Engine) -> list[Alert]:
    """The firing alerts, newest first."""
    firing = (alert for alert in engine.alerts if alert.state == "firing" and alert.card)
    return sorted(firing, key=lambda alert: -(alert.fired_at or 0))


def _alert_item(engine: Engine, alert: Alert, *, evidence: bool = False) -> Item:
    """An alert's entry in a list, with the actions of its run, or else with Acknowledge."""
    assert alert.card
    notes = [f"for {format_duration(engine.now - (alert.fired_at or 0))}"]
    if engine.board.is_muted(alert, engine.now):
        notes.append("muted")
    if alert.acknowledged_by:
        notes.append(f"acknowledged by {alert.acknowledged_by}")
    run = engine.cluster.runs.get(alert.subject.run or "")
    buttons = listed_run_actions(engine, run) if run else _acknowledge(alert)
    if run and alert.rule == CLASH:  # its run was there first, so only the newcomers get Cancel
        buttons = (details_button(run.id), *alert.card.buttons)
    return Item(
        alert.card.title,
        ", ".join(notes),
        buttons,
        tuple(shorten(line, 200) for line in alert.card.lines) if evidence else (),
    )


def _acknowledge(alert: Alert) -> tuple[Button, ...]:
    return () if alert.acknowledged_by else (Button("Acknowledge", ACKNOWLEDGE, alert.id),)


def usage(by_user: dict[str, Usage], seconds: float) -> Card:
    """GPU-hours by user over the last `seconds`."""
    ranked = sorted(by_user.items(), key=lambda each: -each[1].held_s)
    rows = [
        (user, *(f"{s / HOUR:,.1f}" for s in (u.held_s, u.idle_s, u.hung_s, u.granted_s)))
        for user, u in ranked
    ]
    title = f"GPU-hours in the last {format_duration(seconds)}"
    if not rows:
        return Card(f"No {title}")
    card = _table(title, ("USER", "HELD", "HELD IDLE", "HUNG", "GRANTED"), rows)
    note = "Held idle includes the hours of hung runs, and of GPUs that were granted but unused."
    return replace(card, lines=(*card.lines, note))


def _table(title: str, headings: Row, rows: Sequence[Row], total: int | None = None) -> Card:
    shown = rows[:_MAX_ROWS]
    more = (len(rows) if total is None else total) - len(shown)
    lines = (f"The first {len(shown)}; there are {more:,} more.",) if more > 0 else ()
    return Card(title, lines=lines, table=(headings, *shown) if shown else ())
