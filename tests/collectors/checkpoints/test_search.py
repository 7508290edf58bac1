import os
import shutil
import threading

import pytest

from collectors.checkpoints import disk
from collectors.checkpoints.scan import CheckpointScanner
from collectors.host import files


def test_only_the_newest_are_listed_oldest_first(tree):
    tree.write(*(f"model_step_{step}.pt" for step in range(300)))
    assert [each.step for each in tree.scan()] == list(range(292, 300))
    since = tree.now + 50
    assert tree.scan(after=100, since=since) == []
    tree.write("model_step_280.pt")
    assert [each.step for each in tree.scan(since=since)] == [280]


@pytest.mark.parametrize(
    "name",
    [
        ".git/model.pt",
        "wandb/run-1/files/model.pt",
        "env/lib/model.pt",
        "hf_cache/model.safetensors",
        "data/a.pt",
        "embeddings.pt",
        "train.h5",
        "training_args.bin",
        "epoch_3/picture.png",
        "._model.pt",
    ],
)
def test_other_files_are_not_checkpoints(tree, name):
    tree.write("env/pyvenv.cfg", name)
    assert tree.scan() == []


def test_a_data_set_hides_no_checkpoint(tree):
    tree.write("graphs/best_model.pt", *(f"graphs/mol_{n}.pt" for n in range(1000)))
    tree.write(*(f"images/n{a}/{b}/x.jpg" for a in range(30) for b in range(20)))
    tree.write("lightning_logs/version_3/checkpoints/last.ckpt")
    assert [each.path.name for each in tree.scan()] == ["best_model.pt", "last.ckpt"]


def test_links_are_followed_once(tree, tmp_path):
    (tmp_path / "scratch").mkdir()
    (tree.root / "outputs").symlink_to(tmp_path / "scratch")
    tree.write("outputs/checkpoint-16/model.pt", "outputs/checkpoint-16/trainer_state.json")
    (tree.root / "outputs/latest").symlink_to("checkpoint-16")
    (tree.root / "outputs/up").symlink_to(tree.root)
    (tree.root / "itself").symlink_to("itself")
    assert tree.states() == {"outputs/checkpoint-16": "complete"}


def test_odd_files_neither_raise_nor_block(tree):
    odd = os.fsdecode(b"\xff\n*/model_" + b"9" * 200 + b".pt")
    tree.write(odd, "checkpoint-1/config.json", "checkpoint-²/a", "global_step1/a_model_states.pt")
    for name in ("model.pt", "checkpoint-1/trainer_state.json", "latest"):
        os.mkfifo(tree.root / name)
    assert tree.states() == {
        odd: "complete",
        "checkpoint-1": "growing",
        "global_step1": "growing",
    }
    assert CheckpointScanner().scan([tree.root / "absent", tree.root / "latest"]) == []


def test_saves_may_vanish_during_a_scan(tree):
    def churn():
        for step in range(200):
            tree.write(f"checkpoint-{step}/config.json", f"checkpoint-{step}/model.safetensors")
            shutil.rmtree(tree.root / f"checkpoint-{step}")

    trainer = threading.Thread(target=churn)
    trainer.start()
    scanner = CheckpointScanner()
    while trainer.is_alive():
        scanner.scan([tree.root])
    assert scanner.scan([tree.root]) == []


def test_an_unchanged_tree_is_not_read_again_yet_changes_show_at_once(tree, monkeypatch):
    monkeypatch.setattr(disk, "_TICK_S", -1)
    tree.write(
        *(f"a/b/checkpoint-{n}/{f}" for n in range(20) for f in ("x.pt", "trainer_state.json"))
    )
    found = tree.scan(after=100)
    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", None)
        patch.setattr(files, "FileIO", None)
        assert tree.scan() == found
    tree.write("a/b/checkpoint-0/trainer_state.json", "a/new/model.pt")
    assert list(tree.states())[-2:] == ["a/b/checkpoint-0", "a/new/model.pt"]
