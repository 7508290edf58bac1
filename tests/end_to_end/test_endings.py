"""However a real Trainer is started, and however it ends, its owner gets one right message."""

import asyncio
import re
import signal
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from collectors.host.processes import read_process
from tests.support.processes import needs_module, until
from tests.support.serve import slack_settings
from tests.support.terminals import Screen, Tmux, needs_program

pytestmark = pytest.mark.heavy

PLACES = ("tmux", "screen", "nohup", "slurm")
# For each way to end: the trainer's options, where the message goes, and what it must say.
ENDINGS = {
    "finish": ("", "dm", r"has finished on .*20/20"),
    "exception": ("--crash_at 12", "channel", r"has failed on .*mat1 and mat2 shapes cannot"),
    "exit": ("--exit_at 12", "channel", r"has failed on .*It exited with status 1\.\n"),
    "segfault": ("--segfault_at 12", "channel", r"has failed on \w+: killed by SIGSEGV"),
    "kill": ("", "channel", r"has failed on \w+: killed by SIGKILL"),
    "ctrl_c": ("", "dm", r"was cancelled with Ctrl-C \(SIGINT\)"),
}
# A shell makes a background command ignore SIGINT, and pytest may have been started as one.
WITH_SIGINT = ("env", "--default-signal=INT")
AT_ONCE = 4  # a Slurm node has four GPUs, and importing PyTorch keeps a core busy


class Cases:
    """Starts trainers, puts them on the stand-in GPUs, and ends them."""

    def __init__(self, machine, lab, sockets):
        self._sockets = sockets
        self._machine, self._lab, self._slurm = machine, lab, lab.cluster
        self._on_gpus = {"head": [], "gpu1": []}
        self._turns = asyncio.Semaphore(AT_ONCE)

    async def play(self, place, ending):
        name = f"{place}-{ending}"
        folder = self._machine.folder / name
        folder.mkdir()
        options = f"--output_dir {folder} --max_steps 20 --step_seconds 0.05 --wait_at 10"
        trainer = self._machine.command("hf_train.py", f"{options} {ENDINGS[ending][0]}")
        trainer = f"sh -c 'echo $$ > {folder}/pid; exec {trainer}'"
        async with self._turns:
            press_ctrl_c = await asyncio.to_thread(self._start, place, name, folder, trainer)
            pid_file = folder / "pid"
            pid = int(await until(lambda: pid_file.exists() and pid_file.read_text(), 60))
            process, node = psutil.Process(pid), "gpu1" if place == "slurm" else "head"
            self._place(node, [*self._on_gpus[node], pid])
            await slowly_until(lambda: self._is_waiting(name))
            if ending == "kill":
                process.kill()
            elif ending == "ctrl_c":
                press_ctrl_c(process)
            else:
                (folder / "go").touch()
            await until(lambda: read_process(pid) is None, 120)
            self._place(node, [each for each in self._on_gpus[node] if each != pid])

    async def _is_waiting(self, name):
        runs = await self._lab.bot.get("/v1/runs") or ()
        return any((run["name"], run["step"]) == (name, 10) for run in runs)

    def _start(self, place, name, folder, trainer):
        """Start the trainer as a person would. Returns a function that interrupts it."""
        setup, children = f"ulimit -c 0; export GPUWARD_RUN_NAME={name}", self._machine.children
        if place == "slurm":
            options = ("-w", "gpu1", "--gres=gpu:1", "-J", name)
            job = self._slurm.submit(f"{setup}\n{trainer}", *options, user="root")
            return lambda _: self._slurm.command("scancel", "--full", "--signal=INT", job)
        if place == "nohup":
            line = f"{setup}; set -m; nohup {trainer} > train.log 2>&1 &"
            children.start([*WITH_SIGINT, "bash", "-c", line], cwd=folder)
            return lambda process: process.send_signal(signal.SIGINT)
        (home := self._sockets / name).mkdir()
        terminal = (Tmux if place == "tmux" else Screen)(children, home, WITH_SIGINT)
        terminal.open()
        terminal.type(f"{setup}; {trainer}")
        keys = ("send-keys", "C-c") if place == "tmux" else ("stuff", "\x03")
        return lambda _: terminal.ask(*keys)

    def _place(self, node, pids):
        self._on_gpus[node] = pids
        gpus = [[pid] for pid in pids]
        if node == "head":
            self._machine.place(*gpus, *[[]] * (AT_ONCE - len(gpus)))
        else:
            self._lab.place(node, *gpus)


