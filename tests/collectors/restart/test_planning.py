"""Which checkpoint is picked, and which words make a run resume from it."""

import json
import os
import shlex
import time
import zipfile

import pytest

from collectors.host.owners import Owner
from collectors.requests import RefusedError
from collectors.restart.planning import make_plan
from collectors.restart.records import Command, Launch, Redirections, Rights, RunRecord

ME = Owner(os.getuid(), os.getgid(), tuple(os.getgroups()))
RIGHTS = Rights(
    umask=0,
    limits=[],
    nice=0,
    oom_score_adj=0,
    cpus=[],
    no_new_privileges=False,
    capability_bounds=0,
)
HOUR_AGO = time.time() - 3600


@pytest.fixture
def save(tmp_path):
    """Writes a save some minutes into the run. A name with no suffix is one of the Trainer's."""

    def save(name, minute, size=3000, files=("optimizer.pt", "trainer_state.json")):
        path = tmp_path / name
        inside = [path / each for each in ("training_args.bin", "pytorch_model.bin", *files)]
        for file in [path] if path.suffix else inside:
            file.parent.mkdir(exist_ok=True)
            if file.suffix == ".json":
                file.write_text(json.dumps({"global_step": int(name.partition("-")[2])}))
            elif file.suffix == ".chk":
                file.write_bytes(b"x" * size)
            else:
                with zipfile.ZipFile(file, "w") as archive:
                    archive.writestr("tensors", bytes(size))
            os.utime(file, (HOUR_AGO + 60 * minute,) * 2)

    return save


@pytest.fixture
def plan(tmp_path):
    def plan(line="python my.py", words="--resume {checkpoint}", *, job=False, owner=ME, **known):
        argv = shlex.split(line)
        command = Command(
            program="/bin/sh",
            argv=argv,
            environ={},
            folder=str(tmp_path),
            working_folder=str(tmp_path),
            script=None,
            redirections=Redirections(stdin=os.devnull, stdout=os.devnull, stderr=os.devnull),
            rights=RIGHTS,
        )
        launch = Launch(
            image="",
            owner=owner,
            trainer_argv=argv,
            resume_args=words,
            command=None if job else command,
        )
        fields = {"run": "r", "owner": ME, "boot": None, "processes": [], "since": HOUR_AGO}
        record = RunRecord(**fields, seen_at=time.time(), output_dirs=[str(tmp_path)], **known)
        found = make_plan(record, launch, None).as_plan()
        return type(found).model_validate_json(found.model_dump_json().replace(f"{tmp_path}/", ""))

    return plan


@pytest.mark.parametrize(
    ("last", "later", "size"),
    [
        ("last.pt", "best.pt", 3000),
        ("ckpt_4000.pt", "best_step_4500.pt", 3000),
        ("ckpt_4000.pt", "weights_step_4500.pt", 1000),
        ("ckpt_4000.pt", "model.pt", 3000),
        ("last.pt", "ema_step_4500.pt", 3000),
    ],
)
def test_a_later_by_product_is_not_picked(save, plan, last, later, size):
    save(last, 10)
    save(later, 20, size)
    assert (plan().checkpoint.path, plan().unfinished) == (last, [])


def test_the_last_save_beats_an_earlier_milestone(save, plan):
    save("ckpt_4000.pt", 10)
    save("last.pt", 20)
    assert plan().checkpoint.path == "last.pt"


def test_weights_alone_are_not_resumed_from(save, plan):
    save("checkpoint-50", 20, files=["trainer_state.json"])
    assert plan().checkpoint is None
    assert "hold only weights" in plan().notes[1]
    save("checkpoint-40", 10)
    assert (plan().checkpoint.step, plan().unfinished) == (40, ["checkpoint-50"])


def test_a_file_of_no_known_format_is_cut_if_it_is_smaller_than_usual(save, plan):
    save("step_10.chk", 10, 50_000)
    save("step_20.chk", 20, 30_000)
    assert (plan().checkpoint.step, plan().unfinished) == (10, ["step_20.chk"])


def test_an_earlier_runs_checkpoint_counts_only_if_the_run_began_from_it(save, plan):
    save("checkpoint-900", -10)
    assert plan().checkpoint is None
    assert plan("python my.py --resume checkpoint-900").checkpoint.step == 900
    assert plan("python my.py --resume", progress={"step": 950}).checkpoint.step == 900
    assert plan("python my.py --resume", progress={"step": 30}).checkpoint is None
    save("checkpoint-20", 10)
    assert plan().checkpoint.step == 20
    with pytest.raises(RefusedError, match="checkpoint-900, which an earlier run left"):
        plan(words="--resume")


def test_in_a_shared_folder_only_its_own_saves_count(save, plan, tmp_path):
    save("checkpoint-40", 10)
    save("checkpoint-70", 20)
    save("checkpoint-80", 30, files=[])
    found = plan(own_saves=[str(tmp_path / "checkpoint-40")])
    assert (found.checkpoint.step, found.unfinished) == (40, [])


def test_a_save_from_after_its_end_is_another_runs(save, plan):
    save("checkpoint-40", 10)
    save("checkpoint-70", 30)
    with pytest.raises(RefusedError, match="another run has saved"):
        plan(ended_at=HOUR_AGO + 20 * 60)


def test_a_command_is_never_started_as_another_user_than_the_one_it_was_read_from(plan):
    with pytest.raises(RefusedError, match="changed its user"):
        plan(owner=Owner(ME.uid + 1, ME.gid, ()))


@pytest.mark.parametrize(
    ("line", "words", "expected"),
    [
        ("t --resume old --lr 3", "--resume {checkpoint}", "t --lr 3 --resume last.ckpt"),
        ("t --resume=old x", "--resume {checkpoint}", "t x --resume last.ckpt"),
        ("t ckpt=old x=1", "ckpt={checkpoint} x=2", "t x=1 ckpt=last.ckpt x=2"),
        ("t a", "{checkpoint} 'b {c}'", "t a last.ckpt 'b {c}'"),
        ("python t.py fit --ckpt_path old", None, "python t.py fit --ckpt_path last.ckpt"),
        ("axolotl train a.yml", None, "axolotl train a.yml --resume-from-checkpoint last.ckpt"),
        ("lmf train a.yaml", None, "lmf train a.yaml resume_from_checkpoint=last.ckpt"),
        ("yolo train model=n.pt", None, "yolo train resume=True model=last.ckpt"),
        ("fairseq-train data", None, "fairseq-train data"),
    ],
)
def test_the_words_that_make_it_resume(save, plan, line, words, expected):
    save("last.ckpt", 10)
    assert plan(line, words).command == expected


@pytest.mark.parametrize(
    "line",
    [
        "python my.py --output_dir out --resume_from_checkpoint out",
        "python my.py fit",
        "fairseq-train data --reset-optimizer",
        "python -m torchtitan.train",
    ],
)
def test_resuming_is_not_guessed(save, plan, line):
    save("checkpoint-40", 10)
    with pytest.raises(RefusedError, match=r"GPUWARD_RESUME_ARGS.*GPUWARD_RESUMES=1"):
        plan(line, None)


def test_a_job_is_accepted_only_if_it_resumes_by_itself(save, plan):
    save("last.ckpt", 10)
    assert plan("python -m torchtitan.train --checkpoint.enable", None, job=True).checkpoint
    with pytest.raises(RefusedError, match="exactly as it was submitted"):
        plan("python t.py fit", job=True)
