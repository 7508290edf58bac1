"""Cancelling under a real Slurm."""

import asyncio
import re

import pytest

from tests.support.processes import until
from tests.support.serve import gpuward, slack_settings

pytestmark = pytest.mark.heavy

SAVES = "--on_sigterm save --output_dir out-$SLURM_JOB_ID"


async def test_one_array_task_and_one_pending_job_go_and_their_siblings_stay(slurm, site):
    lab = await site(slurm)
    options = ["--array=1-3", "-w", "gpu1", "--gres=gpu:1"]
    array = slurm.submit(f"{lab.toy} {SAVES}; sleep 600", *options)
    held, other_held = (slurm.submit("sleep 600", "--hold") for _ in range(2))
    tasks = [f"{array}_{number}" for number in (1, 2, 3)]
    lab.place("gpu1", *[[(await lab.ranks_of(task))[0].pid] for task in tasks])
    # The last task's own number is the array's, which to scancel means every task.
    await lab.bot.run_where(lambda run: run["job"] == tasks[2] and run["step"])
    assert re.search(rf"{held} .* pending", (await lab.bot.cli("cancel")).stdout)

    assert (await lab.bot.cli("cancel", tasks[2], "--save")).returncode == 0
    assert (await lab.bot.cli("cancel", held, "--now")).returncode == 0
    states = [slurm.state(each) for each in (*tasks, held, other_held)]
    assert states == ["RUNNING", "RUNNING", "CANCELLED", "CANCELLED", "PENDING"]
    assert len(await lab.bot.get("/v1/runs")) == 2


async def test_two_nodes_are_signalled_together_or_not_at_all(slurm, site):
    lab = await site(slurm, collectors=2)
    job = slurm.submit(f"srun {lab.toy} --on_sigterm save --output_dir out", "-N2", "--gres=gpu:1")
    await lab.place_job(job, ranks=2)
    await lab.bot.run_where(lambda run: run["step"] and len(run["nodes"]) == 2)
    lab.collectors["gpu2"].kill()
    await asyncio.sleep(0.5)
    refused = await lab.bot.cli("cancel", job, "--save")
    assert "gpu2 is unreachable" in refused.stderr
    assert "got SIGTERM" not in (slurm.folder / f"slurm-{job}.out").read_text()

    lab.collect("gpu2")

    async def cancelled():
        return "has left the queue" in (await lab.bot.cli("cancel", job, "--save")).stdout

    await until(cancelled, 60)
    assert (slurm.folder / f"slurm-{job}.out").read_text().count("got SIGTERM") == 2


async def test_a_node_that_was_lost_before_the_job_began_is_not_left_out(slurm, site):
    lab = await site(slurm, collectors=2)
    lab.collectors["gpu2"].kill()
    job = slurm.submit(f"srun {lab.toy} {SAVES}", "-N2", "--gres=gpu:1")
    await lab.place_job(job, ranks=2)
    await lab.bot.run_where()

    async def refused():  # once the scheduler has reported the job
        return "gpu2 is unreachable" in (await lab.bot.cli("cancel", job)).stderr

    await until(refused, 60)


async def test_another_nodes_job_with_the_same_output_folder_does_not_end_the_wait(slurm, site):
    lab = await site(slurm, collectors=2)
    never, saver = (
        slurm.submit(f"{lab.toy} --output_dir out {options}", "-w", node, "--gres=gpu:1")
        for node, options in (("gpu1", ""), ("gpu2", "--save_every 20 --wait_for go"))
    )
    for node, job in (("gpu1", never), ("gpu2", saver)):
        lab.place(node, [(await lab.ranks_of(job))[0].pid])
        await lab.bot.run_where(lambda run, job=job: run["job"] == job and run["output_dirs"])
    await lab.bot.run_where(lambda run: (run["step"] or 0) > 200)
    lab.bot.type(f"/cancel {never}")
    lab.bot.type("next")
    await lab.bot.prints("after its next checkpoint")
    await lab.bot.run_where(lambda run: run["job"] == never and not run["output_dirs"])
    (slurm.folder / "go").touch()
    await until((slurm.folder / "out/checkpoint-100").exists, 60)
    assert slurm.state(never) == "RUNNING"


async def test_a_job_with_two_trainings_ends_only_on_a_confirmation_that_lists_them(slurm, site):
    lab = await site(slurm)
    script = " & ".join(f"{lab.toy} --run_name {name} > {name}.log" for name in "abc") + "; wait"
    job = slurm.submit(script, "-w", "gpu1", "--gres=gpu:3")
    await lab.place_job(job, ranks=3)
    for name in "abc":
        await lab.bot.run_where(lambda run, name=name: run["name"] == name and run["step"])
    assert (await lab.bot.cli("cancel", "a", "--now")).returncode == 0
    assert slurm.state(job) == "RUNNING"

    result = await lab.bot.cli("cancel", job, stdin="1\n")
    assert "This stops 2 trainings" in result.stdout and "has left the queue" in result.stdout
    assert slurm.state(job) in ("CANCELLED", "FAILED", "COMPLETED")


