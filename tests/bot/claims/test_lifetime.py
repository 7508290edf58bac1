"""Reminders, expiry, and the release of unused claims."""

import pytest


async def test_one_reminder_and_then_expiry_across_crashes(lab):
    lab.start()
    await lab.ask("claim gpu1 0-1 8m")
    lab.play(5.5)
    assert lab.notices == []
    lab.play(1)
    lab.crash()
    lab.play(1)
    (reminder,) = lab.notices
    assert reminder.card.title == "ana's claim on gpu1 GPU 0,1 expires in 2m"
    assert (reminder.audience, reminder.person) == ("direct", "U1")
    lab.crash()
    lab.play(1)
    assert lab.titles[1:] == ["ana's claim on gpu1 GPU 0,1 has expired"]
    assert not lab.notices[0].card.buttons
    assert lab.statuses == ["busy", "free", "free", "free"]


async def test_a_claim_that_ran_out_while_the_bot_was_down_gets_no_reminder(lab):
    await lab.ask("claim gpu1 0 1h")
    lab.now += 7200
    lab.crash()
    lab.keep(lab.engine.tick(lab.now))
    assert lab.titles == ["ana's claim on gpu1 GPU 0 has expired"]


async def test_two_clicks_extend_once(lab):
    await lab.ask("claim gpu1 0 4m")
    lab.play(3.5)
    extend = lab.notices[0].card.buttons[0]
    assert await lab.click(extend) == await lab.click(extend)
    lab.play(4)
    assert [title.split("GPU 0 ")[1] for title in lab.titles] == ["was extended", "expires in 1m"]
    assert lab.statuses[0] == "claimed"
    lab.play(1)
    assert lab.statuses[0] == "free"


async def test_a_claim_is_released_once_all_its_gpus_have_gone_unused(lab):
    await lab.ask("claim gpu1 0-1 8h")
    lab.play(5)
    run = lab.start()
    lab.play(11)
    lab.end(run)
    lab.play(9)
    lab.snapshot()
    lab.crash()
    lab.play(0.5)
    assert lab.statuses[:2] == ["claimed", "claimed"]
    lab.play(1.5)
    assert lab.titles == ["ana's claim on gpu1 GPU 0,1 was released, after going unused for 10m"]
    assert lab.statuses == ["free"] * 4


@pytest.mark.parametrize("cause", ["silence", "no samples", "no processes", "hidden process"])
async def test_unknown_time_is_not_unused_time(lab, cause):
    await lab.ask("claim gpu1 0 8h")
    lab.silent = {"gpu1"} if cause == "silence" else set()
    readings = {"no processes": {"processes": None}, "hidden process": {"mem_used_mib": 9000}}
    lab.readings = readings.get(cause, {})
    lab.nodes = [] if cause == "no samples" else ["gpu1"]
    lab.play(12, lambda: lab.send("heartbeat", interval_s=10))
    lab.silent, lab.readings, lab.nodes = set(), {}, ["gpu1"]
    lab.play(1)
    assert lab.statuses[0] == "claimed"
