"""A report as a card, as a chart and as JSON. The JSON's keys are public."""

import textwrap
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from bot.charts.time_chart import TimeChart, time_chart
from bot.clock import date_and_time
from bot.reports.report import Amount, Incident, Report
from bot.reports.wording import gpu_hours, money, uses_in_words
from bot.state.gpu_time import USE_NAMES, USES, Use
from bot.store.archive.alerts import FeedbackTally, NodeTrouble
from bot.text import phrases
from bot.text.cards import Card, Item, shorten, strip_control_chars
from collectors.common.units import HOUR, format_duration, plural

_WIDTH = 42  # characters, as on a phone
_MAX_NAME_CHARACTERS = 24
# These keep the longest possible card within what Slack accepts.
_MAX_USERS = 8
_MAX_NODES = 5
_MAX_INCIDENTS = 5
_WASTE: tuple[Use, ...] = ("hung", "held_idle", "granted_unused", "lost", "out_of_service")
_SHOWN_ONLY_IF_ANY: tuple[Use, ...] = ("out_of_service", "not_observed")


def report_card(report: Report) -> Card:
    period = f"the last {format_duration(report.seconds)}"
    if not report.total.whole_s:
        excerpt = "\n".join(_sections(report))
        return Card(f"No GPU time was recorded in {period}", excerpt=excerpt, items=_items(report))
    cost = (
        "" if report.currency is None else f" ({money(report.total.whole_cost, report.currency)})"
    )
    return Card(
        f"{gpu_hours(report.total.whole_s)} GPU-hours{cost} in {period}",
        lines=tuple(_notes(report)),
        table=_parts_table(report),
        excerpt="\n".join(_sections(report)),
        items=_items(report),
    )


def report_chart(report: Report) -> TimeChart | None:
    """Return the report's chart, or None if there is nothing to draw."""
    if not report.total.whole_s:
        return None
    return time_chart(f"GPU time in the last {format_duration(report.seconds)}", report.hours)


def report_as_json(report: Report) -> dict[str, Any]:
    def amount(each: Amount, uses: tuple[Use, ...] = USES) -> dict[str, Any]:
        hours = {use: each.gpu_s.get(use, 0) / HOUR for use in uses}
        cost = {use: each.cost.get(use, 0) for use in uses}
        return {
            "gpu_hours": {"total": each.whole_s / HOUR, **hours},
            "cost": None if report.currency is None else {"total": each.whole_cost, **cost},
        }

    return {
        "since": report.since,
        "until": report.until,
        "currency": report.currency,
        "unpriced_models": report.unpriced,
        "problem": report.problem,
        **amount(report.total),
        "users": [{"user": user or None, **amount(each)} for user, each in _users(report)],
        "nodes": [{"node": node, **amount(each)} for node, each in _nodes(report)],
        "incidents": [
            {
                "run": each.run,
                "title": each.title,
                "user": each.user,
                "time": each.last_at,
                "outcome": each.ending and each.ending.outcome,
                "cause": each.ending and each.ending.cause,
                **amount(each.amount, ("hung", "lost")),
            }
            for each in report.incidents
        ],
        "failing_nodes": [asdict(each) for each in report.failing_nodes],
        "alerts": asdict(report.waits),
        "feedback": [asdict(each) for each in report.feedback],
    }


def _users(report: Report) -> list[tuple[str, Amount]]:
    return sorted(report.users.items(), key=lambda item: (-item[1].whole_s, item[0]))


def _nodes(report: Report) -> list[tuple[str, Amount]]:
    """Return the nodes, those that have wasted the most first."""

    def order(item: tuple[str, Amount]) -> tuple[float, str]:
        return -sum(item[1].gpu_s.get(use, 0) for use in _WASTE), item[0]

    return sorted(report.nodes.items(), key=order)


def _notes(report: Report) -> Iterator[str]:
    first = min(report.hours)
    if first > report.since:
        yield f"Counted from {date_and_time(first)}, when the period's records begin."
    else:
        yield f"Counted from {date_and_time(report.since)}."
    if report.unpriced:
        models = phrases.listed(shorten(model, 40) for model in report.unpriced)
        yield f"Costs leave out {models}, for which report.prices has no price."
    if report.problem:
        yield f"The latest hours may be missing. {report.problem}"


def _parts_table(report: Report) -> tuple[tuple[str, ...], ...]:
    total, currency = report.total, report.currency
    rows = [("", "GPU-H", "%", "COST")]
    for use, name in USE_NAMES.items():
        seconds = total.gpu_s.get(use, 0)
        if seconds or use not in _SHOWN_ONLY_IF_ANY:
            share = f"{100 * seconds / total.whole_s:.0f}"
            rows.append(
                (name, gpu_hours(seconds), share, money(total.cost.get(use, 0), currency or ""))
            )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    columns = 3 if currency is None else 4
    return tuple((row[0], *map(str.rjust, row[1:columns], widths[1:])) for row in rows)


