import asyncio
import gc
import logging
import os

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from collectors.common.settings import ConfigError
from tests.support.processes import until


async def answered(slack):
    return await (await slack.command("/gpus", "help")).wait("gpuward's commands")


@pytest.mark.parametrize(("name", "token"), [("bot_token", "xoxb-bad"), ("app_token", "xapp-bad")])
async def test_a_wrong_token_is_named_and_not_shown(start, caplog, name, token):
    caplog.set_level(logging.INFO)
    with pytest.raises(ConfigError, match=rf"slack\.{name}: .*invalid_auth") as raised:
        async with start(commands=True, **{name: token}):
            pass
    assert token not in str(raised.value) + caplog.text


async def test_it_starts_during_an_outage_and_connects_after_it(start, slack, answers, complaints):
    slack.outage = True
    async with start(app_token=slack.app_token):
        await until(lambda: len(answers("apps.connections.open")) > 3)
        slack.outage = False
        await slack.connected()
        await answered(slack)
    (complaint,) = complaints()
    assert "commands will not work" in complaint


async def test_a_refresh_moves_to_one_new_socket(start, slack, answers, complaints):
    async with start(commands=True):
        for _ in range(3):
            await slack.refresh_socket()
            await answered(slack)
        assert len(slack.sockets) == 1
    assert len(answers("apps.connections.open")) == 1 + 1 + 3  # the token check comes first
    assert complaints() == []


@pytest.mark.parametrize("how", ["closed", "cut"])
async def test_a_lost_socket_is_replaced(start, slack, how):
    async with start(commands=True):
        (old,) = slack.sockets
        if how == "closed":
            await slack.close_sockets()
        else:
            old._req.transport.abort()
        await until(lambda: slack.sockets and old not in slack.sockets)
        await answered(slack)


async def test_sockets_that_are_dropped_at_once_are_reported_once(
    start, slack, complaints, monkeypatch
):
    monkeypatch.setattr("bot.slack.connection._MAX_RETRY_S", 0.02)
    async with start(commands=True):
        for _ in range(6):
            await slack.refresh_socket()  # the SDK treats `link_disabled` as it does this
    (complaint,) = complaints()
    assert "Socket Mode is on" in complaint


async def test_refused_handshakes_end_in_a_fresh_address(start, slack, answers, complaints):
    async with start(commands=True):
        slack.refuse_sockets = True
        await slack.close_sockets()
        await until(lambda: len(answers("link")) >= 3)
        slack._tickets.clear()
        slack.refuse_sockets = False
        await slack.connected()
        await answered(slack)
    (complaint,) = complaints()
    assert "did not open" in complaint
    assert "/link/" not in complaint


async def test_a_command_is_acknowledged_in_an_outage_and_answered_after_it(start, slack, answers):
    async with start(commands=True, admins=["carol@example.com", "S1"]):
        slack.outage = True
        reply = await slack.command("/gpus", "help")
        await until(lambda: answers("respond"))
        slack.outage = False
        await reply.wait("gpuward's commands")
    assert reply.ack_seconds < 3
    assert answers("auth.test") == ["ok"], "only at the start"


async def test_a_command_is_answered_while_the_api_hangs(start, slack, hang, monkeypatch):
    monkeypatch.setattr("bot.slack.directory._LOOKUP_S", 0.1)
    async with start(commands=True, admins=["carol@example.com", "S1"]):
        hang("")
        assert (await answered(slack)).visibility == "ephemeral"


async def test_other_programs_variables_change_nothing(start, slack, monkeypatch, complaints):
    variables = {"SLACK_CLIENT_ID": "1.2", "SLACK_CLIENT_SECRET": "s", "SLACK_BOT_TOKEN": "xoxb-x"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    async with start(commands=True):
        await answered(slack)
    assert complaints() == []
    assert variables.items() <= os.environ.items()


@pytest.fixture
async def proxy(monkeypatch):
    """Refuses everything, and lists what it was asked for."""
    asked = []

    async def refuse(request):
        asked.append(request.path)
        return web.Response(status=502)

    async with RawTestServer(refuse) as server:
        monkeypatch.setenv("HTTPS_PROXY", f"127.0.0.1:{server.port}")
        yield asked


async def test_the_proxy_is_used(start, slack, proxy):
    async with start():
        assert proxy == ["/api/auth.test"]
    assert slack.calls == []


async def test_no_proxy_is_heeded_by_calls_sockets_and_answers(start, slack, proxy, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "localhost, 127.0.0.1")
    async with start(commands=True) as bot:
        await slack.refresh_socket()
        await answered(slack)
        await bot.settle()
    assert proxy == []


@pytest.mark.parametrize("state", ["connected", "refused", "answering"])
async def test_nothing_is_left_open_at_shutdown(start, slack, answers, hang, state):
    def bots_tasks():
        served = ("RequestHandler", "WebSocketResponse")  # the stand-in's own
        return {t for t in asyncio.all_tasks() if not t.get_coro().__qualname__.startswith(served)}

    before = bots_tasks()
    async with start(commands=True, admins=["S1"]):
        await slack.refresh_socket()
        if state == "refused":
            slack.refuse_sockets = True
            await slack.close_sockets()
            await until(lambda: answers("link"))
        elif state == "answering":
            hang("usergroups.")
            await slack.command("/gpus")
    assert bots_tasks() == before
    sessions = [each for each in gc.get_objects() if type(each) is aiohttp.ClientSession]
    assert [each for each in sessions if not each.closed] == []
    await until(lambda: not slack.sockets)
