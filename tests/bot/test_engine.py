import math
from dataclasses import replace
from itertools import count

import pytest

from bot.config import Config
from bot.engine import Engine
from bot.store.database import open_database
from bot.store.records import Store
from tests.support.timeline import Timeline


def restart(line, folder, *, down_minutes, config=None):
    with open_database(folder) as database:
        store = Store(database)
        store.commit([change for _, change in line.changes], line.engine.cluster, line.now)
        store.snapshot(line.engine.cluster, line.now)
    line.now += down_minutes * 60
    with open_database(folder) as database:
        line.engine = Engine(config or line.config, line.now, Store(database).load())


def test_an_open_alert_survives_a_restart_and_resolves_its_own_message(line, tmp_path):
    run = line.start()
    line.season(run)
    line.send("progress", run, step=int(run.step), loss="nan", historic=True)
    run.hang()
    line.play(5)
    restart(line, tmp_path, down_minutes=30)
    assert math.isnan(line.engine.cluster.runs[run.id].training.loss)
    line.play(5)
    run.resume()
    line.play(1)
    assert [each for each in line.alerts if "stall" in each] == ["stall fired", "stall resolved"]
    assert line.messages[0].card.title.startswith("Resolved")


def test_the_bots_own_absence_is_nobodys_silence_and_learnt_limits_are_kept(line, tmp_path):
    run = line.start()
    line.season(run)
    run.hang()
    line.play(2.5)
    run.resume()
    line.play(2)
    run.hang()
    line.play(1)
    restart(line, tmp_path, down_minutes=600)
    line.play(4)  # past the default limit, within the learnt one
    assert line.alerts == []
    line.play(2)
    assert line.alerts == ["stall fired"]


def test_turning_a_rule_off_closes_its_alerts(line, tmp_path):
    line.start()
    line.start("guest", "bo")
    line.play(2)
    restart(line, tmp_path, down_minutes=1, config=Config(rules={"clash": {"enabled": False}}))
    line.play(2)
    assert line.alerts == ["clash fired", "clash resolved"]


def test_a_run_that_ends_closes_its_alert_and_says_so(line):
    run = line.start()
    line.season(run)
    run.hang()
    line.play(5)
    line.end(run)
    assert line.alerts == ["stall fired", "stall resolved"]
    assert "The run has ended." in line.text


def test_a_heartbeat_ends_a_run_whose_end_was_lost(line):
    run = line.start()
    line.play(1)
    line.runs.clear()
    line.heartbeat = {"runs": []}
    line.play(0.2)
    assert line.engine.cluster.runs[run.id].outcome == "unknown"
    line.play(62)
    assert line.engine.cluster.runs == {}


def test_repeated_events_are_dropped(line):
    run = line.start()
    for seq, step in [(1, 10), (2, 20), (1, 10)]:
        line.send("progress", run, step=step, stream="a", seq=seq)
    assert line.engine.cluster.runs[run.id].training.step == 20
    line.send("progress", run, step=30, stream="b", seq=0)
    assert line.engine.cluster.runs[run.id].training.step == 30


def test_parts_on_two_nodes_are_one_run_that_ends_with_its_last_part(line):
    first = line.start(group="job 7 step 0", job="7")
    second = line.start(node="gpu2", group="job 7 step 0", job="7")
    second.step = 3  # each node reads the log at its own moment
    line.season(first)
    (run,) = line.engine.cluster.runs.values()
    assert (run.nodes, run.training.steps.usual) == (["gpu1", "gpu2"], 1)
    line.end(first, "finished")
    assert run.ended_at is None
    line.end(second)
    assert run.outcome == "finished"


def raises(*_):
    raise ZeroDivisionError


@pytest.mark.parametrize(
    ("broken", "instead", "said"),
    [
        ("bot.rules.stall.Stall.judge", raises, "The stall rule"),
        ("bot.rules.stall.Stall.judge", lambda *_: None, "The stall rule"),
        ("bot.text.phrases.summary", raises, "The stall rule"),
        ("bot.cancel.policy.Policies.note", raises, "Judging a run"),
        ("bot.alerts.notifier.Notifier._revisit", raises, "Following up an alert"),
        ("bot.engine.ending_notice", raises, "Closing a run"),
    ],
)
def test_what_raises_is_logged_once_and_the_rest_carries_on(
    line, monkeypatch, caplog, broken, instead, said
):
    monkeypatch.setattr(broken, instead)
    line.start()
    stuck, done = line.start("stuck", node="gpu2"), line.start("done", node="gpu3")
    line.season(stuck)
    stuck.hang()
    line.end(done, "finished")
    line.play(5)
    line.start("guest", "bo")
    line.play(2)
    assert line.alerts[-1] == "clash fired"
    (logged,) = caplog.messages
    assert logged.startswith(f"{said} failed")
    caplog.clear()


