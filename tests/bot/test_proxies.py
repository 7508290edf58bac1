"""Everything that leaves for the internet, through a real forward proxy."""

import asyncio
import base64
import ssl

import pytest
from aiohttp import web

from bot.app import Options, running
from bot.text.cards import Card, Notice
from collectors.link.websocket import WebSocketLink
from tests.support.lab import free_address
from tests.support.processes import until
from tests.support.serve import Served, slack_settings


async def use_everything(configure, slack, monitor):
    beats = {"server.heartbeat_url": await monitor.listen(), "server.heartbeat_interval": 0.05}
    async with running(configure(slack_settings(slack), beats), Options(heartbeat=True)) as bot:
        await slack.connected()
        await (await slack.command("/gpus", "help")).wait()
        bot.bus.commit([Notice("key", Card("Through the proxy"))])
        await slack.wait_for("Through the proxy")
        await until(lambda: monitor.calls)


@pytest.mark.parametrize("variable", ["HTTPS_PROXY", "http_proxy"])
async def test_calls_sockets_answers_and_heartbeats(
    configure, slack, monitor, proxy, monkeypatch, variable
):
    monkeypatch.setenv(variable, f"http://me:pw@{proxy.address}")
    await use_everything(configure, slack, monitor)
    for path in ("/api/chat.postMessage", "/link/", "/respond/", "/ping/s3cret"):
        assert proxy.saw(path), proxy.seen
    assert proxy.credentials == {base64.b64encode(b"me:pw").decode()}


async def test_no_proxy(configure, slack, monitor, proxy, monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", proxy.address)
    monkeypatch.setenv("NO_PROXY", "localhost,127.0.0.1")
    await use_everything(configure, slack, monitor)
    assert proxy.seen == []


async def test_encrypted_traffic_is_tunnelled(
    slack, monitor, proxy, certificate, children, tmp_path
):
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    tls.load_cert_chain(*certificate)
    await web.TCPSite(slack._runner, "127.0.0.1", 0, ssl_context=tls).start()
    slack_at = f"127.0.0.1:{slack._runner.addresses[-1][1]}"
    slack._root = f"https://{slack_at}"  # its sockets and response URLs follow
    settings = slack_settings(slack) | {
        "slack.api_url": f"https://{slack_at}/api/",
        "server.heartbeat_url": await monitor.listen(tls),
        "server.heartbeat_interval": 0.05,
        "collector.enabled": False,
    }
    env = {"HTTPS_PROXY": proxy.address, "SSL_CERT_FILE": str(certificate[0])}
    await Served(children, tmp_path, settings, env).start()
    await slack.connected()
    await (await slack.command("/gpus", "help")).wait()
    await until(lambda: monitor.calls)
    assert proxy.seen.count(f"CONNECT {slack_at}") >= 2  # the API and the socket
    assert len(set(proxy.seen)) == 2
    assert all(request.startswith("CONNECT") for request in proxy.seen)


async def test_the_doctor_blames_a_dead_proxy_without_its_password(doctor, slack, monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", f"http://me:hunter2@{free_address()}")
    (line,) = (await doctor(slack_settings(slack))).of("slack")
    assert line.startswith("problem") and "HTTPS_PROXY" in line and "hunter2" not in line


async def test_collectors_call_their_bot_directly(configure, doctor, proxy, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", f"http://{proxy.address}")
    address = free_address()
    async with running(configure({"server.listen": address, "server.token": "t"})) as bot:
        node = {"collector.bot_url": f"http://{address}", "collector.token": "t"}
        link = WebSocketLink(configure(node).collector, bot.bus.clock)
        linked = asyncio.create_task(link.run(None))
        await until(lambda: "gpu1" in bot.bus.collectors)
        assert (await doctor(node)).of("link")[0].startswith("ok")
        assert "gpu1" in bot.bus.collectors and not linked.done()
        linked.cancel()
        await asyncio.wait([linked])
    assert proxy.seen == []
