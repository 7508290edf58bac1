"""A drain from the bot's terminal, through a remote collector, to a real Slurm."""

import pytest

from tests.support.processes import until

pytestmark = pytest.mark.heavy


async def test_a_drained_node_gets_no_job_until_it_is_undrained(slurm, site):
    lab = await site(slurm, collectors=2)

    async def all_are(status):
        return await lab.statuses("gpu1") == [status] * 4

    lab.bot.type("/gpus drain gpu1 its fan")
    await lab.bot.prints("Slurm starts no more jobs on gpu1")
    assert slurm.command("sinfo", "-hn", "gpu1", "-o", "%T %E").startswith(
        "drained gpuward: its fan"
    )
    await until(lambda: all_are("closed"))
    job = slurm.submit("true", "-w", "gpu1")
    await until(lambda: "ReqNodeNotAvail" in slurm.command("squeue", "-j", job, "-o", "%r"))

    lab.bot.type("/gpus undrain gpu1")
    await until(lambda: slurm.state(job) == "COMPLETED", 60)
    await until(lambda: all_are("free"))
