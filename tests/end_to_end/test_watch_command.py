"""`gpuward watch`."""

import asyncio
import re
import shutil

import pytest

from tests.support.processes import until
from tests.support.serve import BIN, STANDINS, gpuward, slack_settings, write_config

pytestmark = pytest.mark.heavy


class Watch:
    def __init__(self, children, folder, *options, env=None):
        self.log = folder / "watch.out"
        command = [BIN / "gpuward", "watch", "--interval", "0.25", *options]
        self.process = children.start(command, log=self.log, env=env, cwd=folder)

    async def prints(self, text):
        await until(lambda: re.search(text, self.log.read_text()), 40, what=self.log.read_text)

    async def status(self):
        await until(lambda: self.process.poll() is not None, 60, what=self.log.read_text)
        return self.process.returncode


@pytest.mark.parametrize(
    ("options", "status", "words"),
    [("--steps 60", 0, "has finished"), ("--crash_at 60", 1, "CUDA out of memory")],
)
async def test_it_waits_for_the_log_and_exits_as_the_run_did(
    machine, slack, options, status, words
):
    await machine.serve()
    config = write_config(machine.folder / "watch.toml", slack_settings(slack))
    flags = [
        "--log",
        "logs/**/*.log",
        "--output-dir",
        "out",
        "--log-file",
        "copy",
        "--config",
        config,
    ]
    watch = Watch(machine.children, machine.folder, *flags, env=machine.nvml.env)
    await watch.prints("waiting for its log")

    (machine.folder / "logs/a").mkdir(parents=True)
    options += " --output_dir out --save_every 20 --wait_for go"
    machine.place([machine.start("toy_train.py", options, log="logs/a/train.log").pid])
    await watch.prints(r"no checkpoint\n")
    (machine.folder / "go").touch()
    assert await watch.status() == status
    shown = watch.log.read_text()
    line = r"\[[\d: -]+\] \S+ \| GPU0 97% 19.5 GiB \| checkpoint \S+-20 .* step \d+/\d+ .* steps/s"
    assert re.search(line, shown)
    assert words in shown and words in (machine.folder / "copy").read_text()
    await slack.wait_for(words)
    assert slack.sockets == [] and "apps.connections.open" not in str(slack.calls)


async def test_a_glob_moves_to_a_newer_log_that_is_written_from_another_machine(children, tmp_path):
    (tmp_path / "a.log").write_text("step 5/20 loss 2.0\n")
    watch = Watch(children, tmp_path, "--log", "*.log", "--stall-after", "1s")
    await watch.prints("step 5/20")
    await watch.prints("has stalled")
    (tmp_path / "b.log").write_text("step 19/20 loss 1.0\n")
    await watch.prints("step 19/20")
    with (tmp_path / "b.log").open("a") as log:
        log.write("step 20/20 loss 0.9\n")
    assert await watch.status() == 0


async def test_a_run_that_has_crashed_already_is_not_waited_for(children, tmp_path):
    crash = "Traceback (most recent call last):\n  File \"t.py\", line 3\nKeyError: 'label'\n"
    (tmp_path / "a.log").write_text(f"step 5/20 loss 2.0\n{crash}")
    watch = Watch(children, tmp_path, "--log", "a.log")
    assert await watch.status() == 1
    await watch.prints("KeyError")


@pytest.mark.parametrize(("cancelled", "status"), [(False, 0), (True, 1)])
async def test_a_pending_job_is_waited_for(slurm, children, tmp_path, cancelled, status):
    toy = shutil.copy(STANDINS / "toy_train.py", slurm.folder)
    (slurm.folder / "old.log").write_text("step 9999 loss 0.1\n")
    await asyncio.sleep(1)  # a job's start is known to the second
    steps = 100_000 if cancelled else 60
    job = slurm.submit(f"python3 {toy} --steps {steps} > new.log", "--hold", user="root")
    watch = Watch(children, tmp_path, "--job", job, "--log", slurm.folder / "*.log", env=slurm.env)
    await watch.prints(f"job {job} is pending")
    slurm.command("scontrol", "release", job)
    await watch.prints(rf"step \d+/{steps}")
    if cancelled:
        slurm.command("scancel", job)
    assert await watch.status() == status
    assert "9999" not in watch.log.read_text()

    unknown = Watch(children, tmp_path, "--job", "4242", env=slurm.env)
    assert await unknown.status() == 2
    await unknown.prints("knows no job 4242")


async def test_a_grid_engine_job_ends_once_and_as_its_run_did(grid_engine, children, tmp_path):
    script = "echo step 1/9; until [ -e go ]; do sleep 0.1; done; python3 -c 'import nope'; true"
    job = grid_engine.submit(script, user="root")
    watch = Watch(children, tmp_path, "--job", job, env=grid_engine.env)
    await watch.prints("step 1/9")
    (grid_engine.folder / "go").touch()
    assert await watch.status() == 1
    assert re.findall(r"has (failed|finished|ended)", watch.log.read_text()) == ["failed"]


@pytest.mark.parametrize("where", [("--log", "*"), ("--output-dir", ".")])
async def test_its_own_output_is_not_taken_for_the_runs_log(children, tmp_path, where):
    watch = Watch(children, tmp_path, *where, "--log-file", "watch.log")
    await watch.prints("waiting for its log")
    (tmp_path / "train.log").write_text("step 6/6 loss 1.0\n")
    assert await watch.status() == 0


@pytest.mark.parametrize(
    ("log", "says"),
    [("out/a/train.log", "does not exist yet"), ("out/**/*.log", "Nothing matches")],
)
async def test_it_waits_for_a_folder_that_the_run_will_create(children, tmp_path, log, says):
    watch = Watch(children, tmp_path, "--log", log, "--log-file", "out/watch.log")
    await watch.prints("waiting for its log")
    await asyncio.sleep(1)  # several intervals, in which it must not repeat itself
    (tmp_path / "out").mkdir()  # fails if watch has created it
    (tmp_path / "out/a").mkdir()
    (tmp_path / "out/a/train.log").write_text("step 6/6 loss 1.0\n")
    assert await watch.status() == 0
    for text in (watch.log.read_text(), (tmp_path / "out/watch.log").read_text()):
        assert (text.count(says), text.count("waiting for its log")) == (1, 1)
        assert "has finished" in text


async def test_its_variables_lose_trailing_blanks(children, tmp_path):
    (tmp_path / "a.log").write_text("step 5/20 loss 2.0\n")
    variables = {"LOG": "a.log \r", "RUN_NAME": "llama\r", "STALL_AFTER": " ", "OUTPUT_DIR": "\r"}
    env = {f"GPUWARD_{name}": value for name, value in variables.items()}
    await Watch(children, tmp_path, env=env).prints(r"\] llama \| .*step 5/20")


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        (["--log", "a.log", "--interval", "0"], "--interval: must be more than 0"),
        (["--log", "a.log", "--log-file", "typo/watch.log"], "typo does not exist"),
        (["--log", "watch.out/a.log"], "Not a directory"),
    ],
)
async def test_bad_usage_is_explained(children, tmp_path, options, complaint):
    watch = Watch(children, tmp_path, *options)
    assert await watch.status() == 2
    assert complaint in watch.log.read_text()


async def test_a_folder_is_no_log(tmp_path):
    result = await gpuward("watch", "--log", tmp_path)
    assert (result.returncode, "use --output-dir" in result.stderr) == (2, True)


async def test_it_must_be_told_what_to_watch():
    result = await gpuward("watch")
    assert (result.returncode, result.stdout) == (2, "")
    assert "--job, --log or --output-dir" in result.stderr
