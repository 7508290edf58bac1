import pickle

import pytest


@pytest.mark.parametrize(
    ("name", "layout", "step", "epoch"),
    [
        ("lightning_logs/version_0/checkpoints/epoch=2-step=36.ckpt", "lightning", 36, 2),
        ("hpc_ckpt_1.ckpt", "lightning", None, None),
        ("epoch-06.keras", "keras", None, 6),
        ("model_step_300.safetensors", "file", 300, None),
        ("iter_160000.pth", "file", 160000, None),
        ("model_0004999.pth", "file", 4999, None),
        ("checkpoint_12.pth.tar", "file", None, None),
        ("model_20260312.pt", "file", None, None),
        ("resnet50.pt", "file", None, None),
        ("model1/epoch_2000.pt", "file", None, 2000),
    ],
)
def test_structure_tells_whole_from_cut(tree, name, layout, step, epoch):
    tree.write(name, content=b"")
    assert tree.states() == {name: "growing"}
    tree.write(name, cut=True)
    assert tree.states() == tree.states(after=100) == {name: "growing"}
    assert tree.states(after=600) == {name: "abandoned"}
    tree.write(name)
    (found,) = tree.scan()
    assert (found.complete, found.layout, found.step, found.epoch) == (True, layout, step, epoch)


@pytest.mark.parametrize("name", ["state.cpt", "job.chk", "model.h5", "state_dict.pkl", "old.pt"])
def test_a_file_without_structure_is_complete_when_it_stops_growing(tree, name):
    for size in (100, 200):
        tree.write(name, content=b"x" * size)
        assert tree.states(after=100 if size == 200 else 0) == {name: "growing"}
    assert tree.states(after=2) == {name: "growing"}
    assert tree.states(after=4) == {name: "complete"}


def test_an_old_file_is_complete_on_the_first_scan(tree):
    tree.write("state.cpt")
    assert tree.states(after=100) == {"state.cpt": "complete"}


def test_an_hdf5_file_shorter_than_it_says_is_cut(tree):
    header = b"\x89HDF\r\n\x1a\n\x02\x08\x08\x00" + bytes(16) + (500).to_bytes(8, "little")
    tree.write("a/model.h5", content=header.ljust(499))
    tree.write("b/model.h5", content=header.ljust(500))
    assert tree.states(after=100) == {"a/model.h5": "growing", "b/model.h5": "complete"}


@pytest.mark.parametrize("name", ["last.pt.tmp", "last.pt.part", "last.tmp.pt", ".last.pt.tmp"])
def test_a_temporary_name_is_growing_and_leaves_the_old_file_complete(tree, name):
    tree.write("last.pt", name)
    assert tree.states(after=100) == {"last.pt": "complete", name: "growing"}


@pytest.mark.parametrize(
    "names",
    [
        ("model_100.pt", "optimizer_100.pt"),
        ("model.pt", "optimizer.pt"),
        ("ckpt_step5_rank0.pt", "ckpt_step5_rank1.pt"),
        ("D_100.pth", "G_100.pth"),
        ("unet_100.pt", "vae_100.pt"),
    ],
)
def test_a_growing_sibling_holds_the_save(tree, names):
    tree.write(names[0])
    tree.write(names[1], cut=True)
    assert set(tree.states().values()) == {"growing"}
    tree.write(names[1])
    tree.scan()
    assert set(tree.states(after=6).values()) == {"complete"}


def test_a_save_waits_for_the_files_that_earlier_ones_had(tree):
    tree.write("model_100.pt", "optimizer_100.pt", "model_200.pt")
    assert tree.states(after=100) == {"model_100.pt": "complete", "model_200.pt": "growing"}
    tree.write("optimizer_200.pt")
    tree.scan()
    newest = tree.scan(after=6)[-1]
    assert (newest.path.name, newest.complete) == ("model_200.pt", True)
    assert newest.size_bytes == 2 * newest.path.stat().st_size


def test_a_save_under_another_name_owes_nothing_to_earlier_ones(tree):
    tree.write("model_100.pt", "optimizer_100.pt", "ckpt_200.pt")
    assert tree.states()["ckpt_200.pt"] == "complete"


def test_files_overwritten_in_turn_are_not_complete_in_between(tree):
    tree.write("model.pt", "optimizer.pt")
    (before,) = tree.scan()
    tree.write("model.pt")
    (between,) = tree.scan()
    assert (before.complete, between.complete) == (True, False)
    assert between.written > before.written


def test_an_optimizer_alone_is_no_save(tree):
    tree.write("optimizer_100.pt")
    assert tree.states(after=100) == {"optimizer_100.pt": "growing"}


@pytest.mark.parametrize(
    ("name", "step", "complete"),
    [
        ("epoch_3_of_10.pt", None, True),
        ("Epoch-013-of-100.pt", None, True),
        ("model_fold_1_of_5.pt", None, True),
        ("step_1000_of_5000.pt", 1000, True),
        ("model-1-of-2.pt", None, False),
        ("deep-00001-of-00002.pt", None, False),
        ("fold_1_of_5_step_20-00001-of-00002.pt", 20, False),
        ("ckpt_step_20k.pt", 20_000, True),
        ("model_20K_steps.pt", 20_000, True),
        ("model_step1.5M.pt", 1_500_000, True),
        ("step_10_000.pt", 10_000, True),
        ("step_1_250_500.pt", 1_250_500, True),
        ("step_20k/model.pt", 20_000, True),
        ("step_100_256.pt", None, True),
        ("step_1e5.pt", None, True),
        ("step_100_256px.pt", 100, True),
        ("step_100_125m.pt", 100, True),
        ("step100mse0.25.pt", 100, True),
    ],
)
def test_numbers_in_names(tree, name, step, complete):
    tree.write(name)
    (found,) = tree.scan(after=100)
    assert (found.step, found.complete) == (step, complete)


def test_saves_counted_out_of_a_total_are_separate(tree):
    tree.write("epoch_3_of_10.pt", "epoch_4_of_10.pt")
    assert [(each.epoch, each.complete) for each in tree.scan()] == [(3, True), (4, True)]


@pytest.mark.parametrize(
    ("name", "is_found"),
    [
        ("checkpoint.tar", True),
        ("rl_model_500_steps.zip", True),
        ("ckpt_step30.npz", True),
        ("params_step30.pkl", True),
        ("code.zip", False),
        ("train_log.h5", False),
        ("model_predictions_step30.npz", False),
        ("step30.npz", False),
    ],
)
def test_a_general_file_type_is_a_checkpoint_only_under_a_clear_name(tree, name, is_found):
    tree.write(name, content=b"x" * 100)
    assert tree.states(after=100) == ({name: "complete"} if is_found else {})


@pytest.mark.parametrize(("missing_bytes", "state"), [(0, "complete"), (3, "growing")])
def test_a_pickle_without_its_last_opcode_is_cut(tree, missing_bytes, state):
    content = pickle.dumps({"weights": bytes(1000)})
    tree.write("checkpoint.pkl", content=content[: len(content) - missing_bytes])
    assert tree.states(after=100) == {"checkpoint.pkl": state}
