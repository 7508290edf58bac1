"""A real four-rank torchrun job hangs, and Slack is told which rank holds it up."""

import os
import re
import signal
from contextlib import contextmanager

import pytest

from tests.standins.nvml import Gpu, NvmlStandIn, Process
from tests.support.lab import free_address
from tests.support.processes import Children, needs_module, until
from tests.support.serve import BIN, STANDINS, Served, slack_settings, write_config

pytestmark = [
    pytest.mark.heavy,
    needs_module("torch"),
    pytest.mark.skipif(not (BIN / "py-spy").exists(), reason="needs py-spy"),
]

STALL_SOON = {"rules.stall.after": 4}
CODE = re.compile(r"\.py:\d|wait_for_lock|search_forever|read_shard|backward")


class Job:
    """Four ranks of `ddp_train.py`, under one torchrun for each node."""

    def __init__(self, children, folder, nodes):
        self.folder = folder
        port = free_address().partition(":")[2]
        for node in range(nodes):
            # gpuward takes a run whose master is `localhost` to be on one node. This is
            # 127.0.0.1 too, written as one number.
            options = f"--nnodes {nodes} --node-rank {node} --nproc-per-node {4 // nodes}"
            options += f" --master-addr 2130706433 --master-port {port}"
            children.start(
                [BIN / "torchrun", *options.split(), STANDINS / "ddp_train.py", "--workers=1"],
                log=folder / f"train{node}.log",
                cwd=folder,
                env={"GLOO_SOCKET_IFNAME": "lo", "XDG_CACHE_HOME": str(folder)},
            )

    async def pids(self):
        log = self.folder / "train0.log"
        await until(lambda: "step 2/" in log.read_text(), 200, what=log.read_text)
        return [int((self.folder / f"pid-{rank}").read_text()) for rank in range(4)]

    @contextmanager
    def hung(self, fault, rank):
        pid, trigger = int((self.folder / f"pid-{rank}").read_text()), f"{fault}-{rank}"
        (self.folder / trigger).touch()
        if fault == "stop":
            os.kill(pid, signal.SIGSTOP)
        try:
            yield
        finally:
            (self.folder / trigger).unlink()
            os.kill(pid, signal.SIGCONT)


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    with Children() as children:
        yield Job(children, tmp_path_factory.mktemp("job"), nodes=1)


async def is_training(bot, nodes=1):
    first = await bot.run_where(lambda run: run["step"] and len(run["nodes"]) == nodes)
    await bot.run_where(lambda run: run["step"] and run["step"] > first["step"])


async def alert_and_log(slack, suspect):
    """The alert that names the suspect, and what its Log button shows the owner."""
    alert = await slack.wait_for(f"has stalled.*{suspect}", 60, visibility="channel")
    await (await slack.click(alert, "Log", "U2")).wait("not allowed", 30)
    log = await (await slack.click(alert, "Log")).wait("last lines", 30)
    shared = [m for m in slack.messages if m.visibility != "ephemeral"]
    everything = "\n".join(revision.text for message in shared for revision in message.revisions)
    assert set(re.findall(r"(?i)\brank \d+", everything)) == {suspect.partition(" on ")[0]}
    assert not CODE.search(everything)
    return alert, log.text


async def test_ranks_are_compared_across_two_collectors(children, slack, tmp_path):
    job, address = Job(children, tmp_path, nodes=2), free_address()
    link = {"collector.enabled": False, "server.listen": address, "server.token": "secret"}
    bot = await Served(children, tmp_path, slack_settings(slack) | STALL_SOON | link).start()
    pids = await job.pids()
    for node, here in {"gpu6": pids[:2], "gpu7": pids[2:]}.items():
        driver = NvmlStandIn(tmp_path / node)
        driver.set([Gpu(util=97, power_w=600, processes=[Process(pid)]) for pid in here])
        own = {"node": node, "bot_url": f"http://{address}", "token": "secret", "interval": 0.25}
        own |= {"state_dir": driver.folder, "scheduler": "none"}
        settings = {f"collector.{key}": value for key, value in own.items()}
        config = write_config(driver.folder / "collector.toml", settings)
        children.start([BIN / "gpuward-collector", "--config", config], env=driver.env)
    await is_training(bot, nodes=2)
    (tmp_path / "torch").mkdir(exist_ok=True)
    (tmp_path / "torch/comm_lib_trace_rank_1").touch()
    with job.hung("sleep", 2):
        alert, log = await alert_and_log(slack, "rank 2 on gpu7 differs from the other 3")
    assert f"{tmp_path}/torch/comm_lib_trace_rank_* on gpu6." in alert.text
    assert "gpu7: rank 2 at wait_for_lock" in log
    assert re.search(r"(gpu[67], gpu[67]): rank \d, rank \d, rank \d at .*backward", log)


@pytest.mark.parametrize(
    ("fault", "rank", "said", "shown"),
    [
        ("sleep", 2, "differs from the other 3", r"rank 2 at wait_for_lock \(ddp_train.py:\d+\)"),
        ("loop", 0, "differs from the other 3", r"rank 0 at .*search_forever"),
        ("stop", 3, "is stopped", r"rank 3 is stopped.* at "),
        (
            "loader",
            1,
            "differs.*a data loader",
            r"rank 1 on gpu1 has 1 loader worker at read_shard",
        ),
    ],
    ids=["sleep", "loop", "stop", "loader"],
)
async def test_the_stuck_rank_is_named(job, machine, slack, fault, rank, said, shown):
    machine.place(*([pid] for pid in await job.pids()))
    await is_training(await machine.serve(slack_settings(slack) | STALL_SOON))
    with job.hung(fault, rank):
        _, log = await alert_and_log(slack, f"rank {rank} on gpu1 {said}")
    assert re.search(shown, log)
    assert "/250000 loss" in log
