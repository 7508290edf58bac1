"""`gpuward history` and `gpuward report`."""

import csv
import json
import os
import sys
import textwrap
from collections.abc import AsyncIterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

from bot.cli.client import gpus, with_bot
from bot.commands.past import subject_and_period
from bot.http.client import BotClient
from bot.reports.run_views import runs_table
from bot.terminal.text import as_text
from bot.text.cards import Card, strip_control_chars
from collectors.common.units import plural
from collectors.host.owners import user_name

Json = dict[str, Any]

_TABLE_ROWS = 40
_PAGE = 500
_RUN_USES = ("working", "starting_and_saving", "hung", "held_idle", "lost", "not_observed")
_PLAIN_COLUMNS = (
    *("run", "label", "name", "user", "job", "outcome", "ending", "cause", "error", "exit_code"),
    *("signal", "step", "total_steps", "epoch", "loss", "restarts", "job_restarts", "command"),
)
_COLUMNS = (
    *_PLAIN_COLUMNS,
    *("started", "ended", "nodes", "gpus", "checkpoint", "checkpoint_step", "alerts", "gpu_hours"),
    *(f"gpu_hours_{use}" for use in _RUN_USES),
)
# A spreadsheet takes a cell that starts with one of these, or its full-width form, for a formula.
_FORMULA_STARTS = tuple("=+-@＝＋－＠")


def history(
    words: list[str],
    limit: int | None,
    form: Literal["table", "json", "csv"],
    config_file: Path | None,
    url: str | None,
) -> None:
    """Print ended runs, newest first. JSON and CSV are printed page by page, and have no limit."""
    subject, seconds = subject_and_period(words)
    query = {"since": f"{seconds:f}s"} if seconds else {}
    if subject.lower() == "me":
        query["user"] = user_name(os.geteuid())
    elif subject.startswith("@"):
        query["user"] = subject[1:] or subject
    elif subject:
        query["q"] = subject

    async def ask(bot: BotClient) -> None:
        if form == "table":
            await _print_table(bot, query, limit or _TABLE_ROWS)
        else:
            await (_print_json if form == "json" else _print_csv)(_runs(bot, query, limit))

    with_bot(ask, config_file, url)


def report(period: str, config_file: Path | None, url: str | None, *, as_json: bool) -> None:
    """Print the report of a period, which may be empty for the default."""

    async def ask(bot: BotClient) -> None:
        print(json.dumps(await bot.report(period), indent=2))

    if as_json:
        with_bot(ask, config_file, url)
    else:
        gpus(f"report {period}", config_file, url, as_json=False)


def as_cell(value: object) -> object:
    """Make a value safe for a spreadsheet, and for a terminal that shows the CSV."""
    if not isinstance(value, str):
        return value
    text = strip_control_chars(value)
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text


async def _runs(bot: BotClient, query: dict[str, str], limit: int | None) -> AsyncIterator[Json]:
    count = 0
    async for page in bot.history(query | {"limit": str(min(limit or _PAGE, _PAGE))}):
        for run in page:
            yield run
            if (count := count + 1) == limit:
                return


async def _print_table(bot: BotClient, query: dict[str, str], limit: int) -> None:
    runs = [run async for run in _runs(bot, query, limit + 1)]
    title = plural(len(runs[:limit]), "ended run")
    if runs[limit:]:
        title = f"The latest {title}. Pass --limit, --json or --csv for more."
    print(as_text(Card(title, table=runs_table(runs[:limit]))))


async def _print_json(runs: AsyncIterator[Json]) -> None:
    separator = "["
    async for run in runs:
        print(separator, textwrap.indent(json.dumps(run, indent=2), "  "), sep="\n", end="")
        separator = ","
    print("[]" if separator == "[" else "\n]")


async def _print_csv(runs: AsyncIterator[Json]) -> None:
    # Quoting all text keeps it in one cell, even for a spreadsheet that splits at semicolons.
    writer = csv.DictWriter(sys.stdout, _COLUMNS, quoting=csv.QUOTE_NONNUMERIC)
    run = await anext(runs, None)  # so that nothing is printed if the bot refuses
    print(",".join(_COLUMNS), end="\r\n")
    while run:
        writer.writerow({name: as_cell(value) for name, value in _csv_row(run).items()})
        run = await anext(runs, None)


def _csv_row(run: Json) -> Json:
    save, hours = run["checkpoint"] or {}, run["gpu_hours"]
    row = {
        **{name: run[name] for name in _PLAIN_COLUMNS},
        **{name: _utc(run[name]) for name in ("started", "ended")},
        "nodes": " ".join(run["nodes"]),
        "gpus": len(run["gpus"]),
        "checkpoint": save.get("path"),
        "checkpoint_step": save.get("step"),
        "alerts": " ".join(run["alerts"]),
    }
    if hours:  # otherwise they are unknown, and their cells stay empty
        row["gpu_hours"] = round(sum(hours.values()), 4)
        row |= {f"gpu_hours_{use}": round(hours.get(use, 0), 4) for use in _RUN_USES}
    return row


def _utc(time: float) -> str:
    return datetime.fromtimestamp(time, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
