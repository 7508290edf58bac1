import json
import math

import pytest

from collectors.checkpoints.resume import resume_hint

SENTINEL = "checkpoint-is-incomplete.txt"
MODEL = ["config.json", "model.safetensors", "training_args.bin"]
OPTIMIZER = ["optimizer.pt", "scheduler.pt", "rng_state.pth"]
STATE = "trainer_state.json"
ZERO = ["mp_rank_00_model_states.pt", "bf16_zero_pp_rank_0_mp_rank_00_optim_states.pt"]
NEMO = "checkpoints/gpt--val_loss=1.99-step=700-consumed_samples=44800.0-last"
TRACKER = "latest_checkpointed_iteration.txt"


def inside(folder, names):
    return [f"{folder}/{name}" for name in names]


def writes(name, content=None):
    return lambda tree: tree.write(name, content=content)


def removes(name):
    return lambda tree: (tree.root / name).unlink()


def hf(names):
    return inside("checkpoint-16", names), writes(f"checkpoint-16/{STATE}"), "huggingface", 16


# The files of a save under way, what finishes it, its layout and its step.
SAVES = {
    "hf": hf(MODEL + OPTIMIZER),
    "hf-only-model": hf(MODEL),
    "hf-lora": hf(["adapter_model.safetensors", "adapter_config.json", "training_args.bin"]),
    "hf-deepspeed": hf([*MODEL, *inside("global_step16", ZERO), "latest"]),
    "hf-jit": (
        inside("checkpoint-16", [SENTINEL, *MODEL, STATE]),
        removes(f"checkpoint-16/{SENTINEL}"),
        "huggingface",
        16,
    ),
    "hf-staged": (
        inside("tmp-checkpoint-16", [*MODEL, STATE]),
        lambda tree: (tree.root / "tmp-checkpoint-16").rename(tree.root / "checkpoint-16"),
        "huggingface",
        16,
    ),
    "dcp": (["step-100/__0_0.distcp"], writes("step-100/.metadata"), "dcp", 100),
    "deepspeed": (
        inside("global_step500", ZERO),
        writes("latest", b"global_step500"),
        "deepspeed",
        500,
    ),
    "megatron": (
        ["iter_0002000/mp_rank_00/model_optim_rng.pt"],
        writes(TRACKER, b"2000\n"),
        "megatron",
        2000,
    ),
    "nemo": ([f"{NEMO}-unfinished", f"{NEMO}.ckpt"], removes(f"{NEMO}-unfinished"), "nemo", 700),
    "nemo-folder": (
        [f"{NEMO}-unfinished", f"{NEMO}/weights/common.pt"],
        removes(f"{NEMO}-unfinished"),
        "nemo",
        700,
    ),
    "orbax": (
        ["100.orbax-checkpoint-tmp-0/_CHECKPOINT_METADATA"],
        lambda tree: (tree.root / "100.orbax-checkpoint-tmp-0").rename(tree.root / "100"),
        "orbax",
        100,
    ),
}


@pytest.mark.parametrize(("files", "finish", "layout", "step"), SAVES.values(), ids=SAVES)
def test_a_save_is_complete_only_after_its_last_act(tree, files, finish, layout, step):
    tree.write(*files)
    assert list(tree.states().values()) == ["growing"]
    assert list(tree.states(after=300).values()) == ["growing"]
    assert resume_hint(tree.scan()[0]) is None
    assert list(tree.states(after=400).values()) == ["abandoned"]
    finish(tree)
    (found,) = tree.scan()
    assert (found.complete, found.abandoned) == (True, False)
    assert (found.layout, found.step) == (layout, step)
    assert str(found.path.parent) in resume_hint(found)
    assert tree.scan(after=1000) == [found]


@pytest.mark.parametrize("name", ["model.safetensors", "optimizer.pt", STATE])
def test_one_cut_file_spoils_a_trainer_folder(tree, name):
    tree.write(*inside("checkpoint-16", [*MODEL, *OPTIMIZER, STATE]))
    assert tree.states() == {"checkpoint-16": "complete"}
    tree.write(f"checkpoint-16/{name}", cut=True)
    assert tree.states() == {"checkpoint-16": "growing"}


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (["config.json", "training_args.bin", *OPTIMIZER, STATE], "abandoned"),
        ([*MODEL, *inside("global_step16", ZERO), STATE], "abandoned"),
        ([SENTINEL], "abandoned"),
        (["weights.dat", STATE], "complete"),
        ([STATE], "abandoned"),
        ([STATE, *OPTIMIZER], "abandoned"),
    ],
    ids=[
        "no-weights",
        "no-deepspeed-tracker",
        "only-sentinel",
        "home-made",
        "only-state",
        "extras",
    ],
)
def test_what_a_state_file_proves(tree, files, expected):
    tree.write(*inside("checkpoint-16", files))
    assert tree.states(after=1000) == {"checkpoint-16": expected}


