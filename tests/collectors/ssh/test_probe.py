"""What the probe sends from a host."""

import os

import pytest

from collectors.ssh.connection import Ssh
from collectors.ssh.probe import probe
from collectors.ssh.tracker import HostTracker
from tests.support.processes import until
from tests.support.sshd import smi_gpu

pytestmark = pytest.mark.heavy


class RecordingSsh(Ssh):
    async def run(self, *arguments, **options):
        result = await super().run(*arguments, **options)
        self.received = result.output
        return result


async def test_only_what_describes_a_run_leaves_the_host(sshd, children):
    variables = {
        "HOME": "/home/private-folder",
        "API_KEY": "private-key\nRANK=private-line",
        "GPUWARD_RUN_NAME": "two\nlines",
    }
    trainer = children.start(["sleep", "600"], env=variables)
    children.start(["sh", "-c", "sleep 600; :", "private-command"])
    sshd.add("gpu1").set_gpus(smi_gpu(trainer.pid))
    async with RecordingSsh(sshd.settings()) as ssh:
        sample = await probe(ssh, "gpu1", [])
    # The test's own process is the trainer's parent, so its command line is rightly sent.
    assert sample.processes.read_process(os.getpid()).argv
    for secret in ("folder", "key", "line", "command"):
        assert f"private-{secret}" not in ssh.received
    environ = sample.processes.read_process(trainer.pid).environ
    assert (environ["HOME"], environ["GPUWARD_RUN_NAME"]) == ("", "two\nlines")


async def test_a_rank_that_is_not_on_a_gpu_yet_is_still_seen(sshd, children, tmp_path):
    (tmp_path / "launch").write_text("for r in 0 1; do RANK=$r sh train & done; wait")
    (tmp_path / "train").write_text("echo $RANK $$; exec sleep 600")
    log = tmp_path / "pids"
    (tmp_path / "mpirun").symlink_to("/bin/sh")
    children.start([tmp_path / "mpirun", "launch"], cwd=tmp_path, log=log)
    await until(lambda: log.read_text().count("\n") == 2)
    pids = {int(rank): int(pid) for rank, pid in map(str.split, log.read_text().splitlines())}
    sshd.add("gpu1").set_gpus(smi_gpu(pids[0]))
    async with Ssh(sshd.settings()) as ssh:
        (activity,) = HostTracker("gpu1").update(await probe(ssh, "gpu1", []), 1e9).activity
    assert {rank.rank: rank.pid for rank in activity.ranks} == pids
