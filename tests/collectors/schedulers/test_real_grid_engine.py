import time
from pathlib import Path

import psutil
import pytest

from collectors.config import CollectorSettings
from collectors.host.processes import ancestors, read_process
from collectors.schedulers.base import SchedulerError
from collectors.schedulers.commands import local_command, with_site
from collectors.schedulers.find import find_scheduler
from collectors.schedulers.gridengine import GridEngine
from collectors.schedulers.membership import membership
from collectors.schedulers.poller import JobPoller
from tests.support.processes import until

pytestmark = pytest.mark.heavy

WAIT = "exec sleep 300"


def client(cluster, resource="gpu", run=local_command, **options):
    return GridEngine(with_site(run, None, cluster.env | {"TZ": "XXX-9"}), resource, **options)


async def reach(cluster, state, *ids):
    await until(lambda: all(cluster.state(each) == state for each in ids), 60)


async def jobs(scheduler):
    return {job.id: job for job in (await scheduler.queue()).jobs}


async def test_jobs_have_their_owners_grants_limits_and_real_logs(grid_engine):
    cluster = grid_engine
    cluster.command("mkdir", "logs", user="daemon")
    cluster.command("qconf", "-mattr", "queue", "h_rt", "50:00:00", "gpu.q")
    two = ("-pe", "smp", "2")
    slots = cluster.submit(WAIT, *two, "-l", "gpu=1,h_rt=600", "-N", "a<b&c", env={"X": "\x1b<"})
    whole = cluster.submit(WAIT, *two, "-l", "gpu_job=1", "-j", "y", "-o", "$JOB_ID.$TASK_ID")
    array = cluster.submit(WAIT, "-t", "1-5", "-tc", "1", "-o", "logs", user="daemon")
    await reach(cluster, "r", slots, whole, f"{array}.1")
    asked = []

    async def counting(argv, env, timeout):
        asked.append(argv[0])
        return await local_command(argv, env, timeout)

    scheduler = client(cluster, run=counting)
    found = await jobs(scheduler)
    assert asked == ["qconf", "qstat", "qstat", "sh"]
    await scheduler.queue()
    assert asked[4:] == ["qstat"]

    job, task = found[slots], found[f"{array}.1"]
    assert (job.user, job.name, job.gpus) == ("nobody", "a<b&c", {"localhost": 2})
    assert abs(job.started - time.time()) < 100
    assert (job.ends_by - job.started, task.ends_by - task.started) == (600, 50 * 3600)
    assert (job.workdir, task.user) == (str(cluster.folder), "daemon")
    assert [len(each.logs) for each in (job, found[whole], task)] == [2, 1, 2]
    await until(lambda: all(Path(x).is_file() for x in job.logs + task.logs + found[whole].logs))
    assert found[whole].gpus == {"localhost": 0}
    assert (await client(cluster, "gpu_job").job(whole)).gpus == {"localhost": 1}
    assert (await client(cluster, "ngpus").job(whole)).gpus == {"localhost": None}
    assert found[f"{array}.2-5:1"].state == "pending"
    assert await client(cluster).job(task.id) == task
    assert await scheduler.job("99999") is None
    own = await client(cluster).queue("daemon")
    assert own.only_mine and own.jobs == [job for job in found.values() if job.user == "daemon"]

    cluster.command("qmod", "-sj", whole)
    assert (await jobs(scheduler))[whole].state == "suspended"


async def test_final_states_and_a_disabled_host(grid_engine):
    cluster = grid_engine
    gate = "until [ -e go ]; do sleep 0.1; done; exit "
    good, bad, deleted = (cluster.submit(script) for script in (gate + "0", gate + "3", WAIT))
    late = cluster.submit(WAIT, "-l", "h_rt=1", "-h")
    await reach(cluster, "r", good, bad, deleted)
    scheduler = client(cluster)
    assert (await scheduler.queue()).nodes == {"localhost": None}
    (cluster.folder / "go").touch()
    cluster.command("qdel", deleted)
    cluster.command("qrls", late)
    await reach(cluster, None, good, bad, deleted, late)
    await until(lambda: cluster.command("qacct", "-j", check=False).count("exit_status") == 5)
    cluster.command("qmod", "-d", "gpu.q")

    queue = await scheduler.queue()

    states = {good: "finished", bad: "failed", deleted: "cancelled", late: "time_limit"}
    assert {job.id: job.state for job in queue.jobs} == states
    assert (await scheduler.job(bad)).logs
    assert (await client(cluster).job(bad)).state == "failed"
    assert queue.nodes == {"localhost": "disabled"}