async def test_a_stale_button_does_not_hit_a_requeued_job(slurm, site, slack):
    lab = await site(slurm, slack_settings(slack))
    job = slurm.submit(lab.toy, "--requeue", "-w", "gpu1", "--gres=gpu:1")
    await lab.place_job(job)
    await lab.bot.run_where()
    question = await (await slack.command("/cancel", job, "U2")).wait("Cancel")
    slurm.command("scontrol", "requeue", job)
    await until(lambda: slurm.state(job) == "PENDING", 60)
    await slack.click(question, "Cancel now", "U2")
    await until(
        lambda: re.search("already ended|requeued", question.text), what=lambda: question.text
    )
    assert slurm.state(job) == "PENDING"
    audit = await (await slack.command("/gpus", "audit", "U2")).wait()
    assert re.search("nobody, on .*: (was refused|asked for)", audit.text)


@pytest.mark.parametrize("launch", ["", "srun "])
async def test_from_a_login_node_it_stops_after_a_checkpoint_and_starts_no_other(
    slurm, site, launch
):
    lab = await site(slurm, collectors=0)
    train = f"{launch}{lab.toy} --on_sigterm half_save --output_dir out --save_every 100"
    job = slurm.submit(f"trap '' TERM; {train}", user="root")
    await lab.bot.run_where()
    asked = await lab.bot.cli("cancel", job)
    assert "[1] Cancel after next checkpoint   [2] Cancel now\n" in asked.stdout
    result = await lab.bot.cli("cancel", job, "--after-checkpoint")
    assert re.search(r"Checkpoint: \S+00 ", result.stdout), result.stdout
    assert slurm.state(job) != "RUNNING"
    assert not list(slurm.folder.glob("out/*/checkpoint-is-incomplete.txt"))


def epochs(seconds, path, count=7):
    line = f'echo "Epoch $n | Time {seconds} s | Train-Loss 0.5" >> {path}'
    return f"mkdir -p $(dirname {path}); for n in $(seq {count}); do {line}; done"


async def watch(slurm, job, *options):
    gate = ["--log", "out/**/train.log", "--interval", "0.25", *options]
    return await gpuward("watch", "--job", job, *gate, cwd=slurm.folder, env=slurm.env | _PATH)


_PATH = {"PATH": "/usr/bin:/bin"}
GATE = ("--keep-under", "45s", "--cancel-over", "50s")


@pytest.mark.parametrize(("earlier", "own", "status"), [(60, 41.2, 0), (41.2, 60, 1)])
async def test_the_speed_gate_goes_by_this_jobs_epochs_alone(slurm, earlier, own, status):
    slurm.command("bash", "-c", epochs(earlier, "out/a/train.log", 20))
    await asyncio.sleep(2)  # a job's start is known to the second
    job = slurm.submit(f"{epochs(own, 'out/b/train.log')}; sleep 600", user="root")
    await until((slurm.folder / "out/b/train.log").exists)
    result = await watch(slurm, job, *GATE)
    assert result.returncode == status, result.stdout
    assert (slurm.state(job) == "RUNNING") == (status == 0)


async def test_the_speed_gate_refuses_a_log_that_could_be_another_jobs(slurm):
    script = f"{epochs(60, 'out/a/train.log')}; {epochs(60, 'out/b/train.log')}; sleep 8"
    result = await watch(slurm, job := slurm.submit(script, user="root"), *GATE)
    assert "could be another job's" in result.stdout
    assert slurm.state(job) == "COMPLETED"


async def test_the_speed_gate_refuses_the_log_of_a_job_that_started_more_quickly(slurm):
    wait = "until [ -e out/b/train.log ]; do sleep 0.1; done; sleep 8"
    starting = slurm.submit(wait, user="root")
    await until(lambda: slurm.state(starting) == "RUNNING")
    slurm.submit(f"sleep 3; {epochs(60, 'out/b/train.log')}; sleep 600", user="root")
    assert "could be another job's" in (await watch(slurm, starting, *GATE)).stdout
    assert slurm.state(starting) == "COMPLETED"


async def test_a_job_that_fails_before_its_log_appears_and_sits_there_is_freed(slurm, tmp_path):
    (tmp_path / "c.toml").write_text("rules.failed.after = 1\n")
    job = slurm.submit("python3 -c 'import no_such_module'; sleep 600", user="root")
    await until(lambda: slurm.state(job) == "RUNNING")
    result = await watch(slurm, job, "--auto-cancel", "failed", "--config", tmp_path / "c.toml")
    assert result.returncode == 1
    assert "No module named" in result.stdout and "has left the queue" in result.stdout
