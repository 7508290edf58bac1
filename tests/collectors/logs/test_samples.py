import json
import math
from pathlib import Path

import pytest

from collectors.logs.follow import read_file

SAMPLES = Path(__file__).parent / "samples"
CASES = [
    pytest.param(labels.parent / name, expected, id=name)
    for labels in sorted(SAMPLES.rglob("expected.json"))
    for name, expected in json.loads(labels.read_text()).items()
]


def as_labelled(reading):
    return {
        "step": None if reading.within_epoch else reading.step,
        "total_steps": None if reading.within_epoch else reading.total_steps,
        "epoch": reading.epoch,
        "loss": "nan" if math.isnan(reading.loss or 0) else reading.loss,
        "epoch_seconds": [seconds for _, seconds in reading.epoch_times] or None,
        "error": reading.error and reading.error.kind,
    }


@pytest.mark.parametrize(("path", "expected"), CASES)
def test_reads_as_labelled(path, expected):
    read = as_labelled(read_file(path))
    wanted = {key: value for key, value in expected.items() if key != "source"}
    assert {key: read[key] for key in wanted} == wanted


def test_every_sample_is_labelled():
    assert {case.values[0] for case in CASES} == set(SAMPLES.rglob("*.log"))


@pytest.mark.parametrize(
    "resave",
    [
        pytest.param(lambda text: text.replace("\n", "\r\n").encode(), id="crlf"),
        pytest.param(lambda text: text.encode("utf-8-sig"), id="bom"),
        pytest.param(lambda text: text.encode("utf-16"), id="utf-16"),
        pytest.param(lambda text: ("\ufeff" + text).encode("utf-16-be"), id="utf-16-be"),
        pytest.param(lambda text: "Café à 20°\n".encode("latin-1") + text.encode(), id="latin-1"),
        pytest.param(lambda text: text.rstrip("\n").encode(), id="no-last-newline"),
        pytest.param(lambda text: bytes(range(256)) * 9 + b"\n" + text.encode(), id="junk-first"),
    ],
)
def test_a_log_as_people_save_it_reads_as_a_clean_one(tmp_path, resave):
    for path in SAMPLES.rglob("*.log"):
        (tmp_path / path.name).write_bytes(resave(path.read_bytes().decode()))
        assert as_labelled(read_file(tmp_path / path.name)) == as_labelled(read_file(path)), path


def test_only_the_runs_that_reached_their_end_are_finished():
    finished = {path.stem for path in SAMPLES.rglob("*.log") if read_file(path).finished}
    assert finished == {
        "hf_finished",
        "hf_disable_tqdm",
        "keras_verbose2",
        "keras2",
        "lightning_rich",
        "pytorch_cifar",
    }


def test_only_the_runs_that_were_told_to_stop_are_interrupted():
    stopped = {path.stem for path in SAMPLES.rglob("*.log") if read_file(path).interrupted}
    assert stopped == {"hf_jit_sigterm", "scancel"}


def test_final_metrics_and_trainer():
    reading = read_file(SAMPLES / "hf_finished.log")
    assert reading.metrics == {"eval_loss": 2.755, "train_loss": 3.207}
    assert reading.trainer == "huggingface"
    assert read_file(SAMPLES / "lightning_rich_running.log").trainer == "lightning"
    assert read_file(SAMPLES / "timm.log").trainer is None


def test_a_step_within_an_epoch_is_still_given():
    reading = read_file(SAMPLES / "keras_verbose1.log")
    assert (reading.step, reading.total_steps, reading.within_epoch) == (6, 10, True)
    assert (reading.epoch, reading.total_epochs) == (4, 12)
