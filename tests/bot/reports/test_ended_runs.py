"""Every ended run is recorded once, and can be found again."""

import math
import sys

import pytest

from bot.commands.base import Caller
from bot.reports.run_views import run_as_json
from bot.store.archive.inbox import Inbox
from collectors.common.units import DAY
from tests.support.databases import query
from tests.support.timeline import Trainee


@pytest.fixture
def line(stored_line):
    return stored_line()


def job(line, state="running", **fields):
    about = {"id": "77", "user": "ana", "state": state, "started": line.now, "gpus": {"gpu1": 1}}
    return about | fields


def days_pass(line, days):
    line.now += days * DAY
    line.keep(line.engine.tick(line.now))
    line.snapshot()


def quick(line, name, outcome="finished", **described):
    run = line.start(name, **described)
    line.now += 10
    line.end(run, outcome)
    line.keep(line.engine.tick(line.now))


async def test_a_record_holds_what_happened(line):
    run = line.start(gpus=(1, 2))
    line.season(run)
    run.hang()
    line.play(10)
    line.send("progress", run, loss=math.nan, step=1200)
    run.gpus = []  # a run leaves its GPUs before its end is reported
    line.play(1 / 6)
    line.end(run, "failed", exit_code=1, error={"kind": "nccl", "text": "Timed out"})
    days_pass(line, 100)
    line.crash()
    (record,) = map(run_as_json, await line.ended())
    expected = {
        "user": "ana",
        "name": "train",
        "nodes": ["gpu1"],
        "gpus": [{"node": "gpu1", "index": 1}, {"node": "gpu1", "index": 2}],
        "outcome": "failed",
        "cause": "nccl",
        "error": "Timed out",
        "step": 1200,
        "loss": "nan",
        "was_hung": True,
        "alerts": {"stall": 1},
        "restarts": 0,
    }
    assert {key: record[key] for key in expected} == expected
    assert record["checkpoint"]["path"] == "/out/checkpoint-900"
    assert record["ended"] - record["started"] == 1810


@pytest.mark.parametrize("typed", ["TRAIN", "train.py", "100", "gpu1:100", "job 9", "train (9)"])
async def test_a_run_of_long_ago_is_shown_by_any_of_its_names(line, typed):
    quick(line, "train", "failed", job="9")
    days_pass(line, 300)
    assert line.engine.cluster.runs == {}
    assert "train (9) failed 300d ago, after 10s" in await line.ask(typed)
    assert "No run is named" in await line.ask("gpu2:100")


async def test_a_run_waits_for_its_schedulers_verdict_even_across_a_crash(line):
    running = job(line)
    line.queue(running)
    run = line.start(job="77")
    line.play(1)
    line.end(run, "unknown")
    assert await line.ended() == []
    line.snapshot()
    line.now += 5
    line.crash()
    line.queue(running | {"state": "time_limit"})
    line.play(5)
    assert [(r.outcome, r.cause) for r in await line.ended()] == [("failed", "time_limit")]


async def test_each_attempt_of_a_requeued_job_has_a_record(line):
    for attempt, state in enumerate(("pending", "finished")):
        running = job(line, restarts=attempt)
        run = line.start(f"train{attempt}", job="77")
        line.play(2, lambda: line.queue(running))  # noqa: B023
        line.send("run", run, user="ana", job="77")
        line.end(run, "unknown" if attempt == 0 else "finished")
        line.play(1, lambda: line.queue(running | {"state": state}))  # noqa: B023
    records = await line.ended(any_of=(("job", "77"),))
    assert [(r.outcome, r.job_restarts) for r in records] == [("finished", 1), ("requeued", 0)]


async def test_a_run_whose_id_is_taken_before_its_verdict_comes_is_still_recorded(line):
    line.queue(job(line))
    line.end(line.start(job="77"), "unknown")
    line.now += 5
    quick(line, "train")
    assert [record.outcome for record in await line.ended()] == ["finished", "unknown"]


