"""A real bot beside runs whose files are awkward: it reads what it can, and says what it cannot."""

import json
import os
import sqlite3
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import pytest

from tests.support.lab import free_address
from tests.support.processes import NOBODY, needs_root, until
from tests.support.serve import BIN, Served, slack_settings, write_config

pytestmark = pytest.mark.heavy

# A `.keras` file is a zip archive. Reading its ASCII names makes Python import the codec cp437.
TRAINER = """
import itertools, os, time, zipfile
os.makedirs("out", exist_ok=True)
with zipfile.ZipFile("out/model_step1.keras", "w") as archive:
    archive.writestr("config.json", "{}")
    archive.writestr("model.weights.h5", bytes(2**16))
for step in itertools.count(1):
    print(f"step {step} loss 0.5", flush=True)
    time.sleep(0.05)
"""


@pytest.fixture
def open_folder():
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        Path(name).chmod(0o777)
        yield Path(name)


def train(machine, folder, script="train.py", log="train.log", **options):
    (folder / script).write_text(TRAINER)
    command = ["/usr/bin/python3", script, "--output_dir", folder / "out"]
    return machine.children.start(command, log=folder / log, cwd=folder, **options)


@needs_root
async def test_another_users_keras_file_is_read(machine, open_folder):
    machine.place([train(machine, open_folder, user=NOBODY, group=NOBODY).pid])
    bot = await machine.serve()
    run = await bot.run_where(lambda run: run["step"] and run["checkpoint"], 20)
    assert run["checkpoint"]["path"] == str(open_folder / "out/model_step1.keras")
    assert await bot.get("/healthz") == {"ok": True}


@needs_root
async def test_a_closed_log_is_a_warning_until_it_is_opened(machine, open_folder):
    log = open_folder / "train.log"
    log.touch(0o600)
    trainer = train(machine, open_folder, user=NOBODY, group=NOBODY)
    machine.place([trainer.pid])
    bot = await machine.serve()

    async def warnings():
        health = await bot.get("/healthz")
        assert health["ok"]
        return health.get("warnings")

    said = json.dumps(await until(warnings, 20))
    assert "Permission denied" in said
    assert not any(name in said for name in ("nobody", "gpu1", "train", str(trainer.pid)))
    await bot.run_where(lambda run: run["checkpoint"])
    shown = " ".join((await bot.cli("gpus", trainer.pid)).stdout.split())
    assert f"{log} cannot be read (PermissionError: Permission denied)" in shown
    checks = json.loads((await bot.cli("doctor", "--json")).stdout)["checks"]
    (check,) = (each for each in checks if each["check"] == "sources")
    assert check["status"] == "note"
    assert all(word in check["text"] for word in ("gpu1", str(trainer.pid), "Permission denied"))

    log.chmod(0o644)
    await bot.run_where()

    async def is_clear():
        return not await warnings()

    await until(is_clear)
    assert "Permission denied" not in (await bot.cli("gpus", trainer.pid)).stdout


async def test_names_that_are_not_utf8_reach_every_reader(machine, slack):
    folder = machine.folder / os.fsdecode(b"caf\xe9")
    folder.mkdir()
    script, log = os.fsdecode(b"r\xe9seau.py"), os.fsdecode(b"\xff.log")
    trainer = train(machine, folder, script, log)
    machine.place([trainer.pid])
    recording = machine.folder / "events.jsonl"
    bot = await machine.serve(slack_settings(slack), "--record", recording)
    shown = f"{machine.folder}/caf\ufffd"

    run = await bot.run_where(lambda run: run["step"] and run["checkpoint"], 20)
    assert run["logs"] == [f"{shown}/\ufffd.log"]
    assert run["checkpoint"]["path"] == f"{shown}/out/model_step1.keras"
    await slack.connected()
    await (await slack.command("/gpus", str(trainer.pid))).wait(f"{shown}/out")
    diagnosis = await (await slack.command("/gpus", f"log {trainer.pid}")).wait("loss 0.5")
    assert "seau.py:" in diagnosis.text or "are not UTF-8" in diagnosis.text
    assert f"{shown}/out" in (await bot.cli("inspect", trainer.pid)).stdout
    assert await bot.get("/healthz") == {"ok": True}

    bot.process.terminate()
    assert bot.process.wait(10) == 0
    assert "Traceback" not in bot.output
    events = map(json.loads, recording.read_text().splitlines())
    assert run["checkpoint"]["path"] in (event.get("path") for event in events)
    (database,) = bot.state_dir.glob("*.db")
    with closing(sqlite3.connect(database)) as connection:
        assert f"{shown}/out" in "".join(connection.iterdump())


async def test_a_watched_log_may_have_a_name_that_is_not_utf8(machine):
    log, output = machine.folder / os.fsdecode(b"caf\xe9.log"), machine.folder / "watch.out"
    log.write_text("step 1/3 loss 0.5\n")
    command = [BIN / "gpuward", "watch", "--interval", "0.25", "--log", log]
    watch = machine.children.start(command, log=output, env=machine.nvml.env, cwd=machine.folder)

    def shows(text):
        return until(lambda: text in output.read_text(), 40, what=output.read_text)

    await shows("caf\ufffd")
    with log.open("a") as file:
        file.write("step 3/3 loss 0.4\n")
    await shows("has finished")
    assert watch.wait(20) == 0
    assert "Traceback" not in output.read_text()


# A collector in which one method raises for as long as a file of that method's name exists.
BREAKABLE_COLLECTOR = """
import os
from collectors.checkpoints.scan import CheckpointScanner
from collectors.main import main
from collectors.runs.tracker import RunTracker

def make_breakable(kind, name):
    method = getattr(kind, name)
    def breakable(*args, **options):
        if os.path.exists(name):
            raise LookupError(f"{name} is broken")
        return method(*args, **options)
    setattr(kind, name, breakable)

make_breakable(CheckpointScanner, "scan")
make_breakable(RunTracker, "update")
main()
"""


async def test_a_remote_collectors_failures_show_until_it_recovers(machine):
    folder, address = machine.folder, free_address()
    settings = {"server.listen": address, "server.token": "secret", "collector.enabled": False}
    bot = await Served(machine.children, folder, settings).start()
    own = {"node": "gpu2", "bot_url": f"http://{address}", "token": "secret", "interval": 0.25}
    own |= {"state_dir": folder / "node", "scheduler": "none"}
    config = write_config(folder / "c.toml", {f"collector.{k}": v for k, v in own.items()})
    trainer = train(machine, folder)
    machine.place([trainer.pid])
    (folder / "scan").touch()
    command = [sys.executable, "-c", BREAKABLE_COLLECTOR, "--config", config]
    machine.children.start(command, log=folder / "c.log", env=machine.nvml.env, cwd=folder)

    async def shows(cause):
        async def probe():
            health = await bot.get("/healthz")
            reasons = health.get("warnings", {}) | health.get("problems", {})
            return "LookupError" in str(reasons) if cause else not reasons

        await until(probe)
        shown = " ".join((await bot.cli("gpus", trainer.pid)).stdout.split())
        assert cause in shown if cause else "broken" not in shown

    await bot.run_where(timeout=20)  # its log is read although its checkpoints are not
    await shows("Its checkpoints cannot be read (LookupError: scan is broken)")
    (folder / "scan").unlink()
    await shows(None)
    (folder / "update").touch()
    await shows("The collector on gpu2 keeps failing (LookupError: update is broken)")
    (folder / "update").unlink()
    await shows(None)
    assert (folder / "c.log").read_text().count("Traceback") == 2
