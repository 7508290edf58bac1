"""Receivers of a running bot: outages, health, and the doctor."""

import json
import logging
import time
from contextlib import asynccontextmanager

import aiohttp
import pytest

from bot.alerts.alert import Diagnosis
from bot.app import Options, running
from bot.config import Config
from collectors.events import parse_event
from tests.support.lab import free_address
from tests.support.processes import until
from tests.support.receivers import SECRET, clash_events

RULES = {"clash": {"after": 0}}


def hook(name, server, **more):
    return {"name": name, "type": "webhook", "url": server.url} | more


async def publish(bus, events):
    for event in events:
        await bus.publish(parse_event(json.dumps(event)))


def crash(run):
    head = {"time": time.time(), "node": "gpu1", "run": run}
    started = {"type": "run", "name": run, "user": "ana", "started": time.time() - 999}
    return [head | started, head | {"type": "run_ended", "outcome": "failed"}]


@pytest.fixture
def without_slack(tmp_path):
    @asynccontextmanager
    async def start(*receivers, **server):
        server |= {"state_dir": tmp_path}
        config = Config(
            server=server, collector={"enabled": False}, rules=RULES, receivers=receivers
        )
        async with running(config, Options(takes_commands="listen" in server)) as bot:
            yield bot.bus

    return start


async def test_a_receiver_that_is_down_or_hangs_delays_nothing_and_loses_nothing(
    team, endpoint, caplog
):
    caplog.set_level(logging.INFO)
    hangs, down, works = await endpoint(), await endpoint(down=True), await endpoint()
    hangs.responds.clear()
    receivers = [hook("hangs", hangs), hook("down", down, secret=SECRET), hook("works", works)]
    await team.start(rules=RULES, receivers=receivers)
    await publish(team.bot.bus, clash_events(time.time()))
    (message,) = await until(lambda: team.posted("clash"))
    await team.slack.click(message, "Acknowledge", "U1")
    await until(lambda: len(works.events) == 2)
    await publish(team.bot.bus, clash_events(time.time(), shared=False))
    expected = [f"clash alert.{event}" for event in ("fired", "acknowledged", "resolved")]
    await until(lambda: works.events == expected and team.posted("Resolved"))
    assert len(hangs.calls) == 1

    hangs.responds.set()
    await down.start()
    await until(lambda: hangs.events == down.events == expected)
    await until(lambda: "Receiver down is taking alerts again" in caplog.text)
    assert caplog.text.count("Sending to receiver down failed") == 1
    assert "s3cret" not in caplog.text and SECRET[6:] not in caplog.text


async def test_an_alert_that_is_refused_holds_back_no_other(without_slack, endpoint):
    server = await endpoint()
    server.answer = lambda body: 400 if b"poison" in body else 200
    async with without_slack(hook("hook", server)) as bus:
        await publish(bus, crash("poison") + crash("other"))
        await until(lambda: server.taken)
        server.answer = lambda _: 200
        await until(lambda: len(server.taken) == 2)
    assert [each["data"]["run"] for each in server.taken] == ["other", "poison"]
    attempts = [(c.headers["webhook-id"], c.body) for c in server.calls if b"poison" in c.body]
    assert len(attempts) > 1 and len(set(attempts)) == 1


async def test_a_page_waits_for_the_suspect_rank(without_slack, endpoint, monkeypatch):
    server, asked = await endpoint(), []

    def is_held(_, key):
        asked.append(key)
        return not any(each.diagnosis for each in bus.engine.alerts)

    monkeypatch.setattr("bot.diagnosis.diagnoser.Diagnoser.is_held", is_held)
    monkeypatch.setattr("bot.app.HoldingReceiver", lambda receiver, _: receiver)
    receiver = {"name": "app", "type": "apprise", "url": f"json://{server.address}"}
    async with without_slack(receiver) as bus:
        await publish(bus, crash("train"))
        await until(lambda: len(asked) > 1)
        (alert,) = bus.engine.alerts
        bus.commit(bus.engine.note_diagnosis(alert, Diagnosis("Suspect: rank 3."), reply=False))
    (sent,) = server.taken
    assert sent["message"].startswith("Suspect: rank 3.") and asked[0] == alert.message


async def test_a_watch_delivers_before_it_ends(without_slack, endpoint):
    server = await endpoint()
    async with without_slack(hook("hook", server)) as bus:
        await publish(bus, crash("train"))
        await until(lambda: bus.engine.cluster.runs)
    assert server.events == ["failed alert.fired"]


async def test_alertmanager_is_reminded_but_not_of_what_it_calls_invalid(
    without_slack, endpoint, monkeypatch
):
    monkeypatch.setattr("bot.receivers.alertmanager.AlertmanagerClient.resend_every_s", 0.02)
    server = await endpoint()
    async with without_slack(hook("am", server, type="alertmanager")) as bus:
        server.answer = lambda _: 400
        await publish(bus, clash_events(time.time()))
        await until(lambda: any(b"clash" in call.body for call in server.calls))
        await until(lambda: bus.store.deliveries.backlog("am")[0] == 0)
        server.answer = lambda _: 200
        await until(lambda: sum(map(len, server.taken)) > 2)
    first, *_, last = (alert for post in server.taken for alert in post)
    assert (first["labels"], first["startsAt"]) == (last["labels"], last["startsAt"])
    assert first["endsAt"] < last["endsAt"]


async def test_a_failing_receiver_shows_in_health(without_slack, endpoint, monkeypatch):
    server, address = await endpoint(down=True), free_address()
    monkeypatch.setattr("bot.health.GRACE_S", 0)

    async def shows(path, text):
        async with aiohttp.request("GET", f"http://{address}{path}") as response:
            page = await response.text()
        assert "s3cret" not in page
        return text in page

    async with without_slack(hook("pager", server), listen=address) as bus:
        await publish(bus, crash("train"))
        await until(lambda: shows("/healthz", "Receiver pager has failed"))
        assert await shows("/metrics", 'gpuward_receiver_up{receiver="pager"} 0')
        assert await shows("/metrics", 'gpuward_receiver_undelivered{receiver="pager"} 1')
        await server.start()
        await until(lambda: shows("/metrics", 'gpuward_check_ok{check="receivers"} 1'))


async def test_the_doctor(doctor, endpoint):
    webhook, manager, service = await endpoint(), await endpoint(), await endpoint()
    down = await endpoint(down=True)
    entries = [
        hook("hook", webhook, secret=SECRET, rules=["stall"]),
        hook("am", manager, type="alertmanager"),
        {"name": "mail", "type": "apprise", "url": f"json://{service.address}/s3cret"},
    ]
    receivers = {f"receivers.{entry['name']}": entry for entry in entries}
    quiet = await doctor(receivers)
    assert [line.split(":")[0] for line in quiet.of("receiver")] == ["note", "ok", "note"]
    assert not (webhook.calls or service.calls or manager.taken)

    tested = await doctor(receivers, {"receivers.down": hook("down", down)}, send_test=True)
    assert tested.problems == ["receiver"]
    assert "down does not work, because it cannot be reached" in tested.of("receiver")[3]
    assert webhook.events == ["test alert.fired", "test alert.resolved"]
    assert [each["type"] for each in service.taken] == ["info", "success"]
    assert manager.taken[0][0]["labels"]["rule"] == "test"
    assert "s3cret" not in f"{quiet} {tested}"
