import time

import pytest
from aiohttp import web

from bot.text.cards import Card, Notice
from collectors.events import ProgressEvent
from tests.standins.slack.block_rules import RefusalError
from tests.standins.slack.records import Channel
from tests.support.processes import until

pytestmark = pytest.mark.usefixtures("unpaced")


async def test_an_alert_is_one_message_edited_when_it_resolves(start, slack):
    async with start() as bot:
        await bot.train(silent_s=600)
        alert = await slack.wait_for("stalled")
        title = alert.text.split(" <@")[0]
        await bot.bot.bus.publish(
            ProgressEvent(time=time.time(), node="gpu1", run="gpu1:41", step=4)
        )
        reply = await slack.wait_for("", thread_ts=alert.ts)
    assert slack.messages == [alert, reply]
    assert alert.pings == alert.mentions == {"U1"}
    assert alert.text.startswith("Resolved")
    assert alert.revisions[0].buttons
    assert not alert.buttons
    assert title not in reply.text
    assert "stalled" not in reply.text
    assert not reply.pings


async def test_a_first_post_by_name_whose_answer_is_lost_is_not_repeated(start, slack, titles):
    slack.drop_next_post = True
    async with start() as bot:
        bot.say("a")
        await bot.settle()
        bot.say("a", "a, edited")
        await slack.wait_for("a, edited")
    assert titles() == ["a, edited", "gpuward posts its alerts in this channel."]


@pytest.mark.parametrize("channel", ["#gpu-alerts", "gpu-alerts", "C1"])
@pytest.mark.parametrize("thread", [None, "a"])
async def test_a_later_lost_answer_is_not_repeated(start, slack, titles, channel, thread):
    async with start(channel=channel) as bot:
        bot.say("a")
        await bot.settle()
        slack.drop_next_post = True
        bot.say("b", thread=thread)
        await bot.settle()
    assert titles() == ["a", "b"]
    assert (await slack.wait_for("^b")).thread_ts == (thread and slack.messages[0].ts)


async def test_a_lost_answer_is_looked_for_after_a_restart(start, slack, titles, intercept):
    async def fail(method, _):
        if method == "conversations.history" and not restarted:
            raise RefusalError("internal_error")

    restarted, slack.drop_next_post = False, True
    intercept(fail)
    async with start(channel="C1") as bot:
        bot.say("a")
        await slack.wait_for("a")
        bot.say("a", "a, edited")
    assert titles() == ["a"]
    restarted = True
    async with start(channel="C1") as bot:
        await bot.settle()
    assert titles() == ["a, edited"]


async def test_a_lost_post_is_found_behind_pages_of_chatter(start, slack, titles, intercept):
    async def chatter(method, _):
        while method == "conversations.history" and len(slack.messages) < 450:
            slack._store("C1", {"text": "chatter"})

    intercept(chatter)
    slack.drop_next_post = True
    async with start(channel="C1") as bot:
        bot.say("a")
        await bot.settle()
    assert titles().count("chatter") == 449
    assert titles().count("a") == 1


async def test_a_lost_reply_to_a_deleted_message_is_not_repeated(start, slack, titles):
    async with start() as bot:
        bot.say("a")
        await bot.settle()
        slack.messages[0].deleted = slack.drop_next_post = True
        bot.say("b", thread="a")
        await bot.settle()
    assert titles() == ["b"]


async def test_an_outage_loses_nothing_and_keeps_the_order(
    start, slack, titles, answers, complaints
):
    async with start() as bot:
        await bot.settle()
        slack.outage = True
        for count, key in enumerate("abcd", start=1):
            bot.say(key, audience="oncall" if key == "b" else "channel")
            await until(lambda count=count: answers("auth.test").count("503") >= count)
        bot.say("b", "b, resolved", audience="oncall")
        bot.say("b-end", thread="b", audience="oncall")
        # Only the oldest is ever in doubt, so a long queue costs no lookups.
        assert answers("chat.postMessage").count("503") == 1
        slack.fail_next["auth.test"] = "internal_error"  # in case the bot is between two calls
        slack.outage = False
        await bot.settle()
    assert titles() == ["a", "b, resolved", "c", "d", "b-end"]
    assert answers("chat.update") == []
    assert len(complaints()) == 1


async def test_what_was_unsent_at_shutdown_is_sent_once_at_the_next_start(start, slack, titles):
    slack.outage = True
    async with start(channel="C1") as bot:
        bot.say("a")
    slack.outage = False
    for _ in range(2):
        async with start(channel="C1") as bot:
            bot.say("a")
            await bot.settle()
    assert titles() == ["a"]


@pytest.mark.parametrize("error", ["internal_error", "fatal_error", "invalid_arguments"])
async def test_one_failing_message_holds_up_only_its_thread(start, slack, titles, intercept, error):
    async def refuse(_, request):
        if broken and "poison" in await request.text():
            raise RefusalError(error)

    broken = True
    intercept(refuse)
    async with start(channel="C1") as bot:
        bot.say("poison")
        bot.say("reply", thread="poison")
        bot.say("b")
        await bot.settle()
        assert titles() == ["b"]
        broken = False
        await slack.wait_for("reply")
    assert titles() == ["b", "poison", "reply"]


