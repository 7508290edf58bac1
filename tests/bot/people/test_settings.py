"""What people's settings do to the messages that they get."""

import re
from dataclasses import replace

import pytest

from bot.alerts.personal import Preferences
from bot.commands.router import Commands
from bot.people.quiet_hours import is_quiet
from bot.terminal.text import as_text
from tests.support.people_site import ADMIN, ANA, BO, PeopleSite
from tests.support.policy import AUTO
from tests.support.scripted_site import Site
from tests.support.timeline import START

QUIET = "settings quiet 22:00-10:00"  # the first hour of a timeline is quiet


@pytest.fixture
def site():
    return PeopleSite().trained()


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("DM", {"direct": True}),
        ("where: direct message", {"direct": True}),
        ("quiet 22:00-07:00", {"quiet": (1320, 420)}),
        ("quiet hours from 10pm to 7:30 am", {"quiet": (1320, 450)}),
        ("quiet 22 – 7", {"quiet": (1320, 420)}),
        ("quiet 2230 0615", {"quiet": (1350, 375)}),
        ("quiet midnight-8am", {"quiet": (0, 480)}),
        ("quiet 18.00-24.00", {"quiet": (1080, 0)}),
        ("quiet 22-7 utc", {"quiet": (1320, 420), "timezone": "UTC", "timezone_typed": True}),
        ("time zone new york", {"timezone": "America/New_York", "timezone_typed": True}),
        ("off endings, slow", {"off": ("slow", "endings")}),
        ("finished off", {"off": ("endings",)}),
        ("mute nan loss alerts", {"off": ("nan_loss",)}),
    ],
)
async def test_what_people_type(typed, expected):
    site = PeopleSite()
    await site.do(f"settings {typed}")
    zone = {"timezone": "Europe/Berlin"} if "quiet" in expected else {}
    assert site.engine.people.preferences("U1") == Preferences(**zone | expected)


@pytest.mark.parametrize(
    ("typed", "words"),
    [
        ("quiet", "22:00-07:00"),
        ("quiet 25:00-07:00", "22:00-07:00"),
        ("quiet 10-7am", "10pm-7am"),
        ("quiet 7-7", "another time"),
        ("timezone ../../etc/passwd", "Europe/Berlin"),
        ("off stal", "Did you mean `stall`"),
        ("off", "Choose from"),
        ("loud", "not a setting"),
    ],
)
async def test_a_mistake_changes_nothing(typed, words):
    site = PeopleSite()
    reply = await site.type(f"settings {typed}", ANA)
    assert reply.failed and words in reply.card.title
    assert site.changes == []


async def test_every_menu_option_works_and_looking_stores_nothing():
    site = PeopleSite()
    card = await site.do("settings")
    assert site.changes == []
    for position, menu in enumerate(card.menus):
        for _, value in menu.options:
            reply = await Commands(site).press(menu.action, value, ANA)
            assert reply.card.menus[position].selected == (menu.selected and value)
    await site.press(reply.card, "Reset", ANA)
    assert site.engine.board.preferences == {}


def test_quiet_hours_follow_the_zone_through_midnight_and_summer_time():
    night = Preferences(quiet=(22 * 60, 7 * 60), timezone="America/New_York")
    for days, first in ((0, 19), (180, 18)):  # 22:00 there is 03:00 UTC, or 02:00 in summer
        quiet = [h for h in range(3, 29) if is_quiet(night, START + days * 86400 + h * 3600)]
        assert [h for h in quiet if h > 3] == list(range(first, first + 9))


async def test_someone_elses_settings_change_nothing():
    plain, routed = Site({"slack": {"bot_token": "xoxb-test"}}), PeopleSite()
    await routed.do("settings dm", BO)
    for each in (plain, routed):
        each.trained().hang().crash()
    assert len(plain.messages) == 2
    assert [(m.audience, m.card.mention, m.members) for m in routed.messages] == [
        (m.audience, m.card.mention, m.members) for m in plain.messages
    ]
    assert routed.engine.board.routes == {}


async def test_a_direct_copy_follows_its_alert_through_a_restart_and_new_settings(site):
    await site.do("settings dm")
    site.hang()
    assert re.fullmatch(r"direct: .*stalled.*", site.heard(ANA))
    await site.do("settings channel")
    site.reload()
    site.run.resume()
    site.wait(2)
    original, copy, reply, reply_copy = site.messages
    assert (original.audience, original.card.mention) == ("channel", ())
    assert copy.card.title == original.card.title and "Resolved" in copy.card.title
    assert (reply.thread, reply_copy.thread) == (original.key, copy.key)


