"""What is queued for a receiver, with the real engine and store on a supplied clock."""

import pytest

from bot.alerts.board import Mute
from bot.config import Config
from bot.receivers.routing import Route
from tests.support.databases import rejected_rows, run_sql
from tests.support.stored import StoredTimeline

HOOK = {"name": "hook", "type": "webhook", "url": "http://127.0.0.1:1/s3cret"}
PEOPLE = {"type": "apprise", "url": "json://127.0.0.1:1"}


class Routed(StoredTimeline):
    def _open_store(self):
        super()._open_store()
        self.route = Route(self.config.receivers[0], self.engine, self.store.deliveries)
        with self.store.deliveries.transaction():
            self.route.catch_up(self.now)
        self.store.on_alert_change = self.route.note

    def play(self, minutes):
        super().play(minutes, self._fire_due)

    def _fire_due(self):
        with self.store.deliveries.transaction():
            for alert in self.route.due(self.now):
                self.route.fire(alert, self.now)

    def stall(self, **described):
        run = self.start(**described)
        self.play(0.5)
        run.hang()
        self.play(1.5)
        return run

    def restart(self, **settings):
        self.snapshot()
        self.config = Config(**self.settings | settings)
        self.crash()

    @property
    def alert(self):
        (alert,) = self.engine.alerts
        return alert

    @property
    def deliveries(self):
        return self.store.deliveries.oldest("hook", 1000)

    @property
    def queued(self):
        return [f"{each.alert.rule} {each.event}" for each in self.deliveries]


@pytest.fixture
def routed(tmp_path):
    made = []

    def make(receiver=None, **settings):
        own = {"receivers": [HOOK | (receiver or {})], "rules": {"stall": {"after": 30}}}
        made.append(Routed(own | settings).open(tmp_path / "state"))
        return made[-1]

    yield make
    made[-1].close()


def test_each_change_is_queued_once_across_restarts(routed):
    line = routed()
    run = line.stall()
    line.restart()
    line.keep(line.engine.acknowledge(line.alert, "bo", line.now))
    line.restart()
    run.resume()
    line.play(1)
    line.restart()
    assert line.queued == ["stall fired", "stall acknowledged", "stall resolved"]
    assert len({each.alert.id for each in line.deliveries}) == 1
    assert line.deliveries[-1].alert.recovered
    assert not line.store.deliveries.open_alerts("hook")
    assert b"s3cret" not in (line.folder / "gpuward.db").read_bytes()


def test_a_transaction_that_fails_queues_nothing_until_it_is_tried_again(routed, monkeypatch):
    line = routed()
    monkeypatch.setattr(line, "keep", line.bus.commit)
    with monkeypatch.context() as broken:
        broken.setattr(line.store, "_save_subjects", lambda *_: 1 / 0)
        run = line.stall()
        run.resume()
        line.play(1)
        assert line.queued == []
    line.play(0.2)
    assert line.queued == ["stall fired", "stall resolved"]


@pytest.mark.parametrize(
    ("matching", "expected"),
    [
        ({}, {"stall": "critical", "clash": "warning", "failed": "info"}),
        ({"min_severity": "warning"}, {"stall": "critical", "clash": "warning"}),
        ({"min_severity": "critical"}, {"stall": "critical"}),
        ({"rules": ["clash", "node_down"]}, {"clash": "warning"}),
        ({"rules": ["clash"], "min_severity": "critical"}, {}),
    ],
)
def test_matching(routed, matching, expected):
    line = routed(matching)
    line.start("first", gpus=[1])
    line.start("second", user="bo", gpus=[1])
    line.end(line.start("script", gpus=[2]), "failed", exit_code=1)  # only its owner is told
    line.stall()
    assert {each.alert.rule: each.alert.severity for each in line.deliveries} == expected


@pytest.mark.parametrize("answer", [None, "acknowledge", "snooze", "recover"])
def test_unacknowledged_for(routed, answer):
    line = routed({"unacknowledged_for": "3m"})
    run = line.stall()
    line.restart()
    assert line.alert.state == "firing" and line.queued == []
    if answer == "recover":
        run.resume()
    elif answer:
        line.keep(getattr(line.engine, answer)(line.alert, "bo", line.now))
    line.play(3)
    assert line.queued == ([] if answer else ["stall fired"])


