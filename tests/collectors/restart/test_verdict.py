"""Logs are read by the real reader, a read at a time, and judged."""

import pytest

from collectors.restart.attempt_log import AttemptLog, mark_end
from collectors.restart.records import Progress
from collectors.restart.verdict import Expectation, judge_log

OLD = Progress(step=450, total_steps=1000, loss=1.0, first_loss=4.0, step_s=0.5)
PER_EPOCH = Progress(step=30, total_steps=50, within_epoch=True, epoch=9, loss=1.0, step_s=0.5)


def lines(steps, total=1000, loss=" loss 3.9"):
    return "".join(f"step {step}/{total}{loss}\n" for step in steps)


def bar(steps, total=1000, title=""):
    return "".join(f"\r{title}  4%|#   | {s}/{total} [00:01<08:00,  2.00it/s]" for s in steps)


def epoch(number, steps, loss=" loss 3.9"):
    return "".join(f"Epoch {number} batch {step}/50{loss}\n" for step in steps)


@pytest.fixture
def judge(tmp_path):
    """Appends each text to an old log, `gap_s` apart, and returns the first verdict."""

    def judge(*texts, step=400, epoch=None, old=OLD, gap_s=1.0, start_s=10.0, **more):
        log = tmp_path / "train.log"
        log.write_text(lines(range(1, 451)) + "Traceback (most recent call last):\nKeyError: 1\n")
        reader = AttemptLog(mark_end(str(log)), ())
        expected = Expectation(step, epoch, old, 0, **more)
        for index, text in enumerate(texts):
            with log.open("a") as file:
                file.write(text)
            reader.poll(now := start_s + index * gap_s)
            if finding := judge_log(reader.points, expected, now):
                return finding.verdict
        return None

    return judge


def test_the_old_attempts_steps_say_nothing(judge):
    assert judge("loading\n", "", "") is None


def test_a_step_after_the_checkpoints_is_a_resume(judge):
    assert judge(lines([400])) is None
    assert judge(lines([400]), lines([401])) == "resumed"
    assert judge(lines([450])) == "resumed"


def test_a_bar_shows_zero_first(judge):
    assert judge(bar([0]), "", "", "", replays_nothing=True) is None
    assert judge(bar([0]), bar([401]), replays_nothing=True) == "resumed"
    assert judge(bar([0]), bar([1, 2]), replays_nothing=True) == "from_start"


def test_a_bar_that_loads_data_is_not_trainings(judge):
    loading = [bar([n], 600, "Map:") for n in (1, 2, 3, 450, 600)]
    assert judge(*loading, replays_nothing=True) is None


def test_a_bar_may_count_only_the_steps_that_are_left(judge):
    assert judge(*(bar([n], 600) for n in range(4))) == "resumed"


def test_training_on_the_first_steps_is_a_fresh_start(judge):
    assert judge(lines([1])) is None
    assert judge(lines([1]), lines([2])) == "from_start"
    assert judge(lines([50]), lines([100]), gap_s=25) == "from_start"


def test_one_flush_of_a_fresh_start_is_enough_once_nothing_follows(judge):
    assert judge(lines(range(1, 200))) is None
    assert judge(lines(range(1, 200)), "") == "from_start"


def test_a_fresh_start_that_has_caught_up_is_not_called_resumed(judge):
    assert judge(lines(range(1, 420)), start_s=220) == "unclear"


def test_a_fresh_start_that_reports_less_often_than_it_saves_is_not_called_resumed(judge):
    assert judge(lines([500]), lines([1000]), saved_again=True) == "unclear"


def test_skipped_batches_are_no_fresh_start_however_slowly_they_go(judge):
    skipping = [lines([step], loss="") for step in range(1, 401)]
    assert judge(*skipping) is None
    assert judge(*skipping, lines([401])) == "resumed"
    assert judge(*skipping, lines([401, 402]), step=None) == "resumed"
    assert judge(*skipping, lines([401, 402]), "", step=25_600) == "resumed"
    assert judge(*skipping[:200], lines([201, 202]), "") == "unclear"


