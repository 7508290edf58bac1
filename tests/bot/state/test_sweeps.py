import itertools

import pytest

from bot.accounting.ended_run import EndedRun
from bot.commands.base import CommandError
from bot.commands.lookup import find_run
from bot.engine import Engine, EngineState
from bot.state import sweeps
from bot.state.run import Run
from bot.store.codec import decode, encode
from tests.support.timeline import Timeline, Trainee

_PIDS = itertools.count(100, 10)


def start(line, arguments="", user="ana", **described):
    pid = next(_PIDS)
    trainee = Trainee(f"run{pid}", "gpu1", user, [0], pid)
    line.runs.append(trainee)
    about = {"name": "train", "command": f"/usr/bin/python -u train.py {arguments}".strip()}
    line.send("run", trainee, user=user, pids=[pid], started=line.now, **about | described)
    return trainee


def variants(line):
    return [run.variant for run in line.engine.cluster.runs.values()]


@pytest.mark.parametrize(
    "expected",
    [
        {"--lr 1e-4 --seed 1": ""},
        {"--lr 1e-4 --bs 8": "lr=1e-4", "--bs=8 --lr=3e-4": "lr=3e-4"},
        {
            "--lr 1 --seed 1 --output_dir o/a": "lr=1 seed=1",
            "--lr 2 --seed 2 --output_dir o/b": "lr=2 seed=2",
        },
        {
            "+optim.lr=0.1 hydra.run.dir=o/1": "optim.lr=0.1",
            "++optim.lr=0.2 hydra.run.dir=o/2": "optim.lr=0.2",
        },
        {"configs/resnet50.yaml": "resnet50", "configs/vit_b.yaml": "vit_b"},
        {"--config c/vit/base.yaml": "config=vit", "--config c/mlp/base.yaml": "config=mlp"},
        {
            "-c mask_rcnn_r50_fpn_mstrain_3x_coco.py": "c=r50",
            "-c mask_rcnn_r101_fpn_mstrain_3x_coco.py": "c=r101",
        },
        {"--wd 0 --master_port 1 --gpu 0": "wd=0", "--wd 1 --master_port 2 --gpu 1": "wd=1"},
        {"--port 9000 --local-rank=0": "", "--port 9001 --local-rank=1": ""},
        {"--rank 8": "rank=8", "--rank 16": "rank=16"},
        {"--amp --lr 1": "amp", "--lr 1": ""},
        {
            "--layers 64 64 --bias -1": "layers=64,64 bias=-1",
            "--layers 32 --bias -2": "layers=32 bias=-2",
        },
        {"--lr=0.000314159265358": "lr=0.0003142", "--lr=2.718281828459e-05": "lr=2.718e-05"},
        {
            "--per_device_train_batch_size 8": "train_batch_size=8",
            "--per_device_train_batch_size 4": "train_batch_size=4",
        },
        {"--opts SOLVER.LR 0.1": "SOLVER.LR=0.1", "--opts SOLVER.LR 0.2": "SOLVER.LR=0.2"},
        {"--note 'a <!here> b'": "note=a_here_b", "--note 'c `d`'": "note=c_d"},
        {"--output_dir /x/a/out": "output_dir=a", "--output_dir /x/b/out": "output_dir=b"},
        {"--out o/2026-01-02_10-11-12": "", "--out o/2026-01-02_10-15-00": ""},
        {
            "--lr 1": "",
            "--lr 1 --resume_from_checkpoint o/checkpoint-9": "",
            "--lr 1 --ckpt_path last": "",
        },
        {"--api_key s3cr3tAAAA --seed 1": "seed=1", "--api_key s3cr3tBBBB --seed 2": "seed=2"},
        {"--hf_token ***": "", "": ""},
        {"--lr 1 --seed 1 --data /a/lo…": "lr=1", "--lr 10 --seed 1 --data /a/l…": "lr=10"},
    ],
    ids=lambda expected: next(iter(expected)),
)
def test_runs_are_named_by_what_differs(expected):
    line = Timeline()
    for arguments in expected:
        start(line, arguments)
    assert variants(line) == list(expected.values())


@pytest.mark.parametrize(
    ("field", "values", "expected"),
    [
        ("workdir", ["/home/ana/a/src", "/home/ana/b/src"], ["dir=a", "dir=b"]),
        ("output_dirs", [["/runs/a"], ["/runs/b"]], ["out=a", "out=b"]),
        ("output_dirs", [["/runs/a"], []], ["", ""]),
        ("logs", [["/runs/a.log"], ["/runs/b.log"]], ["log=a", "log=b"]),
        ("user", ["ana", "bo"], ["", ""]),
        ("command", ["SEED=1 python train.py", "SEED=2 python train.py"], ["SEED=1", "SEED=2"]),
        ("command", [f"torchrun --master_port {n} train.py --n {n}" for n in "12"], ["n=1", "n=2"]),
        ("command", ["python -c 'a = 1'", "python -c 'b = 2'"], ["", ""]),
    ],
)
def test_what_else_tells_runs_apart(field, values, expected):
    line = Timeline()
    for value in values:
        start(line, **{field: value})
    assert variants(line) == expected


