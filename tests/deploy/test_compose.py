"""The Compose file, as Compose reads it, or else as plain YAML. No engine is asked."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from bot.config import Config
from collectors.common.settings import load

FILE = Path(__file__).parents[2] / "deploy/compose.yaml"

pytestmark = pytest.mark.heavy


def compose_client():
    for command in (["docker", "compose"], ["docker-compose"]):
        if shutil.which(command[0]):
            asked = subprocess.run([*command, "version", "--short"], capture_output=True, text=True)
            if asked.returncode == 0 and not asked.stdout.startswith("1."):
                return command
    return None


@pytest.fixture
def services():
    if not (client := compose_client()):
        return yaml.safe_load(FILE.read_text())["services"]
    read = subprocess.run([*client, "-f", FILE, "config"], capture_output=True, text=True)
    assert read.returncode == 0, read.stderr
    return yaml.safe_load(read.stdout)["services"]


def test_only_the_collector_reaches_the_host(services):
    bot, collector = services["bot"], services["collector"]
    assert not bot.keys() & {"user", "pid", "cap_add", "privileged", "stdin_open", "tty"}
    assert (collector["pid"], collector["uts"]) == ("host", "host")
    (gpus,) = collector["deploy"]["resources"]["reservations"]["devices"]
    assert {"gpu", "utility"} <= set(gpus["capabilities"])  # utility brings the NVML library


def test_the_cdi_file_replaces_the_request_that_a_reload_undoes():
    override = FILE.with_name("compose.cdi.yaml")
    if client := compose_client():
        command = [*client, "-f", FILE, "-f", override, "config"]
        text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    else:
        text = override.read_text().replace("deploy: !reset null", "deploy: null")
    collector = yaml.safe_load(text)["services"]["collector"]
    assert not collector.get("deploy")
    assert "nvidia.com/gpu=all" in str(collector["devices"])


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("bot", {"enabled": False}),
        ("collector", {"state_dir": Path("/var/lib/gpuward-collector")}),
    ],
)
def test_its_variables_are_real_settings(services, name, expected, monkeypatch):
    empty = Path(os.environ["GPUWARD_CONFIG"])
    for variable, value in services[name]["environment"].items():
        monkeypatch.setenv(variable, value)
    assert load(Config, empty, {}).collector.model_dump(include=set(expected)) == expected
