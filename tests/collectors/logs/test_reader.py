import pytest

from collectors.logs.patterns import check_pattern
from collectors.logs.reader import LogReader
from collectors.logs.reading import Fault


def fed(*texts, patterns=()):
    reader = LogReader(patterns)
    for text in texts:
        reader.feed(text.encode())
    return reader


def read(*texts, patterns=()):
    return fed(*texts, patterns=patterns).reading()


def bar(done, total, title=""):
    return f"\r{title}{100 * done // total:3d}%|###   | {done}/{total} [00:05<00:09,  6.37it/s]"


def traceback(last, prefix=""):
    lines = ["Traceback (most recent call last):", '  File "a.py", line 1', "    main()", last]
    return "".join(f"{prefix}{line}\n" for line in lines)


STEP = "step 10/100 loss 2.5\n"
HF_LOSS = "\r{'loss': '2.5', 'grad_norm': '1.2', 'learning_rate': '0.001', 'epoch': '0.5'}\n"


@pytest.mark.parametrize("cut", ["step 2", "step 1,", "step 20/10", "loss 1.", "loss 1.5e-"])
def test_a_half_written_number_is_not_trusted(cut):
    reading = read(STEP, cut)
    assert (reading.step, reading.total_steps, reading.loss) == (10, 100, 2.5)


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ("[4/50] train_loss 0.4 val_loss 0.5 (12.3s)\n", (None, 4, 0.4, ((4, 12.3),))),
        ("Epoch 2 Loss 1.0\nTime taken for 1 epoch: 44 secs\n", (None, 2, 1.0, ((2, 44),))),
        ("Epoch-3 step_100 loss 0.5\n", (100, 3, 0.5, ())),
        ("Step: 61ms | Loss: 1.5\n", (None, None, 1.5, ())),
        ("epoch 2 loss 0.4\nBest epoch: 1, loss 0.3\n", (None, 2, 0.4, ())),
        (STEP + "WARNING: spike at step 9: loss 7.1\n", (10, None, 2.5, ())),
        (STEP + "Loss is inf, stopping training\n", (10, None, float("inf"), ())),
    ],
)
def test_home_made_lines(lines, expected):
    reading = read(lines)
    assert (reading.step, reading.epoch, reading.loss, reading.epoch_times) == expected


def test_a_final_reading_trusts_the_last_number():
    reader = fed(STEP, "step 20/100 loss 1.25")
    assert (reader.reading().step, reader.reading().loss) == (20, 2.5)
    assert reader.reading(final=True).loss == 1.25


def test_a_dict_cut_short_by_a_bar_gives_no_loss():
    assert read(bar(1, 90), HF_LOSS, "{'loss': '1", bar(2, 90)).loss == 2.5


def test_late_buffered_lines_do_not_pull_the_step_back():
    late = "".join(f"step {step} loss 2.0\n" for step in range(1, 40))
    reading = read(bar(49, 90), bar(50, 90), "\n", late)
    assert (reading.step, reading.total_steps, reading.loss) == (50, 90, 2.0)


def test_a_resume_with_another_total_takes_over():
    reading = read(bar(50, 90), HF_LOSS, bar(41, 200), bar(42, 200), HF_LOSS)
    assert (reading.step, reading.total_steps) == (42, 200)


def test_a_full_bar_of_one_epoch_is_not_the_end():
    reading = read(bar(20, 20), "\nloss 0.5\n", bar(0, 20), bar(20, 20))
    assert (reading.within_epoch, reading.finished) == (True, False)


def test_a_full_bar_of_preparation_is_not_the_end():
    assert not read(bar(0, 20), bar(20, 20), "\n").finished


def test_a_log_that_begins_inside_an_evaluation_has_no_step():
    reading = read(bar(30, 60), "\x1b[A\n", bar(31, 60), "\x1b[A\n")
    assert (reading.step, reading.side_work) == (None, 2)


