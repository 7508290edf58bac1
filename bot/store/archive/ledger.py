"""The archive's GPU time: totals by hour, day and 20 days, and each hang and loss of work."""

import json
import math
import sqlite3
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

from bot.state.gpu_time import USES, Charge, Mix, add_to, split_period
from collectors.common.units import DAY, HOUR

Axis = Literal["all", "user", "node"]

# A period is summed from the longest spans that fit, so a year takes few more rows than a week.
SPANS_S = (int(HOUR), int(DAY), int(20 * DAY))
HOURLY_FOR_S = 32 * DAY  # older time is kept only by the day, for each user and node

_ADD = f"""INSERT INTO gpu_time VALUES (?, ?, ?, ?, ?, {", ".join("?" * len(USES))})
           ON CONFLICT (axis, span_s, start, name, model) DO UPDATE
           SET {", ".join(f"{use} = {use} + excluded.{use}" for use in USES)}"""
_SECONDS = "(stop - max(start, :since))"  # of an incident's row, within the period
_SUMS = ", ".join(f"total({use})" for use in USES)


@dataclass(frozen=True)
class Waste:
    """The GPU-seconds that one run has spent hung, and has lost, on one model of GPU."""

    run: str
    run_started: float
    title: str
    user: str | None
    model: str
    last_at: float
    hung_s: float
    lost_s: float


def add_charges(db: sqlite3.Connection, charges: Iterable[Charge]) -> None:
    totals: dict[tuple[Axis, int, int, str, str], Mix] = {}
    for charge in charges:
        names: dict[Axis, str] = {"all": "", "user": charge.user or "", "node": charge.node}
        for span_s in SPANS_S:
            for number, seconds in split_period(charge.start, charge.end, span_s):
                for axis, name in names.items():
                    key = (axis, span_s, number * span_s, name, charge.model)
                    add_to(totals.setdefault(key, {}), charge.gpus, seconds)
        if charge.run:
            run = (charge.run, charge.run_started, charge.run_title, charge.user, charge.model)
            wasted = (charge.gpus.get("hung", 0), charge.gpus.get("lost", 0))
            row = (*run, charge.start, charge.end, *wasted)
            db.execute("INSERT INTO incidents VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", row)
    db.executemany(_ADD, ((*k, *(mix.get(use, 0) for use in USES)) for k, mix in totals.items()))


def totals_by(db: sqlite3.Connection, axis: Axis, since: float) -> Iterator[tuple[str, str, Mix]]:
    """Yield names, models and GPU-seconds from the hour `since` on. A name may come repeatedly."""
    query = f"""SELECT name, model, {_SUMS} FROM gpu_time
                WHERE axis = ? AND span_s = ? AND start >= ? AND start < ? GROUP BY name, model"""
    starts = [math.ceil(since / span_s) * span_s for span_s in SPANS_S]
    for period in zip(SPANS_S, starts, [*starts[1:], math.inf], strict=True):
        for name, model, *sums in db.execute(query, (axis, *period)):
            yield name, model, _mix(sums)


def totals_by_hour(db: sqlite3.Connection, since: float) -> Iterator[tuple[float, Mix]]:
    """Yield the start of each hour from `since` on, and all GPUs' seconds in it."""
    query = f"""SELECT start, {_SUMS} FROM gpu_time
                WHERE axis = 'all' AND span_s = ? AND start >= ? GROUP BY start"""
    for start, *sums in db.execute(query, (HOUR, since)):
        yield start, _mix(sums)


def costliest_runs(
    db: sqlite3.Connection, since: float, weights: Mapping[str, float], most: int
) -> list[str]:
    """Return the ids of the runs that have wasted the most. A model's weight is 1 by default."""
    query = f"""WITH weights AS (SELECT key, value FROM json_each(:weights))
                SELECT run FROM incidents LEFT JOIN weights ON key = model
                WHERE stop > :since GROUP BY run, run_started
                ORDER BY total((hung_gpus + lost_gpus) * {_SECONDS} * ifnull(value, 1)) DESC
                LIMIT :most"""
    values = {"since": since, "most": most, "weights": json.dumps(weights)}
    return [run for (run,) in db.execute(query, values)]


def waste_of(db: sqlite3.Connection, runs: Collection[str], since: float) -> Iterator[Waste]:
    """Yield what the runs with these ids have wasted from `since` on."""
    query = f"""SELECT run, run_started, title, user, model, max(stop),
                       total(hung_gpus * {_SECONDS}), total(lost_gpus * {_SECONDS})
                FROM incidents WHERE stop > :since AND run IN (SELECT value FROM json_each(:runs))
                GROUP BY run, run_started, model"""
    return (Waste(*row) for row in db.execute(query, {"since": since, "runs": json.dumps([*runs])}))


def expire_gpu_time(db: sqlite3.Connection, before: float, now: float) -> None:
    query = "DELETE FROM gpu_time WHERE axis = ? AND span_s = ? AND start < ?"
    oldest = before - DAY  # a period starts at the beginning of its first day
    for axis in ("all", "user", "node"):
        for span_s in SPANS_S[1:]:
            db.execute(query, (axis, span_s, oldest))
        oldest_hour = oldest if axis == "all" else max(oldest, now - HOURLY_FOR_S - DAY)
        db.execute(query, (axis, HOUR, oldest_hour))
    db.execute("DELETE FROM incidents WHERE stop < ?", (oldest,))


def _mix(sums: list[float]) -> Mix:
    return {use: seconds for use, seconds in zip(USES, sums, strict=True) if seconds}
