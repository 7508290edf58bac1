"""Saves of several parts, judged at each stage from one look, long after their last change."""

import subprocess
import sys
import time
import zipfile

import pytest

from collectors.checkpoints.resume import resume_hint
from collectors.checkpoints.scan import CheckpointScanner
from tests.collectors.checkpoints.conftest import archive

RANDOM = ["random_states_1.pkl", "random_states_0.pkl"]
ZERO = ["mp_rank_00_model_states.pt", "bf16_zero_pp_rank_0_mp_rank_00_optim_states.pt"]


def inside(folder, names):
    return [f"{folder}/{name}" for name in names]


def shards(folder):
    return inside(folder, ["__0_0.distcp", "__1_0.distcp", ".metadata"])


def look(tree):
    return CheckpointScanner().scan([tree.root], now=tree.now + 100_000)


FSDP = [*shards("pytorch_model_fsdp_0"), *shards("optimizer_0")]
PLAIN = ["optimizer.bin", "scheduler.bin", *RANDOM]
ACCELERATE = ("accelerate", "accelerator.load_state(")
# A save's folder, its files in the order of writing, its step, its layout and its resume hint.
SAVES = {
    "trainer-fsdp": (
        "checkpoint-16",
        [*FSDP, "scheduler.pt", "rng_state_0.pth", "trainer_state.json"],
        16,
        "huggingface",
        "resume_from_checkpoint=",
    ),
    "accelerate-fsdp": ("step_16", [*FSDP, *RANDOM], 16, *ACCELERATE),
    "accelerate-fsdp-any-name": ("state", [*FSDP, *RANDOM], None, *ACCELERATE),
    "accelerate-automatic": (
        "checkpoints/checkpoint_0",
        ["model.safetensors", *PLAIN],
        None,
        *ACCELERATE,
    ),
    "accelerate-rank-1-first": (
        "step_16",
        [RANDOM[0], "model.safetensors", "optimizer.bin", RANDOM[1]],
        16,
        *ACCELERATE,
    ),
    "accelerate-peft": (
        "checkpoint-16",
        ["adapter_config.json", "adapter_model.safetensors", *PLAIN],
        16,
        *ACCELERATE,
    ),
    "accelerate-deepspeed": (
        "step_16",
        [*inside("pytorch_model", ZERO), "latest"],
        16,
        *ACCELERATE,
    ),
    "deepspeed-nested": (
        "step_16",
        [*inside("global_step16", ZERO), "latest"],
        16,
        "deepspeed",
        "load_checkpoint(",
    ),
    "lightning": ("epoch=0-step=16.ckpt", [*shards("."), "meta.pt"], 16, "lightning", "ckpt_path="),
    "composer": ("ep0-ba16", shards("."), 16, "composer", "load_path="),
}


@pytest.mark.parametrize(("folder", "files", "step", "layout", "hint"), SAVES.values(), ids=SAVES)
def test_it_is_one_save_and_complete_only_with_its_last_file(
    tree, folder, files, step, layout, hint
):
    for _ in ("into a new folder", "over the previous save"):
        stages = []
        for name in inside(folder, files):
            tree.write(name)
            (found,) = look(tree)
            assert found.path == tree.root / folder
            stages.append(found.complete)
        # Over the previous save, the first weights or shard are what shows that a save has begun.
        first = next(n for n, name in enumerate(files) if not name.endswith((".pkl", "fig.json")))
        if "adapter_config.json" in files:
            first += 1  # until the optimizer changes, this could be an export after the save
        assert stages[first:] == [False] * (len(files) - first - 1) + [True]
        assert (found.step, found.layout) == (step, layout)
        assert f"{hint}'{found.path}'" in resume_hint(found)
        assert len(found.files) == len(files)
        tree.now += 60


def test_accelerate_with_deepspeed_waits_for_every_rank_that_has_a_shard(tree):
    files = [*ZERO, ZERO[1].replace("pp_rank_0", "pp_rank_1")]
    tree.write(*inside("step_5/pytorch_model", files), "step_5/latest", f"step_5/{RANDOM[1]}")
    assert tree.states(after=100) == {"step_5": "growing"}
    tree.write(f"step_5/{RANDOM[0]}")
    assert [(each.complete, each.ranks) for each in tree.scan()] == [(True, {0, 1})]


def test_accelerate_may_share_its_folder_with_logs_and_other_saves(tree):
    tree.write("model.safetensors", *PLAIN, "train.log", "best.pt", "step_5/model.pt")
    assert tree.states(after=100) == dict.fromkeys([".", "best.pt", "step_5"], "complete")
    assert {path.name for path in tree.scan()[0].files} == {"model.safetensors", *PLAIN}