@pytest.mark.parametrize(
    ("lines", "rises"),
    [
        (bar(3, 8, "Loading checkpoint shards: "), True),
        (bar(3, 8, "Tokenizing train dataset: "), True),
        ("Test: [3/39] Loss: 4.1\n", True),
        ("Inference done 11/500.\n", True),
        ("WARNING: connection lost, retry 3/10\n", False),
        ("UserWarning: step 50 was skipped\n", False),
        ("GPU memory 3100/8000 MiB\n", False),
    ],
)
def test_side_work(lines, rises):
    reading = read(STEP, lines)
    assert (reading.step, reading.loss, reading.side_work > 0) == (10, 2.5, rises)


def test_a_redraw_is_not_side_work():
    assert read(*[bar(3, 8, "Validating: ")] * 5).side_work == 1


def test_only_the_latest_epoch_times_are_kept():
    times = read("".join(f"epoch {n} loss 1.0 time 3s\n" for n in range(2100))).epoch_times
    assert (len(times), times[-1]) == (2000, (2099, 3))


@pytest.mark.parametrize(
    ("ending", "kind", "interrupted"),
    [
        (traceback("ValueError: bad"), "traceback", False),
        (traceback("ValueError: bad", "2026-01-01 10:00:00 | "), "traceback", False),
        (traceback("StopIteration", "[rank1]: "), "traceback", False),
        ('  File "a.py", line 1\nSyntaxError: invalid syntax\n', "traceback", False),
        ("MeanSquaredError: 0.04\n", None, False),
        (traceback("MemoryError"), "host_oom", False),
        (traceback("RuntimeError: CUDA error: out of memory"), "cuda_oom", False),
        (traceback("KeyError: 1") + traceback("RuntimeError: NCCL error"), "traceback", False),
        (traceback("KeyError: 1") + "error: Detected 1 oom_kill event\n", "host_oom", False),
        (traceback("KeyboardInterrupt"), None, True),
        (traceback("a.b.SignalException: Process 1 got signal: 15"), None, True),
        (traceback("a.b.ChildFailedError: "), None, False),
        ("Exception ignored in: <function f>\n" + traceback("OSError: closed"), None, False),
        ("*** JOB 1 ON a CANCELLED AT 2026 ***\n" + traceback("EOFError"), None, True),
        ("*** JOB 1 ON a CANCELLED AT 2026 DUE TO TIME LIMIT ***\n", "time_limit", False),
        ("WARNING CUDA out of memory, skipping batch\n", None, False),
        (traceback("ValueError: bad") + "step 11/100 loss 2.4\n", None, False),
        (traceback("KeyboardInterrupt") + "step 11/100 loss 2.4\n", None, False),
    ],
)
def test_endings(ending, kind, interrupted):
    reading = read(STEP, ending)
    assert (reading.error and reading.error.kind, reading.interrupted) == (kind, interrupted)


def test_a_bar_closing_further_on_does_not_clear_the_error():
    crash = (bar(41, 90), traceback("ValueError: bad"), bar(43, 90), "\n")
    assert read(*crash).error == Fault("traceback", "ValueError: bad")
    assert read(*crash, bar(44, 90)).error is None


def test_an_error_is_short_and_masked():
    text = read(traceback("OSError: token=hunter2 " + "x" * 900)).error.text
    assert text.startswith("OSError: token=*** x")
    assert len(text) == 300


def test_a_closing_word_after_a_signal_is_not_the_end():
    assert read(STEP, "Training finished\n").finished
    assert not read(STEP, "Epoch 1 training finished\n").finished
    assert not read(STEP, "Received SIGTERM: 15\nTraining finished\n").finished


