"""Builds a report from the archive, and from the time that has not reached the archive yet."""

import heapq
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace

from bot.config import ReportSettings
from bot.engine import Engine
from bot.reports.report import Amount, Incident, Report
from bot.state.availability import is_model
from bot.state.gpu_time import Charge, Mix, add_to, split_period
from bot.store.archive.alerts import NodeTrouble
from bot.store.archive.archive import Archive
from bot.store.archive.ledger import HOURLY_FOR_S, Axis, Waste
from bot.store.archive.reader import ArchiveReader
from collectors.common.units import DAY, HOUR

_MAX_INCIDENTS = 20
_REPEATED = 2  # a node "keeps failing" from this many troubles on


async def build_report(engine: Engine, archive: Archive, seconds: float) -> Report:
    """Return the report of the last `seconds`. Raises `ArchiveError`."""
    await archive.catch_up()
    # Nothing is awaited until the query is queued. Time that settled in between would be counted
    # both as pending and as filed.
    now = engine.now
    firing = {alert.id for alert in engine.alerts if alert.state == "firing"}
    builder = _Builder(engine.config.report, seconds, now, engine.accountant.pending(now), firing)
    problem = archive.problem
    return replace(await archive.read(builder.build), problem=problem)


class _Prices(dict[str, float | None]):
    """The price of a GPU-second, by the name of each model that has been looked up."""

    def __init__(self, per_hour: Mapping[str, float]) -> None:
        self._per_hour = per_hour

    def __missing__(self, model: str) -> float | None:
        matches = [words for words in self._per_hour if is_model(model, words)]
        self[model] = self._per_hour[max(matches, key=len)] / HOUR if matches else None
        return self[model]


@dataclass
class _Builder:
    """The work on one report. It runs in the archive's thread, and touches no state of the bot."""

    settings: ReportSettings
    seconds: float
    now: float
    pending: list[Charge]
    firing: set[str]  # the ids of the alerts that are firing

    def build(self, reader: ArchiveReader) -> Report:
        span_s = HOUR if self.seconds <= HOURLY_FOR_S else DAY
        since = (self.now - self.seconds) // span_s * span_s
        prices = _Prices(self.settings.prices)
        pending = [replace(c, start=max(c.start, since)) for c in self.pending if c.end > since]
        total = _amounts(reader, "all", since, pending, prices)[""]
        unpriced = sorted(model for model, price in prices.items() if price is None)
        has_prices = len(unpriced) < len(prices)
        troubled = (each for each in reader.troubles_since(since) if _score(each) >= _REPEATED)
        return Report(
            seconds=self.seconds,
            since=since,
            until=self.now,
            total=total,
            users=dict(_amounts(reader, "user", since, pending, prices)),
            nodes=dict(_amounts(reader, "node", since, pending, prices)),
            hours=_hours(reader, since, pending),
            incidents=_incidents(reader, since, pending, prices),
            failing_nodes=sorted(troubled, key=lambda each: (-_score(each), -each.runs)),
            waits=reader.waits_since(since, self.firing),
            currency=self.settings.currency if has_prices else None,
            unpriced=unpriced if has_prices else [],
            feedback=reader.feedback_since(since),
        )


def _score(trouble: NodeTrouble) -> int:
    """Count a node's troubles. One person's runs count once, as they may all have the same bug."""
    return trouble.gpu_faults + trouble.outages + trouble.users


def _amounts(
    reader: ArchiveReader, axis: Axis, since: float, pending: list[Charge], prices: _Prices
) -> dict[str, Amount]:
    amounts: dict[str, Amount] = defaultdict(Amount)
    for name, model, gpu_s in reader.totals_by(axis, since):
        amounts[name].add(gpu_s, 1, prices[model])
    for charge in pending:
        name = charge.node if axis == "node" else (charge.user or "") if axis == "user" else ""
        amounts[name].add(charge.gpus, charge.end - charge.start, prices[charge.model])
    return amounts


def _hours(reader: ArchiveReader, since: float, pending: list[Charge]) -> dict[float, Mix]:
    hours = dict(reader.totals_by_hour(since))
    # A charge may span weeks. Its whole hours are added as a step up and a step down.
    steps: dict[int, Mix] = defaultdict(dict)
    for charge in pending:
        first, last = int(charge.start // HOUR) + 1, int(charge.end // HOUR)
        ends = [(charge.start, charge.end)]
        if first < last:
            add_to(steps[first], charge.gpus)
            add_to(steps[last], charge.gpus, -1)
            ends = [(charge.start, first * HOUR), (last * HOUR, charge.end)]
        for start, end in ends:
            for hour, seconds in split_period(start, end, HOUR):
                add_to(hours.setdefault(hour * HOUR, {}), charge.gpus, seconds)
    gpus: Mix = {}
    for hour in range(min(steps, default=0), max(steps, default=0)):
        add_to(gpus, steps.get(hour, {}))
        if present := {use: count for use, count in gpus.items() if count > 1e-9}:
            add_to(hours.setdefault(hour * HOUR, {}), present, HOUR)
    return hours


def _incidents(
    reader: ArchiveReader, since: float, pending: list[Charge], prices: _Prices
) -> list[Incident]:
    """Return the runs that have wasted the most, the worst first."""
    by_cost = all(prices.values())  # costs can be compared only if every model has a price
    unfiled = [_waste(charge.run, charge) for charge in pending if charge.run]
    weights = {model: price for model, price in prices.items() if by_cost and price}
    filed = reader.costliest_runs(since, weights, _MAX_INCIDENTS)
    runs = {*filed, *(waste.run for waste in unfiled)}
    incidents: dict[tuple[str, float], Incident] = {}
    for waste in (*reader.waste_of(runs, since), *unfiled):
        key = (waste.run, waste.run_started)
        incident = incidents.setdefault(key, Incident(*key, waste.title, waste.user))
        incident.last_at = max(incident.last_at, waste.last_at)
        incident.amount.add({"hung": waste.hung_s, "lost": waste.lost_s}, 1, prices[waste.model])
    worst = heapq.nlargest(
        _MAX_INCIDENTS,
        incidents.values(),
        key=lambda each: each.amount.whole_cost if by_cost else each.amount.whole_s,
    )
    for incident in worst:
        incident.ending = reader.find_by_id(incident.run, incident.run_started)
    return worst


def _waste(run: str, charge: Charge) -> Waste:
    seconds = charge.end - charge.start
    hung_s, lost_s = charge.gpus.get("hung", 0) * seconds, charge.gpus.get("lost", 0) * seconds
    title, user = charge.run_title, charge.user
    return Waste(run, charge.run_started, title, user, charge.model, charge.end, hung_s, lost_s)
