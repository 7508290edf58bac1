"""Running a scheduler's commands on this machine."""

import asyncio
import time

import pytest

from collectors.host.processes import read_process
from collectors.schedulers.base import SchedulerError
from collectors.schedulers.commands import local_command, with_site
from collectors.schedulers.slurm import Slurm
from tests.support.processes import install_script, until


async def test_a_sites_command_gets_its_variables_the_c_locale_and_no_input(tmp_path):
    (folder := tmp_path / "my $bin").mkdir()
    install_script(folder, "tool", r'cat; echo "$LC_ALL $A $B $1"; printf "\377" >&2; exit 3')
    run = with_site(local_command, str(folder), {"A": "site", "B": "site"})
    done = await run(["tool", "* $x"], {"B": "own"}, 20)
    assert (done.status, done.output, done.errors) == (3, "C site own * $x\n", "\ufffd")


def with_a_child(file):
    return ["sh", "-c", f"sleep 300 & echo $! >{file}.new; mv {file}.new {file}; wait"]


@pytest.mark.parametrize("error", [TimeoutError, asyncio.CancelledError])
async def test_an_abandoned_command_dies_with_its_children(tmp_path, error):
    file = tmp_path / "pid"
    timeout_s = 2 if error is TimeoutError else 60
    task = asyncio.create_task(local_command(with_a_child(file), {}, timeout_s))
    await until(file.exists)
    if error is asyncio.CancelledError:
        task.cancel()
    with pytest.raises(error):
        await task
    await until(lambda: read_process(int(file.read_text())) is None)


async def test_a_command_that_is_abandoned_as_it_starts_dies_with_its_children(tmp_path):
    file = tmp_path / "pid"
    task = asyncio.create_task(local_command(with_a_child(file), {}, 60))
    for _ in range(2):  # it has been started, but its pipes are not connected yet
        await asyncio.sleep(0)
    while not file.exists():
        time.sleep(0.01)
    task.cancel()
    await asyncio.wait([task], timeout=20)
    await until(lambda: read_process(int(file.read_text())) is None)
    assert task.cancelled()


async def test_a_missing_command_names_the_setting(tmp_path):
    with pytest.raises(SchedulerError, match="scheduler_path"):
        await Slurm(with_site(local_command, None, {"PATH": str(tmp_path)})).queue()
