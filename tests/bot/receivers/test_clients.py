"""What each type of receiver sends, to servers on loopback."""

import asyncio
import email
import email.policy
import logging
import sys
import time
from contextlib import AsyncExitStack
from dataclasses import replace
from datetime import datetime
from email.utils import formatdate

import pytest
from apprise.plugins import discord, pagerduty
from standardwebhooks import Webhook, WebhookVerificationError

from bot.config import ReceiverSettings
from bot.receivers.choose import choose_client
from bot.receivers.client import DeliveryError
from bot.store.deliveries import Delivery, OutgoingAlert
from collectors.common.settings import ConfigError
from tests.support.receivers import SECRET

HOSTILE = "@everyone x@here <@123> <!channel> [a](http://b) <b>é</b>"


def firing(**fields):
    alert = OutgoingAlert("a1", "stall", "critical", ("gpu1", "gpu2"), "Stalled", time.time() - 9)
    return replace(alert, **{"run": "r1", "user": "ana", "lines": ("No steps.",)} | fields)


def ended(alert, *, recovered=True):
    return replace(alert, ended_at=time.time(), ending="It is over.", recovered=recovered)


async def send(client, *alerts):
    events = [("fired" if each.ended_at is None else "resolved", each) for each in alerts]
    for event, alert in events:
        await client.send([Delivery("d1", event, time.time(), alert)])


def seconds_left(alert):
    return datetime.fromisoformat(alert["endsAt"]).timestamp() - time.time()


@pytest.fixture
async def client():
    async with AsyncExitStack() as stack:

        def make(kind, url, **more):
            made = choose_client(ReceiverSettings(name="pager", type=kind, url=url, **more))
            stack.push_async_callback(made.close)
            return made

        yield make


async def test_a_webhook_is_signed_with_each_secret(client, endpoint):
    server, second = await endpoint(), "c2Vjb25kIGtleSBvZiAyNCBieXRlcyBvciBzbw"
    hook = client("webhook", f"{server.url}?sig=a%2Fb", secret=f"{SECRET} {second}")
    await send(hook, firing(title=HOSTILE))
    (call,) = server.calls
    for secret in (SECRET, second):
        body = Webhook(secret).verify(call.body, call.headers)
    with pytest.raises(WebhookVerificationError):
        Webhook("whsec_b3RoZXI=").verify(call.body, call.headers)
    assert call.path == "/s3cret?sig=a%2Fb"
    assert (body["type"], body["data"]["title"]) == ("alert.fired", HOSTILE)


@pytest.mark.parametrize(
    ("status", "retry_after", "wait_s"),
    [(302, "", 0), (429, "7", 7), (503, "date", 600), (503, "soon", 0), (410, "", float("inf"))],
)
async def test_a_webhooks_refusals(client, endpoint, status, retry_after, wait_s):
    server = await endpoint()
    retry_after = formatdate(time.time() + 600) if retry_after == "date" else retry_after
    server.answer = lambda _: status
    server.headers = {"Retry-After": retry_after, "Location": f"{server.url}/moved"}
    with pytest.raises(DeliveryError, match=f"status {status}") as raised:
        await send(client("webhook", server.url), firing())
    assert raised.value.retry_after_s == pytest.approx(wait_s, rel=0.2)
    (call,) = server.calls
    assert "webhook-id" in call.headers and "webhook-signature" not in call.headers


@pytest.mark.parametrize(
    ("typed", "prefix"),
    [
        ("{}", ""),
        ("http://{}/", ""),
        ("http://{}/api/v2/alerts", ""),
        (" HTTP://{}/api/v1/alerts/ ", ""),
        ("http://{}/#/alerts?receiver=x", ""),
        ("http://me:p%40ss@{}/am/api/v2", "/am"),
    ],
)
async def test_alertmanagers_address_as_people_paste_it(client, endpoint, typed, prefix):
    server = await endpoint()
    await send(client("alertmanager", typed.format(server.address)), firing())
    (call,) = server.calls
    assert call.path == f"{prefix}/api/v2/alerts"
    assert call.headers.get("Authorization") == ("Basic bWU6cEBzcw==" if prefix else None)


async def test_alertmanager_hears_of_an_ending_again_unless_it_has_fired_again(client, endpoint):
    server, alert = await endpoint(), firing()
    manager = client("alertmanager", server.url)
    await send(manager, alert, ended(alert))
    await manager.resend([])
    await manager.resend([replace(alert, id="a2", title="Another title")])
    posts = [only for (only,) in server.taken]
    assert [seconds_left(each) > 0 for each in posts] == [True, False, False, True]
    labels = {"rule": "stall", "severity": "critical", "node": "gpu1", "run": "r1", "user": "ana"}
    assert all(each["labels"] == labels | {"alertname": "GpuwardStall"} for each in posts)


