import asyncio
import os
import shutil
import signal
import sys
import time
from contextlib import asynccontextmanager, suppress

import psutil
import pytest

from bot.config import Config
from bot.engine import Engine
from collectors.ssh.connection import Ssh
from collectors.ssh.watch import SshWatch
from tests.support.processes import NOBODY, needs_root, until
from tests.support.sshd import smi_gpu, smi_process

pytestmark = pytest.mark.heavy


class Bot:
    def __init__(self):
        rules = {"clash": {"after": 1}, "node_down": {"after": 3600}}
        self.engine, self.events = Engine(Config(rules=rules), time.time()), []

    async def publish(self, event):
        self.events.append(event)
        self.engine.tick(time.time())
        self.engine.apply(event)

    def seen(self, kind, node="gpu1"):
        return [each for each in self.events if each.type == kind and each.node == node]

    def firing(self, rule):
        return [each for each in self.engine.alerts if (each.rule, each.state) == (rule, "firing")]

    def health(self, node="gpu1"):
        return next((each.sources["gpus"].state for each in self.seen("heartbeat", node)[::-1]), "")

    @property
    def runs(self):
        return [run for run in self.engine.cluster.runs.values() if run.ended_at is None]


@asynccontextmanager
async def watching(sshd, *hosts, **settings):
    bot = Bot()
    async with Ssh(sshd.settings(**settings)) as ssh:
        task = asyncio.create_task(SshWatch(ssh, hosts, 0.3, bot.publish, time.time).run())
        try:
            yield bot
        finally:
            task.cancel()
            with suppress(asyncio.CancelledError):
                await task


@needs_root
async def test_two_users_on_one_gpu_clash_until_one_leaves(sshd, children):
    first = children.start(["sh", "-c", "sleep 600; :", "train", "--hf_token", "two words"])
    later = children.start(["sleep", "600"], user=NOBODY)
    screen = children.start(["sleep", "600"])
    host = sshd.add("gpu1", unprivileged=True)
    host.set_gpus(smi_gpu(first.pid, later.pid, smi_process(screen.pid, kind="G"), 4194305))
    async with watching(sshd, "gpu1") as bot:
        (alert,) = await until(lambda: bot.firing("clash"))
        assert alert.card.title == "GPU clash on gpu1 GPU 0: runs of root and nobody"
        assert sorted(run.command for run in bot.runs) == [
            "sh -c 'sleep 600; :' train --hf_token ***",
            "sleep 600",
        ]
        assert [each.gone for each in bot.seen("gpu")[0].gpus[0].processes] == [0, 0, 0, 1]
        later.kill()  # a zombie, which the driver still lists
        await until(lambda: not bot.firing("clash"))
    assert [run.user for run in bot.runs] == ["root"]
    assert "no log or checkpoint" in bot.runs[0].parts[0].blind_spots[0]
    assert len(bot.seen("run_ended")) == 1
    assert [event.seq for event in bot.events] == list(range(len(bot.events)))
    assert host.logins == 1


@pytest.mark.parametrize("unprivileged", [False, pytest.param(True, marks=needs_root)])
async def test_ranks_are_one_run_with_their_own_cpu_use(sshd, children, tmp_path, unprivileged):
    (tmp_path / "train.py").write_text(
        "import os, time\nprint(os.getpid(), flush=True)\n"
        "while os.environ['RANK'] == '0': pass\ntime.sleep(600)"
    )
    (tmp_path / "torchrun").write_text(
        "import subprocess, sys\nfor each in [subprocess.Popen(['sh', '-c', "
        "f'{sys.executable} train.py; :'], env={'RANK': rank}) for rank in '01']: each.wait()"
    )
    log, began = tmp_path / "pids", time.time()
    launcher = children.start([sys.executable, "torchrun"], cwd=tmp_path, log=log)
    await until(lambda: log.read_text().count("\n") == 2)
    ranks = [psutil.Process(int(pid)) for pid in log.read_text().split()]
    busy, idle = sorted(ranks, key=lambda each: each.environ()["RANK"])
    sshd.add("gpu1", unprivileged=unprivileged).set_gpus(smi_gpu(busy.pid), smi_gpu(idle.pid))

    def cores():
        latest = bot.seen("activity")[-1:]
        return {rank.pid: rank.cpu_cores for event in latest for rank in event.ranks}

    async with watching(sshd, "gpu1") as bot:
        await until(lambda: cores().get(busy.pid) and cores()[idle.pid] == 0)
        (run,) = bot.runs
        assert (run.name, len(run.gpus), run.parts[0].pids[0]) == ("train", 2, launcher.pid)
        assert run.started == pytest.approx(began, abs=5)
        assert not run.suspended
        launcher.send_signal(signal.SIGSTOP)
        await until(lambda: run.suspended)