def test_a_users_pattern_wins():
    pattern = (
        r"T(?P<step>\d+)of(?P<total_steps>\d+) E(?P<epoch>\d+) J(?P<loss>\S+) (?P<epoch_seconds>.+)"
    )
    reading = read(STEP, "T5of80 E2 J0.25 1m 5s\n", STEP, patterns=[pattern])
    assert (reading.step, reading.total_steps, reading.loss) == (5, 80, 0.25)
    assert reading.epoch_times == ((2, 65),)


def test_the_general_reader_gives_what_a_pattern_does_not():
    reading = read("step 10/100 objective 0.5\n", patterns=[r"objective (?P<loss>\S+)"])
    assert (reading.step, reading.loss) == (10, 0.5)


def test_a_slow_pattern_is_dropped_once():
    reader = fed(("a" * 60 + "!\n") * 2000, STEP, patterns=[r"(?P<step>(a|aa)+)$"])
    assert reader.reading().step == 10
    assert len(reader.problems) == 1
    assert "too slow" in reader.problems[0]


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [
        (r"(?P<step>\d+", "not a regular expression"),
        (r"step (\d+)", "no named group"),
        (r"(?P<steps>\d+)", "unknown group `steps`"),
        ("\bit (?P<step>[0-9]+)", "single quotes"),
    ],
)
def test_a_bad_pattern_is_explained(pattern, cause):
    with pytest.raises(ValueError, match=cause):
        check_pattern(pattern)


@pytest.mark.parametrize(
    "prefix",
    [
        "2026-01-01 10:00:01.123 | INFO     | __main__:train_step:5 - ",
        "2026-01-01 10:00:01.123 | INFO     | pkg.trainer:step:5 - ",
        "10:00:01 | INFO | trainer:train_epoch:5 | ",
        "10:00:01 | INFO | trainer:total_loss:5 - ",
        "[2026-01-01 10:00:01,123] [INFO] [train.py:train_step:5] ",
        "[2026-01-01 10:00:01,123] [INFO] [train.py:5:train_step] ",
        "INFO [train_epoch:5] ",
        "INFO Trainer:train_step():5 - ",
        "2026-01-01 10:00:01 INFO trainer.train_step:5: ",
        "2026-01-01 10:00:01 INFO train_step(5) ",
        "I0101 10:00:01.123456 4242 train_step.py:5] ",
    ],
)
def test_a_place_in_the_source_is_no_figure(prefix):
    reading = read(f"{prefix}iter 349/9999 loss 0.25\n")
    assert (reading.step, reading.epoch, reading.loss) == (349, None, 0.25)
    assert read(f"{prefix}Epoch 2/9 loss 0.25\n").step is None
    for end in range(len(prefix)):
        assert read("epoch 2 step 3 loss 0.5\n", prefix[:end]).epoch == 2


@pytest.mark.parametrize(
    ("lines", "step", "loss"),
    [
        ("INFO:root:step:349 - loss:0.25", 349, 0.25),
        ("INFO:__main__:step:349 | loss 0.25", 349, 0.25),
        ("10:00:01 INFO [step:349] loss 0.25", 349, 0.25),
        ("10:00:01 INFO train_step:349 | loss:0.25", 349, 0.25),
        ("10:00:01 INFO global_step:349 - loss 0.25", 349, 0.25),
        ("10:00:01 INFO iter_num:349 | loss 0.25", 349, 0.25),
        ("10:00:01 INFO rank0:step:349 - loss 0.25", 349, 0.25),
        ("10:00:01 INFO loss 0.25 | train_step:349 | lr 1e-4", 349, 0.25),
        ("step 20_123 / 100_000 loss 0.25", 20123, 0.25),
        ("step 400 loss 1: 0.65 loss 2: 0.1", 400, None),
        ("step 400 loss[1]=0.65 loss[2]=0.1 total loss 0.75", 400, 0.75),
        ("step 400 loss 2 acc 0.5", 400, 2),
        ("Step 400: the loss is 0.25\nStep 1: the loss is 0.5", 1, 0.5),
        ("step 300 loss 0.5\nstep 1 loss 2.5", 1, 2.5),
        ("step 300 loss 0.5\nStep 2: The loss is 20 dollars.", 300, 0.5),
        ("step 300 loss 0.5\nStep 2: So the loss is 20.50.", 300, 0.5),
        ("step 300 loss 0.5\nStep 1: 3 + 4 = 7\nStep 2: 7 * 2 = 14", 300, 0.5),
        (bar(5, 90) + HF_LOSS + "Step 2: The loss is 20 dollars.", 5, 2.5),
    ],
)
def test_steps_and_losses_among_lookalikes(lines, step, loss):
    reading = read(lines, "\n")
    assert (reading.step, reading.loss) == (step, loss)


