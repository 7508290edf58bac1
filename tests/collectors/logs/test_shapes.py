"""What is remembered about a line's shape must never change what is read."""

import random
import re
import tracemalloc
from pathlib import Path

import pytest

from collectors.logs import reader, shapes, text
from collectors.logs.reader import LogReader

SAMPLES = sorted(
    path
    for path in (Path(__file__).parent / "samples").rglob("*")
    if path.suffix in (".log", ".out", ".err", ".txt", ".csv", ".jsonl")
)
USUAL = [
    "epoch 1 | step {0}/100000 | loss 2.{0} | lr 3.0e-04",
    "{{'loss': 2.{0}, 'grad_norm': 1.25, 'learning_rate': 4.9e-05, 'epoch': 0.{0}}}",
    "Epoch 2:  12%|█▏        | {0}/5000 [02:00<14:40,  5.00it/s, loss=1.{0}, v_num=0]",
    "2026-03-04 10:00:01,{0} INFO [rank3] __main__:train:88 - step={0} train_loss=0.{0}",
]
# In each of these, the reading depends on which digits the line has.
SENSITIVE = [
    "step 5 batch 5/9 loss 0.5",
    "step 1,200/5,000 loss 0.5",
    "[200] loss 0.5",
    "[4/1000] train_loss 0.4 val_loss 0.5",
    "iteration 1000 step 10/29 loss 0.5",
    "Time for 1 epoch: 44 secs",
    "Epoch 5 | Time: 01:02:11 | loss 0.5",
    "Epoch 1.0 (0.0s) loss 1",
    "epoch 1 top1 0.5",
    "The loss is 1 at step 2",
    "step 1.5 loss 1e100",
    "step 9000000000000000000 epoch 1000000000000 loss 0.1",
    "step 1 max_steps 9 loss 0.1",
    "step 1 loss 0.1 received signal 15",
    "step 1 loss 0.1 error: [Errno 12]",
    "1: step 10 loss 0.5",
]


def with_other_digits(line, rng):
    digits, share = rng.choice(["0123456789", "01", "0001", "125"]), rng.choice([0.2, 1])
    return re.sub(r"[0-9]", lambda m: rng.choice(digits) if rng.random() < share else m[0], line)


def readings(lines):
    log, found = LogReader(), []
    for line in lines:
        log.feed(line.encode(errors="surrogateescape"))
        found.append(repr((reading := log.reading(), reading.messages)))
    return found


def assert_read_as_without_shapes(lines, monkeypatch):
    with_shapes = readings(lines)
    monkeypatch.setattr(shapes, "_MAX_SHAPE_CHARS", 0)
    assert with_shapes == readings(lines)


@pytest.mark.parametrize("line", SENSITIVE)
def test_a_template_gives_what_the_parser_gives(line, monkeypatch):
    rng = random.Random(0)
    lines = [with_other_digits(line, rng) for _ in range(150)]
    for each in lines:
        assert repr(text.read_text(each)) == repr(text.parse_text(each, on_bar=False)), each
    assert_read_as_without_shapes([f"{each}\n" for each in lines], monkeypatch)


@pytest.mark.heavy
def test_every_sample_reads_the_same_with_other_digits(monkeypatch):
    assert SAMPLES
    rng = random.Random(0)
    for path in SAMPLES:
        lines = path.read_bytes().decode(errors="surrogateescape").splitlines(keepends=True)[-40:]
        lines += [with_other_digits(line, rng) for line in lines[-8:] for _ in range(8)]
        with monkeypatch.context() as patch:
            assert_read_as_without_shapes(lines, patch)


@pytest.mark.parametrize("layout", USUAL)
def test_usual_lines_are_not_parsed_once_their_shape_is_known(layout, monkeypatch):
    log = LogReader()
    log.feed("".join(f"{layout.format(step)}\n" for step in range(611, 619)).encode())
    monkeypatch.delattr(text, "read_fields")
    monkeypatch.delattr(reader, "read_statement")
    log.feed(f"{layout.format(777)}\n".encode())
    assert log.reading().loss % 1 == pytest.approx(0.777)


@pytest.mark.heavy
def test_a_log_of_ever_new_shapes_takes_bounded_memory():
    log = LogReader()
    tracemalloc.start()
    try:
        for number in range(700):
            spaces = "." * (number % 40), "." * (number // 40)
            line = f"{spaces[0]} step 12 loss 0.5 lr 0.1 norm 2.5 {spaces[1]}\n"
            log.feed(line.encode() * 4)
        held_bytes, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held_bytes < 2**20
