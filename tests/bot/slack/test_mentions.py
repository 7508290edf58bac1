import pytest
from aiohttp import web

from bot.slack import directory
from tests.standins.slack.block_rules import RefusalError
from tests.support.processes import until


async def test_owners_are_mentioned_by_id_or_email(start, slack, answers, complaints):
    users = {"ana": "U1", "bo": "Bob@example.com", "gone": "gone@example.com"}
    async with start(users=users) as bot:
        for key in "ab":
            bot.say(key, mention=("ana", "bo", "gone", "unmapped"))
        await bot.settle()
    assert [m.pings for m in slack.messages[:2]] == [{"U1", "U2"}] * 2
    assert answers("users.lookupByEmail") == ["ok", "users_not_found"]
    (complaint,) = complaints()
    assert "gone@example.com" in complaint


@pytest.mark.parametrize("error", ["internal_error", "team_added_to_org", "accesslimited"])
async def test_a_mention_survives_a_blip_in_its_lookup(start, slack, monkeypatch, error):
    monkeypatch.setattr("bot.slack.sender._MENTION_WAIT_S", 1.0)
    slack.fail_next["users.lookupByEmail"] = error
    async with start(users={"bo": "bob@example.com"}) as bot:
        bot.say("a", mention=("bo",))
        assert (await slack.wait_for("a")).pings == {"U2"}


@pytest.mark.parametrize("trouble", ["fails", "limited", "hangs"])
async def test_an_alert_goes_without_a_mention_that_cannot_be_looked_up(
    start, slack, intercept, hang, monkeypatch, trouble
):
    async def fail(method, _):
        if method.startswith("users.") and trouble == "fails":
            raise RefusalError("internal_error")
        if method.startswith("users."):
            raise web.HTTPTooManyRequests(headers={"Retry-After": "60"})

    monkeypatch.setattr("bot.slack.directory._LOOKUP_S", 0.1)
    hang("users.") if trouble == "hangs" else intercept(fail)
    async with start(users={"ana": "U1", "bo": "bob@example.com"}) as bot:
        bot.say("a", mention=("ana", "bo"))
        assert (await slack.wait_for("a")).pings == {"U1"}


async def test_an_outage_does_not_cost_the_mention(start, slack, answers):
    async with start(channel="C1", users={"bo": "bob@example.com"}) as bot:
        slack.outage = True
        bot.say("a", mention=("bo",))
        await until(lambda: "503" in answers("auth.test"))
        slack.outage = False
        assert (await slack.wait_for("a")).pings == {"U2"}


async def test_a_refused_lookup_keeps_the_last_known_member(start, slack, monkeypatch):
    monkeypatch.setitem(
        directory._LOOKUPS,
        "users.lookupByEmail",
        (*directory._LOOKUPS["users.lookupByEmail"][:2], 0),  # every result expires at once
    )
    async with start(users={"bo": "bob@example.com"}) as bot:
        bot.say("first", mention=("bo",))
        await slack.wait_for("first")
        slack.fail_next["users.lookupByEmail"] = "org_login_required"
        bot.say("second", mention=("bo",))
        assert (await slack.wait_for("second")).pings == {"U2"}
    assert not slack.fail_next
