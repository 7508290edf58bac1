"""Rights come from a mapping, and never from the name that a member of Slack has chosen."""

import re
import sqlite3
import time
from contextlib import closing

import pytest

from bot.alerts.board import Mute
from bot.cancel.record import AuditEntry


@pytest.fixture
async def lab(team, slack):
    """U9 is a guest whose Slack name is ana."""
    slack.users["U9"] = "ana@elsewhere.example"
    await team.start()
    await team.train()
    await team.train("other", "bo", "gpu2")
    return team


def record(lab, who, what, owner):
    lab.bot.bus.commit([AuditEntry(time.time(), who, what, "a run", owner)])


async def test_a_guest_reads_only_the_audit_lines_of_their_own_actions(lab, slack):
    await lab.ask("cancel train")
    record(lab, "gpuward", "saved /secret", "bo")
    record(lab, "bo's idle policy", "warned", "bo")
    for name in ("ana", "gpuward", "bo's idle policy"):
        slack.users["U9"] = f"{name}@elsewhere.example"
        assert "No cancels yet" in (await lab.ask("audit", "U9")).text, name

    slack.users["U9"] = "ana@elsewhere.example"
    await lab.ask("cancel other", "U9")
    slack.users["U9"] = "renamed@elsewhere.example"
    own = (await lab.ask("audit", "U9")).text
    assert re.findall(r"  (.*), on (\w+)", own) == [("ana (Slack U9)", "other")]
    assert re.findall(r"  (.*), on (\w+)", (await lab.ask("audit")).text) == [("ana", "train")]


async def test_an_account_named_like_the_bot_reads_no_outcomes_of_others(lab):
    record(lab, "gpuward", "saved /secret", "bo")
    await lab.ask("link gpuward <@U9>", "U3")
    await lab.ask("cancel train", "U9")
    text = (await lab.ask("audit", "U9")).text
    assert "/secret" not in text and "on train" in text


async def test_only_its_author_lifts_a_mute(lab):
    for target in ("stall", "gpu1", "train"):
        await lab.ask(f"mute {target}")
    await lab.start()
    assert "no mute" in (await lab.ask("unmute all", "U9")).text
    assert "Unmuted stall, gpu1, train" in (await lab.ask("unmute all")).text


async def test_a_mute_stays_its_authors_when_their_name_and_link_change(lab):
    await lab.ask("link cy <@U9>", "U3")
    await lab.ask("mute stall", "U9")
    await lab.ask("unlink cy", "U3")
    assert "Unmuted stall" in (await lab.ask("unmute all", "U9")).text


async def test_a_stored_mute_with_only_a_name_goes_by_the_accounts_that_it_covers(lab, tmp_path):
    until = time.time() + 3600
    for mute in (
        Mute("rule", "stall", "stall", until, "ana", ("ana",)),
        Mute("run", "train", "train", until, "ana"),
        Mute("rule", "idle", "idle", until, "ana"),  # these two by an admin whose name is ana
        Mute("run", "other", "other", until, "ana"),
    ):
        lab.bot.bus.commit(lab.engine.mute(mute))
    await lab.stop()
    (path,) = tmp_path.glob("*.db")
    with closing(sqlite3.connect(path)) as db, db:
        db.execute("""UPDATE board SET state = replace(state, ',"person":null', '')""")
    await lab.start()
    await lab.ask("unmute all", "U9")
    assert len(lab.engine.board.mutes) == 4
    await lab.ask("unmute all")
    assert [mute.target for mute in lab.engine.board.mutes] == ["idle", "other"]


async def test_a_guest_cannot_pass_for_an_owner_in_the_channel(lab):
    shared = await lab.click(await lab.ask("runs", "U9"), "Share", "U9")
    assert "Shared by ana (Slack U9)." in shared.text


async def test_a_place_on_the_waitlist_outlasts_a_change_of_name(lab, slack):
    await lab.ask("notify 2", "U9")
    await lab.ask("notify 2")
    slack.users["U9"] = "renamed@elsewhere.example"
    await lab.ask("notify off", "U9")
    assert [entry.person for entry in lab.engine.board.wishes] == ["U1"]
