"""Detecting which scheduler a machine uses."""

import shutil

import pytest

from collectors.schedulers.commands import local_command, with_site
from collectors.schedulers.find import find_scheduler
from tests.support.processes import install_script


@pytest.mark.parametrize(
    ("commands", "file", "expected"),
    [
        (["squeue"], "etc/slurm.conf", "slurm"),
        (["qstat", "qconf"], "default/common/act_qmaster", "gridengine"),
        pytest.param(["qstat"], "default/common/act_qmaster", None, id="pbs"),
        pytest.param(["squeue", "qstat", "qconf"], "other", None, id="packages-alone"),
        pytest.param([], "etc/slurm.conf", None, id="configuration-alone"),
    ],
)
async def test_auto_needs_commands_and_a_configuration_and_runs_none(
    tmp_path, commands, file, expected
):
    (folder := tmp_path / "bin").mkdir()
    for name in ("sh", "readlink"):
        (folder / name).symlink_to(shutil.which(name))
    for name in commands:
        install_script(folder, name, f": >{tmp_path}/ran")
    (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / file).write_text("localhost\n")
    run = with_site(local_command, None, {"PATH": str(folder), "SGE_ROOT": str(tmp_path)})
    found = await find_scheduler("auto", run, "gpu")
    assert (found and found.name) == expected
    assert await find_scheduler("none", run, "gpu") is None
    assert not (tmp_path / "ran").exists()
