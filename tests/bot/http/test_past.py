"""`GET /v1/history` and `GET /v1/report`, and the commands that read them."""

import asyncio
import csv
import io
import json

import pytest
from aiohttp.test_utils import TestClient, TestServer
from typer.testing import CliRunner

from bot.cli.main import app
from bot.commands.base import Caller
from bot.http.routes import ListenerAuth, make_app
from bot.store.archive import runs as stored_runs
from collectors.common.units import DAY

NAMES = ["=1+1", " @SUM(A1)", "a\x1b[2J\nb;=2", "-x", "plain"]


@pytest.fixture
def line(stored_line):
    """25 runs. Each five end at the same moment, a day after the five before."""
    line = stored_line()
    for number in range(25):
        line.now += DAY * (number % 5 == 0)
        run = line.start(f"r{number}", ["ana", "bo"][number % 2], node=f"gpu{number % 3}")
        line.send("run", run, user=run.user, name=NAMES[number % 5])
        line.send("progress", run, step=number, loss=-0.5)
        line.end(run, "failed" if number == 3 else "finished")
    line.keep(line.engine.tick(line.now))
    return line


@pytest.fixture
async def client(line):
    served = make_app(line.bus, line.commands, ListenerAuth(Caller("x"), "admin", "node"))
    async with TestClient(TestServer(served), headers={"Authorization": "Bearer admin"}) as client:
        yield client


@pytest.fixture
def cli(client, monkeypatch):
    monkeypatch.setenv("GPUWARD_SERVER__ADMIN_TOKEN", "admin")

    async def run(*words):
        words = [*words, "--url", str(client.make_url(""))]
        return await asyncio.to_thread(CliRunner().invoke, app, words)

    return run


async def pages(client, query):
    """The steps of the runs on each page, following the Link headers."""
    found, path = [], f"/v1/history?{query}"
    while path:
        response = await client.get(path)
        found.append([run["step"] for run in await response.json()])
        path = response.links.get("next") and response.links["next"]["url"].path_qs
    return found


async def test_pages_hold_every_run_once_even_if_runs_end_together(client):
    found = await pages(client, "limit=4")
    assert [len(page) for page in found] == [4] * 6 + [1]
    assert [step for page in found for step in page] == list(range(24, -1, -1))
    assert len(await pages(client, "limit=25")) == 1


@pytest.mark.parametrize(
    ("query", "steps"),
    [
        ("user=bo&since=36h", [23, 21, 19, 17, 15]),
        ("user=bo&node=gpu0", [21, 15, 9, 3]),
        ("name=PLAIN&user=ana", [24, 14, 4]),
        ("outcome=failed", [3]),
        ("q=gpu2&name=plain", [14]),
        ("user=nobody", []),
    ],
)
async def test_filters_combine_and_a_long_search_goes_on_in_the_next_page(
    client, monkeypatch, query, steps
):
    assert await pages(client, query) == [steps]
    monkeypatch.setattr(stored_runs, "_MAX_EXAMINED", 2)
    assert [step for page in await pages(client, query) for step in page] == steps


@pytest.mark.parametrize(
    "path",
    [
        *(f"history?{q}" for q in ("usr=ana", "limit=0", "limit=x", "since=nan", "since=may")),
        *(f"history?{q}" for q in ("outcome=good", "cursor=1", f"cursor=1_{2**63}")),
        *("report?period=7", "report?days=7"),
    ],
)
async def test_a_bad_parameter_is_named(client, path):
    response = await client.get(f"/v1/{path}")
    assert response.status == 400
    assert path.partition("?")[2].partition("=")[0] in (await response.json())["error"]


@pytest.mark.parametrize("path", ["history", "report", "runs/plain"])
async def test_the_past_needs_the_admin_token(client, path):
    assert (await client.get(f"/v1/{path}")).status == 200
    assert (await client.get(f"/v1/{path}", headers={"Authorization": "Bearer node"})).status == 401


async def test_a_run_of_long_ago_has_the_keys_of_a_live_one(client, line):
    line.start("live")
    live, old = [await (await client.get(f"/v1/runs/{n}")).json() for n in ("live", "gpu0-r3")]
    assert (old["outcome"], old.keys() >= live.keys()) == ("failed", True)
    assert (await client.get("/v1/runs/absent")).status == 404


async def test_csv_keeps_text_as_text_and_numbers_as_numbers(cli):
    result = await cli("history", "1h", "--csv")
    rows = list(csv.DictReader(io.StringIO(result.stdout)))
    assert [row["name"] for row in rows] == ["plain", "'-x", "a b;=2", "' @SUM(A1)", "'=1+1"]
    assert {row["loss"] for row in rows} == {"-0.5"}
    assert '"a b;=2"' in result.stdout


async def test_the_command_follows_pages_and_stops_at_its_limit(cli, monkeypatch):
    monkeypatch.setattr("bot.cli.past._PAGE", 4)
    assert len(json.loads((await cli("history", "--json")).stdout)) == 25
    assert len(json.loads((await cli("history", "@bo", "--json", "--limit", "6")).stdout)) == 6
    assert json.loads((await cli("history", "absent", "--json")).stdout) == []
    table = (await cli("history", "--limit", "5")).stdout
    assert "The latest 5 ended runs" in table and "\x1b" not in table
    assert (await cli("history", "--json", "--csv")).exit_code == 2


async def test_the_report_command_prints_json_and_explains_a_bad_period(cli):
    assert json.loads((await cli("report", "30d", "--json")).stdout)["gpu_hours"]["total"] == 0
    result = await cli("report", "soon")
    assert (result.exit_code, "not a period" in result.stderr) == (1, True)