def test_a_folder_saved_into_again_is_not_vouched_for_by_its_old_state(tree):
    tree.write(*inside("checkpoint-16", [*MODEL, *OPTIMIZER, STATE]))
    tree.scan(after=30)
    tree.write("checkpoint-16/model.safetensors")
    assert tree.states() == {"checkpoint-16": "growing"}
    tree.write(*inside("checkpoint-16", [*OPTIMIZER, STATE]))
    assert tree.states() == {"checkpoint-16": "complete"}


def test_ranks_that_saved_different_steps_show(tree):
    tree.write("checkpoint-75/rng_state_1.pth")
    tree.write(*inside("checkpoint-74", [*MODEL, "rng_state_0.pth", STATE]))
    found = {each.step: (each.complete, each.ranks) for each in tree.scan(after=100)}
    assert found == {74: (True, {0}), 75: (False, {1})}


def test_a_later_save_supersedes_one_cut_short(tree):
    tree.write(*inside("checkpoint-7", MODEL), *inside("checkpoint-16", [*MODEL, STATE]))
    assert tree.states() == {"checkpoint-7": "abandoned", "checkpoint-16": "complete"}


@pytest.mark.parametrize(("max_steps", "early"), [(2000, True), (16, False)])
def test_the_state_file_is_read(tree, max_steps, early):
    state = {
        "global_step": 16,
        "max_steps": max_steps,
        "log_history": [{"loss": 3.8}, {"loss": 3.3}, {"eval_loss": 9.0}, {"train_loss": 5.0}],
        "stateful_callbacks": {"TrainerControl": {"args": {"should_training_stop": True}}},
    }
    tree.write(*inside("checkpoint-16", MODEL))
    tree.write(f"checkpoint-16/{STATE}", content=json.dumps(state).encode("utf-8-sig"))
    (found,) = tree.scan()
    assert (found.loss, found.total_steps, found.stopped_early) == (3.3, max_steps, early)
    assert "weights only" in resume_hint(found)


def test_a_nan_loss_recorded_as_zero_is_nan_and_compares_equal(tree):
    state = b'{"global_step": 1, "log_history": [{"loss": 0.0, "grad_norm": NaN}]}'
    tree.write(f"checkpoint-1/{STATE}", content=state)
    assert math.isnan(tree.scan()[0].loss)
    assert tree.scan() == tree.scan()


def test_a_home_made_folder_settles_once_its_sentinel_is_gone(tree):
    tree.write(*inside("checkpoint-5", [SENTINEL, "state.pt"]))
    assert tree.states(after=100) == {"checkpoint-5": "growing"}
    (tree.root / "checkpoint-5" / SENTINEL).unlink()
    assert tree.scan()[0].settling
    assert tree.states(after=6) == {"checkpoint-5": "complete"}
    tree.write("checkpoint-6/state.pt")
    assert tree.scan()[-1].settling
    assert tree.states(after=6)["checkpoint-6"] == "complete"


def test_a_trainer_folder_cut_after_its_weights_is_not_taken_for_home_made(tree):
    tree.write(*inside("checkpoint-16", [*MODEL, STATE]), "checkpoint-32/model.safetensors")
    assert tree.states(after=1000)["checkpoint-32"] == "abandoned"


def test_a_tracker_vouches_for_earlier_saves_and_not_for_later_ones(tree):
    tree.write(*inside("global_step100", ZERO), *inside("global_step200", ZERO[:1]))
    tree.write(*inside("global_step300", ZERO))
    tree.write("latest", content=b"global_step300")
    tree.write(*inside("global_step400", ZERO))
    assert list(tree.states().values()) == ["complete", "abandoned", "complete", "growing"]


def test_deepx_needs_params_and_states_of_one_epoch(tree):
    params, states = (
        f"outputs/2026-03-12_05-20-11/model/{half}/latest.pytree/epoch_12"
        for half in ("params", "states")
    )
    tree.write(f"{params}/_CHECKPOINT_METADATA", f"{states}.orbax-checkpoint-tmp-0/a")
    assert set(tree.states().values()) == {"growing"}
    (tree.root / f"{states}.orbax-checkpoint-tmp-0").rename(tree.root / states)
    tree.write(f"{states}/_CHECKPOINT_METADATA")
    assert tree.states() == {params: "complete", states: "complete"}
    assert {(each.step, each.epoch) for each in tree.scan()} == {(None, 12)}


def test_every_shard_of_the_weights_is_needed(tree):
    tree.write(*inside("checkpoint-16", ["config.json", "model-00001-of-00002.safetensors", STATE]))
    assert tree.states() == {"checkpoint-16": "growing"}
    tree.write("checkpoint-16/model-00002-of-00002.safetensors")
    assert tree.states() == {"checkpoint-16": "complete"}


def test_a_folder_with_only_the_hooks_state_file_is_no_checkpoint(tree):
    tree.write(f"checkpoint-16/{STATE}", content=b'{"written_by": "gpuward-hook"}')
    assert tree.states(after=60) == {}
    tree.write("checkpoint-16/weights.npy")
    assert tree.states(after=60) == {"checkpoint-16": "complete"}
