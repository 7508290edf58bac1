import json

from bot.config import Config
from bot.replay import replay
from bot.rules.node_down import NodeDown


def beat(node, time):
    return json.dumps({"type": "heartbeat", "node": node, "time": time, "interval_s": 10})


def queue(time, reason):
    event = {"type": "jobs", "node": "head", "time": time, "jobs": [], "nodes": {"n1": reason}}
    return json.dumps(event)


def changes(lines):
    return [
        (at, each.what, each.alert.subject.nodes) for at, each in replay(lines, Config(), print)
    ]


def test_a_silent_node_is_evaluated_once_however_long_the_trace(monkeypatch):
    judged, judge = [], NodeDown.judge
    monkeypatch.setattr(
        NodeDown, "judge", lambda rule, node, at: judged.append(node.name) or judge(rule, node, at)
    )
    lines = [beat("n1", 3), *(beat("head", time) for time in range(10, 3600, 10))]
    assert changes(lines) == [(123, "fired", ("n1",))]
    assert judged.count("n1") == 2  # at its only event, and when it had become silent


def test_a_node_that_returns_and_goes_silent_again_fires_again():
    lines = [beat("n1", 0), beat("n1", 500), beat("n1", 1000)]
    assert [each[:2] for each in changes(lines)] == [
        (120, "fired"),
        (500, "resolved"),
        (620, "fired"),
        (1000, "resolved"),
    ]


def test_a_silent_node_follows_what_its_scheduler_says_of_it():
    reasons = {time: "maintenance" if 300 <= time < 600 else None for time in range(0, 900, 30)}
    lines = [beat("n1", 0), *(queue(time, reason) for time, reason in reasons.items())]
    assert [each[:2] for each in changes(lines)] == [
        (120, "fired"),
        (300, "resolved"),
        (600, "fired"),
    ]
