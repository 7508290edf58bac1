"""A cancel leaves a checkpoint that the real writer can load. benchmarks/cancels.py runs many."""

import pytest

from tests.support.cancel_plans import make_plan
from tests.support.cancel_trials import run_trials, save_fault
from tests.support.processes import needs_module

# Trials of the benchmark's first seed, so that `--first NUMBER --count 1` repeats any of them.
NUMBERS = {
    "torch-two-files-in-place": 19,
    "safetensors": 20,
    "dcp-in-place": 6,
    "dcp-async": 23,
    "trainer-keep-one": 9,
    "trainer-just-in-time": 10,
    "lightning": 11,
    "accelerate": 12,
    "orbax": 13,
    "keras-in-place": 15,
}


@pytest.mark.heavy
@pytest.mark.timeout(600)
@needs_module("accelerate", "jax", "keras", "lightning", "orbax", "torch", "transformers")
async def test_each_family_of_writer_is_stopped_with_a_checkpoint_that_it_can_load(tmp_path):
    plans = [make_plan(1, number) for number in NUMBERS.values()]
    assert [plan.writer for plan in plans] == list(NUMBERS)
    trials = await run_trials(plans, tmp_path, at_once=len(plans), timeout_s=120)
    faulty = [str(trial) for trial in trials if trial.faults]
    assert not faulty, "\n".join(faulty)


@pytest.mark.parametrize(
    ("loaded", "reported_step", "fault"),
    [
        ({"steps": [20]}, 20, None),
        ({"steps": [20]}, None, None),
        ({"steps": [20]}, 30, "last.pt holds step 20, not the reported 30"),
        ({"steps": [10]}, 10, "last.pt holds step 10, which was saved before the request"),
        ({"steps": [10, 20]}, 20, "last.pt mixes steps [10, 20]"),
        ({"error": "EOFError"}, 20, "last.pt does not load: EOFError"),
    ],
)
def test_the_harness_tells_a_true_save_from_a_false_one(loaded, reported_step, fault):
    assert save_fault({"path": "last.pt"} | loaded, reported_step, lowest_step=15) == fault
