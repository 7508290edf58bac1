"""The Dockerfile, built and run. A container shares this machine's pids and loopback."""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import psutil
import pytest
import yaml

from tests.standins.nvml import Gpu, Process
from tests.support.images import Image
from tests.support.lab import free_address
from tests.support.processes import NOBODY, until
from tests.support.serve import STANDINS

ROOT = Path(__file__).parents[2]
COLLECTOR = yaml.safe_load((ROOT / "deploy/compose.yaml").read_text())["services"]["collector"]
MISSING = [name for name in ("buildah", "debootstrap", "apt-get") if not shutil.which(name)]

pytestmark = [
    pytest.mark.heavy,
    pytest.mark.timeout(1200),
    pytest.mark.skipif(bool(MISSING), reason=f"needs {', '.join(MISSING)}"),
    pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to build an image"),
]


@pytest.fixture
def image(children):
    with Image(children) as built:
        built.build(ROOT)
        yield built


@pytest.fixture
def users_folder():
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        os.chown(name, NOBODY, NOBODY)
        yield Path(name)


def as_options(variables):
    return [f"--env={name}={value}" for name, value in variables.items()]


def program_below(buildah, name):
    below = psutil.Process(buildah.pid).children(recursive=True)
    script = ["/opt/gpuward/bin/python3", f"/opt/gpuward/bin/{name}"]
    return next(each for each in below if each.cmdline()[:2] == script)


# One test, since each worker that was given another would build the image again.
async def test_the_image_runs_the_bot_and_the_collector(
    image, children, nvml, users_folder, tmp_path
):
    # Dropped here: given to one command, buildah would drop the added ones too.
    container = image.container(*(f"--cap-drop={name}" for name in COLLECTOR["cap_drop"]))
    check_the_entry_point(image, container)
    await check_the_bot_with_no_settings(image, container, tmp_path)
    await check_the_collector(image, container, children, nvml, users_folder, tmp_path)


def check_the_entry_point(image, container):
    gpuward = image.config["Entrypoint"]
    helped = image.run(container, [*gpuward, "--help"])
    assert helped.returncode == 0 and "serve" in helped.stdout, helped.stderr
    refused = image.run(container, [*gpuward, "serve"], "--env=GPUWARD_COLLECTOR__INTERVAL=soon")
    assert refused.returncode == 2 and "collector.interval" in refused.stderr


def health(image, container):
    kind, line = image.config["Healthcheck"]["Test"]
    assert kind == "CMD-SHELL"
    return image.run(container, ["/bin/sh", "-c", line]).returncode


async def serving(image, container, log, variables):
    command = [*image.config["Entrypoint"], *image.config["Cmd"]]
    bot = image.start(container, command, *as_options(variables), log=log)
    await until(lambda: health(image, container) == 0, 120, what=log.read_text)
    return bot


async def check_the_bot_with_no_settings(image, container, tmp_path):
    assert health(image, container) == 1
    bot = await serving(image, container, tmp_path / "alone.log", {})
    process = program_below(bot, "gpuward")
    assert set(process.uids()) == set(process.gids()) == {10001}
    assert process.net_connections() == []
    (volume,) = image.config["Volumes"]
    assert "gpuward.db" in image.run(container, ["ls", volume]).stdout.split()
    process.terminate()
    assert bot.wait(30) == 0
    assert health(image, container) == 1


async def check_the_collector(image, container, children, nvml, folder, tmp_path):
    """With only the rights that the Compose file gives it, it saves and stops a user's run."""
    address, log = free_address(), tmp_path / "both.log"
    listening = {"GPUWARD_SERVER__LISTEN": address, "GPUWARD_SERVER__TOKEN": "secret"}
    await serving(image, container, log, listening | {"GPUWARD_COLLECTOR__ENABLED": "false"})

    python = shutil.which("python3", path="/usr/bin") or sys.executable
    script = shutil.copy(STANDINS / "toy_train.py", folder)
    trainer = children.start(
        f"umask 077; exec {python} {script} --output_dir out --on_sigterm save > train.log",
        cwd=folder,
        user=NOBODY,
        group=NOBODY,
    )
    nvml.set([Gpu(util=97, processes=[Process(trainer.pid)])])
    own = {"BOT_URL": f"http://{address}", "TOKEN": "secret", "INTERVAL": 0.25, "NODE": "gpu1"}
    variables = {f"GPUWARD_COLLECTOR__{name}": value for name, value in own.items()}
    variables |= COLLECTOR["environment"] | {"GPUWARD_CONFIG": ""} | nvml.env
    collector = image.start(
        container,
        COLLECTOR["entrypoint"],
        f"--user={COLLECTOR['user']}",
        *(f"--cap-add=CAP_{name}" for name in COLLECTOR["cap_add"]),
        *(f"--volume={each}:{each}:ro" for each in (folder, nvml.folder)),
        *as_options(variables),
        log=log,
    )

    def ask(*arguments):
        return image.run(container, [*image.config["Entrypoint"], *arguments, "--json"]).stdout

    def has_progress():
        curl = ["curl", "-s", "--unix-socket", "/var/lib/gpuward/bot.sock", "http://bot/v1/runs"]
        return any(run["step"] for run in json.loads(image.run(container, curl).stdout))

    await until(has_progress, 120, what=log.read_text)
    status = Path(f"/proc/{program_below(collector, 'gpuward-collector').pid}/status").read_text()
    held = int(status.partition("CapEff:")[2].split()[0], 16)
    assert held.bit_count() == len(COLLECTOR["cap_add"])
    outcome = ask("cancel", str(trainer.pid), "--save")
    assert json.loads(outcome)["title"].startswith("Saved and cancelled"), outcome
    assert trainer.wait(30) == 0
