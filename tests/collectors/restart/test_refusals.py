"""What cannot be started again is refused with its reason, and what can be is not."""

import os
import pty
import shutil
import subprocess

import pytest

from collectors.requests import CheckResume, PlanRestart, StartAgain
from tests.support.processes import needs_root, until
from tests.support.restarts import PYTHON, RESTART, RESUME, trainers_in

HUNG = "TRAIN --save_every 2 --hang_at 3"
LOGGED = f"{HUNG} > train.log 2>&1"
RETITLE = """
import ctypes, runpy
start, end = map(int, open("/proc/self/stat").read().rpartition(")")[2].split()[45:47])
ctypes.memset(start, 0, end - start)
ctypes.memmove(start, b"trainer", 7)
runpy.run_path("train.py")
"""


async def plan_of(node, line, env=RESUME, **options):
    node.shell(line, env, **options)
    run = await node.new_run()
    await node.stuck()
    return await node.plan(run)


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        (f"{HUNG} 2>&1 | tee train.log", "pipeline"),
        (f"echo lr=3 | {LOGGED}", "standard input"),
        (f"echo lr=3 | timeout 1h {LOGGED}", "standard input"),
        (f"{LOGGED} && rm -r out", "its `bash -c` command"),
        (f"until {LOGGED}; do sleep 1; done", "would go on"),
        (f"for seed in 1 2; do {LOGGED} --seed $seed; done", "would go on"),
        (f"timeout 1h bash -c '{LOGGED}'; rm -r out", "would go on"),
        (f"seq 2 | xargs -I N {LOGGED} --seed N", "`xargs`"),
        (f"RANK=0 WORLD_SIZE=2 MASTER_ADDR=gpu2 MASTER_PORT=1 {LOGGED}", "several nodes"),
        (f"{LOGGED} --trainer.num_nodes=2", "several nodes"),
        (f"SYSTEMD_EXEC_PID=$$ exec {LOGGED}", "systemctl restart"),
        (f"GPUWARD_RESUME_ARGS= {LOGGED}", "GPUWARD_RESUME_ARGS='--resume {checkpoint}'"),
        (f'GPUWARD_RESUME_ARGS="\'" {LOGGED}', "no closing quotation"),
        (f"SLURM_JOB_ID=7 {LOGGED}", "export GPUWARD_RESUMES=1"),
        pytest.param(f"unshare --mount {LOGGED}", "container", marks=needs_root),
    ],
)
async def test_refused_while_it_lives(node, line, reason):
    assert reason in (await plan_of(node, line)).refusal
    assert trainers_in(node.folder)


@pytest.mark.parametrize(
    "line",
    [
        f"nohup {LOGGED} &",
        f"cd . && {LOGGED}; echo status $?",
        f"timeout 1h bash -c '{LOGGED}'",
        f"{LOGGED} & wait",
        f"{LOGGED} --num_nodes 207",
        f"{LOGGED} < train.py",
        f"{HUNG} > out.log 2> err.log",
    ],
)
@pytest.mark.heavy
async def test_a_harmless_wrapper_is_no_obstacle(node, line):
    assert (await plan_of(node, line)).plan.checkpoint.step == 2


@pytest.mark.parametrize("shell", ["bash", "sh"])
@pytest.mark.parametrize(("ending", "goes_on"), [("echo done", False), ("rm -r out", True)])
@pytest.mark.heavy
async def test_a_script_file_is_read(node, shell, ending, goes_on):
    training = LOGGED.replace("TRAIN", '"$PY" train.py \\\n --output_dir out')
    (node.folder / "run.sh").write_text(f"set -e\nPY={PYTHON}\nmkdir out\n{training}\n{ending}\n")
    answer = await plan_of(node, f"{shell} run.sh")
    assert ("its script `run.sh`" in (answer.refusal or "")) == goes_on
    assert (answer.plan is None) == goes_on


@pytest.mark.heavy
async def test_a_failed_run_whose_script_has_ended_can_be_restarted(node):
    script = node.shell("TRAIN --crash_at 30 > train.log 2>&1 && rm -r out")
    run = await node.new_run()
    await node.ended(run)
    script.wait()
    notes = (await node.plan(run)).plan.notes
    assert "The rest of its `bash -c` command would not be run." in notes


