"""A run on many nodes takes no more work than as many runs on one. Work is counted in calls."""

import json
import sys
from contextlib import contextmanager
from dataclasses import replace
from itertools import groupby

import pytest

from bot.alerts.alert import AlertChange
from bot.alerts.board import Mute
from bot.cancel.manager import card_of
from bot.cancel.record import Cancel, Dispatch
from bot.config import Config
from bot.engine import Engine
from bot.state.run_summary import RunSummary
from bot.terminal.text import as_text
from collectors.events import parse_event
from collectors.requests import Answer, StopStatus
from tests.support.timeline import Timeline
from tests.support.wide import POLL_S, START, WideCluster, node_name


@contextmanager
def counting():
    """Yield a list that gains an item for each call, and for each item that a generator yields."""
    calls = []
    sys.setprofile(lambda _frame, kind, _arg: calls.append(None) if kind == "call" else None)
    try:
        yield calls
    finally:
        sys.setprofile(None)


class Played:
    """An engine that is ticked at each new time, as in a replay."""

    def __init__(self, nodes, **shape):
        self.cluster = WideCluster(nodes, gpus=1, **shape)
        self.engine = Engine(Config(rules={"stall": {"after": 20}}), START)
        self.fired = []
        for number in range(nodes * self.cluster.collectors):
            self.engine.cluster.node(node_name(number), START).source = "collector"

    def poll(self, phase, number=0):
        """Play one poll, and return the work that it took."""
        events = [parse_event(json.dumps(each)) for each in self.cluster.poll(phase, number)]
        changes = []
        with counting() as calls:
            for time, together in groupby(events, lambda event: event.time):
                self.engine.now = time
                for event in together:
                    changes += self.engine.apply(event)
                changes += self.engine.tick(time)
        alerts = (each for each in changes if isinstance(each, AlertChange))
        self.fired += [each.alert for each in alerts if each.what == "fired"]
        return len(calls)

    @property
    def run(self):
        (run,) = self.engine.cluster.runs.values()
        return run


@pytest.mark.parametrize(
    "shape",
    [{"join_by": "job", "queue": True}, {"collectors": False}],
    ids=["a job", "publishers"],
)
def test_no_phase_costs_more_for_each_node_as_the_run_widens(shape):
    small, large = (Played(nodes, spread=True, **shape) for nodes in (24, 96))
    for phase in ("join", "work", "save", "hang", "hang", "hang", "hang", "recover", "end"):
        assert large.poll(phase) / 96 < 1.15 * small.poll(phase) / 24, phase
    assert [alert.rule for alert in large.fired] == ["stall"]
    assert large.run.ended_at is not None


def test_parts_that_end_one_after_another_do_not_each_add_a_poll_to_the_runs_clock():
    played = Played(40, spread=True)
    for phase in ("join", "work", "work"):
        played.poll(phase)
    watched_s = played.run.rhythm.watched_s
    played.poll("end")
    assert played.run.rhythm.watched_s - watched_s <= 2 * POLL_S
    assert played.fired == []


def test_a_node_with_frequent_events_keeps_the_runs_clock_going_after_the_first_part_ends():
    line = Timeline()
    first, second = (line.start(node=name, group="one") for name in ("gpu1", "gpu2"))
    line.play(1)
    line.end(first)
    (run,) = line.engine.cluster.runs.values()
    watched_s = run.rhythm.watched_s
    for _ in range(40):
        line.now += 0.5
        line.send("activity", second)
    assert run.rhythm.watched_s - watched_s == pytest.approx(20, abs=1)


def test_loads_that_are_set_directly_count_once_they_are_noted():
    played = Played(2)
    played.poll("join")
    run = played.run
    run.gpus.update({key: replace(use, load="idle") for key, use in run.gpus.items()})
    run.note_loads()
    assert (run.rhythm.load, run.own_work) == ("idle", False)


def test_the_summary_that_is_kept_up_to_date_equals_a_new_one():
    played = Played(5, spread=True)
    for phase in ("join", "work", "hang", "lost node", "recover", "end"):
        played.poll(phase)
        if phase == "hang":
            played.engine.cluster.drop_parts_on(played.engine.cluster.nodes[node_name(0)])
        run = played.engine.cluster.run_of(played.cluster.part(1))
        kept, new = run.summary, RunSummary(run.parts, run.gpus)
        for name in ("lead", "flags", "load", "wait", "own_work", "waiting_in", "live_nodes"):
            assert getattr(kept, name) == getattr(new, name), (phase, name)


def cancel_rounds(nodes, answer, rounds):
    """Save and cancel a run, one answer at a time. Return the cancel, the work and the stores."""
    played = Played(nodes)
    played.poll("join")
    engine, stores = played.engine, 0
    with counting() as calls:
        cancel, changes = engine.cancels.begin(played.run, "save", "ana", START, by_owner=True)
        for _ in range(rounds):
            requests, changes = [each for each in changes if isinstance(each, Dispatch)], []
            for each in requests:
                changes += engine.cancels.note_answer(answer(each), engine.now)
            changes += engine.tick(engine.now + 3)
            stores += sum(isinstance(each, Cancel) for each in changes)
    return cancel, len(calls), stores


def dies_while_saving(dispatch):
    left = {"unfinished": [f"/out/{dispatch.node}/checkpoint-9"], "script_pid": 7}
    status = StopStatus(ranks_alive=0, processes_alive=0, **left)
    return Answer(id=dispatch.request.id, status=status)


def test_a_cancel_is_linear_is_stored_once_a_stage_and_has_a_short_report():
    _, small, _ = cancel_rounds(24, dies_while_saving, 5)
    cancel, large, stores = cancel_rounds(96, dies_while_saving, 5)
    assert (cancel.result, stores) == ("stopped", 4)
    assert large < 4 * small
    text = as_text(card_of(cancel))
    assert "91 more checkpoints" in text and "n00003:7 and 92 more" in text and len(text) < 1000


def test_a_cancel_names_the_first_nodes_that_do_not_confirm_and_counts_the_rest():
    def answer(dispatch):
        return Answer(id=dispatch.request.id, failure="gone" if dispatch.node >= "n00010" else None)

    cancel, _, _ = cancel_rounds(30, answer, 10)
    assert cancel.reason.endswith("n00012: gone; n00013: gone; and 16 more nodes)")
    assert "n00009" not in cancel.reason


def test_muted_alerts_cost_nothing_while_they_wait_and_are_announced_when_the_mute_ends():
    played = Played(60, wide=False)
    played.poll("join")
    engine = played.engine
    engine.mute(Mute("rule", "node_down", "node_down", START + 140, "ana"))
    engine.tick(START + 125)
    with counting() as calls:
        engine.tick(START + 130)
    assert len(calls) < 60 and not engine.board.storms
    engine.tick(START + 141)
    assert [storm.total for storm in engine.board.storms.values()] == [60]
