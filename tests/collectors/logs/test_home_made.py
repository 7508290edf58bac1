"""Layouts that home-made training loops print, and their lookalikes."""

import math

import pytest

from tests.collectors.logs.test_reader import bar, read


def figures(*lines):
    """Return (epoch, step, total, loss). A step within the epoch is in a list."""
    reading = read(*(f"{line}\n" for line in lines))
    step = [reading.step] if reading.within_epoch else reading.step
    return reading.epoch, step, reading.total_steps, reading.loss


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("Epoch [8/90], Train Loss: 0.82", (8, None, None, 0.82)),
        ("Epoch:[2/5](100/14720) loss:3.1", (2, [100], 14720, 3.1)),
        ("Fold [2/5] Epoch [3/9] loss 0.5", (3, None, None, 0.5)),
        ("Epoch 3 loss 0.5 acc 90% (450/500)", (3, None, None, 0.5)),
        ("[train: 3, 50 / 900] Loss/total: 0.5, Loss/box: 0.2", (3, [50], 900, 0.5)),
        ("Train: 3/80 (4%) [50/900 (6%)] Loss: 0.5", (3, [50], 900, 0.5)),
        ("Epoch is [3/9], batch is [50/900], the loss so far is 0.5", (3, [50], 900, 0.5)),
        ("batch 50 of epoch 3, loss 0.5", (3, [50], None, 0.5)),
        ("3rd epoch, trainloss 0.5, valloss 0.7", (3, None, None, 0.5)),
        ("Epochs: 3 | loss 0.5", (3, None, None, 0.5)),
        ("epochs: 30", (None, None, None, None)),
        ("epoch: 30", (None, None, None, None)),
        ("=== Epoch: 3 ===", (3, None, None, None)),
        ("Training loss for epoch 3 is 0.5", (3, None, None, 0.5)),
        ("Cost after iteration 300: 0.5", (None, 300, None, 0.5)),
        ("step:5K ep:900 epch:2.5 loss:0.5", (2.5, 5000, None, 0.5)),
        ("epoch 40, step 20, loss 0.5", (40, [20], None, 0.5)),
        ("Epoch 3 | acc 0.8 | best 0.9", (3, None, None, None)),
        ("Epoch 3 was the best", (None, None, None, None)),
        (" 100: 4.2, 4.1 avg loss, 0.001 rate", (None, 100, None, 4.2)),
        ("Epoch 3 content: 1.0 style: 0.5 total: 1.5", (3, None, None, 1.5)),
        ("Epoch 3 loss 0.5 total 12.5", (3, None, None, 0.5)),
        ("Epoch 3 forward 0.1 backward 0.3 total 0.4", (3, None, None, None)),
        ("Epoch 3 total 12.5s", (3, None, None, None)),
        ("Epoch 3 correct 450 total 500", (3, None, None, None)),
        ("Epoch 3: Cross entropy = 0.5", (3, None, None, 0.5)),
        ("Epoch 3: entropy = 0.5", (3, None, None, None)),
        ("Epoch 3 [D loss: 0.4] [G loss: 1.2]", (3, None, None, None)),
        ("Epoch 3 KL loss 0.1, loss 0.5", (3, None, None, 0.5)),
        ("Epoch 3 evaluated with loss: 0.7", (3, None, None, None)),
        ("epoch 3 | valid | loss 0.7 | num_updates 900", (3, 900, None, None)),
        ("Epoch 3 dev set loss: 0.7", (3, None, None, None)),
        (bar(45, 200, "Epoch: [7/90] Loss: 2.05: "), (7, [45], 200, 2.05)),
        (bar(45, 200, "[7/90] Loss: 2.05: "), (7, [45], 200, 2.05)),
        ("Train:  30% 30/100 [00:05<00:09, 6.37it/s, loss=0.5]", (None, 30, 100, 0.5)),
        ("Training: |  | 0/? [00:00<?, ?it/s]", (None, None, None, None)),
        (bar(0, 9, "Validation: ") + "\x1b[AEpoch 5: loss 0.9", (5, None, None, 0.9)),
        (bar(4, 9) + bar(5, 9).lstrip("\r"), (None, 5, 9, None)),
    ],
)
def test_one_line(line, expected):
    assert figures(line) == expected


@pytest.mark.parametrize(
    ("announcement", "total"),
    [
        ("Total epochs: 20; iters: 3000.", 3000),
        ("  Total optimization steps = 3,000", 3000),
        ("  total_iter: 3000", 3000),
        ("Total steps per epoch: 3000", None),
        ("Total steps: 3000 per epoch", None),
        ("Episode 9, total steps 3000", None),
        ("Total steps: 150", None),  # the run has passed it
    ],
)
def test_a_total_that_is_announced_once(announcement, total):
    assert figures(announcement, "iter 550 loss 0.6") == (None, 550, total, 0.6)


def test_a_total_that_keeps_rising_is_no_total():
    assert figures("step 10 loss 0.6", "total steps 200", "step 20 loss 0.5")[1:3] == (20, None)
    lines = ["(epoch 1, total_steps 100)", "(epoch 2, total_steps 200)"]
    assert figures(*lines) == (2, 200, None, None)


def test_a_logged_bar_gives_the_total_and_a_printed_step_beats_its_rounded_count():
    logged = "10:00:00 [I] Progress on: {}kit/50.0kit rate:1.7it/s remaining:7:50:00".format
    assert figures(logged(12.3)) == (None, 12300, 50000, None)
    lines = [logged(12.2), logged(12.3), "Step 12250: loss=0.06", logged(12.4)]
    assert figures(*lines) == (None, 12250, 50000, 0.06)


