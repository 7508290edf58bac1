"""The routes about the past: `GET /v1/history`, `GET /v1/report`, and a run that is long over."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Literal

from aiohttp import web
from pydantic import BaseModel, Field

from bot.commands.base import CommandContext, CommandError
from bot.commands.lookup import UnknownRunError, find_node
from bot.commands.past import parse_period, report_period, terms_for_name
from bot.commands.subcommands import SUBCOMMANDS
from bot.http.errors import RequestError
from bot.reports.building import build_report
from bot.reports.ended_runs import find_latest, find_page
from bot.reports.report_views import report_as_json
from bot.reports.run_views import run_as_json
from bot.store.archive.file import ArchiveError
from bot.store.archive.runs import EVERY_RUN, Position, RunQuery, Term

_MAX_PAGE = 500


class _HistoryQuery(BaseModel):
    """The parameters of `GET /v1/history`."""

    q: str | None = None  # a node, a run's name, a job or a user
    job: str | None = None
    name: str | None = None
    node: str | None = None
    user: str | None = None
    outcome: Literal["finished", "failed", "killed", "cancelled", "requeued", "unknown"] | None = (
        None
    )
    since: str | None = None
    limit: int = Field(100, ge=1)
    cursor: str | None = None


class PastRoutes:
    """The handlers. Each raises `RequestError` or `ValidationError`."""

    def __init__(self, context: CommandContext) -> None:
        self._context = context

    async def history(self, request: web.Request) -> web.Response:
        """Return a page of ended runs, with a `Link` header if there may be more."""
        engine, archive = self._context.engine, self._context.store.archive
        query = self._run_query(request.query)
        with _as_request_error():
            page = await find_page(engine, archive, query)
        response = web.json_response([run_as_json(run) for run in page.runs])
        if page.next:
            # The period is fixed as a time, so that it does not move between pages.
            cursor = {"cursor": "{!r}_{}".format(*page.next), "since": repr(query.since)}
            response.headers["Link"] = f'<{request.rel_url.update_query(cursor)}>; rel="next"'
        return response

    async def report(self, request: web.Request) -> web.Response:
        engine, archive = self._context.engine, self._context.store.archive
        if unknown := request.query.keys() - {"period"}:
            raise RequestError(400, f"{min(unknown)}: no such parameter. The only one is period.")
        with _as_request_error():
            seconds = report_period(request.query.get("period", ""), engine.config.history.keep)
            return web.json_response(report_as_json(await build_report(engine, archive, seconds)))

    async def ended_run(self, name: str, refusal: CommandError) -> web.Response:
        """Return the latest ended run of this name, or else refuse as for a live run."""
        engine, run = self._context.engine, None
        # `gpuward gpus --json WORD` tries this route first, and a run of long ago must not win.
        is_taken = name.lower() in SUBCOMMANDS or find_node(engine.cluster, name)
        if isinstance(refusal, UnknownRunError) and not is_taken:
            with _as_request_error():
                run = await find_latest(engine, self._context.store.archive, name)
        if run is None:
            raise RequestError(404, str(refusal))
        return web.json_response(run_as_json(run))

    def _run_query(self, parameters: Mapping[str, str]) -> RunQuery:
        # A misspelt filter is refused, because it would match every run.
        if unknown := parameters.keys() - _HistoryQuery.model_fields.keys():
            known = ", ".join(_HistoryQuery.model_fields)
            raise RequestError(400, f"{min(unknown)}: no such parameter. There are: {known}.")
        asked = _HistoryQuery.model_validate({k: v for k, v in parameters.items() if v})
        # The first filter chooses the runs to examine, so those that usually match fewest lead.
        filters: list[Term] = [
            (field, value)
            for field in ("job", "name", "node", "user", "outcome")
            if (value := getattr(asked, field))
        ]
        if asked.q:
            any_of = terms_for_name(self._context, asked.q)
        else:
            any_of = (filters.pop(0) if filters else EVERY_RUN,)
        since = _since(asked.since, self._context.engine.now)
        limit = min(asked.limit, _MAX_PAGE)
        return RunQuery(any_of, tuple(filters), since, _position(asked.cursor), limit)


def _since(text: str | None, now: float) -> float:
    if text is None:
        return 0.0
    if seconds := parse_period(text):
        return now - seconds
    try:
        if math.isfinite(time := float(text)):
            return time
    except ValueError:
        pass
    raise RequestError(400, "since: must be a period such as 7d, or a time in Unix seconds.")


def _position(cursor: str | None) -> Position:
    if cursor is None:
        return math.inf, 0
    time, _, seq = cursor.partition("_")
    try:
        if math.isfinite(float(time)) and 0 <= int(seq) < 2**63:
            return float(time), int(seq)
    except ValueError:
        pass
    raise RequestError(400, "cursor: not valid. Use the address in the last page's Link header.")


@contextmanager
def _as_request_error() -> Iterator[None]:
    try:
        yield
    except CommandError as error:
        raise RequestError(400, str(error)) from None
    except ArchiveError as error:
        raise RequestError(503, str(error)) from None
