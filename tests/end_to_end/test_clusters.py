"""The bot and remote collectors over real Slurm, Grid Engine and sshd."""

import asyncio
import re

import pytest

from tests.support.processes import until

pytestmark = pytest.mark.heavy


async def test_a_two_node_job_is_one_run_that_a_stopped_controller_does_not_end(slurm, site):
    lab = await site(slurm, collectors=2)
    job = slurm.submit(f"srun {lab.toy} --hang_at 30", "-N2", "--gres=gpu:1", "-J", "two nodes")
    await lab.place_job(job, ranks=2)
    run = await lab.bot.run_where(lambda run: run["step"] == 30 and len(run["nodes"]) == 2)
    assert (run["user"], run["job"], run["name"]) == ("nobody", job, "two nodes")
    assert set(run["logs"]) == {str(slurm.folder / f"slurm-{job}.out")}  # srun pipes it there
    assert len(await lab.bot.get("/v1/runs")) == 1

    slurm.stop_controller()
    await lab.bot.prints("The scheduler does not answer", 60)
    await asyncio.sleep(2)
    assert [each["run"] for each in await lab.bot.get("/v1/runs")] == [run["run"]]
    assert await lab.bot.get("/v1/alerts") == []


@pytest.mark.parametrize(
    ("scheduler", "options"),
    [("slurm", ["-w", "gpu1", "--gres=gpu:1"]), ("grid_engine", ["-l", "gpu=1"])],
)
async def test_a_job_that_strays_onto_anothers_gpu(request, site, scheduler, options):
    cluster = request.getfixturevalue(scheduler)
    lab = await site(cluster, {"rules.clash.after": 1, "rules.overuse.after": 1})
    first, second = (cluster.submit(lab.toy, *options, user=user) for user in cluster.users)
    (one,), (other,) = await lab.ranks_of(first), await lab.ranks_of(second)
    lab.place(cluster.nodes[0], [one.pid, other.pid], [other.pid])
    await lab.bot.prints("GPU clash")
    assert f"(job {first})" in lab.bot.output and f"(job {second})" in lab.bot.output
    node = cluster.nodes[0]
    await lab.bot.prints(
        f"daemon is using more GPUs than requested on {node}: 2 used / 1 requested"
    )
    assert "nobody is" not in lab.bot.output


async def test_a_log_is_followed_through_srun(slurm, site):
    lab = await site(slurm)
    srun = "srun --overlap --gres=gpu:1"
    lines = {
        "a.log": f"{srun} {lab.toy} --hang_at 1 > a.log",
        "b.log": f"{srun} {lab.toy} --hang_at 2 | tee b.log > /dev/null",
        "c.log": f"{srun} --output=c.log {lab.toy} --hang_at 3",
    }
    job = slurm.submit(" & ".join(lines.values()) + "; wait", "-w", "gpu1", "--gres=gpu:3")
    await lab.place_job(job, ranks=3)
    for step, name in enumerate(lines, start=1):
        # Both are in the condition, because the other runs pass through this step too.
        log = str(slurm.folder / name)
        await lab.bot.run_where(
            lambda run, s=step, log=log: run["step"] == s and log in run["logs"]
        )


async def test_the_scheduler_says_why_a_silent_run_ended(slurm, site):
    lab = await site(slurm)
    job = slurm.submit(f"{lab.toy} --hang_at 5", "-w", "gpu1", "--gres=gpu:1")
    (rank,) = await lab.place_job(job)
    await lab.bot.run_where(lambda run: run["step"] == 5)
    rank.terminate()
    await lab.bot.prints("has failed on gpu1")


async def test_a_login_node_follows_ones_own_jobs_through_their_logs(slurm, site):
    lab = await site(slurm, {"rules.stall.after": 2}, collectors=0)
    slurm.submit(lab.toy, user="nobody")
    job = slurm.submit(f"{lab.toy} --output_dir out --save_every 40 --hang_at 130", user="root")
    await lab.bot.prints("has stalled on gpu")
    (run,) = await lab.bot.get("/v1/runs")
    assert (run["job"], run["step"], run["checkpoint"]["step"]) == (job, 130, 120)
    assert re.fullmatch(r"gpu\d", *run["nodes"])
    slurm.command("scancel", job)
    await lab.bot.prints("The run was cancelled.")
    await until(lambda: slurm.state(job) == "CANCELLED")