@pytest.mark.parametrize("notice", ["Change learning rate to 1e-4", "the rate is now 1e-4"])
def test_an_occasional_notice_does_not_take_over_the_step(notice):
    epochs = [[f"Epoch[{n}] Batch [20]", f"Epoch[{n}] Batch [40]"] for n in (1, 2, 3)]
    notices = [f"Update[{n}]: {notice}" for n in (41, 81)]
    lines = [*epochs[0], notices[0], *epochs[1], notices[1], *epochs[2]]
    assert figures(*lines) == (3, [40], None, None)


def test_an_epochs_summary_after_its_batches():
    lines = ["Batch 201/218 loss 0.6", "Epoch 1 loss 0.5"]
    assert figures(*lines) == (1, [201], 218, 0.5)
    assert figures(*lines, "Final results: loss=0.7")[3] == 0.5


def test_the_same_count_in_every_epoch_is_not_the_runs_step():
    assert figures(*(f"Epoch: {n}, Steps: 281 | Loss: 0.5" for n in (1, 2)))[1] == [281]


def test_validation_batches_in_the_layout_of_training():
    training = ["Epoch 1/9", "step 80/100 loss 0.6", "step 100/100 loss 0.5"]
    assert figures(*training, "step 10/20 loss 0.9") == (1, [100], 100, 0.5)
    assert figures(*training, "Epoch 2/9", "step 10/20 loss 0.4") == (2, [10], 20, 0.4)


def test_an_unlabelled_fraction_counts_epochs_only_with_evidence():
    valid, train = "[ Valid | {}/40 ] loss = 0.8".format, "[ Train | {}/40 ] loss = 0.6".format
    assert figures(valid(1), bar(80, 80), valid(2))[0] == 2
    assert figures(train(1), valid(1), train(2)) == (2, None, None, 0.6)
    assert figures(bar(80, 80), valid(1), valid(2))[0] is None
    assert figures(train(1), train(2)) == (None, 2, 40, 0.6)


HEADER = "  Epoch  gpu_mem    box    obj  total  labels"
ROW = "   4/49     4.2G  0.061  0.030  0.091      44"


@pytest.mark.parametrize(
    ("lines", "loss"),
    [
        ([HEADER, ROW], 0.091),
        ([HEADER, ROW, "     15       70    200  0.820  0.801   0.851"], 0.091),
        ([HEADER, ROW.removesuffix("44")], None),
        ([f"2026-03-04 10:00:00 [INFO]: {line}" for line in (HEADER, ROW)], 0.091),
    ],
)
def test_table_rows(lines, loss):
    assert figures(*lines) == (4, None, None, loss)


@pytest.mark.parametrize(
    ("lines", "seconds"),
    [
        ("Epoch 3 loss 0.5 time: 600\nEpoch 3: testing psnr 34.2, time: 0.02\n", 600),
        ("Epoch[3] Time cost=126.5\n", 126.5),
        ("Epoch 3 loss 0.5 | train 2.5s | infer 4.4s\n", 2.5),
        ("Epoch:[3/5](100/900) loss:3.1 epoch_Time:12.0min\n", None),  # the time left
    ],
)
def test_epoch_times(lines, seconds):
    assert dict(read(lines).epoch_times).get(3) == seconds


def test_the_last_epoch_must_have_run():
    row = "320/320 - 41s - 128ms/step - loss: 0.61\n"
    begun = f"Epoch 3/4\n{row}Epoch 4/4\n"
    assert (read(begun).finished, read(begun, row).finished) == (False, True)
    bars = [bar(1, 9), bar(9, 9), "\n"]
    assert read(*bars, "Epoch 1/2 acc 0.8\n", *bars, "Epoch 2/2 acc 0.9\n").finished


@pytest.mark.parametrize(("step", "finished"), [(300, False), (400, True)])
def test_an_evaluation_after_the_last_printed_step_ends_the_run(step, finished):
    steps = (f"Epoch 9/9 step {n}/450 loss 0.5\n" for n in (step - 100, step))
    assert read(*steps, "val_acc 0.9\n").finished == finished


@pytest.mark.parametrize(
    ("line", "finished"),
    [
        ("INFO Total training time: 4:49:16", True),
        ("Training time 1 day, 2:03:04", True),
        ("Optimization Finished!", True),
        ("Training time: 12.5s", False),
        ("Epoch 3 | total training time 0:12:00", False),
    ],
)
def test_closing_lines(line, finished):
    assert read("step 10 loss 0.5\n", line, "\n").finished == finished


ZERO, HEALTHY = "{'loss': 0.0, 'epoch': 0.5}\n", "{'loss': 0.4, 'epoch': 0.5}\n"
NAN_EVALUATION, EVALUATION = "{'eval_loss': nan}\n", "{'eval_loss': 0.7}\n"


@pytest.mark.parametrize(
    ("lines", "bad_losses"),
    [
        ([HEALTHY, ZERO, ZERO, ZERO, NAN_EVALUATION], 3),
        ([ZERO, NAN_EVALUATION, ZERO], 2),
        (["Epoch 3 | Train Loss: 0.0000 | Val Loss: nan\n"], 1),
        ([HEALTHY, NAN_EVALUATION, HEALTHY], 0),
        ([ZERO, ZERO, ZERO, EVALUATION], 0),
        ([ZERO, NAN_EVALUATION, HEALTHY], 0),
        ([HEALTHY, NAN_EVALUATION, EVALUATION, ZERO], 0),
        ([ZERO, "{'eval_f1': nan}\n"], 0),
    ],
)
def test_a_zero_loss_beside_a_nan_evaluation_loss_is_nan(lines, bad_losses):
    reading = read(*lines)
    assert reading.bad_losses == bad_losses
    assert math.isnan(reading.loss) == reading.loss_printed_as_zero == (bad_losses > 0)
