"""The hook with real torch.distributed ranks."""

import asyncio
import json
import os
import re
import signal
import subprocess
import sys
from textwrap import dedent

import psutil
import pytest

from bot.hook import gpuward_hook
from collectors.checkpoints.scan import CheckpointScanner
from tests.support.processes import needs_module, until
from tests.support.serve import BIN, STANDINS

pytestmark = [pytest.mark.heavy, needs_module("torch")]

TORCHRUN = [BIN / "torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]


class Log:
    """What has been printed since this was made."""

    def __init__(self, path):
        path.touch()
        self.path, self._start = path, path.stat().st_size

    def read(self):
        return self.path.read_bytes()[self._start :].decode()

    async def shows(self, pattern):
        return await until(lambda: re.search(pattern, self.read()), 120, what=self.read)


def steps_in(folder):
    """The step that each rank's own file says."""
    import torch

    return [torch.load(folder / f"rank{rank}.pt")["step"] for rank in range(2)]


async def test_two_ranks_with_20_ms_steps_save_and_resume_20_times_of_20(children, tmp_path):
    command = [sys.executable, STANDINS / "hook_train.py", "--forking", "--kill_wait=0.1"]
    parent = children.start(command, log=tmp_path / "log", cwd=tmp_path, stdin=subprocess.PIPE)

    def start_ranks(**options):
        log = Log(tmp_path / "log")
        parent.stdin.write(f"{json.dumps(options)}\n".encode())
        parent.stdin.flush()
        return log

    stops = [0]
    for trial in range(20):
        log = start_ranks(output_dir="out", stay_until=f"leave-{trial}")
        pids = (await log.shows(r"pids (\d+) (\d+)\n")).groups()
        assert int((await log.shows(r"step (\d+)/"))[1]) == stops[-1] + 1
        await log.shows(f"step {stops[-1] + 2}/")  # by now both ranks are in the loop
        first, second = map(int, reversed(pids) if trial % 4 < 2 else pids)
        os.kill(first, signal.SIGTERM)
        if trial % 2:
            await asyncio.sleep(0.05)
        os.kill(second, signal.SIGTERM)
        (tmp_path / f"leave-{trial}").touch()
        assert (await log.shows(r"exits (.*)\n"))[1] == "0 0", log.read()

        step, weights = (await log.shows(r"weights at (\d+): (.*)")).groups()
        stops.append(int(step))
        newest = CheckpointScanner().scan([tmp_path / "out"])[-1]
        assert (newest.step, newest.complete) == (stops[-1], True)
        assert steps_in(newest.path) == [stops[-1]] * 2
        folders = {each.name for each in (tmp_path / "out").iterdir()}
        assert folders == {f"checkpoint-{stop}" for stop in stops[1:]}

    unbroken = start_ranks(output_dir="unbroken", steps=stops[-1], stay_until=None)
    assert (await unbroken.shows(r"weights at \d+: (.*)\n"))[1] == weights


async def test_a_cancel_through_the_bot_saves_two_ranks_under_torchrun(machine):
    bot = await machine.serve()
    log = Log(machine.folder / "train.log")
    command = [*TORCHRUN, STANDINS / "hook_train.py", "--output_dir=out", "--workers=1"]
    torchrun = machine.children.start(command, log=log.path, cwd=machine.folder)
    ranks = await machine.below(torchrun, 2)
    machine.place(ranks[:1], ranks[1:])
    await bot.run_where(lambda run: (run["step"] or 0) >= 10, 200)

    result = await bot.cli("cancel", torchrun.pid, "--save")
    assert result.returncode == 0, result.stdout + result.stderr
    (folder,) = (machine.folder / "out").iterdir()
    step = int((await log.shows(r"weights at (\d+)"))[1])
    assert "Saved and cancelled" in result.stdout
    assert f"Checkpoint: {folder} (step {step}" in result.stdout.replace(",", "")
    assert steps_in(folder) == [step, step]
    assert "Traceback" not in log.read()

    log = Log(log.path)
    resumed = machine.children.start(
        [*command, f"--steps={step + 2}"], log=log.path, cwd=machine.folder
    )
    await until(lambda: resumed.poll() is not None, 120)
    assert resumed.returncode == 0, log.read()
    assert re.findall(r"step (\d+)/", log.read()) == [str(step + 1), str(step + 2)]


@pytest.mark.parametrize(("example", "launcher"), [(0, [sys.executable]), (1, TORCHRUN)])
async def test_the_docstrings_examples_save_and_resume(children, tmp_path, example, launcher):
    examples = re.findall(r":\n\n((?:    .*\n|\n)+)", gpuward_hook.__doc__)
    (tmp_path / "train.py").write_text(dedent(examples[example]))
    done = 0
    for _ in range(2):
        log = Log(tmp_path / "log")
        started = children.start(
            [*launcher, "train.py"], log=log.path, cwd=tmp_path, env={"CUDA_VISIBLE_DEVICES": ""}
        )
        assert int((await log.shows(r"step (\d+)/"))[1]) == done + 1
        await log.shows(f"step {done + 2}/")
        process = psutil.Process(started.pid)
        for rank in process.children() if launcher is TORCHRUN else [process]:
            rank.terminate()
        assert await asyncio.to_thread(started.wait, 60) == 0, log.read()[-2000:]
        done = max(map(int, re.findall(r"step (\d+)/", log.read())))
        newest = CheckpointScanner().scan([tmp_path / "out"])[-1]
        assert (newest.step, newest.complete, newest.stopped_early) == (done, True, True)