async def test_alertmanager_keeps_a_crash_open_although_it_has_ended(client, endpoint):
    server, alert = await endpoint(), firing(rule="failed")
    await send(client("alertmanager", server.url), alert, ended(alert, recovered=False))
    assert 30 < seconds_left(server.taken[-1][0]) <= 120


async def test_pagerduty_resolves_the_incident_that_it_opened(client, endpoint, monkeypatch):
    server, alert = await endpoint(), firing(lines=("x" * 400,) * 9)
    monkeypatch.setitem(pagerduty.PAGERDUTY_API_LOOKUP, "us", server.url)
    await send(client("apprise", "pagerduty://key@token"), alert, firing(id="a2"), ended(alert))
    events = [(each["event_action"], each["dedup_key"][-2:]) for each in server.taken]
    assert events == [("trigger", "a1"), ("trigger", "a2"), ("resolve", "a1")]
    payload = server.taken[0]["payload"]
    assert payload["severity"] == "critical" and len(payload["summary"]) <= 1024


@pytest.mark.parametrize("options", ["", "?format=markdown"])
async def test_text_mentions_nobody_in_discord(client, endpoint, monkeypatch, options):
    server = await endpoint()
    monkeypatch.setattr(discord.NotifyDiscord, "notify_url", server.url)
    url = f"discord://{'1' * 18}/{'t' * 64}{options}"
    await send(client("apprise", url), firing(title=HOSTILE, lines=(HOSTILE,)))
    (body,) = server.taken
    embeds = (f"{each['title']} {each['description']}" for each in body.get("embeds", ()))
    sent = " ".join([body.get("content", ""), *embeds])
    assert sent.count("everyone") == 2
    assert not any(each in sent for each in ("@everyone", "@here", "<@1", "[a](", "\\" * 2))


async def test_text_mentions_nobody_in_another_chat(client, endpoint):
    server = await endpoint()
    alert = firing(title=HOSTILE, lines=(HOSTILE,))
    await send(client("apprise", f"mmost://{server.address}/token"), alert)
    text = server.taken[0]["text"]
    assert text.count("everyone") == 2
    assert not any(each in text for each in ("@everyone", "<!channel", "<b>", "[a]("))


async def test_email_holds_the_text_as_text(client):
    received = []

    async def smtp(reader, writer):
        writer.write(b"220 ready\r\n")
        while line := await reader.readline():
            if line.upper().startswith(b"DATA"):
                writer.write(b"354 go on\r\n")
                received.append(await reader.readuntil(b"\r\n.\r\n"))
            writer.write(b"221 bye\r\n" if line.upper().startswith(b"QUIT") else b"250 ok\r\n")
        writer.close()

    async with await asyncio.start_server(smtp, "127.0.0.1", 0) as server:
        port = server.sockets[0].getsockname()[1]
        url = f"mailto://127.0.0.1:{port}?from=bot@example.com&to=ops@example.com"
        await send(client("apprise", url), firing(lines=(HOSTILE,)))
    message = email.message_from_bytes(received[0], policy=email.policy.default)
    assert message["Subject"] == "Stalled"
    assert HOSTILE in message.get_body(("plain",)).get_content()
    assert message.get_body(("html",)) is None


async def test_apprise_reveals_no_url(client, endpoint, caplog):
    caplog.set_level(logging.DEBUG)
    server = await endpoint()
    server.answer = lambda _: 500
    with pytest.raises(DeliveryError) as failed:
        await send(client("apprise", f"json://{server.address}/s3cret"), firing())
    with pytest.raises(ConfigError, match="Receiver pager: Apprise cannot") as unknown:
        client("apprise", "nonesuch://s3cret")
    with pytest.raises(ConfigError, match="several"):
        client("apprise", f"json://{server.address}/s3cret, xml://{server.address}")
    assert server.calls and "s3cret" not in f"{caplog.text} {failed.value} {unknown.value}"


async def test_a_missing_extra_is_named(client, monkeypatch):
    monkeypatch.delitem(sys.modules, "bot.receivers.apprise", raising=False)
    monkeypatch.setitem(sys.modules, "apprise", None)
    with pytest.raises(ConfigError, match=r"pip install '\.\[apprise\]'"):
        client("apprise", "json://127.0.0.1:1")