@pytest.mark.heavy
async def test_a_run_typed_at_a_prompt_gets_a_new_log(node):
    master, terminal = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
    node.children.start(["bash", "--norc", "-i"], env=RESUME, cwd=node.folder, **streams)
    os.write(master, f"{PYTHON} train.py --output_dir out --hang_at 30\n".encode())
    run = await node.new_run()
    await node.stuck()
    plan = (await node.plan(run)).plan
    assert any(note.endswith(f"would go to a new log, {plan.log}.") for note in plan.notes)
    assert node.log == ""

    relaunch = await node.restart(run)

    assert (relaunch.verdict, relaunch.log) == ("resumed", plan.log)
    assert node.log.startswith("step 21/")
    os.close(master)
    os.close(terminal)


@pytest.mark.heavy
@pytest.mark.skipif(not shutil.which("tmux"), reason="needs tmux")
async def test_a_run_in_a_tmux_pane_is_judged_by_its_new_log(node):
    training = "TRAIN --hang_at 70 --save_every 60 --on_resume ignore"
    node.shell(f"tmux -S tmux.sock -f /dev/null new-session -d '{training}; exec bash'")
    run = await node.new_run()
    await node.stuck()
    relaunch = await node.restart(run)
    assert (relaunch.verdict, node.saves) == ("from_start", ["checkpoint-60"])
    assert node.log.startswith("step 1/")


@pytest.mark.heavy
async def test_a_pipe_that_a_program_feeds_cannot_be_given_back(node):
    answer = await plan_of(node, f"exec {LOGGED}", stdin=subprocess.PIPE)
    assert "standard input" in answer.refusal


@pytest.mark.heavy
async def test_a_wiped_command_line_is_refused(node):
    (node.folder / "titled.py").write_text(RETITLE)
    process = node.shell(f"exec {LOGGED.replace('TRAIN', f'{PYTHON} titled.py --output_dir out')}")
    await node.stuck()
    node.gpus.more_pids.append(process.pid)
    assert "overwritten" in (await node.plan(await node.new_run())).refusal


@pytest.mark.heavy
async def test_a_notebook_is_refused(node):
    shutil.copy(node.folder / "train.py", node.folder / "ipykernel_train.py")
    line = LOGGED.replace("TRAIN", f"{PYTHON} ipykernel_train.py --output_dir out")
    assert "notebook" in (await plan_of(node, line)).refusal


@pytest.mark.heavy
async def test_a_script_that_is_gone_is_refused(node):
    run = await node.train("--save_every 2 --hang_at 3")
    (node.folder / "train.py").unlink()
    assert (await node.plan(run)).refusal == f"its script {node.folder}/train.py is gone"


@pytest.mark.heavy
async def test_a_run_without_a_checkpoint_is_not_started(node):
    run = await node.train("--hang_at 3")
    await node.kill(run)
    assert "no complete checkpoint" in (await node.start(run)).refusal
    assert len(node.starts) == 1


async def test_a_live_run_is_not_started(node):
    run = await node.train("--save_every 2 --hang_at 3")
    assert "still running" in (await node.start(run)).refusal
    assert "no record" in (await node.ask(CheckResume, run, cancel=RESTART)).refusal


@pytest.mark.parametrize(
    ("options", "is_same"),
    [
        ("--output_dir out --save_every 2 --hang_at 3 --gate gate --resume", True),
        ("--output_dir=./out --gate gate --lr 3", True),
        ("--output_dir other --save_every 2 --hang_at 3 --gate gate", False),
    ],
)
@pytest.mark.heavy
async def test_a_training_that_its_owner_has_started_again_is_not_doubled(node, options, is_same):
    run = await node.train("--save_every 2 --hang_at 3 --gate gate")
    await node.kill(run)
    (node.folder / "gate").touch()
    by_hand = node.shell(f"exec {PYTHON} train.py {options} > again.log 2>&1", {"OTHER": "1"})
    await until(lambda: trainers_in(node.folder))
    expected = f"the same training is already running, as pid {by_hand.pid}" if is_same else None
    assert (await node.start(run)).refusal == expected


async def test_a_node_that_forbids_cancels_refuses_all_and_records_nothing(node):
    await node.stop_collecting()
    node.collect(allow_cancel=False)
    run = await node.train("--save_every 2 --hang_at 3")
    for kind in (PlanRestart, StartAgain, CheckResume):
        answer = await node.ask(kind, run, cancel=RESTART)
        assert answer.refusal == "gpu1 is set to refuse cancels"
    assert not node.state_dir.exists()