def test_a_fresh_start_is_caught_although_the_old_log_lost_its_last_lines(judge):
    old = OLD.model_copy(update={"step": 200})
    assert judge(lines(range(1, 201)), "", old=old) == "from_start"


def test_a_fresh_start_is_caught_although_its_bar_is_drawn_unevenly(judge):
    assert judge(bar([0, 12, 14]), replays_nothing=True) == "from_start"


def test_a_history_that_is_printed_again_is_no_fresh_start(judge):
    history = [lines(range(start, start + 100)) for start in range(1, 400, 100)]
    assert judge(*history, "", "", lines([401]), gap_s=0.5) == "resumed"


def test_a_log_that_never_had_a_loss_is_judged_by_its_pace(judge):
    old = OLD.model_copy(update={"loss": None, "first_loss": None})
    assert judge(*(bar([n]) for n in range(0, 10, 2)), old=old) == "from_start"
    assert judge(*(bar([n]) for n in range(0, 500, 50)), old=old) == "resumed"


def test_a_few_repeated_steps_are_a_resume_and_an_older_checkpoint_is_not_killed(judge):
    assert judge(*(lines([step]) for step in range(390, 402))) == "resumed"
    assert judge(lines([201]), lines([202])) == "unclear"


def test_a_checkpoint_that_counts_samples_is_not_compared_with_steps(judge):
    assert judge(lines([401]), lines([402]), step=25_600) == "resumed"
    assert judge(lines([1]), lines([2]), step=25_600) == "from_start"


def test_without_a_step_a_low_loss_spares_a_run_that_counts_from_the_start(judge):
    assert judge(lines([1]), lines([2]), step=None) == "from_start"
    assert judge(*(lines([n], loss=" loss 1.05") for n in (1, 2)), step=None) == "unclear"


def test_a_low_loss_spares_a_run_whose_printed_count_begins_again(judge):
    assert judge(*(lines([n], loss=" loss 1.05") for n in (1, 2))) == "unclear"


def test_a_fresh_start_whose_second_report_reaches_an_early_checkpoint_is_caught(judge):
    assert judge(lines([10]), lines([20]), step=20, gap_s=5) == "from_start"


@pytest.mark.parametrize("saved", [8, None])
def test_steps_that_begin_again_in_each_epoch(judge, saved):
    known = {"step": None, "epoch": saved, "old": PER_EPOCH}
    assert judge(epoch(9, [1]), epoch(9, [2]), **known) == "resumed"
    assert judge(epoch(1, [1]), epoch(1, [2]), **known) == "from_start"
    assert judge(*(epoch(n, [50], loss="") for n in range(1, 9)), **known) is None


def test_a_bar_that_shows_no_loss_yet_is_not_taken_to_have_the_old_loss(judge):
    old = PER_EPOCH.model_copy(update={"first_loss": 4.0})
    reads = [epoch(0, [step], loss="") for step in (1, 2)]
    assert judge(*reads, epoch=8, old=old, replays_nothing=True) == "from_start"


def test_a_checkpoint_of_the_first_epoch_proves_nothing(judge):
    old = PER_EPOCH.model_copy(update={"epoch": 2})
    reads = [epoch(1, [1]), epoch(1, [2]), epoch(1, [3]), epoch(2, [1])]
    assert judge(*reads, step=None, epoch=1, old=old) == "unclear"


@pytest.mark.parametrize(("first", "verdict"), [(1, "from_start"), (41, "resumed")])
def test_fractional_epochs(judge, first, verdict):
    reads = [f"{{'loss': 2.5, 'epoch': {n / 100}}}\n" for n in (first, first + 1)]
    assert judge(*reads, old=Progress(epoch=0.45, loss=1.0)) == verdict
