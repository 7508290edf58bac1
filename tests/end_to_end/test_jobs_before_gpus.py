"""Jobs that hold GPUs without using them yet, under real Slurm and Grid Engine."""

import asyncio
import signal

import pytest

from tests.standins.nvml import Gpu, NvmlStandIn
from tests.support.processes import until
from tests.support.serve import Served

pytestmark = pytest.mark.heavy

SCHEDULERS = [("slurm", ["-w", "gpu1", "--gres=gpu:3"]), ("grid_engine", ["-l", "gpu=3"])]
IMPORT_ERROR = "/usr/bin/python3 -c 'import flash_attn'"
CAUSE = "No module named 'flash_attn'"
THREE_GRANTED = ["granted", "granted", "granted", "free"]


def waits_for(name):
    return f"echo preparing; until [ -e {name} ]; do sleep 0.1; done"


async def has_statuses(lab, node, expected):
    async def matches():
        return await lab.statuses(node) == expected

    await until(matches, 60)


async def is_empty(bot):
    return await bot.get("/v1/runs") == []


@pytest.mark.parametrize(("scheduler", "options"), SCHEDULERS)
async def test_a_job_that_dies_before_it_uses_its_gpus(request, site, scheduler, options):
    cluster = request.getfixturevalue(scheduler)
    lab, node = await site(cluster, {"rules.stall.after": 1}), cluster.nodes[0]
    cluster.submit(f"{waits_for('go')}; {IMPORT_ERROR}")  # it has no GPUs
    # The error goes to a file that the scheduler does not know of.
    job = cluster.submit(f"({waits_for('go')}; {IMPORT_ERROR}) >own.log 2>&1", *options)
    run = await lab.bot.run_where(lambda run: str(cluster.folder / "own.log") in run["logs"])
    assert (run["job"], run["user"], run["nodes"]) == (job, "nobody", [node])
    assert run["before_gpus"]
    await has_statuses(lab, node, THREE_GRANTED)
    overview = (await lab.bot.cli("gpus")).stdout
    assert overview.count("granted") == 3 and overview.count(f"({job})") == 1
    assert len(await lab.bot.get("/v1/runs")) == 1
    await asyncio.sleep(2)
    assert "stalled" not in lab.bot.output

    (cluster.folder / "go").touch()
    await lab.bot.prints(CAUSE)
    await has_statuses(lab, node, ["free"] * 4)
    await asyncio.sleep(2)
    assert lab.bot.output.count("has failed") == 1
    assert await is_empty(lab.bot)


async def test_a_job_stays_one_run_through_its_trainings(slurm, site):
    lab = await site(slurm, collectors=2)
    train = f"srun {lab.toy} --steps 20 --wait_for"
    script = f"{waits_for('go')}; {train} one; {waits_for('next')}; {train} two"
    job = slurm.submit(script, "-N2", "--gres=gpu:1")
    first = await lab.bot.run_where(lambda run: run["pids"] and len(run["nodes"]) == 2)
    for gate, name, endings in [("go", "one", 1), ("next", "two", 2)]:
        (slurm.folder / gate).touch()
        await lab.place_job(job, ranks=2)
        run = await lab.bot.run_where(lambda run: len(run["gpus"]) == 2)
        assert (run["run"] == first["run"]) == (name == "one")
        assert not run["before_gpus"] and len(await lab.bot.get("/v1/runs")) == 1
        await lab.bot.run_where(lambda run: run["logs"])
        (slurm.folder / name).touch()
        await until(lambda n=endings: lab.bot.output.count("has finished") == n, 60)
        for node in slurm.nodes:
            lab.place(node)
        await asyncio.sleep(2)
        assert await is_empty(lab.bot)
    await until(lambda: slurm.state(job) == "COMPLETED")
    await asyncio.sleep(2)
    assert lab.bot.output.count("nobody's") == 2, lab.bot.output


async def test_array_tasks_are_cancelled_and_requeued_one_by_one(slurm, site):
    lab = await site(slurm, collectors=2)
    array = slurm.submit(waits_for("go"), "--array=1-3", "--gres=gpu:1")
    tasks = [f"{array}_{number}" for number in (1, 2, 3)]
    for task in tasks:
        await lab.bot.run_where(lambda run, task=task: run["job"] == task and run["pids"])
    cancel = await lab.bot.cli("cancel", tasks[0], "--now")
    assert cancel.returncode == 0, cancel.stderr
    slurm.command("scontrol", "requeue", tasks[1])
    await lab.bot.prints("requeued", 60)

    async def only_the_last_is_left():
        return [run["job"] for run in await lab.bot.get("/v1/runs")] == tasks[2:]

    await until(only_the_last_is_left, 60)
    assert [slurm.state(task) == "RUNNING" for task in tasks] == [False, False, True]
    # Slurm sets a two-minute wait when the old attempt has completed, over any earlier start time.
    # It also fails an attempt that starts in the second in which the last one ended.
    await until(lambda: slurm.state(tasks[1]) == "PENDING", 60)
    await asyncio.sleep(2)
    slurm.command("scontrol", "update", f"JobId={tasks[1]}", "StartTime=now")
    await lab.bot.run_where(lambda run: run["job"] == tasks[1] and run["pids"])
    assert "failed" not in lab.bot.output


async def test_an_idle_allocation_is_listed_and_ends_in_silence(slurm, site):
    lab = await site(slurm, {"rules.stall.after": 1})
    shell = ["salloc", "-w", "gpu1", "--gres=gpu:3", "sh", "-c", f"{waits_for('go')}; exit 1"]
    allocation = asyncio.create_task(asyncio.to_thread(slurm.command, *shell, check=False))
    await lab.bot.run_where(lambda run: run["before_gpus"])
    await has_statuses(lab, "gpu1", THREE_GRANTED)
    await asyncio.sleep(2)
    (slurm.folder / "go").touch()
    await allocation
    await until(lambda: is_empty(lab.bot), 60)
    await asyncio.sleep(1)
    assert "root's" not in lab.bot.output


async def test_one_machine_reads_the_log_of_a_job_that_no_poll_saw_running(
    slurm, children, tmp_path
):
    driver = NvmlStandIn(tmp_path / "driver")
    driver.set([Gpu()] * 4)
    bot = await Served(children, tmp_path, env=slurm.env | driver.env).start()
    held = slurm.submit("true", "--hold")

    async def has_polled():
        return held in (await bot.cli("cancel")).stdout

    await until(has_polled, 60)
    bot.process.send_signal(signal.SIGSTOP)
    # Neither its name nor the path of its log is UTF-8.
    job = slurm.submit(IMPORT_ERROR, "-w", "gpu1", "--gres=gpu:3", "-Jcaf\udce9", "-o%x.out")
    await until(lambda: slurm.state(job) == "FAILED", 60)
    bot.process.send_signal(signal.SIGCONT)
    await bot.prints(CAUSE)
    await asyncio.sleep(2)
    assert bot.output.count("has failed") == 1
