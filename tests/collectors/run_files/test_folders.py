"""Whose a checkpoint is, in a working folder that several runs share."""

import json
import os
import time
import zipfile

import pytest

from collectors.run_files.folders import OutputFolders
from collectors.run_files.locations import FileLocations
from collectors.run_files.view import OtherRunsFiles

KIB, MIB, GIB = 2**10, 2**20, 2**30


class Run:
    """By default it names no output folder, and another run works in the same folder."""

    def __init__(self, folder, *, in_job=False, usually_writes=500, named=False, alone=False):
        self.started, self.in_job = time.time() - 60, in_job
        self.shared = OtherRunsFiles(folders=set() if alone else {folder})
        self._written, self._folders = 0, OutputFolders()
        self._folders.note(FileLocations(named_dirs=[folder] * named, search_dir=folder))
        for _ in range(3):
            self.look(wrote=usually_writes)

    def bytes_written(self):
        return self._written

    def look(self, *, wrote, step=None):
        """One poll. Returns the names of the folders that are taken for its own."""
        self._written += wrote
        self.saves = [each.path.name for each in self._folders.scan(self, step, self.shared)]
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
        pytest.param(GIB, 100, GIB // 32, True, True, id="its-shards-of-a-job-on-32-nodes"),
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


def write_file(path, size):
    path.parent.mkdir(exist_ok=True)
    with zipfile.ZipFile(path, "w") as file:
        file.writestr("archive/data.pkl", bytes(size))


@pytest.mark.parametrize("size", [50 * KIB, 2 * MIB])
@pytest.mark.parametrize(
    ("folder", "options"),
    [
        pytest.param(".", {"named": True}, id="both-name-it"),
        pytest.param("checkpoints", {}, id="neither-names-it"),
        pytest.param("checkpoints", {"in_job": True, "alone": True}, id="on-another-node"),
    ],
)
def test_runs_that_save_in_one_folder_keep_their_own_files(tmp_path, size, folder, options):
    runs = {name: Run(tmp_path, **options) for name in ("lr1", "lr2")}
    for poll, saver in enumerate([None, "lr2", "lr1", "lr1", "lr2", *["lr1"] * 9], start=1):
        steps = {"lr1": 1000 + 10 * poll, "lr2": 10 * poll}
        if saver:
            write_file(tmp_path / folder / f"{saver}_step{steps[saver]}.pt", size)
        for name, run in runs.items():
            run.look(wrote=500 + size * (name == saver), step=steps[name])
    assert runs["lr2"].saves == ["lr2_step20.pt", "lr2_step50.pt"]
    assert {name[:3] for name in runs["lr1"].saves} == {"lr1"}


@pytest.mark.parametrize(("wrote", "saves"), [(4 * MIB, 2), (2 * MIB, 0)])
def test_two_files_at_once_are_its_own_only_if_it_wrote_both(tmp_path, wrote, saves):
    run = Run(tmp_path)
    for name in ("best.pt", "last.pt"):
        write_file(tmp_path / "a" / name, 2 * MIB)
    run.look(wrote=wrote)
    assert len(run.saves) == saves


def test_a_file_that_is_written_anew_shows_whose_it_is(tmp_path):
    write_file(last := tmp_path / "a/last.pt", 2 * MIB)
    os.utime(last, (time.time() - 30,) * 2)
    run = Run(tmp_path)
    write_file(last, 2 * MIB)
    assert run.look(wrote=2 * MIB) == ["a"]


def test_once_a_folder_is_its_own_a_save_needs_no_proof(tmp_path):
    run = Run(tmp_path)
    run.look(wrote=500, step=200)
    write_file(tmp_path / "a/step_300.pt", 50 * KIB)
    run.look(wrote=50 * KIB, step=300)
    run.look(wrote=500, step=400)
    write_file(tmp_path / "a/step_450.pt", 50 * KIB)  # its log shows every hundredth step
    run.look(wrote=50 * KIB, step=400)
    write_file(tmp_path / "a/interrupted.pt", 2 * MIB)
    run.look(wrote=-100 * KIB, step=400)  # a rank has exited, and taken its count with it
    assert sorted(run.saves) == ["interrupted.pt", "step_300.pt", "step_450.pt"]


def test_a_run_keeps_its_saves_when_another_joins_its_folder(tmp_path):
    run = Run(tmp_path, alone=True)
    write_file(tmp_path / "out/a_step100.pt", 2 * MIB)
    run.look(wrote=2 * MIB, step=100)
    run.shared = OtherRunsFiles(folders={tmp_path})
    run.look(wrote=500, step=110)
    write_file(tmp_path / "out/b_step10.pt", 2 * MIB)
    run.look(wrote=500, step=120)
    assert run.saves == ["a_step100.pt"]


def test_a_bystander_in_step_leaves_a_tiny_save_to_the_run_that_has_taken_its_like(tmp_path, save):
    run = Run(tmp_path)
    run.shared = OtherRunsFiles(folders={tmp_path}, saves={tmp_path / "a/checkpoint-80"})
    run.look(wrote=KIB, step=95)
    save(KIB)
    assert run.look(wrote=KIB, step=100) == []
