import asyncio
import pwd
import time
from pathlib import Path

import pytest

from collectors.host.processes import ancestors, read_process
from collectors.schedulers.base import SchedulerError
from collectors.schedulers.commands import local_command, with_site
from collectors.schedulers.find import find_scheduler
from collectors.schedulers.membership import membership
from collectors.schedulers.slurm import Slurm
from tests.support.processes import until

pytestmark = pytest.mark.heavy

WAIT = "exec sleep 300"
FORGERY = "a b|c\n     Nodes=gpu1 CPU_IDs=0 Mem=0 GRES=gpu:8\n\nJobId={} JobName=victim\n"


def client(slurm, env=None, run=local_command, **options):
    return Slurm(with_site(run, None, slurm.env | (env or {})), **options)


async def reach(slurm, state, *ids):
    await until(lambda: all(slurm.state(each) == state for each in ids), 60)


async def jobs(scheduler):
    return {job.id: job for job in (await scheduler.queue()).jobs}


async def test_jobs_have_their_owners_grants_limits_and_real_logs(slurm):
    split = slurm.submit(WAIT, "--gpus=5", "-t", "10", "-o", "%x-%4j-%%.out", "-e", "e-%J", "-Ja%j")
    array = slurm.submit(WAIT, "--array=1-9:2%2", "--gres=gpu:a100:1", user="daemon")
    plain = slurm.submit(WAIT, "-w", "gpu1", "-o", "/dev/null")
    await reach(slurm, "RUNNING", split, f"{array}_1", f"{array}_3", plain)
    scheduler = client(slurm, {"SQUEUE_USERS": "root", "SQUEUE_NAMES": "x", "TZ": "XXX-9"})

    found = await jobs(scheduler)

    job, task = found[split], found[f"{array}_3"]
    assert (job.user, job.name, job.state) == ("nobody", "a%j", "running")
    assert sorted(job.gpus.values()) == [1, 4]
    assert abs(job.started - time.time()) < 100
    assert job.ends_by == job.started + 600
    assert job.workdir == str(slurm.folder)
    assert (len(job.logs), len(task.logs)) == (2, 1)
    await until(lambda: all(Path(log).exists() for log in job.logs + task.logs))
    assert (task.user, list(task.gpus.values()), task.ends_by) == ("daemon", [1], None)
    assert (found[plain].gpus, found[plain].logs) == ({"gpu1": 0}, [])
    assert found[f"{array}_[5,7,9]"].state == "pending"
    assert await client(slurm).job(task.aliases[0]) == task
    assert (await scheduler.job(f"{array}_7")).state == "pending"
    assert await scheduler.job("99999") is None
    assert await scheduler.job(f"{array}_2") is None
    own = await client(slurm).queue("daemon")
    assert own.only_mine and own.jobs == [job for job in found.values() if job.user == "daemon"]


async def test_many_new_jobs_cost_one_query_and_a_name_forges_nothing(slurm):
    array = slurm.submit(WAIT, "--array=1-12")
    victim = slurm.submit(WAIT, "--gres=gpu:2", "-w", "gpu1", "-J", "victim")
    forger = slurm.submit(WAIT, "-w", "gpu1", "-J", FORGERY.format(victim), user="daemon")
    await reach(slurm, "RUNNING", f"{array}_12", victim, forger)
    asked = []

    async def counting(argv, env, timeout):
        asked.extend(word for word in argv if word in ("squeue", "sinfo", "scontrol"))
        return await local_command(argv, env, timeout)

    scheduler = client(slurm, run=counting)
    found = await jobs(scheduler)
    assert (found[victim].gpus, found[forger].gpus) == ({"gpu1": 2}, {"gpu1": 0})
    assert found[forger].name == FORGERY.format(victim)
    assert all(found[f"{array}_{task}"].logs for task in range(1, 13))
    assert asked == ["squeue", "sinfo", "scontrol", "scontrol"]
    assert await jobs(scheduler) == found
    assert asked[4:] == ["squeue", "sinfo"]


async def test_final_states(slurm):
    good, bad = slurm.submit("true", "--gres=gpu:1", "-w", "gpu1"), slurm.submit("exit 3")
    held = slurm.submit("true", "--hold")
    scheduler = client(slurm)
    await scheduler.end(held, "nobody")
    await reach(slurm, "COMPLETED", good)
    await reach(slurm, "FAILED", bad)
    found = await jobs(scheduler)
    assert [found[each].state for each in (good, bad, held)] == ["finished", "failed", "cancelled"]
    assert found[good].gpus == {"gpu1": None}  # Slurm has forgotten, which is not "none"
    assert found[bad].logs == [f"{slurm.folder}/slurm-{bad}.out"]
    assert found[held].started is None


