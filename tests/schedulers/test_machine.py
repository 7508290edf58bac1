"""Running commands, finding the scheduler, and the names that it leaves on a node."""

import asyncio
import shutil
import time

import pytest

from collectors.host.processes import read_process
from collectors.schedulers.base import SchedulerError
from collectors.schedulers.commands import local_command, with_site
from collectors.schedulers.find import find_scheduler
from collectors.schedulers.membership import job_in_cgroup, job_in_title
from collectors.schedulers.names import expand_hosts
from collectors.schedulers.slurm import Slurm
from tests.support.processes import until


def install(folder, name, body):
    (folder / name).write_text(f"#!/bin/sh\n{body}\n")
    (folder / name).chmod(0o755)


async def test_a_sites_command_gets_its_variables_the_c_locale_and_no_input(tmp_path):
    (folder := tmp_path / "my $bin").mkdir()
    install(folder, "tool", r'cat; echo "$LC_ALL $A $B $1"; printf "\377" >&2; exit 3')
    run = with_site(local_command, str(folder), {"A": "site", "B": "site"})
    done = await run(["tool", "* $x"], {"B": "own"}, 20)
    assert (done.status, done.output, done.errors) == (3, "C site own * $x\n", "\ufffd")


def with_a_child(file):
    return ["sh", "-c", f"sleep 300 & echo $! >{file}.new; mv {file}.new {file}; wait"]


@pytest.mark.parametrize("error", [TimeoutError, asyncio.CancelledError])
async def test_an_abandoned_command_dies_with_its_children(tmp_path, error):
    file = tmp_path / "pid"
    timeout_s = 2 if error is TimeoutError else 60
    task = asyncio.create_task(local_command(with_a_child(file), {}, timeout_s))
    await until(file.exists)
    if error is asyncio.CancelledError:
        task.cancel()
    with pytest.raises(error):
        await task
    await until(lambda: read_process(int(file.read_text())) is None)


async def test_a_command_that_is_abandoned_as_it_starts_dies_with_its_children(tmp_path):
    file = tmp_path / "pid"
    task = asyncio.create_task(local_command(with_a_child(file), {}, 60))
    for _ in range(2):  # it has been started, but its pipes are not connected yet
        await asyncio.sleep(0)
    while not file.exists():
        time.sleep(0.01)
    task.cancel()
    await asyncio.wait([task], timeout=20)
    await until(lambda: read_process(int(file.read_text())) is None)
    assert task.cancelled()


async def test_a_missing_command_names_the_setting(tmp_path):
    with pytest.raises(SchedulerError, match="scheduler_path"):
        await Slurm(with_site(local_command, None, {"PATH": str(tmp_path)})).queue()


@pytest.mark.parametrize(
    ("commands", "file", "expected"),
    [
        (["squeue"], "etc/slurm.conf", "slurm"),
        (["qstat", "qconf"], "default/common/act_qmaster", "gridengine"),
        pytest.param(["qstat"], "default/common/act_qmaster", None, id="pbs"),
        pytest.param(["squeue", "qstat", "qconf"], "other", None, id="packages-alone"),
        pytest.param([], "etc/slurm.conf", None, id="configuration-alone"),
    ],
)
async def test_auto_needs_commands_and_a_configuration_and_runs_none(
    tmp_path, commands, file, expected
):
    (folder := tmp_path / "bin").mkdir()
    for name in ("sh", "readlink"):
        (folder / name).symlink_to(shutil.which(name))
    for name in commands:
        install(folder, name, f": >{tmp_path}/ran")
    (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / file).write_text("localhost\n")
    run = with_site(local_command, None, {"PATH": str(folder), "SGE_ROOT": str(tmp_path)})
    found = await find_scheduler("auto", run, "gpu")
    assert (found and found.name) == expected
    assert await find_scheduler("none", run, "gpu") is None
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("text", "job"),
    [
        ("5:devices:/slurm/uid_1001/job_32/step_batch\n1:name=systemd:/system.slice\n", "32"),
        ("3:cpuset:/slurm_gpu1/uid_1001/job_32\n", "32"),
        ("0::/system.slice/slurmstepd.scope/job_33/step_0/user/task_1\n", "33"),
        ("0::/system.slice/gpu1_slurmstepd.scope/job_7/step_extern/user/task_special", "7"),
        ("0::/system.slice/slurmstepd.scope/s5K1KKYAYG5D00/step_0/user/task_0\n", None),
        ("0::/user.slice/slurm-tools/app/job_5/step_1\n", None),
        ("0::/system.slice/slurmd.service\n", None),
    ],
)
def test_job_in_cgroup(text, job):
    assert job_in_cgroup(text) == job


@pytest.mark.parametrize(
    ("title", "job"),
    [
        ("slurmstepd: [32.batch]", "32"),
        ("slurmstepd: [36.0+1]", "36"),
        ("slurmstepd: [9.extern stepmgr]", "9"),
        ("/usr/sbin/slurmstepd infinity", None),
        ("grep slurmstepd: [32.batch]", None),
    ],
)
def test_job_in_title(title, job):
    assert job_in_title(title) == job


def test_host_lists():
    hosts = "gpu[09-10,7],r[1-2]n[1],big.example.org,10.0.0.[1]"
    assert expand_hosts(hosts) == ["gpu09", "gpu10", "gpu7", "r1n1", "r2n1", "big", "10.0.0.1"]
