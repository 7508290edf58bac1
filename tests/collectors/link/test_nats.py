"""Logging in to a real NATS server, keeping nodes apart on it, and bad settings."""

import asyncio
import importlib.util
import logging
import os
import time

import pytest
from pydantic import ValidationError

from bot.config import Config
from bot.doctor.network import check_nats
from bot.nats.access import bot_access
from collectors.common.settings import ConfigError
from collectors.events import ProgressEvent, RunEvent
from collectors.link.frames import Hello, Result
from collectors.link.nats import wire
from collectors.requests import Answer, DiagnosticsRequest
from tests.support.nats import documented_users
from tests.support.processes import needs_module, until
from tests.support.serve import gpuward, write_config

heavy = pytest.mark.heavy


def step(number, node="gpu2", ago=0):
    return ProgressEvent(time=time.time() - ago, node=node, run="a", step=number)


def login(user):
    return {"nats_user": user, "nats_password": f"secret-{user}"}


async def diagnose(**sections):
    return [(each.status, each.text) async for each in check_nats(Config(**sections))]


@heavy
async def test_with_the_manuals_permissions_a_node_cannot_act_for_another(
    servers, idle_hub, dial, caplog
):
    await servers.start(settings=documented_users("gpu1", "gpu1.lab"))
    hub = await idle_hub.start(nats_url=servers.url, **login("gpuward"))
    asked, may_answer = asyncio.Event(), asyncio.Event()

    async def answer(request):
        asked.set()
        await may_answer.wait()
        return Answer(id=request.id, refusal="its own answer")

    link = dial(answer, node="gpu1.lab", bot_url=servers.url, **login("gpu1~lab"))
    await link.publish(step(1, "gpu1.lab"))
    (event,) = await until(lambda: hub.events)
    asking = asyncio.create_task(
        hub.bus.ask("gpu1.lab", DiagnosticsRequest(id="1", run="a", expires=time.time() + 10))
    )
    await asked.wait()

    others = wire.pack([step(2, "gpu1.lab").model_dump_json().encode()])
    result = Result(number=0, answer=Answer(id="1")).model_dump_json().encode()
    hello = Hello(node="gpu1.lab", stream="abc", process="p", sent=0).model_dump_json().encode()
    async with servers.client("gpu1", inbox_prefix="gpuward.inbox.gpu1") as gpu1:
        await gpu1.publish("gpuward.events.gpu1~lab", others)
        await gpu1.publish("gpuward.hello.gpu1~lab", hello)
        await gpu1.publish(f"gpuward.answers.gpu1~lab.{event.stream}", result)
        await gpu1.publish(f"gpuward.requests.gpu1~lab.{event.stream}", b"{}")
        await gpu1.publish("$JS.API.STREAM.MSG.GET.GPUWARD", b'{"seq": 1}')
        for subject in ["requests.gpu1~lab.*", "inbox.gpu1~lab.>", "events.*", "bot.>"]:
            await gpu1.subscribe(f"gpuward.{subject}")
        await until(lambda: len(gpu1.errors) == 9)
        assert all("permissions violation" in each for each in gpu1.errors)
        # Nor on its own subjects.
        await gpu1.publish(f"gpuward.answers.gpu1.{event.stream}", result)
        await gpu1.request("gpuward.events.gpu1", others, 10)
        assert b"refused" in (await gpu1.request("gpuward.hello.gpu1", hello, 10)).data
    await until(lambda: "Skipped an event from gpu1: it is about another node" in caplog.text)
    may_answer.set()
    assert (await asking).refusal == "its own answer"
    assert hub.applied_steps("gpu1.lab") == [1]

    with pytest.raises(ConfigError, match=r"does not allow .*collector\.node"):
        await dial(node="gpu1.lab", bot_url=servers.url, **login("gpu1")).task
    node = {"bot_url": servers.url, **login("gpu1")}
    assert await diagnose(collector=node | {"node": "gpu1"}) == [
        ("ok", f"NATS at {servers.url} stores the events of gpu1.")
    ]
    ((status, text),) = await diagnose(collector=node | {"node": "gpu1.lab"})
    assert (status, "does not allow" in text) == ("problem", True)
    assert await diagnose(server={"nats_url": servers.url, **login("gpuward")}) == [
        ("ok", f"NATS at {servers.url} keeps the stream GPUWARD, with 1 replica.")
    ]


