"""What the collector makes of real processes and their files."""

import json
import re
import sys

import pytest

from tests.standins.nvml import Gpu
from tests.support.processes import until
from tests.support.serve import BIN, STANDINS, gpuward, slack_settings

pytestmark = pytest.mark.heavy


async def test_a_crash_is_reported_with_its_error_and_only_the_owner_gets_the_log(machine, slack):
    bot = await machine.serve(slack_settings(slack), "--record", machine.folder / "events.jsonl")
    trainer = machine.start("toy_train.py", "--wait_for go --crash_at 30")
    machine.place([trainer.pid])
    await bot.run_where(lambda run: run["logs"])
    (machine.folder / "go").touch()
    alert = await slack.wait_for("has failed", 30)
    assert "cuda_oom" in alert.text and "Tried to allocate 2.00 GiB" in alert.text

    await (await slack.click(alert, "Log", "U2")).wait("not allowed")
    log = await (await slack.click(alert, "Log")).wait("last lines")
    assert (log.visibility, len(alert.revisions)) == ("ephemeral", 1)
    assert "step 30/100000" in log.text

    replayed = await gpuward("replay", "--json", machine.folder / "events.jsonl")
    assert [json.loads(line)["rule"] for line in replayed.stdout.splitlines()] == ["failed"]


@pytest.mark.skipif(not (BIN / "py-spy").exists(), reason="needs py-spy")
async def test_the_log_says_at_which_line_a_rank_is_stuck(machine):
    bot = await machine.serve()
    trainer = machine.start("toy_train.py", "--hang_at 3")
    machine.place([trainer.pid])
    await bot.run_where(lambda run: run["step"] == 3)
    shown = (await bot.cli("gpus", f"log {trainer.pid}")).stdout
    line = int(re.search(rf"pid {trainer.pid} at <module> \(toy_train.py:(\d+)\)", shown)[1])
    assert "sleep(3600)" in (STANDINS / "toy_train.py").read_text().splitlines()[line - 1]


@pytest.mark.parametrize(
    ("metrics_first", "options", "expected"),
    [
        pytest.param(False, "--steps 20", "has finished", id="last-step"),
        pytest.param(False, "--exit_at 20 --final_metrics", "accuracy 0.75", id="final-metrics"),
        pytest.param(True, "--exit_at 20", "has ended", id="an-earlier-runs-metrics"),
    ],
)
async def test_only_evidence_makes_a_run_finished(machine, metrics_first, options, expected):
    (machine.folder / "out").mkdir()
    if metrics_first:
        (machine.folder / "out/final_metrics.json").write_text('{"accuracy": 0.1}')
    bot = await machine.serve()
    trainer = machine.start("toy_train.py", f"--output_dir out --wait_for go {options}")
    machine.place([trainer.pid])
    await bot.run_where(lambda run: run["logs"])
    (machine.folder / "go").touch()
    await bot.prints(expected)


async def test_with_no_log_and_no_named_folder_checkpoints_give_the_step(machine):
    bot = await machine.serve()
    command = machine.command("toy_train.py", "--saves_to deep/run --save_every 10 --hang_at 25")
    trainer = machine.children.start(f"exec {command}", cwd=machine.folder)
    machine.place([trainer.pid])
    run = await bot.run_where(lambda run: run["step"] == 20)
    assert run["output_dirs"] == [str(machine.folder / "deep/run")]
    assert "No log can be read" in (await bot.cli("gpus", trainer.pid)).stdout

    inspected = json.loads((await gpuward("inspect", "--json", trainer.pid)).stdout)
    assert [each["step"] for each in inspected["checkpoints"]] == [10, 20]
    assert (inspected["ranks"], inspected["on_sigterm"]) == ([trainer.pid], "dies")
    assert json.loads((await gpuward("inspect", "--json", machine.folder)).stdout)["step"] == 20


async def test_runs_in_one_folder_do_not_take_each_others_checkpoints_or_steps(machine):
    bot = await machine.serve()
    saver = machine.start("toy_train.py", "--wait_for go --saves_to a --save_every 20", log="a.log")
    other = machine.start("toy_train.py", "--hang_at 2", log="b.log")
    twins = [machine.start("toy_train.py", "--wait_for go", log="both.log") for _ in range(2)]
    machine.place([saver.pid], [other.pid], *([twin.pid] for twin in twins))
    await bot.run_where(lambda run: run["step"] == 2)
    for twin in twins:
        await bot.run_where(lambda run, pid=twin.pid: run["logs"] and pid in run["pids"])
    (machine.folder / "go").touch()
    await bot.run_where(lambda run: run["checkpoint"] and run["checkpoint"]["step"] >= 40)
    runs = {run["pids"][0]: run for run in await bot.get("/v1/runs")}
    assert [pid for pid, run in runs.items() if run["checkpoint"]] == [saver.pid]
    assert "Other runs write to" in (await bot.cli("gpus", twins[0].pid)).stdout


async def test_a_save_is_verified_though_its_folder_was_never_named(machine):
    bot = await machine.serve({"collector.interval": 2})
    trainer = machine.start("toy_train.py", "--saves_to runs/a --on_sigterm save")
    machine.place([trainer.pid])
    await bot.run_where()
    result = await bot.cli("cancel", trainer.pid, "--save")
    assert f"Checkpoint: {machine.folder}/runs/a/checkpoint-" in result.stdout


@pytest.mark.parametrize(
    "path", ["logs/run.log", "wandb/run-20260101_000000-abc/files/output.log"], ids=["own", "wandb"]
)
async def test_a_run_in_a_terminal_is_followed_through_a_log_that_it_keeps(machine, path):
    log = machine.folder / path
    log.parent.mkdir(parents=True)
    held = log.with_name("debug.log") if "wandb" in path else log
    bot = await machine.serve()
    script = f"import time; f = open('{held}', 'a'); time.sleep(600)"
    trainer = machine.children.start([sys.executable, "-c", script], cwd=machine.folder)
    log.write_text("step 7 loss 1.5\n")
    machine.place([trainer.pid])
    await bot.run_where(lambda run: run["step"] == 7)


async def test_an_xid_and_a_lost_gpu_are_one_alert(machine):
    bot = await machine.serve()
    await until(lambda: bot.get("/v1/gpus"))
    machine.nvml.xid(0, 79)
    await bot.prints("reported Xid 79")
    machine.nvml.set([Gpu(fail={"*": "GPU_IS_LOST"})])
    await bot.prints("is lost")
    assert [alert["rule"] for alert in await bot.get("/v1/alerts")] == ["gpu_fault"]
