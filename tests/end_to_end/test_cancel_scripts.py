"""What becomes of the script that started a run."""

import signal

import psutil
import pytest

from collectors.host.processes import read_process
from collectors.pauses import Pauses
from tests.support.processes import until

SAVES = "--on_sigterm save --output_dir out"


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("script", "way"),
    [
        pytest.param("{train} && rm -r out", "--save", id="it-cleans-up"),
        pytest.param("srun {train} && rm -r out", "--save", id="it-cleans-up-after-srun"),
        pytest.param("bash -c '{train}; rm -r out'; rm -r out", "--save", id="two-shells"),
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
async def test_a_collector_that_stops_leaves_no_script_paused(slurm, site):
    lab = await site(slurm, {"cancel.save_timeout": 1})
    job = slurm.submit(f"{lab.toy} --on_sigterm nothing; true", "-w", "gpu1", "--gres=gpu:1")
    (rank,) = await lab.place_job(job)
    await lab.bot.run_where()
    assert "has not saved" in (await lab.bot.cli("cancel", job, "--save")).stdout
    assert rank.parent().status() == psutil.STATUS_STOPPED
    lab.collectors["gpu1"].kill()
    lab.bot.kill()  # so that only the collector's own record tells it of the pause
    lab.collect("gpu1")
    collector = psutil.Process(lab.collectors["gpu1"].pid)
    await until(collector.children, 60)  # it has begun to read the driver
    collector.terminate()
    await until(lambda: rank.parent().status() != psutil.STATUS_STOPPED)


async def test_a_pause_lapses_unless_it_is_asked_for_again(children):
    now, child = 0, children.start(["sleep", "600"])
    shell, pauses = read_process(child.pid).id, Pauses(lambda: now)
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
