"""The units, as systemd reads them. Nothing is started."""

import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.serve import BIN, gpuward

DEPLOY = Path(__file__).parents[2] / "deploy"
INSTALLED = "/opt/gpuward/bin"

needs_systemd = pytest.mark.skipif(
    not shutil.which("systemd-analyze"), reason="needs systemd-analyze"
)
pytestmark = [
    pytest.mark.heavy,
    pytest.mark.parametrize("name", ["gpuward.service", "gpuward-collector.service"]),
]


def complaints(text, path):
    """systemd only warns of most mistakes, so its output counts as much as its exit status."""
    path.write_text(text.replace(INSTALLED, str(BIN)))
    result = subprocess.run(["systemd-analyze", "verify", path], capture_output=True, text=True)
    said = (result.stdout + result.stderr).splitlines()
    about_unit = [line for line in said if path.name in line]
    return [*said, f"exit status {result.returncode}"] if result.returncode else about_unit


def setting(name, key):
    lines = (DEPLOY / name).read_text().splitlines()
    return [line.partition("=")[2] for line in lines if line.startswith(f"{key}=")]


@needs_systemd
def test_systemd_finds_no_fault(name, tmp_path):
    assert complaints((DEPLOY / name).read_text(), tmp_path / name) == []


@needs_systemd
@pytest.mark.parametrize(
    ("right", "wrong", "named"),
    [
        pytest.param("RestartSec=", "RestartSecs=", "RestartSecs", id="key"),
        pytest.param("Restart=always", "Restart=allways", "allways", id="value"),
        pytest.param("bin/gpuward", "bin/gpuwrad", "gpuwrad", id="program"),
    ],
)
def test_a_typo_would_be_found(name, right, wrong, named, tmp_path):
    mistyped = (DEPLOY / name).read_text().replace(right, wrong)
    assert named in "\n".join(complaints(mistyped, tmp_path / name))


async def test_wrong_settings_end_the_command_with_a_status_that_is_not_restarted(
    name, tmp_path, monkeypatch
):
    config = tmp_path / "config.toml"
    config.write_text('[collector]\ninterval = "soon"\n')
    for variable in setting(name, "Environment"):
        monkeypatch.setenv(*variable.replace("/var/lib", str(tmp_path)).split("="))
    (command,) = setting(name, "ExecStart")
    program, *arguments = command.replace("/etc/gpuward", str(tmp_path)).split()
    result = await gpuward(*arguments, program=Path(program).name)
    (complaint,) = result.stderr.strip().splitlines()  # none about the unit's own variables
    assert "collector.interval" in complaint
    assert [str(result.returncode)] == setting(name, "RestartPreventExitStatus")