async def test_only_the_named_task_of_the_named_owner_ends(slurm):
    array = slurm.submit(WAIT, "--array=1-4")
    waiting = slurm.submit(WAIT, "--array=1-3", "--hold")
    other = slurm.submit(WAIT, user="daemon")
    await reach(slurm, "RUNNING", other, *(f"{array}_{task}" for task in range(1, 5)))
    scheduler = client(slurm, {"SCANCEL_STATE": "PENDING", "SCANCEL_NAME": "x"})
    strangers = [(f"{array}_1", "daemon"), (f"{waiting}_1", "daemon"), ("", "daemon")]
    for job_id, user in [*strangers, (waiting, "nobody")]:
        with pytest.raises(SchedulerError):
            await scheduler.end(job_id, user)

    await scheduler.end(array, "nobody")  # the last task's own number
    await scheduler.end((await scheduler.job(f"{array}_2")).aliases[0], "nobody")
    await scheduler.end(f"{waiting}_2", "nobody")
    await scheduler.end("99999", "nobody")

    await reach(slurm, "CANCELLED", f"{array}_2", f"{array}_4")
    assert {slurm.state(each) for each in (f"{array}_1", f"{array}_3", other)} == {"RUNNING"}
    assert [slurm.state(f"{waiting}_{task}") == "PENDING" for task in (1, 2, 3)] == [1, 0, 1]
    await scheduler.end((await scheduler.job(waiting)).id, "nobody")
    await until(lambda: "PENDING" not in slurm.command("squeue", "-o", "%T"))
    assert slurm.state(other) == "RUNNING"


@pytest.mark.parametrize("slurm", ["MessageTimeout=3"], indirect=True)
@pytest.mark.parametrize("outage", ["stop_controller", "freeze_controller"])
async def test_a_silent_controller_is_an_error_and_never_an_empty_queue(slurm, outage):
    job = slurm.submit(WAIT)
    await reach(slurm, "RUNNING", job)
    getattr(slurm, outage)()
    scheduler = await find_scheduler("auto", with_site(local_command, None, slurm.env), "gpu")
    assert scheduler.name == "slurm"
    with pytest.raises(SchedulerError, match="squeue failed"):
        await scheduler.queue()
    with pytest.raises(SchedulerError, match="did not answer"):
        await client(slurm, timeout=0.5).job(job)
    slurm.restart_controller()
    assert (await jobs(scheduler))[job].state == "running"


@pytest.mark.parametrize("slurm", ["PrivateData=jobs"], indirect=True)
async def test_private_jobs_and_drained_nodes(slurm):
    mine, _ = slurm.submit(WAIT, "--hold"), slurm.submit(WAIT, "--hold", user="daemon")
    slurm.command("scontrol", "update", "nodename=gpu2", "state=drain", "reason=bad fan")
    account = pwd.getpwnam("nobody")

    async def as_nobody(argv, env, timeout):
        switch = [f"--reuid={account.pw_uid}", f"--regid={account.pw_gid}", "--clear-groups"]
        return await local_command(["setpriv", *switch, *argv], env, timeout)

    queue = await client(slurm, run=as_nobody).queue()
    assert (queue.only_mine, [job.id for job in queue.jobs]) == (True, [mine])
    assert queue.nodes == {"gpu1": None, "gpu2": "drained: bad fan"}
    assert not (await client(slurm).queue()).only_mine


async def test_each_process_is_traced_to_its_job(slurm):
    (slurm.folder / "mark").write_text('echo $$ >"$1.$$.pid"; exec env $2 sleep 300')
    batch = slurm.submit("sh mark batch -i", "--requeue")
    steps = slurm.submit("srun sh mark step", "-N2")
    array = slurm.submit("sh mark task$SLURM_ARRAY_TASK_ID -i; true", "--array=1-2")
    mixed = slurm.submit(
        "#!/bin/sh\n#SBATCH -w gpu1\n#SBATCH hetjob\n#SBATCH -w gpu2 --gres=gpu:2\n"
        "srun sh mark first : sh mark second"
    )
    scheduler = client(slurm)

    async def traced(label, count=1):
        def pids():
            found = [read_process(int(x.suffixes[0][1:])) for x in slurm.folder.glob(f"{label}.*")]
            ready = [each for each in found if each and each.comm == "sleep"]
            return len(ready) == count and ready

        members = {membership(each, list(ancestors(each))) for each in await until(pids, 60)}
        (member,) = members
        queue = (await scheduler.queue()).jobs
        (job,) = [job for job in queue if member.job in (job.id, *job.aliases)]
        return job, member.step

    for label, count, expected in [
        ("batch", 1, (batch, "batch")),
        ("step", 2, (steps, "0")),
        ("task1", 1, (f"{array}_1", "batch")),
        ("task2", 1, (f"{array}_2", "batch")),
        ("first", 1, (f"{mixed}+0", "0")),
        ("second", 1, (f"{mixed}+1", "0")),
    ]:
        job, step = await traced(label, count)
        assert (job.id, step) == expected
    assert (await scheduler.job(f"{mixed}+1")).gpus == {"gpu2": 2}

    before, _ = await traced("batch")
    slurm.command("scontrol", "requeue", batch)
    await reach(slurm, "PENDING", batch)
    waiting = await scheduler.job(batch)
    assert (waiting.state, waiting.started, waiting.gpus) == ("pending", None, {})
    await asyncio.sleep(2)  # slurmd refuses a job that restarts in the second that it was ended
    slurm.command("scontrol", "update", f"jobid={batch}", "starttime=now")
    after, _ = await traced("batch")
    assert (after.id, after.started > before.started) == (batch, True)
