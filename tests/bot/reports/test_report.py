"""What a report says, in words, in JSON and in its chart."""

import json

import pytest

from bot.charts.time_figure import time_figure_of
from bot.config import Config
from bot.reports.report_views import report_as_json, report_card, report_chart
from bot.slack.blocks import render
from collectors.common.units import DAY, HOUR


def crash(line, name, minutes, kind="cuda_oom", **described):
    run = line.start(name, **described)
    line.play(minutes)
    line.end(run, "failed", exit_code=1, error={"kind": kind, "text": "Oh"})


async def test_costs_follow_each_models_price_and_rank_the_incidents(stored_line, monkeypatch):
    line = stored_line(report={"prices": {"h100": 1, "H100 NVL": 10, "A10": 99}})
    crash(line, "long", 60 + 1 / 6)
    line.readings = {"name": "NVIDIA H100 NVL"}
    crash(line, "dear", 30 + 1 / 6, user="bo")
    report = report_as_json(await line.report())
    assert report["cost"]["lost"] == pytest.approx(1 + 5)
    assert [(each["user"], each["cause"]) for each in report["incidents"]] == [
        ("bo", "cuda_oom"),
        ("ana", "cuda_oom"),
    ]
    text = " ".join(" ".join(report_card(await line.report()).excerpt.split("\n")).split())
    assert "0.50 GPU-h, $5.00, lost to failures 0.50, failed: cuda_oom, no checkpoint seen" in text
    monkeypatch.setattr("bot.reports.building._MAX_INCIDENTS", 1)
    assert [each.user for each in (await line.report()).incidents] == ["bo"]


async def test_a_model_without_a_price_is_named(stored_line):
    line = stored_line(report={"prices": {"H100": 2}, "currency": "CHF"})
    line.play(30)
    line.readings = {"name": "A100"}
    line.play(30)
    card = report_card(await line.report())
    assert card.title == "4.0 GPU-hours (4.00 CHF) in the last 7d"
    assert "Costs leave out A100" in card.lines[1]


async def test_without_prices_there_is_no_money(stored_line):
    line = stored_line()
    crash(line, "train", 5)
    report = await line.report()
    assert report_as_json(report)["cost"] is None
    assert "$" not in json.dumps(render(report_card(report)))


async def test_only_the_part_of_an_incident_within_the_period_counts(stored_line):
    line = stored_line()
    run = line.start()
    line.season(run)
    run.hang()
    line.play(160)  # it is now a whole hour
    for _ in range(2):
        (incident,) = (await line.report(HOUR)).incidents
        assert incident.amount.gpu_s["hung"] == HOUR
        if line.runs:
            line.end(run, "cancelled")
    assert incident.ending.was_hung


async def test_a_node_keeps_failing_if_its_trouble_is_not_one_persons_bug(stored_line):
    line = stored_line()
    for user, node, kind in [
        *[("ana", "gpu1", "nccl")] * 3,
        *[(user, "gpu2", "cuda_error") for user in ("ana", "bo")],
        *[(user, "gpu3", "cuda_oom") for user in ("ana", "bo")],
    ]:
        crash(line, f"r{line.now}", 1, kind, user=user, node=node)
    line.nodes.append("gpu4")
    for silent in (set(), {"gpu4"}) * 3:
        line.silent = silent
        line.play(3)
    found = (await line.report()).failing_nodes
    assert [(each.node, each.outages, each.runs) for each in found] == [
        ("gpu4", 3, 0),
        ("gpu2", 0, 2),
    ]


async def test_an_alert_waits_until_a_person_presses_a_button_or_cancels(stored_line):
    line = stored_line(rules={"stall": {"after": 60}})
    runs = [line.start(f"r{index}", gpus=(index,)) for index in range(4)]
    line.play(1)
    for run in runs:
        run.hang()
    line.play(1)
    alerts = {alert.subject.run: alert for alert in line.engine.alerts}
    line.play(2)
    line.keep(line.engine.acknowledge(alerts[runs[0].id], "ana", line.now))
    runs[1].resume()
    line.play(8)
    line.keep(line.engine.snooze(alerts[runs[0].id], "ana", line.now))
    known = line.engine.cluster.runs[runs[2].id]
    line.keep(line.engine.cancels.begin(known, "now", "ana", line.now, by_owner=True)[1])
    report = await line.report()
    waits = report.waits
    assert (waits.posted, waits.answered, waits.ended_unanswered) == (4, 2, 1)
    assert (waits.median_s, waits.longest_s) == (360, 600)
    assert "1 still waiting (up to 10m)" in report_card(report).excerpt


async def test_the_longest_report_fits_slack_and_a_phone(stored_line):
    line = stored_line(report={"prices": {"H100": 12345}}, rules={"stall": {"after": 20}})
    odd = "<&\x1b[2J`@here" * 7
    runs = [line.start(f"{n}{odd}", f"{n}{odd}", (n % 4,), f"{n // 2}{odd}") for n in range(20)]
    line.play(1)
    for run in runs:
        run.hang()
    line.play(1)
    for run in runs:
        line.end(run, "failed", exit_code=1, error={"kind": odd, "text": odd})
    card = report_card(await line.report())
    assert max(map(len, card.excerpt.splitlines())) <= 42
    text = json.dumps(render(card))
    assert "12 more in" in text and "20 alerts posted" in text and "more lines" not in text


@pytest.mark.parametrize(
    ("typed", "said"),
    [("7", "not a period"), ("0d", "not a period"), ("week", "such as"), ("401d", "history.keep")],
)
async def test_a_bad_period_is_explained(stored_line, typed, said):
    assert said in await stored_line().ask(f"report {typed}")


async def test_an_empty_report_says_so(stored_line):
    assert await stored_line().ask("report") == "No GPU time was recorded in the last 7d"


@pytest.mark.parametrize(("days", "bar_name"), [(0, "hour"), (6, "6 hours"), (25, "day")])
async def test_the_chart_draws_the_reports_hours(stored_line, days, bar_name):
    line = stored_line()
    crash(line, "train", 5)
    line.now += days * DAY
    line.engine.discount_downtime(days * DAY)
    line.play(1)
    report = await line.report(30 * DAY)
    chart = report_chart(report)
    totals, series = time_figure_of(chart).axes
    assert chart.bar_name == bar_name
    assert sum(bar.get_width() for bar in totals.patches) == pytest.approx(report.total.whole_s)
    hours = sum(bar.get_height() for bar in series.patches)
    assert hours == pytest.approx(report.total.whole_s / HOUR)


async def test_old_time_is_kept_by_the_day_until_it_expires(stored_line):
    line = stored_line()
    crash(line, "train", 10 + 1 / 6)
    line.now += 100 * DAY
    line.keep(line.engine.tick(line.now))
    await line.store.archive.catch_up()
    for keep_days, lost_s in ((400, 600), (50, None)):
        await line.store.archive.expire(line.now - keep_days * DAY, line.now)
        report = await line.report(200 * DAY)
        assert report.total.gpu_s.get("lost") == lost_s
        assert [each.gpu_s["lost"] for user, each in report.users.items() if user] == (
            [lost_s] if lost_s else []
        )


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"history": {"keep": 400}}, "a day or more"),
        ({"report": {"digest": "weekly"}}, "a weekday and a time"),
        ({"report": {"digest": "Mon 24:00"}}, "a weekday and a time"),
        ({"report": {"prices": {"H100": -1}}}, "greater than or equal to 0"),
        ({"report": {"prices": {"H100": "nan"}}}, "H100"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, said):
    with pytest.raises(ValueError, match=said):
        Config(**settings)