async def test_a_host_without_nvidia_smi_is_alive(sshd):
    host = sshd.add("gpu1")
    (host.folder / "bin/nvidia-smi").unlink()
    if shutil.which("nvidia-smi", path="/usr/local/bin:/usr/bin:/bin"):  # it must not be found
        host.set_nvidia_smi("exit 127")
    async with watching(sshd, "gpu1") as bot:
        await until(lambda: bot.health() == "absent")
    assert (bot.seen("gpu"), bot.seen("heartbeat")[0].runs) == ([], None)


async def test_a_prompt_is_interactive_and_a_piped_script_is_not(sshd, children, terminal):
    prompt = children.start([sys.executable], stdin=terminal)
    piped = children.start([sys.executable], stdin=-1)
    sshd.add("gpu1").set_gpus(smi_gpu(prompt.pid), smi_gpu(piped.pid))
    async with watching(sshd, "gpu1") as bot:
        await until(lambda: len(bot.runs) == 2)
    interactive = {run.parts[0].pids[0]: run.interactive for run in bot.runs}
    assert interactive == {prompt.pid: True, piped.pid: False}


@pytest.fixture
def terminal():
    master, child_end = os.openpty()
    yield child_end
    os.close(master)
    os.close(child_end)


async def test_a_failing_driver_is_health_and_ends_no_run(sshd, children):
    trainer = children.start(["sleep", "600"])
    host = sshd.add("gpu1")
    host.set_gpus(smi_gpu(trainer.pid))
    async with watching(sshd, "gpu1", timeout=8) as bot:
        (run,) = await until(lambda: bot.runs)
        host.set_nvidia_smi("echo 'NVML: Driver/library version mismatch'; exit 18")
        await until(lambda: bot.health() == "mismatch")
        host.set_nvidia_smi("exec sleep 600")
        await until(lambda: bot.health() == "hung")
        host.set_nvidia_smi("echo No devices were found; exit 6")
        await until(lambda: bot.health() == "absent")
        assert bot.runs == [run]
        trainer.kill()
        await until(lambda: not bot.runs)


async def test_no_nvidia_smi_is_started_behind_one_that_is_stuck(sshd, children):
    host = sshd.add("gpu1")
    host.set_nvidia_smi("sleep 600")
    stuck = children.start([host.folder / "bin/nvidia-smi", "-q", "-x"])
    await until(lambda: psutil.Process(stuck.pid).children())
    host.set_gpus(smi_gpu())
    async with watching(sshd, "gpu1", timeout=4) as bot:
        await until(lambda: bot.health() == "hung")
        stuck.kill()
        await until(lambda: bot.health() == "ok")


async def test_dead_and_hanging_hosts_delay_no_other_and_are_logged_once(sshd, caplog):
    sshd.add("gpu1")
    sshd.add("hanging", login="exec sleep 600")
    sshd.add("impostor", known_key=False)
    sshd.add_dead("dead")
    async with watching(sshd, "hanging", "dead", "impostor", "gpu1", timeout=600) as bot:
        await until(lambda: len(bot.seen("gpu")) >= 4 and sshd.jump.logins >= 8)
    assert {event.node for event in bot.events} == {"gpu1"}
    logged = sorted(each.getMessage() for each in caplog.records if each.name.startswith("coll"))
    assert [line.split()[0] for line in logged] == ["dead", "impostor"]
    assert "Host key verification failed" in logged[1]


async def test_a_host_that_dies_goes_silent_and_its_runs_are_kept(sshd, children, caplog):
    host = sshd.add("gpu1")
    host.set_gpus(smi_gpu(children.start(["sleep", "600"]).pid))
    async with watching(sshd, "gpu1") as bot:
        await until(lambda: bot.runs)
        host.stop()
        await until(lambda: "gpu1 cannot be read over ssh" in caplog.text)
    bot.engine.tick(time.time() + 4000)
    assert (len(bot.firing("node_down")), len(bot.runs)) == (1, 1)