@pytest.fixture
def sockets():
    """A folder with a short path, because that of a Unix socket is limited to 107 bytes."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
        yield Path(name)


async def slowly_until(probe):
    """Like `until`, for waits so long that frequent probes would slow the trainers down."""
    async with asyncio.timeout(300):
        while not await probe():
            await asyncio.sleep(0.3)


@pytest.mark.timeout(900)
@needs_module("torch", "transformers")
@needs_program("tmux", "screen")
async def test_each_of_24_endings_gets_exactly_one_right_message(
    machine, slack, slurm, site, sockets
):
    slurm.env |= machine.nvml.env  # gives the bot's own node GPUs, for the runs outside Slurm
    lab = await site(slurm, slack_settings(slack) | {"alerts.storm_size": 100})
    cases = Cases(machine, lab, sockets)
    every = [(place, ending) for ending in ENDINGS for place in PLACES]
    await asyncio.gather(*(cases.play(*case) for case in every))

    def about(place, ending):
        return [each for each in slack.messages if f"run {place}-{ending} " in each.text]

    with suppress(TimeoutError):  # the assertions below say which message is missing
        await until(lambda: all(about(*case) for case in every), 60)
    await asyncio.sleep(5)  # time for a second message, from the scheduler's next answers
    print(*(each.text.partition("\n")[0] for each in slack.messages), sep="\n")
    for place, ending in every:
        _, visibility, words = ENDINGS[ending]
        (message,) = about(place, ending)
        assert message.visibility == visibility, message.text
        assert re.search(words, message.text, re.DOTALL), message.text
    # Endings that come close together share a message. No other message may have been sent.
    assert {each for case in every for each in about(*case)} == set(slack.messages)


async def test_scancel_and_requeue_are_told_apart_from_a_kill(slack, slurm, site):
    lab = await site(slurm, slack_settings(slack))
    # With a log of its own, a run does not see the line in which Slurm says what it does.
    scripts = {"shared": lab.toy, "own": f"{lab.toy} > own-$SLURM_JOB_ID.log 2>&1"}
    jobs = {
        (action, log): slurm.submit(script, "-w", "gpu1", "--gres=gpu:1", "--requeue")
        for action in ("cancel", "requeue")
        for log, script in scripts.items()
    }
    ranks = [rank for job in jobs.values() for rank in await lab.ranks_of(job)]
    lab.place("gpu1", *([rank.pid] for rank in ranks))
    for (action, _), job in jobs.items():
        # A job is listed with its step even before its process has been seen on a GPU.
        await lab.bot.run_where(
            lambda run, job=job: run["job"] == job and run["step"] and run["gpus"]
        )
        slurm.command(*(["scancel"] if action == "cancel" else ["scontrol", "requeue"]), job)
    for (action, _), job in jobs.items():
        words = "was cancelled through its scheduler" if action == "cancel" else "was requeued"
        await slack.wait_for(rf"\({job}\) {words}", 60, visibility="dm")
    assert len(slack.messages) == 4


async def test_a_run_killed_in_mid_save_names_both_folders(machine):
    bot = await machine.serve()
    trainer = machine.start("toy_train.py", "--output_dir out --save_every 10 --save_seconds 1.5")
    machine.place([trainer.pid])
    await bot.run_where(lambda run: run["step"] == 20 and run["checkpoint"])
    await until((machine.folder / "out/checkpoint-20/weights.bin").exists)
    trainer.kill()
    await bot.prints("killed by SIGKILL")
    assert f"It left {machine.folder}/out/checkpoint-20 incomplete" in bot.output
    assert f"The last good checkpoint is {machine.folder}/out/checkpoint-10 " in bot.output


@pytest.mark.timeout(300)
@needs_module("torch", "transformers")
async def test_a_trainer_that_stops_early_has_finished(machine):
    bot = await machine.serve()
    # With `--jit` it catches SIGTERM, so its early stop could be taken for a save on a signal.
    options = "--output_dir out --eval_steps 5 --save_steps 5 --wait_at 3 --jit"
    trainer = machine.start("hf_train.py", f"{options} --stop_early")
    machine.place([trainer.pid])
    await bot.run_where(lambda run: run["step"] == 3, 120)
    (machine.folder / "out/go").touch()
    await bot.prints("'s run ", 90)
    assert "train() returned at step 10" in (machine.folder / "train.log").read_text()
    assert "has finished" in bot.output and "10/100" in bot.output, bot.output
