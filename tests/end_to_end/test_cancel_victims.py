"""A cancel stops only the run that it names, even if that run has started another."""

import psutil
import pytest

from tests.standins.nvml import Gpu, Process
from tests.support.processes import until

pytestmark = pytest.mark.heavy

# It starts a training as `subprocess` in a notebook cell does, and then sits idle.
KERNEL = """
import subprocess, sys, time
training = subprocess.Popen(sys.argv[1], shell=True, stdout={stdout}, stderr=subprocess.STDOUT)
if training.stdout:
    for line in training.stdout:
        pass
time.sleep(3600)
"""


async def notebook_with_training(machine, *, redirect="", stdout="None", settings=None):
    bot = await machine.serve(settings)
    (machine.folder / "ipykernel_launcher.py").write_text(KERNEL.format(stdout=stdout))
    train = machine.command("toy_train.py", f"--output_dir out {redirect}; true")
    command = ["/usr/bin/python3", "-m", "ipykernel_launcher", train, "-f", "kernel.json"]
    kernel = machine.children.start(command, cwd=machine.folder)
    (training,) = await machine.below(kernel)
    return bot, kernel, psutil.Process(training)


async def list_both(machine, bot, kernel, training):
    machine.place([kernel.pid], [training.pid])
    for pid in (kernel.pid, training.pid):
        await bot.run_where(lambda run, pid=pid: run["pids"] == [pid])


async def keeps_training(machine):
    log = machine.folder / "train.log"
    size = log.stat().st_size
    await until(lambda: log.stat().st_size > size + 200, 10)


@pytest.mark.parametrize("redirect", ["> train.log", "| tee train.log"])
async def test_a_notebooks_training_outlives_its_cancel(machine, redirect):
    bot, kernel, training = await notebook_with_training(machine, redirect=redirect)
    await list_both(machine, bot, kernel, training)
    result = await bot.cli("cancel", kernel.pid, "--now")
    assert (result.returncode, kernel.wait(5)) == (0, -9), result.stdout + result.stderr
    await keeps_training(machine)


async def test_so_does_one_that_has_not_reached_a_gpu_yet(machine):
    bot, kernel, _ = await notebook_with_training(machine, redirect="> train.log")
    machine.place([kernel.pid])
    await bot.run_where(lambda run: run["pids"] == [kernel.pid])
    assert (await bot.cli("cancel", kernel.pid, "--now")).returncode == 0
    await keeps_training(machine)


async def test_a_training_that_would_die_with_it_is_listed_first(machine):
    bot, kernel, training = await notebook_with_training(machine, stdout="subprocess.PIPE")
    await list_both(machine, bot, kernel, training)
    unconfirmed = await bot.cli("cancel", kernel.pid, "--now")
    assert f"probably toy_train (gpu1:{training.pid}) too" in unconfirmed.stdout
    assert (unconfirmed.returncode, kernel.poll()) == (1, None)
    confirmed = await bot.cli("cancel", kernel.pid, "--now", stdin="1\n")
    assert (confirmed.returncode, kernel.wait(5)) == (0, -9)


IDLE_POLICY = {"rules.idle.after": 2, "cancel.auto": ["idle"], "cancel.grace": 0}


def idle_notebook(machine, kernel, training):
    busy = Gpu(util=97, power_w=600, processes=[Process(training.pid, 20_000)])
    machine.nvml.set([Gpu(util=0, power_w=70, processes=[Process(kernel.pid, 20_000)]), busy])


async def test_the_idle_policy_spares_the_training_of_the_notebook_that_it_stops(machine):
    bot, kernel, training = await notebook_with_training(
        machine, redirect="> train.log", settings=IDLE_POLICY
    )
    idle_notebook(machine, kernel, training)
    await bot.prints("Cancelled")
    assert kernel.wait(5) == -9
    await keeps_training(machine)


async def test_a_policy_leaves_a_notebook_whose_training_would_die_with_it(machine):
    bot, kernel, training = await notebook_with_training(
        machine, redirect="| tee train.log", stdout="subprocess.PIPE", settings=IDLE_POLICY
    )
    idle_notebook(machine, kernel, training)
    await bot.prints("is idle")
    for _ in range(5):
        await keeps_training(machine)
    assert (kernel.poll(), "will be cancelled" in bot.output) == (None, False)