@pytest.mark.parametrize("error", ["deleted", "cant_update_message", "edit_window_closed"])
async def test_a_message_that_cannot_be_edited_is_posted_again(start, slack, error):
    async with start() as bot:
        bot.say("a")
        await bot.settle()
        if error == "deleted":
            slack.messages[0].deleted = True
        else:
            slack.fail_next["chat.update"] = error
        slack.drop_next_post = True
        bot.say("a", "a, resolved")
        bot.say("end", thread="a")
        reply = await slack.wait_for("end")
    (fresh,) = [m for m in slack.messages if m.matches("resolved")]
    assert fresh is not slack.messages[0]
    assert reply.thread_ts == fresh.ts


@pytest.mark.parametrize("error", ["invalid_blocks", "msg_blocks_too_long", "msg_too_long"])
async def test_refused_blocks_fall_back_to_text(start, slack, error):
    card = {"lines": ("evidence",), "facts": (("Step", "12"),), "mention": ("ana",)}
    async with start() as bot:
        slack.fail_next |= {"chat.postMessage": error, "chat.update": error}
        bot.say("a", **card)
        message = await slack.wait_for("a")
        bot.say("a", "b", **card)
        await slack.wait_for("^b")
    assert [r.content for r in message.revisions] == [
        {"text": f"{title} <@U1>\nevidence\nStep: 12"} for title in "ab"
    ]
    assert message.pings == {"U1"}


@pytest.mark.parametrize(
    ("trouble", "fix"),
    [
        ({"archived": True}, "Unarchive"),
        ({"member": False}, "/invite"),
        ({"member": False, "private": True}, "/invite"),
        ({"refuses_posts": "restricted_action_read_only_channel"}, "is read-only"),
        ({"refuses_posts": "restricted_action_thread_only_channel"}, "only replies"),
        ({"refuses_posts": "ekm_access_denied"}, "admins have suspended"),
    ],
)
async def test_a_closed_channel_is_reported_once_and_loses_nothing(
    start, slack, titles, answers, complaints, trouble, fix
):
    slack.channels |= {"C1": Channel("gpu-alerts", **trouble), "C3": Channel("oncall")}
    async with start(oncall_channel="#oncall") as bot:
        bot.say("a")
        bot.say("b")
        bot.say("node", audience="oncall")
        await slack.wait_for("node", channel="C3")
        await until(lambda: len(answers("chat.postMessage")) > 4)
        slack.channels["C1"] = Channel("gpu-alerts")
        await bot.settle()
    assert titles() == ["node", "a", "b"]
    (complaint,) = complaints()
    assert "#gpu-alerts" in complaint
    assert fix in complaint


@pytest.mark.parametrize(
    ("error", "fix"),
    [
        ("restricted_action", "workspace admin"),
        ("missing_scope", "gpuward manifest"),
        ("token_revoked", "slack.bot_token"),
        ("message_limit_exceeded", "plan"),
        ("accesslimited", "network"),
        ("org_login_required", "migration"),
    ],
)
async def test_other_refusals_are_reported_and_lose_nothing(
    start, slack, titles, complaints, error, fix
):
    async with start() as bot:
        slack.fail_next["chat.postMessage"] = error
        bot.say("a")
        bot.say("b")
        await bot.settle()
    assert titles() == ["a", "b"]
    assert error in complaints()[0]
    assert fix in complaints()[0]


@pytest.mark.parametrize(
    "error",
    [
        "cannot_reply_to_message",
        "restricted_action_thread_locked",
        "restricted_action_non_threadable_channel",
    ],
)
async def test_a_refused_reply_goes_to_the_channel_and_names_its_alert(
    start, slack, titles, answers, error
):
    slack.channels["C1"].refuses_replies = error
    async with start() as bot:
        bot.say("a", "llama has stalled")
        await bot.settle()
        slack.drop_next_post = True
        bot.say("b", "Still stalled", thread="a", mention=("ana",))
        reply = await slack.wait_for("Still stalled")
        await bot.settle()
        bot.say("b", "Resumed", thread="a")
        await slack.wait_for("Resumed")
    assert titles() == ["llama has stalled", "Resumed"]
    assert (reply.thread_ts, reply.pings) == (None, {"U1"})
    assert all("In reply to: llama has stalled" in each.text for each in reply.revisions)
    assert answers("chat.postMessage").count(error) == 1


@pytest.mark.heavy
async def test_a_refused_reply_does_not_use_up_the_channels_rate_for_ever(
    start, slack, monkeypatch
):
    monkeypatch.setattr("bot.slack.sender._BURST", 1)
    slack.channels["C1"].refuses_replies = "restricted_action_thread_locked"
    async with start() as bot:
        bot.say("a")
        bot.say("reply", thread="a")
        assert (await slack.wait_for("^reply")).thread_ts is None


