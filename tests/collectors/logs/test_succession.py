"""Where one run's output ends and the next one's begins."""

import pytest

from collectors.logs.reader import LogReader
from collectors.logs.succession import end_of_run, start_of_run

CRASH = "Traceback (most recent call last):\nValueError: bad\n"


def steps(first, last):
    return "".join(f"step {step}/30 loss 0.5\n" for step in range(first, last + 1))


def epochs(first, last):
    return "".join(f"Epoch {epoch}/5, train loss 0.5\n" for epoch in range(first, last + 1))


def bar(last, title=""):
    return (
        "".join(f"\r{title} 1%|# | {n}/30 [00:05<00:09, 6.37it/s]" for n in range(last + 1)) + "\n"
    )


def trainer(last):
    logged = "{{'loss': 0.5, 'grad_norm': 1.0, 'learning_rate': 0.001, 'epoch': {}}}\n"
    draw = "\r 1%|# | {}/30 [00:05<00:09, 6.37it/s]"
    return "".join(f"{draw.format(n)}\r{logged.format(n / 10)}" for n in range(1, last + 1))


@pytest.mark.parametrize(
    ("own", "later", "has_successor"),
    [
        pytest.param(steps(1, 12), steps(1, 3), True, id="killed"),
        pytest.param(epochs(1, 4), epochs(1, 2), True, id="epochs"),
        pytest.param(bar(12) + CRASH, bar(3), True, id="bar"),
        pytest.param(bar(12), bar(3), True, id="killed-bar"),
        pytest.param(trainer(12), trainer(3), True, id="trainer"),
        pytest.param(steps(1, 12) + CRASH, steps(13, 15), True, id="resumed"),
        pytest.param(steps(1, 30), steps(1, 3) + CRASH, False, id="came-and-went"),
        pytest.param(steps(1, 30), "seed 2\n" + CRASH, False, id="died-at-once"),
        pytest.param(steps(1, 30), "Fold 2/5\n", True, id="announced"),
        pytest.param(steps(1, 30) + CRASH, "", True, id="crash-in-the-final-save"),
        pytest.param(steps(1, 9) + CRASH + steps(10, 12), "", False, id="flushed-at-exit"),
        pytest.param(steps(1, 12) + steps(1, 3) + CRASH, "", False, id="second-stage"),
        pytest.param(bar(30, "Epoch 1:") + bar(9, "Epoch 2:") + CRASH, "", True, id="next-epoch"),
        pytest.param(bar(30) + bar(9) + CRASH, "", False, id="a-bar-for-each-epoch"),
    ],
)
def test_an_exited_runs_output_ends_where_the_next_begins(own, later, has_successor):
    data = (own + later).encode()
    length = end_of_run(LogReader(), data, has_successor=has_successor, head=b"seed 1\n")
    assert data[:length].decode().strip() == own.strip()


@pytest.mark.parametrize(
    ("earlier", "own"),
    [
        ("", steps(1, 12)),
        (steps(1, 30), "seed 2\nloading\n"),
        (steps(1, 12) + CRASH, ""),
        (steps(1, 12), steps(1, 3)),
        (epochs(1, 5) + epochs(1, 5), epochs(1, 2)),
        ("", bar(30, "Epoch 1:") + bar(9, "Epoch 2:")),
    ],
)
def test_a_live_runs_output_begins_after_the_earlier_runs(earlier, own):
    data = (earlier + own).encode()
    assert data[start_of_run(data, ()) :].decode() == own
