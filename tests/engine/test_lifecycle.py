import math
from dataclasses import replace

import pytest

from bot.alerts.alert import AlertChange
from bot.config import Config
from bot.engine import Engine
from bot.store.database import StateError, open_database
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


def test_the_bots_own_absence_is_nobodys_silence_and_rhythms_are_kept(line, tmp_path):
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


def test_a_silent_node_is_one_alert_and_holds_the_others(line):
    hung, healthy = line.start("hung"), line.start("healthy", gpus=[1])
    line.season(hung)
    hung.hang()
    line.play(5)
    line.silent = {"gpu1"}
    line.play(60)
    line.silent = set()
    line.play(20)
    assert line.alerts == ["stall fired", "node_down fired", "node_down resolved"]
    assert line.engine.cluster.runs[healthy.id].ended_at is None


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
        ("bot.state.phrases.summary", raises, "The stall rule"),
        ("bot.cancel.policy.Policies.note", raises, "Judging a run"),
        ("bot.alerts.herald.Herald._revisit", raises, "Following up an alert"),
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


def test_a_newer_database_is_refused_untouched(tmp_path):
    with open_database(tmp_path) as database:
        database.execute("PRAGMA user_version = 99")
    before = (tmp_path / "gpuward.db").read_bytes()
    with pytest.raises(StateError, match="later gpuward"), open_database(tmp_path):
        pass
    assert (tmp_path / "gpuward.db").read_bytes() == before


def test_one_end_is_enough_for_a_run_published_under_one_id_and_null_means_unknown(line):
    first = line.start(interactive=None)
    second = replace(first, node="gpu2")
    line.send("checkpoint", second, path="/out/a", complete=None)
    line.end(first, outcome=None)
    (run,) = line.engine.cluster.runs.values()
    assert (run.nodes, run.outcome) == (["gpu1", "gpu2"], "unknown")


def test_a_storm_escalates_once_while_its_runs_end_one_by_one():
    line = Timeline({"alerts": {"escalate": ["stall"], "storm_size": 3}})
    runs = [line.start(f"run{n}", node=f"gpu{n}") for n in range(4)]
    line.play(20)
    for run in runs:
        run.hang()
    line.play(25)
    for run in runs:
        line.end(run)
        line.play(1)
    alerts = (change.alert for _, change in line.changes if isinstance(change, AlertChange))
    assert len({alert.id for alert in alerts if alert.escalated}) == 1
