"""`gpuward-collector` and `gpuward serve` as processes."""

import signal
import sys

import pytest

from tests.standins.nvml import Gpu, Process
from tests.support.processes import until
from tests.support.serve import BIN, ME, STANDINS, Served, gpuward, write_config

pytestmark = pytest.mark.heavy


class Site:
    """A bot with no collector of its own, and the node gpu2."""

    def __init__(self, children, nvml, folder, port):
        self._children, self._nvml, self.folder, self._port = children, nvml, folder, port
        self.log = folder / "collector.log"
        nvml.set([Gpu()])

    async def serve(self, settings=None, nats=None):
        own = {"server.listen": f"127.0.0.1:{self._port}", "collector.enabled": False}
        link = {"collector.bot_url": (await nats.start()).url} if nats else {}
        self.bot = await Served(self._children, self.folder, own | link | (settings or {})).start()
        self.config = write_config(
            self.folder / "collector.toml",
            {
                "server.state_dir": self.folder / "node-state",
                "server.listen": "only the bot reads this",
                "slack.channel": "and this",
                "collector.node": "gpu2",
                "collector.interval": 0.25,
                "collector.scheduler": "none",
                "collector.bot_url": f"http://127.0.0.1:{self._port}/",
                "collector.token": (self.bot.state_dir / "token").read_text(),
            }
            | link,
        )
        return self.bot

    def collect(self):
        command = [BIN / "gpuward-collector", "--config", self.config]
        return self._children.start(command, log=self.log, env=self._nvml.env)

    async def train(self, *options):
        command = [sys.executable, STANDINS / "toy_train.py", "--output_dir", "out", *options]
        trainer = self._children.start(command, log=self.folder / "train.log", cwd=self.folder)
        self._nvml.set([Gpu(util=97, power_w=600, processes=[Process(trainer.pid, 20_000)])])
        self.run = await self.bot.run_where()
        return trainer

    def end(self, trainer):
        trainer.kill()
        trainer.wait()
        self._nvml.set([Gpu()])


@pytest.fixture
def site(children, nvml, tmp_path, port):
    return Site(children, nvml, tmp_path, port)


@pytest.fixture(params=["websocket", "nats"])
def nats(request):
    return request.getfixturevalue("servers") if request.param == "nats" else None


async def test_a_remote_run_is_seen_saved_and_cancelled(site, nats):
    bot = await site.serve(nats=nats)
    collector = site.collect()
    trainer = await site.train("--on_sigterm", "save")
    assert (site.run["user"], site.run["nodes"]) == (ME, ["gpu2"])

    second = await gpuward("--config", site.config, program="gpuward-collector")
    assert second.returncode == 1
    assert f"gpu2 is taken by another collector, pid {collector.pid} on" in second.stderr
    assert "collector.node" in second.stderr

    result = await bot.cli("cancel", f"gpu2:{trainer.pid}", "--save")
    (checkpoint,) = (site.folder / "out").iterdir()
    assert (result.returncode, trainer.wait(5)) == (0, 0)
    assert f"Checkpoint: {checkpoint} (step" in result.stdout
    assert (site.folder / "node-state/cancels").is_dir()

    collector.terminate()
    bot.process.terminate()
    assert (collector.wait(5), bot.process.wait(5)) == (0, 0)
    assert "Traceback" not in site.log.read_text() + bot.output + second.stderr


async def test_a_killed_collector_gives_one_node_down_and_no_stall(site):
    bot = await site.serve({"rules.node_down.after": 3, "rules.stall.after": 2.5})
    collector = site.collect()
    await site.train()
    collector.kill()
    await bot.prints("Node gpu2 is down")
    assert [(each["rule"], each["nodes"]) for each in await bot.get("/v1/alerts")] == [
        ("node_down", ["gpu2"])
    ]
    assert bot.output.count("Node gpu2 is down") == 1

    (before,) = await bot.get("/v1/runs")
    site.collect()
    await bot.prints("It is reporting again")
    await bot.run_where(lambda run: run["run"] == before["run"] and run["step"] > before["step"])
    assert await bot.get("/v1/alerts") == []
    assert "stalled" not in bot.output


async def test_a_run_that_ends_while_the_bot_is_down_is_reported(site):
    bot = await site.serve()
    site.collect()
    trainer = await site.train()
    bot.kill()
    with (site.folder / "train.log").open("a") as log:
        site.end(trainer)
        print("Traceback (most recent call last):\nRuntimeError: CUDA out of memory.", file=log)
    await until(lambda: "Cannot reach the bot" in site.log.read_text())
    await bot.start()
    await bot.prints("has failed")
    assert await bot.get("/v1/runs") == []


async def test_it_stops_promptly_while_the_bot_is_frozen(site):
    bot = await site.serve()
    collector = site.collect()
    await until(lambda: bot.get("/v1/gpus"))
    bot.process.send_signal(signal.SIGSTOP)
    collector.terminate()
    assert collector.wait(5) == 0


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        pytest.param({"collector.token": "admin"}, "refused collector.token", id="wrong-token"),
        pytest.param({"collector.token": ""}, "collector.token: not set", id="no-token"),
        pytest.param({"collector.bot_url": ""}, "collector.bot_url: not set", id="no-address"),
        pytest.param({"collector.tokn": "x"}, "Did you mean `collector.token`?", id="misspelt"),
    ],
)
async def test_wrong_settings_get_one_line_and_exit_2(hub, nvml, tmp_path, settings, complaint):
    nvml.set([Gpu()])
    right = {"collector.bot_url": hub.url, "collector.token": "publish"}
    config = write_config(tmp_path / "collector.toml", right | settings)
    result = await gpuward("--config", config, program="gpuward-collector", env=nvml.env)
    (line,) = result.stderr.splitlines()
    assert (result.returncode, complaint in line) == (2, True), line
