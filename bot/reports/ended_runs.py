"""Looks up ended runs in the archive, for commands and for the HTTP API."""

import re
from collections.abc import Iterator
from dataclasses import replace

from bot.accounting.ended_run import EndedRun, lowest_part
from bot.engine import Engine
from bot.store.archive.archive import Archive
from bot.store.archive.runs import RunPage, RunQuery, Term


async def find_page(engine: Engine, archive: Archive, query: RunQuery) -> RunPage:
    """Return a page of the runs that have ended so far. Raises `ArchiveError`."""
    await archive.catch_up()
    # Expired runs are deleted only once an hour.
    query = replace(query, since=max(query.since, engine.now - engine.config.history.keep))
    page = await archive.read(lambda reader: reader.find_runs(query))
    return replace(page, runs=[run for run in page.runs if not _is_alive(engine, run)])


async def find_latest(engine: Engine, archive: Archive, typed: str) -> EndedRun | None:
    """Return the latest ended run that `typed` names, in any way that names a live run."""
    for any_of, all_of in _readings(typed.strip().strip("`'\"“”‘’")):
        if runs := (await find_page(engine, archive, RunQuery(any_of, all_of, limit=2))).runs:
            return runs[0]
    return None


def _is_alive(engine: Engine, record: EndedRun) -> bool:
    """Whether a run that was thought to have ended has been seen again."""
    run = engine.cluster.run_of(record.part)
    return bool(run and run.ended_at is None and record.is_same_run(lowest_part(run), run.started))


def _readings(typed: str) -> Iterator[tuple[tuple[Term, ...], tuple[Term, ...]]]:
    """Yield the `any_of` and `all_of` of each query that could be meant."""
    names: list[Term] = [("name", typed), ("name", typed.removesuffix(".py")), ("id", typed)]
    names += [("part", typed), ("pid", typed), ("job", re.sub(r"(?i)^job ", "", typed))]
    yield tuple(dict.fromkeys(names)), ()
    if address := re.fullmatch(r"(\S+):(\d+)", typed):
        for node in dict.fromkeys((address[1], address[1].partition(".")[0])):
            yield (("pid", address[2]),), (("node", node),)
    if title := re.fullmatch(r"(.+) \(([^()]+)\)", typed):
        for any_of, all_of in _readings(title[2]):
            yield any_of, (*all_of, ("name", title[1]))
