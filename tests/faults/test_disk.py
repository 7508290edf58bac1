"""A real bot, while its state folder is full, read-only or meddled with."""

import errno
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from bot.store.opening import open_store
from tests.faults.parts import (
    Publisher,
    alerts_about,
    becomes,
    command,
    problems,
    replies_to,
    stop,
)
from tests.standins.nvml import Gpu, Process
from tests.support.processes import until
from tests.support.serve import BIN, STANDINS, gpuward

pytestmark = pytest.mark.heavy


class Disk:
    """The state folder as a 2 MiB file system, in a namespace of its own."""

    def __init__(self, children, folder):
        folder.mkdir()
        script = f"mount -t tmpfs -o size=2m tmpfs {folder} && echo mounted && exec sleep 600"
        holder = children.start(["unshare", "-Urm", "sh", "-c", script], stdout=subprocess.PIPE)
        with holder.stdout:
            if not holder.stdout.readline():
                pytest.skip("needs user and mount namespaces")
        self._mounted_at, self.folder = folder, Path(f"/proc/{holder.pid}/root{folder}")
        self.inside = ["/usr/bin/env", "nsenter", "-U", "-m", "--preserve-credentials"]
        self.inside += ["-t", str(holder.pid)]

    async def start(self, bot):
        bot.state_dir = self.folder
        return await bot.start(program=(*self.inside, BIN / "gpuward"))

    def fill(self):
        with pytest.raises(OSError) as failure, (self.folder / "filler").open("ab") as file:
            file.write(bytes(4 << 20))
        assert failure.value.errno == errno.ENOSPC

    def make_read_only(self):
        """With a mount over it, since one with open files cannot be remounted."""
        self._run("mount", "--bind", "-o", "ro", self._mounted_at, self._mounted_at)

    def repair(self):
        if (self.folder / "filler").exists():
            (self.folder / "filler").unlink()
        else:
            self._run("umount", self._mounted_at)

    def _run(self, *words):
        subprocess.run([*self.inside, *words], check=True)


@pytest.fixture
def disk(children, tmp_path):
    return Disk(children, tmp_path / "state")


@pytest.mark.parametrize(
    ("fault", "reason"),
    [("full", "disk is full"), ("always full", "disk is full"), ("read-only", "Cannot write")],
)
async def test_a_failing_disk_stops_no_alert_and_no_command(make_bot, slack, disk, fault, reason):
    if fault == "always full":
        disk.fill()
    bot = await disk.start(make_bot())
    box = Publisher(bot)
    await slack.connected()
    await box.stall("before")
    first = await slack.wait_for("run before .*stalled")
    disk.make_read_only() if fault == "read-only" else disk.fill()

    await box.stall("during")
    second = await slack.wait_for("run during .*stalled")
    await box.finish("before")
    await until(lambda: replies_to(slack, first))
    await (await slack.command("/gpus", "mute idle 2h", user="U3")).wait("Muted")
    assert await problems(bot) == {"state"}

    disk.repair()
    await becomes(bot)
    assert bot.output.count(reason) == bot.output.count(" again") == 1
    bot.kill()
    await disk.start(bot)
    assert "idle" in await command(bot, "alerts")
    await box.finish("during")
    await until(lambda: replies_to(slack, second))
    assert len([each for each in slack.messages if each.text and not each.user]) == 4


@pytest.mark.parametrize("how", ["SIGTERM", "SIGKILL"])
async def test_a_restart_on_a_full_disk_forgets_and_repeats_nothing(make_bot, slack, disk, how):
    slack.outage = True
    bot = await disk.start(make_bot({"slack.channel": "C1"}))
    box, names = Publisher(bot), ["waiting", "behind", "new", "after"]
    for name in names[:2]:
        await box.stall(name)
    await bot.prints("Could not deliver")
    disk.fill()
    slack.outage = False
    await box.stall("new")
    await slack.wait_for("run new .*stalled", 30)
    assert "Muted" in await command(bot, "mute idle 2h")
    await stop(bot) if how == "SIGTERM" else bot.kill()

    disk.fill()  # whatever the bot let go of
    await disk.start(bot)
    await box.stall("after")
    await slack.wait_for("run after .*stalled", 30)
    assert await box.stalled() == set(names)
    assert [len(alerts_about(slack, name)) for name in names] == [1, 1, 1, 1]
    assert "idle" in await command(bot, "alerts")
    assert "from memory" not in bot.output


