"""The subcommands about the past: `history`, `report`, and `/gpus RUN` for a run long over."""

from collections.abc import Awaitable, Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from bot.charts.drawing import ChartError, draw
from bot.charts.time_chart import TimeChart
from bot.commands.base import Caller, CommandContext, CommandError
from bot.commands.lookup import find_node
from bot.commands.run_actions import details_button, listed_run_actions
from bot.engine import Engine
from bot.reports.building import build_report
from bot.reports.ended_runs import find_latest, find_page
from bot.reports.report_views import report_card, report_chart
from bot.reports.run_views import run_as_json, run_card, runs_table
from bot.store.archive.file import ArchiveError
from bot.store.archive.runs import EVERY_RUN, RunQuery, Term
from bot.text import phrases
from bot.text.cards import Card, Item, joined
from collectors.common.units import DAY, format_duration, parse_duration, plural

_MAX_ROWS = 20
_REPORT_S = 7 * DAY
_MAX_PERIOD_WORDS = 2  # as in "7 days"


def parse_period(typed: str) -> float | None:
    """Return the seconds in a period such as "7d", or None if it is no period.

    A bare number is none: it could be in any unit, or be a job's id.
    """
    try:
        seconds = parse_duration(typed)
    except ValueError:
        return None
    return seconds if seconds > 0 and typed.strip()[-1].isalpha() else None


def report_period(typed: str, keep_s: float) -> float:
    """Return the seconds that a report is to cover. Raises `CommandError`."""
    seconds = parse_period(typed) if typed else min(_REPORT_S, keep_s)
    if seconds is None:
        raise CommandError(f"`{typed}` is not a period. Write one such as 24h, 7d or 30d.")
    if seconds > keep_s:
        kept = format_duration(keep_s)
        raise CommandError(f"Only {kept} are kept (history.keep). Ask for {kept} or less.")
    return seconds


def terms_for_name(context: CommandContext, typed: str) -> tuple[Term, ...]:
    """Return the terms for a word that may be a node, a run's name, a job or a user."""
    node = find_node(context.engine.cluster, typed)
    terms: list[Term] = [("node", node.name if node else typed), ("job", typed)]
    terms += [("name", typed), ("name", typed.removesuffix(".py"))]
    return tuple(dict.fromkeys([*terms, ("user", typed), ("user", typed.lower())]))


async def history(
    context: CommandContext,
    words: Sequence[str],
    caller: Caller,
    accounts_named: Callable[[str], Awaitable[frozenset[str]]],
) -> Card:
    """Handle `history [me|@user|NODE|NAME] [PERIOD]`."""
    engine, archive = context.engine, context.store.archive
    subject, seconds = subject_and_period(words)
    terms: tuple[Term, ...] = (EVERY_RUN,)
    whose = ""
    if subject.lower() == "me" or subject.startswith("@"):
        accounts = await accounts_named(subject) if subject[0] == "@" else caller.accounts
        terms, whose = _user_terms(accounts), f" of {phrases.listed(sorted(accounts))}"
    elif subject:
        terms, whose = terms_for_name(context, subject), f" matching `{subject}`"
    seconds = min(seconds or engine.config.history.keep, engine.config.history.keep)
    with _as_command_error():
        query = RunQuery(terms, since=engine.now - seconds, limit=_MAX_ROWS)
        page = await find_page(engine, archive, query)
    title = f"{plural(len(page.runs), 'ended run')}{whose} in the last {format_duration(seconds)}"
    lines = [f"The latest runs may be missing. {archive.problem}"] if archive.problem else []
    if page.next:
        title = f"The latest {title}"
        lines.append("There are more. Narrow the search, or use `gpuward history`.")
    elif subject and not page.runs:
        lines.append("Name `me`, `@user`, a node, a run or a job, and then a period such as 7d.")
    table = runs_table(list(map(run_as_json, page.runs)))
    items = (
        _ended_item(engine, run.id, row) for run, row in zip(page.runs, table[1:], strict=True)
    )
    return Card(title, lines=tuple(lines), table=table, items=tuple(items))


def _ended_item(engine: Engine, run_id: str, row: Sequence[str]) -> Item:
    """A row of `runs_table` as an item. A run that is only in the archive has only its details."""
    name, user, outcome, ended, took, where = row
    run = engine.cluster.runs.get(run_id)
    return Item(
        joined(name, outcome),
        joined(user, where, f"ended {ended}", f"took {took}"),
        listed_run_actions(engine, run) if run else (details_button(run_id),),
    )


async def ended_run(context: CommandContext, typed: str) -> Card | None:
    """Return the card of the latest ended run that `typed` names, if there is one."""
    with _as_command_error():
        run = await find_latest(context.engine, context.store.archive, typed)
    return run_card(run, context.engine.now) if run else None


async def report(
    context: CommandContext, typed: str, show_chart: Callable[[TimeChart], Awaitable[str]] | None
) -> Card:
    """Handle `report [PERIOD]`. `show_chart` returns a sentence on where the chart is."""
    seconds = report_period(typed, context.engine.config.history.keep)
    with _as_command_error():
        built = await build_report(context.engine, context.store.archive, seconds)
    card = report_card(built)
    if show_chart and (chart := report_chart(built)):
        return replace(card, lines=(*card.lines, await show_chart(chart)))
    return card


async def save_report_chart(context: CommandContext, chart: TimeChart) -> str:
    """Write the chart to the state folder, and say where it is or why it is not there."""
    path = context.engine.config.server.state_dir / "report.png"
    try:
        path.write_bytes(await draw(chart))
    except ChartError as error:
        return str(error)
    except OSError as error:
        return f"The chart could not be written to {path}: {error.strerror}."
    return f"The chart is at {path}"


def subject_and_period(words: Sequence[str]) -> tuple[str, float | None]:
    """Split the words into a subject and a period, which may come in either order."""
    for count in range(1, min(_MAX_PERIOD_WORDS, len(words)) + 1):
        if seconds := parse_period(" ".join(words[-count:])):
            return " ".join(words[:-count]), seconds
    if words and (seconds := parse_period(words[0])):
        return " ".join(words[1:]), seconds
    return " ".join(words), None


def _user_terms(accounts: Collection[str]) -> tuple[Term, ...]:
    if not accounts:
        raise CommandError("That person is not linked to a Unix account; an admin can link them.")
    return tuple(("user", account) for account in accounts)


@contextmanager
def _as_command_error() -> Iterator[None]:
    try:
        yield
    except ArchiveError as error:
        raise CommandError(str(error)) from None