PRIVATE = Notice("a", Card("private"), "direct", to="ana")


@pytest.mark.parametrize("error", ["token_revoked", "accesslimited", "message_limit_exceeded"])
async def test_a_refusal_of_all_posts_sends_no_direct_message_to_the_channel(
    start, slack, complaints, error
):
    async with start() as bot:
        slack.fail_next["chat.postMessage"] = error
        bot.bot.bus.commit([PRIVATE])
        assert (await slack.wait_for("private")).visibility == "dm"
    (complaint,) = complaints()
    assert error in complaint


async def test_a_refused_reply_to_a_direct_message_stays_private(start, slack):
    async with start() as bot:
        bot.bot.bus.commit([PRIVATE])
        await slack.wait_for("private")
        slack.fail_next["chat.postMessage"] = "cannot_reply_to_message"
        bot.bot.bus.commit([Notice("b", Card("reply"), "direct", "a", to="ana")])
        assert (await slack.wait_for("^reply")).visibility == "dm"


@pytest.mark.parametrize(
    ("error", "visibility"), [("team_added_to_org", "dm"), ("no_permission", "channel")]
)
async def test_a_direct_message_whose_lookup_is_refused_is_not_lost(
    start, slack, error, visibility
):
    slack.fail_next["users.lookupByEmail"] = error
    async with start(users={"ana": "alice@example.com"}) as bot:
        bot.bot.bus.commit([PRIVATE])
        assert (await slack.wait_for("private")).visibility == visibility


@pytest.mark.parametrize("first", ["S1", "gone@example.com", "U9"])
async def test_shadow_mode_uses_the_first_admin_who_is_in_slack(start, slack, first):
    async with start(shadow=True, admins=[first, "bob@example.com", "U3"]) as bot:
        bot.say("a")
        assert (await slack.wait_for("a")).user == "U2"


async def test_a_direct_message_with_nowhere_to_go_is_reported_once(
    start, slack, answers, complaints
):
    slack.channels["C1"].archived = True
    async with start(users={"ana": "U9"}) as bot:
        bot.bot.bus.commit([PRIVATE])
        await until(lambda: answers("chat.postMessage").count("is_archived") > 2)
    direct, channel = complaints()
    assert ("U9" in direct, "Unarchive" in channel) == (True, True)


async def test_an_edit_waits_for_its_channel_to_be_unarchived(start, slack, titles, answers):
    async with start() as bot:
        bot.say("a")
        await bot.settle()
        slack.channels["C1"].archived = True
        bot.say("a", "a, resolved")
        await until(lambda: "is_archived" in answers("chat.postMessage"))
        slack.fail_next["chat.postMessage"] = "is_archived"  # in case it is between two calls
        slack.channels["C1"].archived = False
        await slack.wait_for("resolved")
    assert titles() == ["a, resolved"]


async def test_a_reply_to_an_abandoned_channel_goes_to_the_new_one(start, slack):
    async with start() as bot:
        bot.say("a")
        await bot.settle()
    slack.channels |= {"C1": Channel("gpu-alerts", archived=True), "C3": Channel("new")}
    async with start(channel="#new") as bot:
        bot.say("reply", thread="a")
        assert (await slack.wait_for("reply")).channel == "C3"


async def test_an_alert_printed_before_slack_was_set_up_resolves_in_slack(start, slack, titles):
    async with start(bot_token=None) as bot:
        bot.say("a")
    async with start() as bot:
        bot.say("a", "a, resolved")
        bot.say("end", thread="a")
        assert (await slack.wait_for("end")).thread_ts == slack.messages[0].ts
    assert titles() == ["a, resolved", "end"]


async def test_retry_after_is_obeyed_on_posts_edits_and_lookups(start, slack, titles, intercept):
    calls = {"chat.postMessage": [], "chat.update": [], "conversations.history": []}

    async def limit(method, _):
        if limiting and method in calls:
            calls[method].append(time.monotonic())
            if len(calls[method]) == 1:
                raise web.HTTPTooManyRequests(headers={"Retry-After": "1"})

    limiting = False
    intercept(limit)
    async with start() as bot:
        bot.say("a")
        await bot.settle()
        limiting = slack.drop_next_post = True
        bot.say("a", "a, edited")
        bot.say("b")
        bot.say("c")
        await until(lambda: len(calls["conversations.history"]) > 1)
        await bot.settle()
    assert titles() == ["a, edited", "b", "c"]
    assert all(second - first >= 1 for first, second, *_ in calls.values())
    assert calls["chat.postMessage"][0] < calls["chat.update"][1], "edits do not hold posts"


async def test_a_flood_is_paced_and_in_order(start, slack, titles, answers, monkeypatch):
    monkeypatch.setattr("bot.slack.sender._BURST", 2)
    slack.rate_limit, slack.burst = True, 3
    async with start(channel="C1") as bot:
        for key in "abcd":
            bot.say(key)
        await slack.wait_for("^d")
    assert titles() == [*"abcd"]
    assert answers("chat.postMessage") == ["ok"] * 4
