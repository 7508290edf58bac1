"""Whose a checkpoint is, in a working folder that several runs share."""

import json
import os
import time

import pytest

from collectors.runs.clues import Clues
from collectors.runs.folders import OutputFolders

KIB, MIB, GIB = 2**10, 2**20, 2**30


class Run:
    """It names no output folder, and another run works in the same folder."""

    def __init__(self, folder, *, in_job=False, usually_writes=500):
        self.started, self.in_job = time.time() - 60, in_job
        self._folder, self._written, self._folders = folder, 0, OutputFolders()
        self._folders.note(Clues(search_dir=folder))
        for _ in range(3):
            self.look(wrote=usually_writes)

    def bytes_written(self):
        return self._written

    def look(self, *, wrote, step=None):
        """One poll. Returns the names of the folders that are taken for its own."""
        self._written += wrote
        self._folders.scan(self, step, [self._folder])
        return [each.name for each in self._folders.known]


@pytest.fixture
def save(tmp_path):
    def grow_to(size, name="a", *, complete=True):
        folder = tmp_path / name / "checkpoint-100"
        folder.mkdir(parents=True, exist_ok=True)
        for file in ("checkpoint-is-incomplete.txt", "weights.bin"):
            (folder / file).touch()
        os.truncate(folder / "weights.bin", size)
        if complete:
            (folder / "trainer_state.json").write_text(json.dumps({"global_step": 100}))
            (folder / "checkpoint-is-incomplete.txt").unlink()

    return grow_to


@pytest.mark.parametrize(
    ("size", "step", "wrote", "in_job", "adopted"),
    [
        pytest.param(GIB, 100, GIB, False, True, id="step-and-bytes"),
        pytest.param(GIB, None, GIB, False, True, id="bytes-alone"),
        pytest.param(KIB, 100, KIB, False, True, id="a-tiny-model-at-its-step"),
        pytest.param(GIB, 100, GIB // 4, True, True, id="its-shards-of-a-job"),
        pytest.param(GIB, 40, GIB, False, False, id="another-step"),
        pytest.param(GIB, 100, 500, False, False, id="in-step-but-it-only-logged"),
        pytest.param(KIB, None, 2 * KIB, False, False, id="log-lines-as-long-as-a-tiny-save"),
        pytest.param(200 * KIB, None, 150 * KIB, True, False, id="eight-ranks-progress-bars"),
    ],
)
def test_a_save_made_between_two_polls(tmp_path, save, size, step, wrote, in_job, adopted):
    run = Run(tmp_path, in_job=in_job)
    run.look(wrote=500, step=step and step - 5)
    save(size)
    assert run.look(wrote=wrote, step=step) == ["a"] * adopted


@pytest.mark.parametrize("step", [None, 100], ids=["no-step", "in-step"])
@pytest.mark.parametrize("size", [100 * KIB, GIB])
def test_log_lines_do_not_pass_for_the_first_or_last_bytes_of_a_save(tmp_path, save, step, size):
    saver, bystander = Run(tmp_path), Run(tmp_path)
    for run in (saver, bystander):
        run.look(wrote=500, step=step)
    for size_now, complete, wrote in [(800, False, 800), (size, False, size), (size, True, 20)]:
        save(size_now, complete=complete)
        assert bystander.look(wrote=500, step=step) == []
        found = saver.look(wrote=wrote, step=step)
    assert found == ["a"] * (size == GIB or step is not None)


def test_a_long_save_is_its_own_while_it_still_grows(tmp_path, save):
    run = Run(tmp_path)
    save(300 * MIB, complete=False)
    assert run.look(wrote=300 * MIB) == ["a"]


@pytest.mark.parametrize(("wrote", "adopted"), [(80 * MIB, False), (180 * MIB, True)])
def test_what_a_run_writes_all_the_time_is_no_save(tmp_path, save, wrote, adopted):
    run = Run(tmp_path, usually_writes=80 * MIB)
    save(100 * MIB)
    assert run.look(wrote=wrote) == ["a"] * adopted


def test_runs_that_save_together_adopt_neither_folder_when_one_ends_later(tmp_path, save):
    run = Run(tmp_path)
    run.look(wrote=500, step=95)
    save(GIB, "a")
    save(GIB, "b", complete=False)
    assert run.look(wrote=GIB, step=100) == []
    save(GIB, "b")
    assert run.look(wrote=500, step=105) == []
