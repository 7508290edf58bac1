import pytest

from bot.slack.listeners import as_typed
from tests.standins.slack.block_rules import RefusalError
from tests.support.processes import until


async def ask(slack, command, text="", user="U1", **where):
    return await (await slack.command(command, text, user, **where)).wait()


async def test_answers_are_private_and_reach_any_conversation(start, slack):
    async with start(commands=True) as bot:
        await bot.train()
        for channel in ("C1", "C2", "D9"):
            answer = await ask(slack, "/gpus", "llama", "U3", channel=channel)
            assert (answer.visibility, answer.user, answer.channel) == ("ephemeral", "U3", channel)
            assert "llama" in answer.text
            assert not answer.mentions


async def test_the_commands_can_be_renamed(start, slack):
    async with start(commands=True, gpus_command="/g", cancel_command="/stop") as bot:
        await bot.train()
        assert (await ask(slack, "/stop", "llama")).buttons
        assert (await ask(slack, "/g", "cancel llama")).buttons
        assert "gpuward's commands" in (await ask(slack, "/cancel", "llama")).text


@pytest.mark.parametrize(
    ("settings", "allowed"),
    [
        pytest.param({}, {"U1"}, id="owner-by-id"),
        pytest.param({"users": {"ana": "Bob@Example.com"}}, {"U2"}, id="owner-by-email"),
        pytest.param({"users": {}}, set(), id="unmapped"),
        pytest.param({"admins": ["U3"]}, {"U1", "U3"}, id="admin-by-id"),
        pytest.param({"admins": ["S1"]}, {"U1", "U3"}, id="admin-by-group"),
        pytest.param({"admins": ["carol@example.com"]}, {"U1", "U3"}, id="admin-by-email"),
        pytest.param({"admins": ["S9", "Sam@example.com"]}, {"U1"}, id="no-such-admins"),
    ],
)
async def test_only_the_owner_or_an_admin_may_cancel(start, slack, settings, allowed):
    slack.groups["S1"] = ["U3"]
    slack.users["U4"] = "ana@example.com"  # a Slack name like the Unix account's proves nothing
    async with start(commands=True, **settings) as bot:
        await bot.train()
        replies = {user: await ask(slack, "/cancel", "llama", user) for user in slack.users}
    assert {user for user, reply in replies.items() if reply.buttons} == allowed
    assert "not linked" in replies["U4"].text


async def test_a_big_lab_mapped_by_email_costs_one_lookup(start, slack, answers):
    users = {f"user{n}": f"user{n}@example.com" for n in range(200)} | {"ana": "alice@example.com"}
    async with start(commands=True, users=users) as bot:
        await bot.train()
        for _ in range(2):
            assert (await ask(slack, "/cancel", "llama")).buttons
    assert answers("users.info") + answers("users.lookupByEmail") == ["ok"]


@pytest.mark.parametrize("error", ["internal_error", "team_added_to_org"])
async def test_rights_that_slack_cannot_confirm_are_not_granted(start, slack, error):
    slack.groups["S1"] = ["U3"]
    slack.fail_next["usergroups.users.list"] = error
    async with start(commands=True, admins=["S1"]) as bot:
        await bot.train()
        refusal = await ask(slack, "/cancel", "llama", "U3")
        assert not refusal.buttons
        assert "could not say who you are" in refusal.text
        assert (await ask(slack, "/cancel", "llama", "U3")).buttons


@pytest.mark.parametrize(("user", "answer"), [("U2", "not allowed"), ("U1", "Cancel llama")])
async def test_a_click_never_overwrites_a_shared_alert(start, slack, user, answer):
    async with start(commands=True) as bot:
        await bot.train(silent_s=600)
        alert = await slack.wait_for("stalled")
        reply = await (await slack.click(alert, "Cancel", user)).wait(answer)
    assert (reply.visibility, reply.user) == ("ephemeral", user)
    assert len(alert.revisions) == 1
    assert {request.type for request in bot.requests} <= {"peek"}  # a stall asks for the stacks


async def test_a_private_question_gives_way_to_its_outcome(start, slack):
    async with start(commands=True) as bot:
        await bot.train()
        question = await ask(slack, "/cancel", "llama")
        click = await slack.click(question, "Cancel now")
        assert await click.wait("Could not cancel") is question
    assert not question.buttons
    assert click.url_uses <= 2
    assert bot.requests


async def test_a_failing_response_url_is_not_used_beyond_its_limit(
    start, slack, answers, complaints
):
    async with start(commands=True):
        slack.outage = True
        await slack.command("/gpus")
        await until(complaints)
    assert len(answers("respond")) == 4
    assert complaints() == ["Could not answer a command: Slack answered with status 503."]


async def test_a_shared_answer_whose_outcome_is_unknown_is_not_repeated(start, slack):
    serve = slack._response_url

    async def lose_the_first_response(request, key):
        result = await serve(request, key)
        if slack._replies[key].url_uses == 1:
            request.transport.abort()
        return result

    async with start(commands=True) as bot:
        await bot.train()
        answer = await ask(slack, "/gpus")
        slack._response_url = lose_the_first_response
        click = await slack.click(answer, "Share")
        await until(lambda: len(click.messages) == 2)
    assert [message.visibility for message in click.messages] == ["channel", "ephemeral"]
    assert "press Share again" in click.messages[1].text


async def test_an_expired_response_url_is_reported(start, slack, complaints):
    async def expired(*_):
        raise RefusalError("expired_url")

    slack._response_url = expired
    async with start(commands=True):
        await slack.command("/gpus")
        await until(complaints)
    assert complaints() == ["Could not answer a command: Slack answered expired_url."]


async def test_an_answer_whose_blocks_are_refused_comes_as_text(start, slack):
    serve = slack._response_url

    async def text_only(request, key):
        if "blocks" in await request.json():
            raise RefusalError("invalid_blocks")
        return await serve(request, key)

    slack._response_url = text_only
    async with start(commands=True):
        assert "/gpus RUN: one run" in (await ask(slack, "/gpus", "help")).text


async def test_a_command_that_breaks_still_answers(start, slack, monkeypatch):
    async with start(commands=True) as bot:
        monkeypatch.setattr(bot.bot.commands, "run", None)
        assert "could not do that" in (await ask(slack, "/gpus")).text


@pytest.mark.parametrize(
    ("sent", "typed"),
    [
        ("<http://node1.lab:41|node1.lab:41>", "node1.lab:41"),
        ("<http://train.py>", "train.py"),
        ("<tel:4155550|4155550>", "4155550"),
        ("a&amp;b &lt;c&gt; &amp;lt; x&copy", "a&b <c> &lt; x&copy"),
        ("“llama” ‘7b’ —now", "\"llama\" '7b' --now"),
        ("cancel\xa0llama\u200b", "cancel llama"),
        ("<@U1|alice> <@U2> <#C1|gpu-alerts> <!here>", "@U1 @U2 #gpu-alerts @here"),
    ],
)
def test_typed_text_is_recovered(sent, typed):
    assert as_typed(sent) == typed


async def test_typed_text_finds_the_run_and_mentions_nobody(start, slack):
    async with start(commands=True) as bot:
        await bot.train(name="r&d.ai")
        assert (await ask(slack, "/gpus", "cancel\xa0“<http://r&amp;d.ai|r&amp;d.ai>”")).buttons
        echo = await ask(slack, "/gpus", "x <@U2|bob> <!channel> @here &lt;!everyone&gt;")
    assert "No run is named" in echo.text
    assert not echo.mentions