@pytest.mark.parametrize("wait", [0, "2m"])
def test_a_mute_delays_an_alert_but_not_its_recovery(routed, wait):
    line = routed({"unacknowledged_for": wait})

    def mute():
        line.keep(line.engine.mute(Mute("node", "gpu1", "gpu1", line.now + 300, "bo")))

    if not wait:
        mute()
    run = line.stall()
    if wait:
        mute()
    line.play(2.5)
    assert line.queued == []
    line.play(3)
    mute()
    run.resume()
    line.play(1)
    assert line.queued == ["stall fired", "stall resolved"]


def test_shadow_mode_queues_nothing_until_it_is_turned_off(routed):
    line = routed(alerts={"shadow": True})
    line.stall()
    assert line.queued == []
    line.restart(alerts={})
    assert line.queued == ["stall fired"]


@pytest.mark.parametrize(
    ("receiver", "expected"), [({}, ["fired", "expired"]), (PEOPLE, ["fired"])], ids=["hook", "app"]
)
def test_a_crash_expires_and_never_recovers(routed, receiver, expected):
    line = routed(receiver)
    run = line.start()
    line.play(1)
    line.end(run, "failed")
    line.now += 3600
    line.play(1.5)
    assert [each.event for each in line.deliveries if each.alert.rule == "failed"] == expected
    assert not line.store.deliveries.open_alerts("hook")


@pytest.mark.parametrize(("receiver", "updates"), [({}, 1), (PEOPLE, 0)], ids=["hook", "app"])
def test_an_alert_that_takes_over_a_message_continues_its_notification(routed, receiver, updates):
    line = routed(receiver)
    first, second = line.start("first"), line.start("second", gpus=[1])
    line.play(1)
    line.end(first, "failed")
    earlier, changes = line.alert, []
    line.keep = changes.extend
    line.end(second, "failed")
    dropped = line.engine.alerts.drop(earlier, line.now)
    line.alert.message = earlier.message
    line.bus.commit([dropped, *changes])
    assert line.queued == ["failed fired"] + ["failed updated"] * updates
    (sent,) = line.store.deliveries.open_alerts("hook").values()
    assert sent.run == first.id and "second" in sent.title


def test_a_stall_that_ends_in_a_crash_has_not_recovered(routed):
    line = routed()
    line.end(line.stall(), "failed")
    ended = line.deliveries[-1].alert
    assert ended.ending.startswith("The run has failed.") and not ended.recovered


@pytest.mark.parametrize(("receiver", "count"), [({}, 12), (PEOPLE, 1)], ids=["hook", "app"])
def test_a_storm_is_one_notification_for_people(routed, receiver, count):
    line = routed(receiver)
    line.nodes = [f"gpu{n}" for n in range(12)]
    line.play(0.2)
    line.silent = set(line.nodes)
    line.play(2.5)
    line.restart()
    line.silent = {"gpu3"}
    line.play(0.2)
    assert line.queued == ["node_down fired"] * count + ["node_down resolved"] * (count - 1)
    line.silent = set()
    line.play(0.2)
    assert line.queued.count("node_down resolved") == count
    assert (line.deliveries[0].alert.title == "12 nodes are down or unreachable") == (count == 1)


def test_a_flapping_alert_reaches_people_again_once_it_lasts(routed):
    line = routed(PEOPLE, rules={"node_down": {"after": 30}})
    for _ in range(5):
        line.silent = set()
        line.play(0.2)
        line.silent = {"gpu1"}
        line.play(0.7)
    assert line.queued.count("node_down fired") == 3
    line.play(15)
    assert line.queued.count("node_down fired") == 4


def test_unreadable_rows_are_set_aside_and_an_alert_that_is_gone_ends(routed):
    line = routed()
    line.stall()
    line.close()
    database = line.folder / "gpuward.db"
    run_sql(database, "UPDATE deliveries SET state = '{}'; DELETE FROM alerts")
    line.crash()
    assert [row["table"] for row in rejected_rows(database)] == ["deliveries"]
    assert line.queued == ["stall expired"]