async def test_a_bot_that_outgrows_its_reserve_carries_on_from_memory(make_bot, slack, disk):
    bot = await disk.start(make_bot())
    box = Publisher(bot)
    disk.fill()
    await box.send(*(box.event("run", run=f"r{n}", command="x" * 8000) for n in range(100)))
    await box.stall("large")  # which stores every run on its node
    await slack.wait_for("run large .*stalled")
    assert "from memory" in bot.output
    await box.send(*(box.event("run", run=f"r{n}", command="x") for n in range(100)))
    await box.stall("small")
    await slack.wait_for("run small .*stalled")
    disk.repair()
    await becomes(bot)
    bot.kill()
    await disk.start(bot)
    assert await box.stalled() == {"large", "small"}


@pytest.mark.parametrize("fault", [Disk.fill, Disk.make_read_only])
async def test_a_failing_disk_stops_no_cancel(make_bot, disk, nvml, children, tmp_path, fault):
    script = [sys.executable, "-u", STANDINS / "toy_train.py", "--on_sigterm", "save"]
    script += ["--output_dir", tmp_path / "out"]
    trainer = children.start([*disk.inside, *script], log=tmp_path / "train.log")
    nvml.set([Gpu(util=97, power_w=600, processes=[Process(trainer.pid)])])
    bot = make_bot({"collector.enabled": True, "collector.scheduler": "none"}, nvml.env)
    await disk.start(bot)
    await bot.run_where()
    fault(disk)
    cancel = ["cancel", trainer.pid, "--save", "--config", bot.config]
    result = await gpuward(*disk.inside[1:], BIN / "gpuward", *cancel, program=disk.inside[0])
    assert "Saved and cancelled" in result.stdout, result.stdout + result.stderr
    assert (tmp_path / "train.log").read_text().count("got SIGTERM") == 1
    assert bot.output.count("Cannot record a cancel") == 1


async def test_sigterm_on_a_disk_that_has_turned_read_only_is_a_clean_exit(make_bot, disk):
    bot = make_bot()
    await disk.start(bot)
    disk.make_read_only()
    bot.process.terminate()
    await until(lambda: bot.process.poll() is not None)
    assert (bot.process.returncode, "Traceback" in bot.output) == (0, False)


@pytest.mark.parametrize("name", ["", "gpuward.db"])
async def test_state_that_may_not_be_written_is_refused_at_start_up(make_bot, name):
    bot = make_bot()
    with open_store(bot.state_dir):
        (bot.state_dir / name).chmod(0o500)
    # In a user namespace that maps nobody, even root is held to a file's mode.
    serve = [BIN / "gpuward", "serve", "--config", bot.config]
    result = await gpuward("unshare", "-U", *serve, program="/usr/bin/env")
    assert result.returncode == 1
    (said,) = result.stderr.splitlines()
    assert f"Cannot write to {bot.state_dir / name}: Permission denied" in said


async def test_a_reader_that_holds_the_database_stops_no_alert(make_bot, slack):
    bot = await make_bot().start()
    await slack.connected()
    with closing(sqlite3.connect(bot.state_dir / "gpuward.db")) as reader:
        reader.executescript("BEGIN; SELECT * FROM runs")
        await Publisher(bot).stall("held")
        await slack.wait_for("run held .*stalled")
        await (await slack.command("/gpus", "runs")).wait("held")
        assert bot.output.count("Close whatever has it open") == 1
    await becomes(bot)


async def test_alerts_wait_for_a_writer_that_holds_the_database(make_bot, slack):
    bot = await make_bot().start()
    await slack.connected()
    with closing(sqlite3.connect(bot.state_dir / "gpuward.db")) as writer:
        writer.execute("BEGIN EXCLUSIVE")
        await Publisher(bot).stall("held")
        await bot.prints("database is locked")
        await (await slack.command("/gpus", "runs")).wait("held")
        assert await problems(bot) == {"state"}
    await slack.wait_for("run held .*stalled")
    assert "Traceback" not in bot.output