@pytest.mark.parametrize(
    "files", [["model.safetensors", "optimizer.bin"], ["config.json", "model.safetensors"]]
)
def test_a_loop_that_uses_a_trainers_names_counts_from_its_second_save(tree, files):
    tree.write(*inside("checkpoint-1", files), *inside("checkpoint-2", files))
    assert [each.complete for each in look(tree)] == [False, True]


def test_weights_exported_after_the_save_do_not_spoil_it(tree):
    tree.write(*inside("step_1", ["model.safetensors", *PLAIN]), *inside("epoch_1", FSDP + RANDOM))
    tree.now += 60
    tree.write("step_1/config.json", "step_1/model.safetensors", "epoch_1/model.safetensors")
    assert [each.complete for each in look(tree)] == [True, True]


def test_one_folder_of_shards_may_be_a_whole_save_ahead_of_another(tree):
    tree.write(*shards("step_1/model"))
    optimizer = tree.root / "step_1/optim"
    time.sleep(0.05)  # creation times are coarse
    tree.write(*shards("step_1/optim"))
    tree.now += 60
    tree.write(*shards("step_1/model"))
    assert [each.complete for each in look(tree)] == [False]
    tree.write(*shards("step_1/optim"))
    assert [each.complete for each in look(tree)] == [True]
    (optimizer / ".metadata").unlink()
    assert [each.complete for each in look(tree)] == [False]


def test_composer_writes_one_file_for_all_ranks(tree):
    tree.write("ep0-ba100-rank0.pt")
    (tree.root / "latest-rank0.pt").symlink_to("ep0-ba100-rank0.pt")
    tree.write("ep1-ba200-rank0.pt", cut=True)
    found = look(tree)
    assert [(each.step, each.complete, each.ranks) for each in found] == [
        (100, True, set()),
        (200, False, set()),
    ]
    assert f"load_path='{found[0].path}'" in resume_hint(found[0])


def test_verl_needs_its_tracker_from_the_first_save(tree):
    tree.write("global_step_5/actor/model_world_size_1_rank_0.pt")
    assert [each.complete for each in look(tree)] == [False]
    tree.write("latest_checkpointed_iteration.txt", content=b"5")
    (found,) = look(tree)
    assert resume_hint(found).endswith(f"trainer.resume_from_path={found.path}")


def test_tensorflow_needs_its_index_and_every_shard(tree):
    tree.write("saved_model/variables/variables.data-00000-of-00001")
    for ending, complete in [("data-00000-of-00002", 0), ("index", 0), ("data-00001-of-00002", 1)]:
        tree.write(f"model.ckpt-2000.{ending}")
        (found,) = look(tree)
        assert (found.step, found.complete) == (2000, complete)
    assert resume_hint(found) == f"checkpoint.restore('{tree.root}/model.ckpt-2000')"


def test_a_keras_archive_that_was_closed_before_its_weights_is_incomplete(tree):
    for name, complete in [("metadata.json", 0), ("config.json", 0), ("model.weights.h5", 1)]:
        with zipfile.ZipFile(tree.root / "model.keras", "a") as file:
            file.writestr(name, "{}")
        assert [each.complete for each in look(tree)] == [complete]


def test_any_error_from_a_parser_costs_only_that_file(tree, monkeypatch):
    def fail(*_):
        raise LookupError("unknown encoding: cp437")

    monkeypatch.setattr(zipfile, "ZipFile", fail)
    tree.write("a/model.pt", content=b"PK\x03\x04PK\x05\x06" + bytes(18))
    tree.write("b/model.safetensors")
    assert tree.states() == {"a/model.pt": "growing", "b/model.safetensors": "complete"}


def test_a_scan_imports_nothing(tree):
    tree.write("model.keras", content=archive())
    for step, codec in enumerate(["utf-8-sig", "utf-16", "utf-16-be", "utf-32", "utf-32-le"]):
        tree.write(f"checkpoint-{step}/model.safetensors")
        tree.write(f"checkpoint-{step}/trainer_state.json", content="{}".encode(codec))
    script = """if True:
        import pathlib, sys
        from collectors.checkpoints.scan import CheckpointScanner
        before = set(sys.modules)
        found = CheckpointScanner().scan([pathlib.Path(sys.argv[1])])
        print(sum(each.complete for each in found), set(sys.modules) - before)
    """
    shown = subprocess.check_output([sys.executable, "-c", script, tree.root], text=True)
    assert shown == "6 set()\n"