async def test_what_is_off_still_reaches_the_channel(site):
    await site.do("settings only failed")
    site.hang().run.resume()
    site.wait(2)
    site.end(site.run, "finished")
    assert site.card("stalled") and site.heard(ANA) == ""
    site.trained(name="next").crash()
    assert re.fullmatch(r"mention: .*failed.*", site.heard(ANA))
    site.trained(name="last").hang().crash()
    assert re.fullmatch(r"mention: The run has failed.*", site.heard(ANA))


@pytest.mark.parametrize("where", ["channel", "dm"])
async def test_quiet_hours_hold_everything_for_one_summary(site, where):
    await site.do(f"settings {where}")
    await site.do(QUIET)
    site.hang().run.resume()
    site.wait(2)
    site.end(site.run, "finished")
    site.launch("next")
    site.wait(4)
    site.crash().reload()
    assert site.card("failed") and site.heard(ANA) == ""
    site.wait(35)
    assert site.heard(ANA) == "direct: During your quiet hours you missed 3 messages"
    failed, stalled, finished = site.card("you missed").lines
    assert "Fri 09:30" in failed and "failed" in failed
    assert "Resolved" in stalled and "has finished" in finished
    assert site.engine.board.missed == {}


async def test_a_long_night_is_summed_up_briefly_with_trouble_first(site):
    await site.do(QUIET)
    site.crash()
    for number in range(60):
        site.launch(f"trial{number}", started=site.now - 600)
        site.end(site.run, "finished", exit_code=0)
    await site.do("settings quiet off")
    site.wait(0.2)
    assert site.heard(ANA).count("\n") == 0
    lines = site.card("you missed").lines
    assert len(lines) <= 11 and "failed" in lines[0]


async def test_a_withheld_message_is_posted_when_its_thread_needs_the_reader(site):
    await site.do("settings dm")
    await site.do(QUIET)
    site.hang().run.resume()
    site.wait(2)
    await site.do("settings quiet off")
    site.hang().wait(10)
    assert re.search(r"missed 1 message\ndirect: .*stalled.*\n.*happened again", site.heard(ANA))


async def test_a_policys_warning_gets_through_but_its_outcome_waits():
    site = PeopleSite(AUTO).trained()
    await site.do(QUIET)
    await site.do("settings off stall")
    site.hang().wait(15)
    assert re.fullmatch(r"mention: .*will be cancelled in 10m", site.heard(ANA))
    site.wait(25)
    assert "Cancelled train" in as_text(site.card("you missed"))


async def test_the_restart_of_a_failed_run_wakes_nobody_unless_they_asked(site):
    await site.do(QUIET)
    site.crash()
    await site.press(await site.do("restart train", ADMIN), "Restart now", ADMIN)
    site.wait(1)
    assert site.card("has resumed") and site.heard(ANA) == ""
    site.trained(name="next").crash()
    await site.press(await site.do("restart next"), "Restart now", ANA)
    site.wait(1)
    assert re.fullmatch(r"mention: next .*has resumed.*", site.heard(ANA))


async def test_gpus_that_someone_waits_for_are_reported_at_once(site):
    await site.do(QUIET)
    await site.do("notify 2")
    site.wait(10)
    assert "free on gpu1" in site.heard(ANA)


async def test_settings_follow_a_member_who_is_mapped_by_email():
    site = PeopleSite({"slack": {"users": {}, "email_pattern": "{user}@lab.org"}}).trained()
    await site.do("settings dm")
    site.hang()
    assert site.heard(ANA).startswith("direct:")


async def test_a_relinked_account_does_not_keep_its_former_holders_settings():
    site = PeopleSite({"slack": {"users": {}}}).trained()
    await site.do("link ana @U9", ADMIN)
    await site.do("settings off all", replace(ANA, person="U9"))
    await site.do("link ana @U1", ADMIN)
    assert site.hang().heard(ANA).startswith("mention:")


async def test_shadow_mode_gets_no_copies():
    site = PeopleSite({"alerts": {"shadow": True}}).trained()
    await site.do("settings dm")
    assert len(site.hang().messages) == 1