def test_an_arrays_tasks_keep_their_ids_and_notebooks_their_names():
    line = Timeline()
    for task in "12":
        start(line, job=f"34_{task}", logs=[f"/home/ana/slurm-34_{task}.out"])
        start(line, f"-f kernel-{task}.json", name="ipykernel", interactive=True)
    assert variants(line) == [""] * 4


def test_a_folder_is_shown_only_by_the_runs_that_need_it():
    line = Timeline()
    for lr, folder in ("1a", "2b", "2c"):
        start(line, f"--lr {lr}", workdir=f"/x/{folder}")
    assert variants(line) == ["lr=1", "lr=2 dir=b", "lr=2 dir=c"]


def test_an_unrelated_run_does_not_crowd_out_the_swept_option():
    line = Timeline()
    start(line, "--a 0 --b 0 --c 0 --d 0 --seed 0")
    for seed in "12":
        start(line, f"--a 1 --b 1 --c 1 --d 1 --seed {seed}")
    assert variants(line)[1:] == ["a=1 b=1 seed=1", "a=1 b=1 seed=2"]


def test_runs_in_turn_are_named_in_their_endings_and_records():
    line = Timeline()
    for seed in "123":
        trainee = start(line, f"--lr 1 --seed {seed}")
        line.play(1)
        line.end(trainee, "finished", exit_code=0)
        line.play(1)
    assert "ana's run train seed=3 (gpu1:" in line.text
    record = [change for _, change in line.changes if isinstance(change, EndedRun)][-1]
    assert (record.name, record.display_name) == ("train", "train seed=3")
    line.play(62)
    start(line, "--lr 1 --seed 4")
    assert variants(line) == [""]


def test_a_name_outlasts_the_other_runs_and_a_restart_of_the_bot():
    line = Timeline()
    kept, other = start(line, "--seed 1"), start(line, "--seed 2")
    line.end(other, "finished")
    line.play(62)
    again = {"user": "ana", "command": "/usr/bin/python -u train.py --seed 1"}
    line.send("run", kept, logs=["/found/late.log"], **again)
    assert variants(line) == ["seed=1"]
    cluster = line.engine.cluster
    stored = [decode(Run, encode(run)) for run in cluster.runs.values()]
    line.engine = Engine(line.config, line.now, EngineState(cluster.nodes.values(), stored))
    line.send("run", kept, logs=["/found/late.log"], **again)
    assert variants(line) == ["seed=1"]
    start(line, "--seed 3")
    assert variants(line) == ["seed=1", "seed=3"]


def test_options_that_only_runs_long_gone_differed_in_are_dropped():
    line = Timeline()
    old = [start(line, " ".join(f"--{o} {int(o == n)}" for o in "abcde")) for n in "abcdef"]
    start(line, "--a 0 --b 0 --c 0 --d 0 --e 0 --seed 1")
    for trainee in old:
        line.end(trainee, "finished")
    line.play(62)
    start(line, "--a 0 --b 0 --c 0 --d 0 --e 0 --seed 2")
    assert variants(line) == ["seed=1", "seed=2"]


def test_every_name_that_was_shown_finds_the_run():
    line = Timeline()
    first = start(line, "--lr 1 --seed 1")
    start(line, "--lr 1 --seed 2")
    start(line, "--lr 2 --seed 2")
    label = f"(gpu1:{first.pid})"
    for typed in (
        "train lr=1 seed=1",
        "Train seed=1",
        "seed=1",
        f"train {label}",
        f"train seed=1 {label}",
    ):
        assert find_run(line.engine.cluster, typed).id == first.id
    with pytest.raises(CommandError, match=r"fits 3 runs.*train lr=2 seed=2"):
        find_run(line.engine.cluster, "train")
    with pytest.raises(CommandError, match="No run is named"):
        find_run(line.engine.cluster, "train lr=3")


def test_a_large_grid_has_unique_names_and_is_seldom_renamed(monkeypatch):
    named, cut = [], sweeps._cut
    monkeypatch.setattr(sweeps, "_cut", lambda text: named.append(text) or cut(text))
    line = Timeline()
    for a, b, c, seed in itertools.product(range(4), range(5), range(5), range(10)):
        start(line, f"--a {a} --b {b} --c {c} --seed {seed} --output_dir o/{a}{b}{c}{seed}")
    assert len(set(variants(line))) == 1000
    assert variants(line)[-1] == "a=3 b=4 c=4 seed=9"
    assert len(named) < 1500