@heavy
@pytest.mark.parametrize(
    ("authorization", "in_address", "settings"),
    [
        pytest.param('token: "s3cret"', "", {"token": "s3cret"}, id="token"),
        pytest.param('token: "s3cret"', "s3cret@", {}, id="token-in-address"),
        pytest.param('user: u, password: "s3cret/,"', "u:s3cret%2F%2C@", {}, id="password"),
    ],
)
async def test_one_file_logs_both_ends_in_and_no_credential_is_shown(
    servers, idle_hub, dial, caplog, authorization, in_address, settings
):
    caplog.set_level(logging.DEBUG)
    await servers.start(settings=f"authorization {{ {authorization} }}")
    collector = {"bot_url": servers.url.replace("//", f"//{in_address}"), **settings}
    hub = await idle_hub.start({"collector": collector})
    await dial(**collector).publish(step(1))
    await until(hub.applied_steps)
    with pytest.raises(ConfigError, match="refused the credentials") as refusal:
        await dial(bot_url=servers.url.replace("//", "//u:s3cret-not@")).task
    shown = [caplog.text, refusal.value, hub.config, await diagnose(collector=collector)]
    assert "s3cret" not in repr(shown)


@heavy
async def test_a_bot_whose_password_is_refused_exits_2(servers, tmp_path):
    await servers.start(settings=documented_users())
    settings = {"server.state_dir": tmp_path, "collector.enabled": False}
    settings["server.nats_url"] = servers.url.replace("//", "//gpuward:s3cret@")
    result = await gpuward("serve", "--config", write_config(tmp_path / "bot.toml", settings))
    assert (result.returncode, "server.nats_password" in result.stderr) == (2, True), result.stderr
    assert "s3cret" not in result.stdout + result.stderr


@heavy
async def test_tls_trusts_the_ca_file_alone(servers, idle_hub, dial, certify):
    cert, key = certify()
    await servers.start(settings=f'tls {{ cert_file: "{cert}", key_file: "{key}" }}')
    hub = await idle_hub.start(nats_url=servers.url, nats_ca_file=cert)
    await dial(bot_url=servers.url, ca_file=cert).publish(step(1))
    await until(hub.applied_steps)
    for ca_file in [None, certify("other")[0]]:
        with pytest.raises(ConfigError, match=r"is not trusted: .*collector\.ca_file"):
            await dial(bot_url=servers.url, ca_file=ca_file).task


@heavy
async def test_a_server_without_tls_or_jetstream_is_named_as_such(servers, dial):
    await servers.start(jetstream=False)
    with pytest.raises(ConfigError, match="does not offer TLS"):
        await dial(bot_url=servers.url.replace("nats:", "tls:")).task
    ((status, text),) = await diagnose(server={"nats_url": servers.url})
    assert (status, "JetStream is not enabled" in text) == ("problem", True)
    servers.kill("n0")
    assert await diagnose(collector={"bot_url": servers.url}) == [
        ("problem", f"Cannot reach NATS at {servers.url}: Connection refused.")
    ]


@heavy
async def test_a_collector_with_a_wrong_clock_may_come_before_any_bot(servers, idle_hub, dial):
    await servers.start()
    link, truth = dial(bot_url=servers.url, now=lambda: time.time() - 7200), time.time()
    await link.publish(step(1, ago=7200 + 600))
    await servers.holds(1)
    link.task.cancel()
    hub = await idle_hub.start(nats_url=servers.url)
    (event,) = await until(lambda: hub.events)
    assert event.time - truth == pytest.approx(-600, abs=3)


@heavy
async def test_a_message_that_is_too_large_or_garbled_holds_nothing_up(
    servers, idle_hub, dial, caplog
):
    await servers.start(settings="max_payload: 65536")
    hub = await idle_hub.start(nats_url=servers.url)
    async with servers.client() as client:
        await client.request("gpuward.events.gpu2", b"not gzip", 10)
    link = dial(bot_url=servers.url)
    await link.publish(step(1))
    await link.publish(
        RunEvent(time=time.time(), node="gpu2", run="a", name=os.urandom(10**5).hex())
    )
    await link.publish(step(2))
    await until(lambda: hub.applied_steps() == [1, 2])
    assert "Raise max_payload" in caplog.text
    assert "Skipped an event from gpu2: it is not gzipped" in caplog.text


