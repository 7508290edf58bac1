"""The question, who may answer it, and the tally."""

import gzip
import json

import pytest

from bot.commands.base import Caller
from bot.reports.report_views import report_as_json, report_card
from tests.support.processes import until
from tests.support.serve import gpuward, write_config
from tests.support.stored import ANA


def menus(line, alert):
    return line.store.messages.get(alert.message).notice.card.menus


async def test_a_resolved_alert_takes_an_answer_after_a_restart_and_then_another(kept_line):
    line = kept_line()
    line.hung_run(4).resume()
    line.play(2)
    line.now += 10 * 3600
    line.crash()
    assert [menu.label for menu in menus(line, line.fired[0])] == ["Was this right?"]
    await line.answer("right")
    await line.answer("wrong", caller=Caller("root", oncall=True))
    (menu,) = menus(line, line.fired[0])
    assert menu.label == "Was this right? No, says root."
    assert menu.selected == dict(menu.options)["No"]
    tally = "WAS THIS RIGHT?\n1 stall alert\n  0 right, 1 wrong, 0 unanswered"
    assert tally in report_card(await line.report()).excerpt


async def test_an_answer_to_an_earlier_alert_leaves_its_recurrence_on_the_message(kept_line):
    line = kept_line(rules={"stall": {"after": 60}})
    run = line.hung_run(2)
    run.resume()
    line.play(2)
    run.hang()
    line.play(2)
    first, second = line.fired
    before = line.store.messages.get(second.message)
    await line.answer("right", first)
    assert line.store.messages.get(first.message) == before
    tally = {"rule": "stall", "right": 1, "wrong": 0, "unanswered": 1}
    assert report_as_json(await line.report())["feedback"] == [tally]


async def test_refusals_record_nothing(kept_line):
    line = kept_line()
    line.hung_run(4)
    stranger = await line.answer("wrong", caller=Caller("bo", frozenset({"bo"})))
    assert "not allowed" in stranger.card.title
    for value in ("", "maybe x", "wrong", "wrong unknown"):
        assert (await line.commands.press("feedback", value, ANA)).failed
    assert (line.fired[0].feedback, list(line.cases.glob("*.json"))) == (None, [])


async def test_nobody_is_asked_when_it_is_turned_off(kept_line):
    line = kept_line(feedback={"enabled": False})
    line.hung_run(4)
    assert menus(line, line.fired[0]) == ()
    assert "feedback.enabled" in (await line.answer("wrong")).card.title
    assert (await line.report()).feedback == []


async def test_a_muted_alert_and_another_rules_alert_are_not_unanswered(kept_line):
    line = kept_line()
    await line.ask("mute stall 1h")
    line.hung_run(4)
    line.end(line.start("other", gpus=[1]), "failed")
    line.play(1)
    assert [alert.rule for alert in line.fired] == ["stall", "failed"]
    assert (await line.report()).feedback == []


@pytest.mark.heavy
async def test_an_answer_in_slack_is_replayed_by_the_command_and_holds_no_secret(
    team, slack, tmp_path
):
    await team.start()
    await team.train(command="python train.py --api-key hunter2hunter2")
    await team.hang()
    alert = await slack.wait_for("has stalled")
    await team.start()
    await team.send("progress", run="train", step=2)
    await team.sample(runs=["train"])
    await until(lambda: "Resolved" in alert.text)
    assert "false alarm" in (await (await slack.choose(alert, "No")).wait()).text
    await until(lambda: "No, says ana" in alert.text)
    await until(lambda: list(tmp_path.glob("feedback/*.json")))
    settings = {"server.state_dir": tmp_path, "rules.stall.after": "5m"}
    config = write_config(tmp_path / "try.toml", settings)
    result = await gpuward("replay", "--feedback", "--json", "--config", config)
    assert json.loads(result.stdout.splitlines()[0])["outcome"] == "avoided"
    (events,) = tmp_path.glob("feedback/*.gz")
    text = gzip.decompress(events.read_bytes()).decode()
    assert "--api-key" in text and "hunter2" not in text
    assert events.stat().st_mode & 0o077 == 0
