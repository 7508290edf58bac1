"""A scheduler's output is bounded. The bound holds a huge queue, and never shortens one."""

import os
import sys

import pytest

from collectors.config import SshSettings
from collectors.schedulers import commands
from collectors.schedulers.base import SchedulerError
from collectors.schedulers.slurm import Slurm
from collectors.ssh.connection import Ssh

SQUEUE = """
import os, re, sys
mark = re.search(r"\\|\\w+\\|", sys.argv[-1])[0]
print(*re.findall(r"(\\w+):", sys.argv[-1]), "end", sep=mark)
folder = "/scratch/ana/" + "experiment/" * 8
for n in range(1, int(os.environ["JOBS"]) + 1):
    start = f"{n} {n} ana PENDING N/A N/A 1:00:00 (null) n/a".split()
    print(*start, folder, folder + "%j.out", folder + "%j.err", "sweep", "end", sep=mark)
"""


@pytest.fixture(params=["local", "ssh"])
async def slurm_with(request, tmp_path, monkeypatch):
    """Makes a Slurm client whose stand-in squeue lists that many jobs, here or through ssh."""
    scripts = {"squeue": f"#!{sys.executable}\n{SQUEUE}"}
    scripts |= dict.fromkeys(["sinfo", "scontrol"], "#!/bin/sh\nexit 1\n")
    scripts["ssh"] = "#!/bin/sh\nexec /bin/sh -s\n"  # runs the script here, and connects nowhere
    for name, text in scripts.items():
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    async with Ssh(SshSettings()) as ssh:
        run = ssh.command_on("login1") if request.param == "ssh" else commands.local_command
        yield lambda jobs: Slurm(commands.with_site(run, None, {"JOBS": str(jobs)}), timeout=200)


async def test_output_over_the_bound_is_an_error_and_not_a_shorter_queue(slurm_with, monkeypatch):
    monkeypatch.setattr(commands, "MAX_OUTPUT_BYTES", 2**20)
    assert len((await slurm_with(1000).queue()).jobs) == 1000
    with pytest.raises(SchedulerError, match=r"squeue .*printed more than 1 MiB"):
        await slurm_with(3000).queue()


@pytest.mark.heavy
async def test_a_queue_of_100_000_jobs_is_read_whole(slurm_with):
    assert len((await slurm_with(100_000).queue()).jobs) == 100_000