@heavy
async def test_a_bot_that_forgot_a_run_is_told_whose_it_is(servers, idle_hub, dial):
    idle_hub.nats_url = (await servers.start()).url
    hub, link = await idle_hub.start(), dial(bot_url=servers.url)
    await link.publish(RunEvent(time=time.time(), node="gpu2", run="a", user="ana"))
    await until(lambda: hub.events)
    await hub.stop()
    await hub.start()
    assert (await until(lambda: hub.bus.engine.cluster.runs.get("a"))).user == "ana"


def test_without_nats_py_the_error_says_what_to_install(monkeypatch, dial):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(ConfigError, match=r"collector\.bot_url .*pip install nats-py"):
        dial(bot_url="nats://a")
    with pytest.raises(ConfigError, match=r"server\.nats_url .*pip install nats-py"):
        bot_access(Config(server={"nats_url": "nats://a"}))


@needs_module("nats")
def test_addresses_read_as_people_write_them():
    access = bot_access(Config(collector={"bot_url": "nats://a/, b:4223 ,tls://[::1],"}))
    assert access.servers == ("nats://a:4222", "nats://b:4223", "tls://[::1]:4222")
    assert bot_access(Config(collector={"bot_url": "http://bot:8765"})) is None
    with pytest.raises(ConfigError, match=r"nats_user and server\.nats_password go together"):
        bot_access(Config(server={"nats_url": "nats://a", "nats_user": "u"}))


@pytest.mark.parametrize(
    "url",
    ["nats://", "nats://a:99999", "nats://a,http://b", "nats://u:s3cret/@a", "nats://a b", "a:1"],
)
def test_a_bad_address_is_refused_without_being_shown(url):
    for sections in [{"server": {"nats_url": url}}, {"collector": {"bot_url": url}}]:
        with pytest.raises(ValidationError, match="nats://a:4222") as refusal:
            Config(**sections)
        assert "s3cret" not in str(refusal.value)


@heavy
async def test_a_streams_own_limit_on_messages_holds_nothing_up(servers, idle_hub, dial, caplog):
    await servers.start()
    async with servers.client() as client:
        subjects = [f"{wire.EVENTS}.*"]
        await client.jetstream().add_stream(name=wire.STREAM, subjects=subjects, max_msg_size=4096)
    hub, link = await idle_hub.start(nats_url=servers.url), dial(bot_url=servers.url)
    for number in range(1000):
        await link.publish(step(number))
        if number == 500:
            name = os.urandom(10**4).hex()
            await link.publish(RunEvent(time=time.time(), node="gpu2", run="a", name=name))
    await until(lambda: 999 in hub.applied_steps())
    assert (hub.applied_steps(), "Dropped an event" in caplog.text) == (list(range(1000)), True)


@heavy
async def test_a_connection_that_the_bot_gave_up_holds_no_name(servers, idle_hub, caplog):
    users = documented_users("gpu1")
    await servers.start(settings=users.replace('"gpuward.inbox.>", ', ""))
    hub = await idle_hub.start(nats_url=servers.url, **login("gpuward"))
    hello = Hello(node="gpu1", stream="abc", process="p", sent=0).model_dump_json().encode()
    async with servers.client("gpu1") as gpu1:
        while "does not allow" not in caplog.text:  # as busy as a large site's pings make it
            await gpu1.publish("gpuward.hello.gpu1", hello, "gpuward.inbox.gpu1.1")
            await asyncio.sleep(0)
    assert hub.bus.collectors == {}


@heavy
async def test_a_node_that_floods_the_stream_holds_up_no_other(servers, idle_hub, dial, caplog):
    hub = await idle_hub.start(nats_url=(await servers.start()).url)
    padded = wire.pack([step(1, "loud").model_dump_json().encode() + b" " * 10**6])
    async with servers.client() as client:
        await client.request("gpuward.events.blank", wire.pack([b""] * 10**6), 10)
        for _ in range(200):
            await client.publish("gpuward.events.loud", padded)
    await servers.holds(201)
    await dial(bot_url=servers.url).publish(step(1))
    await until(hub.applied_steps)
    assert 40 <= len(hub.applied_steps("loud")) < 100
    assert "from loud: it sends over 1,000 messages or 4 MiB a second" in caplog.text
    assert "from blank: its message holds over 16,384 lines" in caplog.text
