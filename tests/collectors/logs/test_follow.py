import os
import random
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

from collectors.logs.follow import follow, read_file

CRASH = "Traceback (most recent call last):\n  File 'a.py'\nValueError: bad\n"


def steps(first, last):
    return "".join(f"step {step}/1000 loss 2.5\n" for step in range(first, last + 1))


def append(path, text):
    with path.open("ab") as file:
        file.write(text.encode() if isinstance(text, str) else text)


def polled(follower):
    follower.poll()
    return follower.reading()


@pytest.fixture
def log(tmp_path):
    (path := tmp_path / "train.log").touch()
    return path


@pytest.fixture
def attach():
    with ExitStack() as stack:

        def attached(path, **options):
            follower = stack.enter_context(closing(follow(path, **options)))
            follower.poll()
            return follower

        yield attached


def test_a_poll_says_whether_anything_is_new(log, attach):
    follower = attach(log)
    assert not follower.poll()
    append(log, steps(1, 2))
    assert [follower.poll(), follower.poll(), follower.reading().step] == [True, False, 2]


@pytest.mark.parametrize(
    "ending",
    [CRASH, CRASH.rstrip(), "KeyboardInterrupt\n", "Training finished\n", steps(1000, 1000)],
)
def test_history_gives_figures_but_no_ending(log, attach, ending):
    append(log, steps(1, 5) + ending)
    follower = attach(log)
    append(log, "\nhello\n")
    follower.poll()
    reading = follower.reading(final=True)
    assert reading.loss == 2.5
    assert (reading.error, reading.interrupted, reading.finished) == (None, False, False)


def test_a_fresh_error_on_the_end_of_an_old_bar_counts(log, attach):
    append(log, "\r 43%|###   | 43/100 [00:05<00:09,  6.37it/s]")
    follower = attach(log)
    append(log, CRASH)
    assert polled(follower).error.text == "ValueError: bad"


def test_last_words_are_read_from_a_deleted_file(log, attach):
    follower = attach(log)
    append(log, steps(1000, 1000))
    log.unlink()
    assert polled(follower).finished


def test_skipping_what_exists_keeps_a_csv_header(log, attach):
    append(log, "step,loss\n1,0.9\n")
    follower = attach(log, skip_existing=True)
    assert follower.reading().step is None
    append(log, "2,0.8\n")
    assert (polled(follower).step, follower.reading().loss) == (2, 0.8)


@pytest.mark.parametrize("lines_after", [1, 50], ids=["shorter", "regrown"])
def test_truncation(log, attach, lines_after):
    append(log, steps(500, 520))
    follower = attach(log)
    log.write_text("Epoch 7\n" + steps(1, lines_after))
    assert (polled(follower).step, follower.reading().epoch) == (lines_after, 7)


def test_the_hole_that_truncation_leaves_under_a_writer(log, attach):
    with log.open("wb", buffering=0) as writer:
        writer.seek(3 * 2**30)
        writer.write(b"\n" + steps(1, 3).encode())
        follower = attach(log)
        os.truncate(log, 0)
        writer.write(steps(4, 4).encode())
    assert polled(follower).step == 4


def test_rotation_loses_no_lines(log, attach):
    follower = attach(log)
    append(log, "Epoch 3\n")
    log.rename(log.with_suffix(".1"))
    append(log, steps(7, 8))
    assert (polled(follower).step, follower.reading().epoch) == (8, 3)


def test_a_new_file_of_the_same_name_waits_until_the_writer_lets_go(log, attach):
    with log.open("ab", buffering=0) as writer:
        follower = attach(Path(f"/proc/self/fd/{writer.fileno()}"), name=log)
        log.rename(log.with_suffix(".1"))
        append(log, steps(900, 901))
        writer.write(steps(1, 2).encode())
        assert polled(follower).step == 2
    assert polled(follower).step == 901


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_large_csv_is_read_from_its_header_and_its_end(log, attach, encoding):
    rows = "".join(f"{step},0.5,{'7' * 900}\n" for step in range(2000))
    log.write_bytes(f"step,loss,seed\n{rows}".encode(encoding))
    reading = attach(log).reading()
    assert (reading.step, reading.loss) == (1999, 0.5)


@pytest.mark.parametrize(
    "junk", [lambda: b"x" * 50_000_000, lambda: random.Random(1).randbytes(100_000)]
)
def test_junk_hides_neither_what_came_before_nor_what_comes_after(log, attach, junk):
    follower = attach(log)
    append(log, steps(1, 5).encode() + junk())
    assert polled(follower).step == read_file(log).step == 5
    append(log, "\n" + steps(6, 6))
    assert polled(follower).step == 6


def test_the_tail_is_fit_to_show(log, attach):
    def bar(done, title):
        return f"\r{title}: 10%|#  | {done}/50 [00:05<00:09,  6.37it/s]"

    append(log, "first\n\x1b[32mapi_key=hunter2\x1b[0m\r\n" + bar(1, "a") + bar(2, "a") + "\n")
    append(log, bar(1, "b") + "\x1b[A\n" + bar(2, "b") + "\x1b[A\n")
    assert attach(log).tail(3) == ["api_key=***", bar(2, "a")[1:], bar(2, "b")[1:]]


def test_a_pipe_is_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(OSError, match="Not a regular file"):
        follow(tmp_path / "pipe")