def _entries(report: Report) -> dict[str, tuple[list[tuple[str, str]], int]]:
    """Return by heading the entries that are shown, and how many there are if some may not be."""
    users = [item for item in _users(report) if item[0]]
    nodes = _nodes(report)
    return {
        "COSTLIEST INCIDENTS": (
            [_incident(each, report) for each in report.incidents[:_MAX_INCIDENTS]],
            0,
        ),
        "BY USER": ([_holder(*item, report) for item in users[:_MAX_USERS]], len(users)),
        "BY NODE, MOST WASTED FIRST": (
            [_holder(*item, report) for item in nodes[:_MAX_NODES]],
            len(nodes),
        ),
        "NODES THAT KEEP FAILING": (
            [_trouble(each) for each in report.failing_nodes[:_MAX_NODES]],
            len(report.failing_nodes),
        ),
        "HOW LONG ALERTS WAITED FOR A PERSON": (_waits(report), 0),
        "WAS THIS RIGHT?": ([_tally(each) for each in report.feedback], 0),
    }


def _items(report: Report) -> tuple[Item, ...]:
    """Return the sections as a list, for a chat."""
    items = []
    for heading, (entries, count) in _entries(report).items():
        if entries:
            items += [Item(heading), *(Item(head, details) for head, details in entries)]
        if count > len(entries):
            items.append(Item(f"{count - len(entries):,} more in gpuward report --json"))
    return tuple(items)


def _sections(report: Report) -> Iterator[str]:
    gap: tuple[str, ...] = ()
    for heading, (entries, count) in _entries(report).items():
        if not entries:
            continue
        yield from (*gap, heading)
        gap = ("",)
        for head, details in entries:
            yield from textwrap.wrap(strip_control_chars(head), _WIDTH)
            yield from _indented(details)
        if count > len(entries):
            yield f"{count - len(entries):,} more in gpuward report --json"


def _indented(details: str) -> Iterator[str]:
    """Wrap a list at its commas, so that a number stays beside its name."""
    line = " "
    for item in strip_control_chars(details).split(", "):
        if line.strip() and len(line) + len(item) + 2 > _WIDTH:
            yield line
            line = " "
        line += f" {shorten(item, _WIDTH - 3)},"
    yield line.rstrip(",")


def _size(amount: Amount, report: Report) -> str:
    is_priced = report.currency is not None and amount.cost
    cost = f", {money(amount.whole_cost, report.currency or '')}" if is_priced else ""
    return f"{gpu_hours(amount.whole_s)} GPU-h{cost}"


def _holder(name: str, amount: Amount, report: Report) -> tuple[str, str]:
    head = f"{shorten(name, _MAX_NAME_CHARACTERS)}: {_size(amount, report)}"
    return head, uses_in_words(amount.gpu_s)


def _incident(incident: Incident, report: Report) -> tuple[str, str]:
    user = shorten(incident.user or "an unknown user", _MAX_NAME_CHARACTERS)
    details = [_size(incident.amount, report), uses_in_words(incident.amount.gpu_s)]
    if run := incident.ending:
        details.append(f"{run.ending}: {run.cause}" if run.cause else run.ending)
        if incident.amount.gpu_s.get("lost") and run.checkpoint is None:
            details.append("no checkpoint seen")
    details.append(date_and_time(incident.last_at))
    return f"{user}'s {shorten(incident.title, 2 * _MAX_NAME_CHARACTERS)}", ", ".join(details)


def _trouble(trouble: NodeTrouble) -> tuple[str, str]:
    counts = {
        plural(trouble.gpu_faults, "GPU fault"): trouble.gpu_faults,
        plural(trouble.outages, "outage"): trouble.outages,
        f"{plural(trouble.runs, 'hung or crashed run')} of {plural(trouble.users, 'user')}": (
            trouble.runs
        ),
    }
    details = ", ".join(text for text, count in counts.items() if count)
    return shorten(trouble.node, _WIDTH), details


def _tally(tally: FeedbackTally) -> tuple[str, str]:
    head = plural(tally.right + tally.wrong + tally.unanswered, f"{tally.rule} alert")
    return head, f"{tally.right:,} right, {tally.wrong:,} wrong, {tally.unanswered:,} unanswered"


def _waits(report: Report) -> list[tuple[str, str]]:
    waits = report.waits
    if not waits.posted:
        return []
    details = [f"{waits.answered:,} answered"]
    if waits.median_s is not None and waits.longest_s is not None:
        details.append(f"median wait {format_duration(waits.median_s)}")
        details.append(f"longest {format_duration(waits.longest_s)}")
    if waits.ended_unanswered:
        details.append(f"{waits.ended_unanswered:,} ended with no answer")
    if waits.waiting_since is not None:
        longest = format_duration(report.until - waits.waiting_since)
        details.append(f"{waits.still_waiting:,} still waiting (up to {longest})")
    return [(f"{plural(waits.posted, 'alert')} posted", ", ".join(details))]
