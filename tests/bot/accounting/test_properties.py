"""The parts of a report add up to the whole: the number of GPUs, times the time passed."""

import asyncio
import tempfile
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from collectors.common.units import DAY, HOUR
from tests.support.stored import StoredTimeline
from tests.support.timeline import POLL_S, START

NODES = ["gpu1", "gpu2"]
GPUS = 4
PRICE = 3.0

_READINGS = [
    {},
    {"lost": True},
    {"util": None},
    {"processes": None},
    {"mem_used_mib": 9000},
    {"processes": [{"pid": 1, "user": "cy"}, {"pid": 2}]},
    {"slices": [{"id": 1, "mem_total_mib": 10}, {"id": 2, "mem_total_mib": 20}]},
]
_ENDINGS = [{"outcome": "failed", "exit_code": 1}, {"outcome": "finished"}, {"outcome": "unknown"}]


class Story:
    """Things that can happen. Each takes a number, from which it makes its choices."""

    def __init__(self, line):
        self.line, self.started = line, 0

    def _run(self, n):
        return self.line.runs[n % len(self.line.runs)] if self.line.runs else None

    def start(self, n):
        self.started += 1
        gpus = [index for index in range(GPUS) if (n + 1) >> index & 1] or [0]
        about = {"group": "shared" if n % 5 == 0 else None, "interactive": n % 7 == 6}
        run = self.line.start(f"r{self.started}", "ab"[n % 2], gpus, NODES[n // 2 % 2], **about)
        run.slice = 1

    def hang(self, n):
        if run := self._run(n):
            run.hang(["idle", "spin", "work"][n % 3])

    def resume(self, n):
        if run := self._run(n):
            run.resume()

    def save(self, n):
        if run := self._run(n):
            self.line.save(run, complete=n % 3 > 0, age_s=n)

    def end(self, n):
        if run := self._run(n):
            self.line.end(run, **_ENDINGS[n % 3])

    def forgive(self, _):
        for alert in self.line.engine.alerts:
            if alert.rule == "stall" and alert.state == "firing":
                self.line.keep(self.line.engine.accept_as_normal(alert, "a", self.line.now)[1])

    def grant(self, n):
        about = {"state": "running", "started": START}
        jobs = [
            about | {"id": user, "user": user, "gpus": {"gpu1": n % count}}
            for user, count in (("a", 3), ("cy", 4), ("dee", 3))
        ]
        self.line.queue(*jobs, closed_nodes={"gpu2": "down"} if n % 2 else {})

    def read(self, n):
        self.line.readings = _READINGS[n % len(_READINGS)]

    def silence(self, n):
        self.line.silent = set(NODES[: n % 3])

    def sleep(self, n):
        self.line.now += n * 1000

    def store_one_node(self, n):
        self.line.store.save_nodes(self.line.engine.cluster, {NODES[n % 2]})

    def crash(self, _):
        self.line.crash()


ACTIONS = [name for name in vars(Story) if not name.startswith("_")]
steps = st.tuples(
    st.sampled_from([*ACTIONS, "start", "hang", "end"]), st.integers(0, 40), st.integers(0, 9)
)


@settings(max_examples=30, deadline=None)
@example([(action, n, 4) for n in (4, 5, 6) for action in ACTIONS], 7 * DAY)
@example([("grant", 2, 4)], HOUR)
@given(st.lists(steps, min_size=4, max_size=14), st.sampled_from([HOUR, 7 * DAY, 60 * DAY]))
def test_the_parts_add_up_to_the_whole(story, period_s):
    config = {"rules": {"stall": {"after": 25}}, "report": {"prices": {"H100": PRICE}}}
    with tempfile.TemporaryDirectory() as folder:
        line = StoredTimeline(config).open(Path(folder))
        try:
            line.nodes = list(NODES)
            line.play(POLL_S / 60)
            first_sample = line.now
            line.snapshot()
            teller = Story(line)
            for number in (0, 4, 10):  # two runs share a GPU, and one of them is on both nodes
                teller.start(number)
            for action, number, polls in story:
                getattr(teller, action)(number)
                line.play(polls * POLL_S / 60)
            line.silent = set()
            line.play(POLL_S / 60)
            report = asyncio.run(line.report(period_s))
            usage = line.store.usage(report.since, line.engine.cluster.meter)
        finally:
            line.close()

    whole_s = len(NODES) * GPUS * (line.now - max(first_sample, report.since))
    assert 0 <= line.now - period_s - report.since < (DAY if period_s > 7 * DAY else HOUR)
    assert report.total.whole_s == pytest.approx(whole_s)
    assert report.total.whole_cost == pytest.approx(whole_s / HOUR * PRICE)
    for node in report.nodes.values():
        assert node.whole_s == pytest.approx(whole_s / len(NODES))
    users, nodes = ([a.gpu_s for a in each.values()] for each in (report.users, report.nodes))
    incidents = [each.amount.gpu_s for each in report.incidents]
    for use, seconds in report.total.gpu_s.items():
        views = [users, nodes, report.hours.values()]
        for parts in [*views, incidents] if use in ("hung", "lost") else views:
            amounts = [part.get(use, 0) for part in parts]
            assert min(amounts) >= 0
            assert sum(amounts) == pytest.approx(seconds, abs=1e-3)
    held_s = {user: each.whole_s for user, each in report.users.items() if user}
    assert {user: each.held_s for user, each in usage.items()} == pytest.approx(held_s)