async def test_only_the_named_task_of_the_named_owner_ends(grid_engine):
    cluster = grid_engine
    other = cluster.submit(WAIT, "-N", "sweep", user="daemon")
    array = cluster.submit(WAIT, "-t", "1-3")
    waiting = cluster.submit(WAIT, "-t", f"1-{array}", "-h")  # its last task is numbered as a job
    if int(array) > 3:
        cluster.command("qdel", f"{waiting}.3-{int(array) - 1}")
    await reach(cluster, "r", other, *(f"{array}.{task}" for task in (1, 2, 3)))
    scheduler = client(cluster)
    refused = [(f"{array}.1", "daemon"), ("sweep", "daemon"), (other, "*"), (array, "nobody")]
    for job_id, user in refused:
        with pytest.raises(SchedulerError):
            await scheduler.end(job_id, user)

    await scheduler.end(f"{waiting}.2", "nobody")
    await scheduler.end(f"{waiting}.1,{array}", "nobody")
    await scheduler.end(f"{array}.2", "nobody")
    await scheduler.end("99999", "nobody")

    await reach(cluster, None, f"{array}.2", f"{waiting}.1", f"{waiting}.{array}")
    assert {cluster.state(each) for each in (f"{array}.1", f"{array}.3", other)} == {"r"}
    assert (await scheduler.job(f"{array}.2")).state == "cancelled"


async def test_a_silent_master_is_an_error_and_never_an_empty_queue(grid_engine):
    cluster = grid_engine
    job = cluster.submit(WAIT)
    await reach(cluster, "r", job)
    ports = {int(cluster.env[name]) for name in ("SGE_QMASTER_PORT", "SGE_EXECD_PORT")}
    listening = [each.laddr for each in psutil.net_connections() if each.status == "LISTEN"]
    assert {address.ip for address in listening if address.port in ports} == {"127.0.0.1"}
    scheduler = await find_scheduler("auto", with_site(local_command, None, cluster.env), "gpu")
    assert scheduler.name == "gridengine"
    before = await jobs(scheduler)

    cluster.freeze_controller()
    with pytest.raises(SchedulerError, match="did not answer"):
        await client(cluster, timeout=1).queue()
    cluster.stop_controller()
    for question in (scheduler.queue, lambda: scheduler.job(job)):
        with pytest.raises(SchedulerError):
            await question()
    cluster.restart_controller()
    assert await jobs(scheduler) == before


async def test_each_process_is_traced_to_its_job(grid_engine):
    cluster = grid_engine
    script = "env -i sleep 300 & echo $! >new.$$; mv new.$$ $JOB_ID.$SGE_TASK_ID; wait"
    plain, array = cluster.submit(script), cluster.submit(script, "-t", "1-2")
    for job_id in (plain, f"{array}.1", f"{array}.2"):
        file = cluster.folder / (job_id if "." in job_id else f"{job_id}.undefined")
        await until(file.exists, 60, what=lambda: cluster.command("qstat", "-u", "*"))
        pid = int(file.read_text())
        await until(lambda pid=pid: read_process(pid).comm == "sleep")
        process = read_process(pid)
        assert membership(process, list(ancestors(process))).job == job_id
        assert job_id in await jobs(client(cluster))


async def test_a_log_whose_path_is_not_utf8_can_be_opened(grid_engine):
    job_id = grid_engine.submit("exec sleep 300", "-j", "y", "-o", "caf\udce9.out")
    await until(lambda: grid_engine.state(job_id) == "r", 60)
    settings = CollectorSettings(scheduler="gridengine")
    poller = JobPoller(settings, with_site(local_command, None, grid_engine.env), time.time)
    (event,) = await poller.poll()
    assert "caf\ufffd.out" in event.model_dump_json()
    (log,) = poller.logs_of(job_id, 0)
    await until(Path(log).exists)
