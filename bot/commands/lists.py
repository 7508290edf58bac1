"""The subcommands that list: free GPUs, runs, users, clashes, alerts and usage."""

import re
from collections import Counter
from collections.abc import Collection, Sequence

from bot.cards import Card, shorten
from bot.clock import time_of_day
from bot.commands.base import CommandError
from bot.commands.overview import Row, natural, run_cells, troubles
from bot.engine import Engine
from bot.state import phrases
from bot.state.availability import free_gpus, is_model
from bot.state.usage import Usage
from collectors.units import HOUR, format_duration, plural

_MOST_ROWS = 40
_COUNT = re.compile(r"[x×]?(\d{1,2})[x×]?", re.IGNORECASE)


def count_and_model(engine: Engine, words: Sequence[str]) -> tuple[int, str]:
    """From `[N] [MODEL]`, in either order. 4090 is a model, and so is the 80 of `a100 80`."""
    gpus = [node.gpus for node in engine.cluster.nodes.values()]
    models = {gpu.name for each in gpus for gpu in each}
    most = max(map(len, gpus), default=0)
    count, rest = 1, [word for word in words if word.lower() not in ("gpu", "gpus")]
    for at, found in enumerate(map(_COUNT.fullmatch, rest)):
        if found and not (
            at and int(found[1]) > most and any(is_model(name, found[0]) for name in models)
        ):
            count, rest = int(found[1]), rest[:at] + rest[at + 1 :]
            break
    model = " ".join(rest)
    if not any(is_model(name, model) for name in models):
        raise CommandError(
            f"No GPU here is a `{model}`. There are: {phrases.listed(sorted(models)) or 'none'}."
        )
    if not 0 < count <= most:
        raise CommandError(f"Ask for 1 to {most} GPUs: no node has more.")
    return count, model


def free(engine: Engine, words: Sequence[str]) -> Card:
    count, model = count_and_model(engine, words)
    found = [
        each
        for each in free_gpus(engine.cluster, engine.now, model).items()
        if len(each[1]) >= count
    ]
    found.sort(key=lambda each: (-len(each[1]), natural(each[0])))
    wanted = f"{plural(count, f'free {model} GPU'.replace('  ', ' '))}"
    if not found:
        return Card(
            f"No node has {wanted}", lines=("`notify` in place of `free` tells you when one does.",)
        )
    rows = [(node, ",".join(str(gpu.index) for gpu in gpus), gpus[0].name) for node, gpus in found]
    return _table(
        f"{plural(len(found), 'node')} with at least {wanted}", ("NODE", "FREE", "MODEL"), rows
    )


def runs(engine: Engine, accounts: Collection[str] | None = None) -> Card:
    live = [run for run in engine.cluster.runs.values() if run.ended_at is None]
    chosen = [run for run in live if accounts is None or run.user in accounts]
    chosen.sort(key=lambda run: (not troubles(engine, run), -len(run.gpus)))
    rows = [
        (phrases.owner(run), phrases.place(run), *run_cells(engine, run))
        for run in chosen[:_MOST_ROWS]
    ]
    whose = "" if accounts is None else f" of {phrases.listed(sorted(accounts))}"
    headings = ("USER", "WHERE", "RUN", "STEP", "ETA", "")
    return _table(plural(len(chosen), "run") + whose, headings, rows, len(chosen))


def users(engine: Engine) -> Card:
    held: dict[str, dict[str, bool]] = {}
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


def alerts(engine: Engine, rule: str | None = None) -> Card:
    firing = [a for a in engine.alerts if a.state == "firing" and a.card and rule in (None, a.rule)]
    lines = []
    for alert in sorted(firing, key=lambda each: -(each.fired_at or 0))[:_MOST_ROWS]:
        assert alert.card
        notes = [f"for {format_duration(engine.now - (alert.fired_at or 0))}"]
        notes += ["muted"] * engine.board.is_muted(alert, engine.now)
        notes += [f"acknowledged by {alert.acknowledged_by}"] * bool(alert.acknowledged_by)
        lines.append(f"{alert.card.title} ({', '.join(notes)})")
        lines += [f"  {shorten(line, 200)}" for line in alert.card.lines if rule]
    if len(firing) > _MOST_ROWS:
        counts = Counter(alert.rule for alert in firing)
        lines.insert(0, ", ".join(f"{n} {name}" for name, n in counts.items()) + ". The newest:")
    mutes = [mute for mute in engine.board.mutes if mute.until > engine.now and rule is None]
    facts = [
        (f"Muted {m.kind}", f"{m.label}, by {m.by}, until {time_of_day(m.until)}") for m in mutes
    ]
    return Card(
        plural(len(firing), f"open {rule} alert" if rule else "open alert"),
        lines=tuple(lines),
        facts=tuple(facts),
    )


def usage(by_user: dict[str, Usage], seconds: float) -> Card:
    ranked = sorted(by_user.items(), key=lambda each: -each[1].held_s)
    rows = [(user, f"{u.held_s / HOUR:,.1f}", f"{u.idle_s / HOUR:,.1f}") for user, u in ranked]
    title = f"GPU-hours in the last {format_duration(seconds)}"
    return _table(title if rows else f"No {title}", ("USER", "HELD", "HELD IDLE"), rows)


def _table(title: str, headings: Row, rows: Sequence[Row], total: int | None = None) -> Card:
    more = (len(rows) if total is None else total) - _MOST_ROWS
    lines = (f"The first {_MOST_ROWS}; there are {more:,} more.",) * (more > 0)
    return Card(title, lines=lines, table=(headings, *rows[:_MOST_ROWS]) if rows else ())
