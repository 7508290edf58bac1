"""Cases, from the bus to `gpuward replay`."""

import gzip

import pytest

from bot.feedback import captures
from bot.rules.stall import Stall
from tests.support.stored import ANA

AFTER = "rules.stall.after"


@pytest.mark.parametrize(
    ("word", "outcomes"),
    [
        ("wrong", ["still_fire", "still_fire", "still_fire", "avoided"]),
        ("right", ["kept", "kept", "delayed", "lost"]),
    ],
)
async def test_other_limits_fire_sooner_later_or_never(kept_line, replay, word, outcomes):
    line = kept_line()
    line.hung_run(6).resume()
    line.play(2)
    await line.answer(word)
    cases = [replay(each)[0] for each in ({}, {AFTER: "1m"}, {AFTER: "5m"}, {AFTER: "10m"})]
    assert [case["outcome"] for case in cases] == outcomes
    assert [case["delay_s"] for case in cases] == [0, -120, 120, None]


async def test_it_prints_each_case_and_the_totals(kept_line, replay):
    line = kept_line()
    line.hung_run(6).resume()
    line.play(2)
    await line.answer("wrong")
    (one_file,) = line.cases.glob("*.gz")
    head, *rest = replay({AFTER: "10m"}, as_json=False, path=one_file).splitlines()
    assert "stall  ana's run train" in head
    assert rest == [
        "  Wrong, says ana. Avoided: it would not have fired in the 3m 10s that followed.",
        "1 false alarm: 1 avoided, 0 still firing.",
        "No true alerts.",
    ]


async def test_a_limit_that_was_learnt_long_before_the_alert_still_applies(kept_line, replay):
    line = kept_line()
    run = line.hung_run(2.5)
    run.resume()
    line.play(10)
    run.hang()
    line.play(7)
    await line.answer("right")
    assert "longest pause so far" in line.fired[0].card.lines[0]
    assert replay()[0]["delay_s"] == 0


async def test_a_slow_alert_beside_another_run_is_replayed_without_that_run(kept_line, replay):
    line = kept_line()
    run = line.start()
    line.start("neighbour", "bo", gpus=[1], command="python private.py")
    line.play(8)
    run.steps_per_s = 0.6
    line.play(10)
    await line.answer("wrong")
    trials = ({}, {"rules.slow.below": 0.5}, {"rules.slow.after": "30m"})
    assert [replay(each)[0]["outcome"] for each in trials] == ["still_fire", "avoided", "undecided"]
    assert b"private.py" not in gzip.decompress(next(line.cases.glob("*.gz")).read_bytes())


async def test_a_run_on_two_nodes_is_replayed(kept_line, replay):
    line = kept_line()
    parts = [line.start(node=node, group="g") for node in ("gpu1", "gpu2")]
    line.play(3)
    for part in parts:
        part.hang("spin")
    line.play(6)
    await line.answer("right")
    assert line.fired[0].subject.nodes == ("gpu1", "gpu2")
    assert replay()[0]["delay_s"] == 0


async def test_this_is_normal_is_a_no_and_the_rest_of_the_pause_is_kept(kept_line, replay):
    line = kept_line()
    run = line.hung_run(4)
    await line.commands.press("normal", line.fired[0].id, ANA)
    await line.keeper.write_due()
    assert replay({AFTER: "7m"})[0]["outcome"] == "undecided"
    line.play(4)
    run.resume()
    line.play(2)
    await line.keeper.write_due()
    assert [replay({AFTER: m})[0]["outcome"] for m in ("7m", "9m")] == ["still_fire", "avoided"]


async def test_a_false_alarm_whose_run_was_cancelled_is_not_avoided(kept_line, replay):
    line = kept_line()
    line.end(line.hung_run(4), "cancelled")
    line.play(1)
    await line.answer("wrong")
    assert "Undecided" in replay({AFTER: "10m"}, as_json=False)


async def test_a_short_pause_that_has_not_ended_is_not_avoided(kept_line, replay):
    line = kept_line(rules={"stall": {"after": 5}})
    line.hung_run(1 / 6)
    await line.answer("wrong")
    assert replay({AFTER: "1h"})[0]["outcome"] == "undecided"


async def test_a_case_goes_on_after_a_restart(kept_line, replay):
    line = kept_line()
    line.hung_run(4)
    line.snapshot()
    line.crash()
    line.play(4)
    await line.answer("right")
    assert replay({AFTER: "6m"})[0]["delay_s"] == 180


async def test_an_alert_without_a_lead_up_is_still_reproduced(kept_line, replay, monkeypatch):
    monkeypatch.setattr(Stall, "shows_signs", lambda *_: False)
    line = kept_line()
    line.hung_run(4)
    await line.answer("right")
    assert replay()[0]["delay_s"] == 0


async def test_a_lead_up_that_grows_too_long_starts_afresh(kept_line, replay, monkeypatch):
    monkeypatch.setattr(captures, "_MAX_LEAD_UP_S", 90)
    line = kept_line()
    line.hung_run(4)
    await line.answer("right")
    assert "fire, at least 40s sooner" in replay({AFTER: "1m"}, as_json=False)


@pytest.mark.parametrize(
    ("damage", "problem"),
    [
        (None, "were not kept"),
        (lambda data: b"junk", "damaged"),
        (lambda data: data[:200], "damaged"),
        (
            lambda data: gzip.compress(
                gzip.decompress(data).replace(b'"after": null', b'"after": 9000', 1)
            ),
            "original settings",
        ),
    ],
)
async def test_a_case_that_is_not_reproduced_is_not_avoided(kept_line, replay, damage, problem):
    line = kept_line(feedback={"buffer_mib": 1 if damage else 0})
    line.hung_run(4).resume()
    line.play(2)
    await line.answer("wrong")
    for path in line.cases.glob("*.gz"):
        path.write_bytes(damage(path.read_bytes()))
    case, totals = replay({AFTER: "1h"})
    assert problem in case["problem"]
    assert (totals["false_alarms"]["avoided"], totals["false_alarms"]["not_reproduced"]) == (0, 1)


def test_a_folder_without_answers_is_an_error_that_says_where_they_are(replay, tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        replay(path=tmp_path)
    assert "server.state_dir" in capsys.readouterr().err
