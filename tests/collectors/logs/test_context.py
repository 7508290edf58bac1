"""Lines whose meaning depends on the lines around them."""

import pytest

from tests.collectors.logs.test_home_made import figures
from tests.collectors.logs.test_reader import bar, read


@pytest.mark.parametrize(
    "layout",
    [
        "{} | loss 0.5 | lr 3e-4 | 812.5ms",
        "10:00:00 INFO: Train {}: loss:0.5",
        "I0304 10:00:00.1 1397 writer.py:48] [{}] grad_norm=1.2, train_loss=0.5",
    ],
)
@pytest.mark.parametrize(
    ("numbers", "step"),
    [([20, 40, 60], 60), ([730, 740], None), ([1, 2, 3], None), ([31, 63, 88, 121], None)],
)
def test_a_bare_number_is_the_step_if_it_rises_steadily(layout, numbers, step):
    assert figures(*map(layout.format, numbers)) == (None, step, None, 0.5)


def test_a_bare_number_must_agree_with_a_labelled_step():
    lines = ["80 | loss 0.8", "90 | loss 0.7", "step 100: train loss 0.6", "100 | loss 0.6"]
    assert figures(*lines, "110 | loss 0.5") == (None, 110, None, 0.5)
    assert figures("step 100 loss 0.6", "6400 loss 0.5", "12800 loss 0.5")[1] == 100


def test_a_fraction_on_the_line_above_the_loss():
    assert figures("Epoch 3", "-- 60 / 900 --", "mean loss: 0.5") == (3, [60], 900, 0.5)
    assert figures("-- 60 / 900 --", "mean loss: 0.5")[1] is None  # it may count epochs


@pytest.mark.parametrize(
    ("line", "epoch", "step"),
    [
        ("3 epoch, loss 0.5", 3, None),
        ("INFO: 900 iter, loss 0.5", None, 900),
        ("epoch: {3/9}, step: {50/900}, loss: {0.5}", 3, [50]),
        ("[4500/9000] loss 0.5 | batch 16", None, 4500),
        ("iteration: 3 step: 50/900, loss: 0.5", 3, [50]),
        ("0 epoch 3 loss 0.5", 3, None),
        ("Training at epoch 3 with lr 0.1", 3, None),
        ("The rate will be halved in training at epoch 30", None, None),
        ("900/5000: episode: 9, episode steps: 44, loss: 0.5", None, 900),
    ],
)
def test_where_a_counters_name_stands(line, epoch, step):
    assert figures(line)[:2] == (epoch, step)


@pytest.mark.parametrize(("steps", "step"), [([200, 390, 610], 610), ([200, 190, 220], None)])
def test_the_steps_beside_an_episode_are_the_runs_unless_they_fall(steps, step):
    lines = (f"Episode {n}, steps: {count}, loss: 0.5" for n, count in enumerate(steps))
    assert figures(*lines)[1] == step


TRAINING_BAR, VALIDATION_BAR = bar(80, 80, "Training: "), bar(9, 9, "Validating: ")


@pytest.mark.parametrize(
    "lines",
    [
        [TRAINING_BAR, "Loss: 0.5", VALIDATION_BAR, "Loss: 0.9"],
        [TRAINING_BAR, "Loss: 0.7", TRAINING_BAR, VALIDATION_BAR, "Loss: 0.5"],
        ["Epoch 3", "mean loss: 0.5", "-- Epoch 3 evaluation --", "mean loss: 0.9"],
        ["Epoch 3 done, evaluating", "Loss: 0.5, val loss: 0.9"],
        ["epoch 3, loss 0.5", "testing now", "epoch 3, loss 0.9"],
        ["epoch 2, loss 0.7", "testing now", "epoch 3, loss 0.5"],
        ["80/80 - 41s - 128ms/step - loss: 0.5", "Test loss: 0.9", "Average loss: 0.8"],
        ["Total loss: 0.5", "KL loss: 0.1"],
    ],
)
def test_which_loss_is_trainings(lines):
    assert figures(*lines)[3] == 0.5


def test_a_pass_that_leaves_out_the_epoch_is_not_training():
    training = "Epoch 3/9, step 100/100, loss 0.5"
    assert figures(training, "step 50/100, loss 0.9") == (3, [100], 100, 0.5)
    assert figures(training, "step 50/100, train loss 0.4") == (3, [50], 100, 0.4)


def test_bars_that_are_never_drawn_full_still_separate_epochs():
    def epoch(n):
        return [bar(4, 130), bar(120, 130), bar(2, 30), bar(24, 30), f"[Valid {n}/40] loss 0.8"]

    assert figures(*epoch(1), *epoch(2), *epoch(3)) == (3, [120], 130, None)


def test_a_fraction_alone_on_its_line_between_bars_is_the_epoch():
    lines = [line for n in (1, 2) for line in (bar(80, 80), f"[{n}/25]", "train loss: 0.5")]
    assert figures(*lines)[::3] == (2, 0.5)


def test_an_epoch_time_in_milliseconds():
    log = "epoch 3 loss 0.5\nepoch time: 8500 ms, per step time: 140 ms\n"
    assert read(log).epoch_times == ((3, 8.5),)


def test_a_time_with_a_unit_is_the_epochs():
    line = "3epoch results: loss=0.5, train_time=0.014, time=1 minute and 44 seconds\n"
    assert read(line).epoch_times == ((3, 104),)


@pytest.mark.parametrize(
    ("log", "finished"),
    [
        ("Epoch 8/9 loss 0.5\nDone\n", True),  # it counts from 0
        ("Epoch 8/9 loss 0.5\n", False),
        ("Epoch 7/9 loss 0.5\nDone\n", False),
        ("Epoch 7/9 loss 0.6\nDone\nEpoch 8/9 loss 0.5\nDone\n", False),
        ("Epoch 7/9 loss 0.6\nEpoch 8/9\nDone\n", False),
        ("step 850/999 loss 0.6\nstep 950/999 loss 0.5\nSaved the final model.\n", True),
        ("step 750/999 loss 0.6\nstep 850/999 loss 0.5\nSaved the final model.\n", False),
        ("step 998/1000 loss 0.6\nstep 999/1000 loss 0.5\nINFO: Finished!\n", True),
        ("Epoch 8 loss 0.5\nDone!\n", True),  # it has no total
        ("step 10 loss 0.5\nSaved final weights to out\n", True),
        ("step 10 loss 0.5\nSaving the model\nDone\n", False),
        ("Total steps: 900\nstep 10 loss 0.5\nDone\n", False),
        ("Epoch 2/9 step 500 loss 0.5\nDone\n", False),
        (bar(9, 9) + "\nDone\n", False),
        (bar(3, 90) + "\nEpoch 1 loss 0.5\nDone\n", False),
        ("Epoch 9/9 val_acc 0.9\n", True),
        ("step 10 loss 0.5\nReached max steps (10). Stopping training.\n", True),
        ("step 10 loss nan\nLoss is nan, stopping training\n", False),
        ("step 10 loss 0.5\nFine-tuning complete!\n", True),
        ("step 10 loss 0.5\nTraining and evaluation completed.\n", True),
    ],
)
def test_the_end(log, finished):
    assert read(log).finished == finished