def test_one_end_is_enough_for_a_run_published_under_one_id_and_null_means_unknown(line):
    first = line.start(interactive=None)
    second = replace(first, node="gpu2")
    line.send("checkpoint", second, path="/out/a", complete=None)
    line.end(first, outcome=None)
    (run,) = line.engine.cluster.runs.values()
    assert (run.nodes, run.outcome) == (["gpu1", "gpu2"], "unknown")


def test_nothing_is_judged_while_a_backlog_drains_but_a_failure_in_it_is_reported(line):
    hung, crashed = line.start("hung"), line.start("crashed", gpus=[1])
    line.season(hung)
    backlog, apply = [], line.engine.apply
    line.engine.apply = lambda event: backlog.append(event) or []
    hung.hang()
    line.end(crashed, "failed")
    line.play(10)
    hung.resume()
    line.play(1)
    for seq, event in enumerate(backlog):
        line.keep(apply(event.model_copy(update={"stream": "a", "seq": seq})))
        line.keep(line.engine.tick(line.now))
    assert line.alerts == ["node_down fired", "failed fired", "node_down resolved"]


@pytest.mark.parametrize(("resumes", "expected"), [(True, []), (False, ["stall fired"])])
def test_a_run_is_not_judged_through_one_node_while_another_catches_up(resumes, expected):
    line = Timeline({"rules": {"stall": {"after": "5m"}}})
    waiting, apply, numbers = [], line.engine.apply, count()
    line.engine.apply = lambda event: (
        apply(event) if event.node == "gpu2" else waiting.append(event) or []
    )

    def deliver(limit=None):
        for event in waiting[:limit]:
            line.keep(apply(event.model_copy(update={"stream": "a", "seq": next(numbers)})))
            line.keep(line.engine.tick(line.now))
        del waiting[:limit]

    lead = line.start(group="ring")
    deliver()
    other = line.start(node="gpu2", group="ring")
    other.logs = False
    line.play(10, deliver)
    lead.hang()
    line.play(280 / 60, deliver)
    line.play(30 / 60)  # the first node's link is down
    if resumes:
        lead.resume()
    line.play(20 / 60)
    line.play(10 / 60, lambda: deliver(9))  # all that it saw of the hang
    line.play(1, deliver)
    assert line.alerts == expected


@pytest.mark.parametrize("lag_s", [0, 5], ids=["prompt", "always-late"])
@pytest.mark.parametrize(("resumes", "expected"), [(True, []), (False, ["stall fired"])])
def test_the_end_of_a_short_backlog_is_not_judged_before_it_has_all_come(lag_s, resumes, expected):
    line = Timeline({"rules": {"stall": {"after": "5m"}}})
    waiting, apply, numbers = [], line.engine.apply, count()
    line.engine.apply = lambda event: waiting.append(event) or []

    def deliver():
        while waiting:
            event = waiting.pop(0)
            stamp = {"stream": "a", "seq": next(numbers), "time": event.time - lag_s}
            line.keep(apply(event.model_copy(update=stamp)))
            line.keep(line.engine.tick(line.now))

    run = line.start()
    line.play(10, deliver)
    run.hang()
    line.play(290 / 60, deliver)
    line.play(10 / 60)  # the link is down for two polls
    if resumes:
        run.resume()
    line.play(10 / 60)
    line.play(1, deliver)
    assert line.alerts == expected


def test_a_lag_that_keeps_drifting_does_not_hold_an_alert_back():
    line = Timeline({"rules": {"stall": {"after": "5m"}}})
    apply, numbers = line.engine.apply, count()

    def apply_late(event):
        lag_s = 12 + 3 * (round(event.time) // 10 % 2)
        stamp = {"stream": "a", "seq": next(numbers), "time": event.time - lag_s}
        return apply(event.model_copy(update=stamp))

    line.engine.apply = apply_late
    run = line.start()
    line.play(10)
    run.hang()
    line.play(6)
    assert line.alerts == ["stall fired"]