@pytest.mark.parametrize("away_days", [0, 2])
async def test_a_run_that_turns_out_to_be_alive_is_listed_only_when_it_really_ends(line, away_days):
    began = line.now
    run = line.start()
    line.play(10)
    line.end(run, "unknown")
    assert len(await line.ended()) == 1
    line.play(1)
    days_pass(line, away_days)
    run = line.start(started=began)
    line.play(10)
    assert await line.ended() == []
    line.end(run, "finished")
    (record,) = await line.ended()
    assert record.outcome == "finished"
    assert record.gpu_s["working"] == pytest.approx(600 if away_days else 1200, abs=30)


async def test_a_job_that_a_collector_takes_over_from_a_login_node_is_recorded_once(line):
    line.engine.cluster.node("gpu1", line.now).source = "collector"
    running = job(line)
    line.send("jobs", node="login", jobs=[running], nodes={"gpu1": None})
    afar = Trainee("far", "login", "ana", [], 0)
    line.send("run", afar, user="ana", job="77", from_afar=True)
    line.send("run_ended", afar)
    run = line.start(job="77")
    line.play(1)
    line.end(run, "finished")
    assert [record.id for record in await line.ended()] == [run.id]


async def test_a_crash_between_the_two_databases_repeats_nothing(line, monkeypatch):
    run = line.start()
    line.play(10)
    line.end(run, "failed", exit_code=1)
    with monkeypatch.context() as patch:
        patch.setattr(Inbox, "remove", lambda *_: sys.exit())
        with pytest.raises(SystemExit):
            await line.store.archive.catch_up()
    assert query(line.folder / "archive.db", "SELECT count(*) FROM runs") == [(1,)]
    line.crash()
    assert len(await line.ended()) == 1
    assert await line.minutes("ana") == {"lost": 9.8}


async def test_a_crash_before_the_ending_is_stored_loses_nothing(line, monkeypatch):
    run = line.start()
    line.play(10)
    line.snapshot()
    with monkeypatch.context() as patch:
        patch.setattr(line.store, "commit", lambda *_: None)
        line.end(run, "finished")
    line.crash()
    line.send("run_ended", run, outcome="finished")  # the collector was never told that it arrived
    assert len(await line.ended()) == 1


@pytest.mark.parametrize(
    ("typed", "names"),
    [
        ("", "eval sft old"),
        ("7d", "eval sft"),
        ("me", "sft old"),
        ("me 7 days", "sft"),
        ("7d me", "sft"),
        ("@bo", "eval"),
        ("bo", "eval"),
        ("GPU2", "eval"),
        ("gpu1 400d", "sft old"),
        ("SFT", "sft"),
        ("4242", "sft"),
        ("4242 7d", "sft"),
        ("absent", ""),
        ("'; DROP TABLE runs; --", ""),
    ],
)
async def test_history_lists_the_matching_runs_newest_first(line, typed, names):
    quick(line, "old")
    days_pass(line, 30)
    quick(line, "sft", job="4242")
    quick(line, "eval", user="bo", node="gpu2")
    card = (await line.commands.run("gpus", f"history {typed}", Caller("ana", {"ana"}))).card
    assert " ".join(row[0].split()[0] for row in card.table[1:]) == names


async def test_me_needs_an_account_and_may_have_several(line):
    for user in ("ana", "bo", "cy"):
        quick(line, user, user=user)
    assert "not linked" in await line.ask("history me", Caller("x"))
    assert "2 ended runs of ana, cy" in await line.ask("history me", Caller("x", {"ana", "cy"}))


async def test_runs_expire_after_the_setting(stored_line):
    line = stored_line(history={"keep": "10d"})
    quick(line, "old")
    days_pass(line, 6)
    quick(line, "new")
    days_pass(line, 6)
    assert [record.name for record in await line.ended()] == ["new"]
    await line.store.archive.expire(line.now - 10 * DAY, line.now)
    assert query(line.folder / "archive.db", "SELECT count(DISTINCT seq) FROM terms") == [(1,)]
    assert query(line.folder / "archive.db", "SELECT count(*) FROM runs") == [(1,)]