@pytest.mark.parametrize(
    ("time", "seconds"),
    [
        ("time (min): 2.5", 150),
        ("time (in hours) = 0.5", 1800),
        ("epoch time(ms): 2500", 2.5),
        ("time (s): 2.5", 2.5),
        ("time (min): 2:30", 150),
        ("time: 2.5 (min)", 150),
        ("time: 2.5 Minutes", 150),
        ("time: 1.5 days", 129600),
        ("time: 2.5 (min 2.1, max 2.9)", 2.5),
        ("time (s/it): 2.5", None),
        ("time: 2500 [ms]", None),
        ("minutes elapsed: 2.5", None),
    ],
)
def test_an_epochs_time_has_its_unit(time, seconds):
    assert dict(read(f"Epoch 1 | loss 0.3 | {time}\n").epoch_times).get(1) == seconds


def test_a_trackers_footer_is_no_progress():
    footer = "wandb: Run summary:\nwandb: epoch 5\nwandb:  loss 0.61234\nwandb: step 63\n"
    reading = read("Epoch 6/50 loss 0.612\n", traceback("ValueError: bad"), footer)
    assert (reading.step, reading.epoch, reading.loss) == (None, 6, 0.612)
    assert reading.error == Fault("traceback", "ValueError: bad")


def test_a_cleared_error_is_kept_while_the_lines_after_it_could_be_one_flush():
    reader = fed(traceback("ValueError: bad"), STEP)
    assert reader.reading().recovery.error == Fault("traceback", "ValueError: bad")
    reader.feed("".join(f"step {n} loss 1.0\n" for n in range(11, 1100)).encode())
    assert reader.reading().recovery is None


LAST = "Epoch 2/3 loss 0.4\nEpoch 3/3 loss 0.3\n"


@pytest.mark.parametrize(
    ("lines", "finished"),
    [
        ("Using early stopping.", False),
        ("Callbacks: early stopping", False),
        ("Tokenizer training complete", False),
        (STEP + "Using early stopping.", False),
        (STEP + "You will get a mail when training is complete", False),
        (STEP + "Loss did not improve, early stopping.", True),
        ("Training complete", True),
        (f"{LAST}Fold 2/5", False),
        (f"Fold 1\n{LAST}Training finished\n=== Fold 2 ===", False),
        (f"{LAST}Starting stage 2 with lr 0.001", False),
        (f"Fold 1/5\n{LAST}Fold 2/5\n{LAST}Training finished", False),
        (f"Fold 1/2\n{LAST}Fold 2/2\n{LAST}Fold 1\nacc 0.9\nFold 2\nacc 0.8", True),
        (f"Fold 0/2\n{LAST}Fold 1/2\n{LAST}", True),
        (f"Fold 2/5\n{LAST}Fold 2/5 is over", True),
        (f"{LAST}Fold 2/5: accuracy 0.91", True),
        (f"Stage 1/2: training\n{LAST}Stage 2/2: evaluation", True),
        (f"{LAST}Array task 7 exits", True),
        (f"{LAST}Wrote out/fold2/model.pt", True),
    ],
)
def test_the_end_of_training_and_its_lookalikes(lines, finished):
    assert read(lines, "\n").finished == finished
