"""What becomes of the script that started a run."""

import signal

import psutil
import pytest

from collectors.cancel.script_pause import ScriptPauses
from collectors.host.processes import read_process
from tests.support.processes import until
from tests.support.serve import slack_settings

SAVES = "--on_sigterm save --output_dir out"


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("script", "way"),
    [
        pytest.param("{train} && rm -r out", "--save", id="it-cleans-up"),
        pytest.param("srun {train} && rm -r out", "--save", id="it-cleans-up-after-srun"),
        pytest.param("bash -c '{train}; rm -r out'; rm -r out", "--save", id="two-shells"),
        pytest.param("bash <<END && rm -r out\n{train}\nEND", "--save", id="a-here-document"),
        pytest.param("script -qfc '{train} && rm -r out' /dev/null", "--save", id="in-script"),
        pytest.param("{train} || rm -r out", "--now", id="it-acts-on-a-failure"),
    ],
)
async def test_a_jobs_script_does_not_go_on_to_its_next_command(slurm, site, script, way):
    lab = await site(slurm)
    train = f"{lab.toy} {SAVES} --save_every 10"
    job = slurm.submit(script.format(train=train), "-w", "gpu1", "--gres=gpu:1")
    after = slurm.submit("true", f"--dependency=afterok:{job}")
    await lab.place_job(job)
    await lab.bot.run_where(lambda run: run["checkpoint"])
    result = await lab.bot.cli("cancel", job, way)
    assert result.returncode == 0, result.stdout + result.stderr
    assert (slurm.folder / "out/checkpoint-10/weights.bin").exists()
    assert (slurm.state(job), slurm.state(after)) == ("CANCELLED", "PENDING")


@pytest.mark.heavy
async def test_nor_under_grid_engine(grid_engine, site):
    lab = await site(grid_engine)
    job = grid_engine.submit(f"{lab.toy} {SAVES} && rm -r out", "-l", "gpu=1")
    await lab.place_job(job)
    await lab.bot.run_where()
    assert "Saved and cancelled" in (await lab.bot.cli("cancel", job, "--save")).stdout
    assert list(grid_engine.folder.glob("out/*/weights.bin")) and grid_engine.state(job) is None


@pytest.mark.heavy
async def test_a_pause_outlasts_a_collector_and_ends_with_the_cancel(slurm, site, slack):
    lab = await site(slurm, slack_settings(slack) | {"cancel.save_timeout": 1})
    job = slurm.submit(f"{lab.toy} --on_sigterm nothing; true", "-w", "gpu1", "--gres=gpu:1")
    (rank,) = await lab.place_job(job)
    await lab.bot.run_where()
    offer = await (await slack.command("/cancel", job, "U2")).wait("Cancel")
    await slack.click(offer, "Save and cancel", "U2")
    question = await slack.wait_for("has not saved", 60, visibility="channel")
    lab.collectors["gpu1"].terminate()
    await until(lambda: lab.collectors["gpu1"].poll() is not None)
    assert rank.parent().status() == psutil.STATUS_STOPPED
    rank.parent().resume()  # so that the next pause shows that the new collector is asked
    lab.collect("gpu1")
    await until(lambda: rank.parent().status() == psutil.STATUS_STOPPED, 60)
    await slack.click(question, "Call it off", "U2")
    await until(lambda: rank.parent().status() != psutil.STATUS_STOPPED, 60)


@pytest.mark.heavy
async def test_calling_it_off_leaves_no_wrapper_stopped(slurm, site, slack):
    lab = await site(slurm, slack_settings(slack) | {"cancel.save_timeout": 1})
    script = f"script -qfc '{lab.toy} --on_sigterm nothing; true' /dev/null; true"
    job = slurm.submit(script, "-w", "gpu1", "--gres=gpu:1")
    (rank,) = await lab.place_job(job)
    await lab.bot.run_where()
    offer = await (await slack.command("/cancel", job, "U2")).wait("Cancel")
    await slack.click(offer, "Save and cancel", "U2")
    question = await slack.wait_for("has not saved", 60, visibility="channel")
    assert rank.parent().status() == psutil.STATUS_STOPPED
    await slack.click(question, "Call it off", "U2")
    await until(lambda: all(each.status() != psutil.STATUS_STOPPED for each in rank.parents()))
    log = slurm.folder / f"slurm-{job}.out"
    size = log.stat().st_size
    await until(lambda: log.stat().st_size > size)


@pytest.mark.heavy
async def test_a_shell_that_reads_the_trainers_output_is_left_to_read_it(slurm, site):
    lab = await site(slurm, {"cancel.save_timeout": 1})
    script = f"while read -r line; do echo $line; done < <({lab.toy} --on_sigterm nothing)"
    job = slurm.submit(f"#!/bin/bash\n{script}", "-w", "gpu1", "--gres=gpu:1")
    await lab.place_job(job)
    await lab.bot.run_where(lambda run: True)
    assert "has not saved" in (await lab.bot.cli("cancel", job, "--save")).stdout
    log = slurm.folder / f"slurm-{job}.out"
    size = log.stat().st_size
    await until(lambda: log.stat().st_size > size)


async def test_a_pause_lapses_unless_it_is_asked_for_again(children):
    now, child = 0, children.start(["sleep", "600"])
    shell, pauses = read_process(child.pid).id, ScriptPauses(lambda: now)
    for now in (0, 80):  # noqa: B007
        pauses.pause([shell])
    await until(lambda: psutil.Process(child.pid).status() == psutil.STATUS_STOPPED)
    child.terminate()  # which waits for the pause to end
    now = 160
    pauses.resume_lapsed()
    assert psutil.Process(child.pid).status() == psutil.STATUS_STOPPED
    now = 171
    pauses.resume_lapsed()
    assert child.wait(20) == -signal.SIGTERM


@pytest.mark.heavy
async def test_outside_a_job_the_report_names_a_script_that_may_start_it_again(machine):
    bot = await machine.serve()
    loop = f"until {machine.command('toy_train.py', '>t.log')}; do sleep 600; done"
    shell = machine.children.start(loop, cwd=machine.folder)
    (rank,) = await machine.below(shell)
    machine.place([rank])
    await bot.run_where()
    result = await bot.cli("cancel", rank, "--now")
    assert f"The script that started it (gpu1:{shell.pid}) carries on" in result.stdout
    assert psutil.Process(shell.pid).status() != psutil.STATUS_STOPPED
