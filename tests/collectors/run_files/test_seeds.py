"""A shell loop over seeds whose runs share one log, or one pane."""

import tempfile
from pathlib import Path

import pytest

from collectors.run_files.terminals import panes
from tests.support.terminals import Collector, Puppet, Tmux, needs_program

pytestmark = pytest.mark.heavy
CRASH = "raise ValueError('bad batch')"
KILL = "os.kill(os.getpid(), 9)"
LOOPS = [
    "for x in a b; do {} $x >> train.log 2>&1; done",
    "for x in a b; do {} $x > train.log 2>&1; done",
    "for x in a b; do {} $x 2>&1 | tee -a train.log; done",
    "for x in a b; do timeout 600 {} $x; done > train.log 2>&1",
    pytest.param("for x in a b; do {} $x; done", marks=needs_program("tmux")),
]


@pytest.fixture(params=LOOPS)
async def loop(request, children, monkeypatch):
    monkeypatch.setattr(panes, "_GAP_S_PER_SERVER", 0)
    monkeypatch.setattr(panes, "_GAP_S_PER_PANE", 0)
    # The test's runs last under a second, and would all seem to have created the log or the pane.
    monkeypatch.setattr(panes, "TICKS_PER_SECOND", 0)
    monkeypatch.setattr("collectors.run_files.logset._CLOCK_SLACK_S", 0.05)
    with tempfile.TemporaryDirectory() as name:
        first, second, collector = Puppet(Path(name), "a"), Puppet(Path(name), "b"), Collector()
        line = request.param.format(first.command.removesuffix(" a"))
        if "train.log" in line:
            children.start(line, cwd=name)
        else:
            Tmux(children, Path(name)).open(f"sh -c '{line}; sleep 600'")
        await collector.follow(await first.started())
        await first.do("print('seed 1'); steps(1, 100)")
        await collector.poll()
        first.keeps_last_lines = "$x > train.log" not in line
        yield first, second, collector
        collector.runs.close()


@pytest.mark.parametrize("ending", ["steps(101, 300); exit()", f"steps(101, 120); {CRASH}", KILL])
async def test_each_seed_shows_only_its_own_steps_and_error(loop, ending):
    first, second, collector = loop
    await first.do(ending)
    await (await second.started()).do("print('seed 2'); steps(1, 7); print('KeyError: later')")
    await collector.follow(second)
    step = {KILL: 100, f"steps(101, 120); {CRASH}": 120}.get(ending, 300)
    assert collector.reading(first).step == (step if first.keeps_last_lines else 100)
    errors = [event.error.text for event in collector.told(first, "error")]
    assert errors == (
        ["ValueError: bad batch"] if CRASH in ending and first.keeps_last_lines else []
    )
    shown = "\n".join(await collector.tail(first))
    assert f"step {collector.reading(first).step}/" in shown and "step 7/" not in shown
    await second.do("steps(8, 9)")
    await collector.poll()
    assert (collector.reading(second).step, collector.told(second, "error")) == (9, [])


@pytest.mark.parametrize("ending", ["steps(101, 300); exit()", CRASH, KILL])
async def test_the_next_seed_inherits_nothing(loop, ending):
    first, second, collector = loop
    await first.do(ending)
    await (await second.started()).do("print('seed 2')")
    await collector.follow(second)
    await second.do("print('loading')")
    await collector.poll()
    assert (collector.reading(second).step, collector.told(second, "progress")) == (None, [])
    assert "bad batch" not in str(await collector.tail(second))
    await second.do(KILL)
    await collector.poll()
    (ended,) = collector.told(second, "run_ended")
    assert ended.outcome != "finished" and "bad batch" not in str(ended.error)


async def test_a_seed_that_came_and_went_between_two_polls_is_left_out(loop):
    first, second, collector = loop
    await first.do("steps(101, 300); exit()")
    await (await second.started()).do(f"print('seed 2'); steps(1, 7); {CRASH}")
    await collector.poll()
    assert collector.reading(first).step == (300 if first.keeps_last_lines else 100)
    assert collector.told(first, "error") == []
