"""Cancelling real processes through the running bot."""

import json
import re

import psutil
import pytest

from tests.support.processes import until


async def running(machine, options, settings=None):
    bot = await machine.serve(settings)
    trainer = machine.start("toy_train.py", f"--output_dir out {options}")
    machine.place([trainer.pid])
    await bot.run_where(lambda run: (run["step"] or 0) >= 10)
    return bot, trainer


async def test_only_the_rank_is_signalled_so_tee_and_the_shell_survive(machine):
    bot = await machine.serve()
    train = machine.command("toy_train.py", "--output_dir=out --on_sigterm save --save_seconds 1")
    shell = machine.children.start(f"{train} 2>&1 | tee t.log; echo $? > done", cwd=machine.folder)
    (rank,) = await machine.below(shell)
    machine.place([rank])
    run = await bot.run_where()
    assert run["logs"] == [str(machine.folder / "t.log")]

    result = await bot.cli("cancel", rank, stdin="save\n")
    assert result.returncode == 0, result.stderr
    (checkpoint,) = (machine.folder / "out").iterdir()
    assert f"Checkpoint: {checkpoint} (step" in result.stdout
    assert "0 steps lost" in result.stdout
    assert (machine.folder / "t.log").read_text().count("got SIGTERM") == 1
    assert shell.wait(10) == 0
    assert (machine.folder / "done").read_text() == "0\n"


@pytest.mark.heavy
async def test_a_run_that_saves_and_stays_is_ended_only_when_someone_says_so(machine):
    settings = {"cancel.save_timeout": 1}
    bot, trainer = await running(machine, "--on_sigterm save_and_linger", settings)
    assert "has saved, but still runs" in (await bot.cli("cancel", "toy_train", "--save")).stdout
    assert trainer.poll() is None
    result = await bot.cli("cancel", "toy_train", "--now", "--json")
    assert json.loads(result.stdout)["title"].startswith("Saved and cancelled")
    assert trainer.wait(5) == -9


@pytest.mark.heavy
async def test_a_save_that_is_cut_short_is_never_called_saved(machine):
    bot, trainer = await running(machine, "--on_sigterm half_save --save_every 7 --last_save 7")
    result = await bot.cli("cancel", trainer.pid, "--save")
    assert result.returncode == 1
    assert "no new checkpoint could be verified" in result.stdout
    assert re.search(r"Last good checkpoint: \S+ \(step 7;", result.stdout)
    assert re.search(r"checkpoint-\d+ is incomplete", result.stdout)


@pytest.mark.heavy
async def test_a_run_that_does_not_save_is_not_killed_until_someone_says_so(machine):
    bot, trainer = await running(machine, "--on_sigterm nothing", {"cancel.save_timeout": 1})
    result = await bot.cli("cancel", trainer.pid, "--save")
    assert (result.returncode, trainer.poll()) == (1, None)
    assert "has not saved" in result.stdout
    result = await bot.cli("cancel", trainer.pid, "--now")
    assert (result.returncode, trainer.wait(5)) == (0, -9)


@pytest.mark.heavy
async def test_a_save_is_not_offered_to_a_run_that_sigterm_would_kill(machine):
    bot, trainer = await running(machine, "--save_every 60 --save_seconds 0.5")
    asked = await bot.cli("cancel", trainer.pid)
    assert "[1] Cancel after next checkpoint   [2] Cancel now\n" in asked.stdout
    forced = await bot.cli("cancel", trainer.pid, "--save")
    assert (asked.returncode, forced.returncode, trainer.poll()) == (1, 1, None)
    assert "would not work" in forced.stderr

    result = await bot.cli("cancel", trainer.pid, "--after-checkpoint")
    step = int(re.search(r"Checkpoint: \S+ \(step (\d+)", result.stdout)[1])
    assert (machine.folder / f"out/checkpoint-{step}/trainer_state.json").exists()
    assert trainer.wait(5) == -9


@pytest.mark.heavy
async def test_cancel_now_starts_no_save_and_spares_the_neighbour(machine):
    bot = await machine.serve()
    train = machine.command("toy_train.py", "--output_dir out --on_sigterm save")
    shell = machine.children.start(f"{train} >a.log & {train} >b.log; wait", cwd=machine.folder)
    doomed, neighbour = await machine.below(shell, 2)
    machine.place([doomed], [neighbour])
    await bot.run_where(lambda run: run["step"] and doomed in run["pids"])

    ambiguous = await bot.cli("cancel", "toy_train", "--now")
    assert ambiguous.returncode == 1
    assert f"gpu1:{doomed}" in ambiguous.stderr and f"gpu1:{neighbour}" in ambiguous.stderr
    assert (await bot.cli("cancel", f"gpu1:{doomed}", "--now")).returncode == 0
    assert not (machine.folder / "out").exists()
    assert psutil.Process(neighbour).status() != psutil.STATUS_ZOMBIE
    assert [run["pids"] for run in await bot.get("/v1/runs")] == [[neighbour]]


@pytest.mark.heavy
async def test_a_bot_killed_during_a_save_finishes_the_cancel_without_signalling_again(machine):
    bot, trainer = await running(machine, "--on_sigterm save --save_seconds 2")
    bot.type(f"/cancel {trainer.pid}")
    await bot.prints("Type a number")
    bot.type("save")
    await until(lambda: list(machine.folder.glob("out/checkpoint-*")))
    bot.kill()
    await bot.start()
    await bot.prints("Saved and cancelled")
    assert (machine.folder / "train.log").read_text().count("got SIGTERM") == 1


@pytest.mark.parametrize("way", ["--save", "--now"])
@pytest.mark.heavy
async def test_a_collector_can_refuse_all_cancels(machine, way):
    bot, trainer = await running(machine, "--on_sigterm save", {"collector.allow_cancel": False})
    result = await bot.cli("cancel", trainer.pid, way)
    assert (result.returncode, trainer.poll()) == (1, None)
    assert "gpu1 is set to refuse cancels" in result.stdout
