import pytest

from collectors.restart.shell_scripts import goes_on_after

ARGV = ["/venv/bin/python", "train.py", "--seed", "2"]
TRAIN = "python train.py --seed 2"


@pytest.mark.parametrize(
    "script",
    [
        TRAIN,
        f"source venv/bin/activate && cd src && CUDA_VISIBLE_DEVICES=0 nohup {TRAIN} > log 2>&1",
        f"#!/bin/bash\n# don't edit; rm -r out\npython prepare.py\n{TRAIN}  # the end\n",
        f'{TRAIN}\nrc=$?\necho "done at $(date)"\nexit $rc',
        f"{TRAIN}; echo $? > status",
        f"{TRAIN} || exit 1",
        f"{TRAIN}; exec bash",
        f"if true; then {TRAIN}; fi",
        f"python train.py --seed 1\n{TRAIN}",
        '$PY prepare.py\n$PY train.py --seed "$SEED"',
        "python train.py \\\n  --seed $(cat seed.txt)",
        "for s in 1 2; do python train.py --seed $s > $s.log & done; wait",
        f"{TRAIN} & echo $! > pid; tail -f log",
        "cd src; ./wrapper-that-execs.sh",
    ],
)
def test_a_script_that_ends_with_the_training(script):
    assert not goes_on_after(script, ARGV)


@pytest.mark.parametrize(
    "script",
    [
        f"{TRAIN} && rm -r out",
        f"{TRAIN} || {TRAIN}",
        f"{TRAIN}\npython evaluate.py",
        f"{TRAIN}\npython train.py --seed 3",
        f"while ! {TRAIN}; do sleep 5; done",
        f"while true\ndo\n  {TRAIN} && break\ndone",
        "for s in 1 2 3; do python train.py --seed $s; done",
        f"foreach s (1 2)\n{TRAIN}\nend",
        f"trap 'rm -r out' EXIT\n{TRAIN}",
        f"train() {{ {TRAIN}; }}\ntrain; train",
        f"{TRAIN} & wait; rm -r out",
        f"while true; do wait; {TRAIN} & done",
        f"{TRAIN} & while kill -0 $!; do sleep 1; done; rm -r out",
        f"{TRAIN}; echo done > FINISHED",
        f"{TRAIN}; echo $(rm -r out)",
        f"{TRAIN}; sudo shutdown now",
        '"$@"; python evaluate.py',
        "./wrapper-that-execs.sh; rm -r out",
        "",
    ],
)
def test_a_script_that_goes_on(script):
    assert goes_on_after(script, ARGV)
