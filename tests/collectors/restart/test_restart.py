"""A real process is planned for, stopped, started again and checked."""

import asyncio
import zipfile
from pathlib import Path

import pytest

from collectors.checkpoints.scan import CheckpointScanner
from collectors.events import ErrorEvent, ProgressEvent, RunEvent
from collectors.logs import follow
from collectors.requests import CheckResume, DiagnosticsRequest, Prepare, Signal, Verify
from tests.support.processes import until
from tests.support.restarts import PYTHON, RESTART, RESUME, trainers_in


async def test_a_hung_run_is_started_again_and_resumes(node):
    run = await node.train("--hang_at 50 --api_key hunter2hunter2")
    checkpoint = f"{node.folder}/out/checkpoint-40"
    plan = (await node.plan(run)).plan
    assert (plan.checkpoint.path, plan.checkpoint.step) == (checkpoint, 40)
    assert plan.command == (
        f"{PYTHON} train.py --output_dir out --hang_at 50 --api_key *** --resume {checkpoint}"
    )
    assert (plan.folder, plan.log) == (str(node.folder), f"{node.folder}/train.log")

    relaunch = await node.restart(run)

    assert (relaunch.verdict, relaunch.spare_copy) == ("resumed", None)
    assert relaunch.step > 40
    assert node.starts[1].endswith(f"--api_key hunter2hunter2 --resume {checkpoint}")
    assert node.log.count("step 1/") == 1
    assert node.log.count("step 41/") == 2
    assert not (node.folder / "out" / ".gpuward").exists()
    described = node.events_of(RunEvent, await node.new_run([run]))[-1]
    assert (described.restart, described.pids) == (RESTART, [relaunch.pid])


async def test_a_failed_run_is_restarted_by_a_later_collector(node):
    run = await node.train("--crash_at 50")
    assert (await node.ended(run)).outcome == "failed"
    await node.stop_collecting()
    node.collect()

    assert (await node.plan(run)).plan.checkpoint.step == 40
    assert (await node.start(run)).relaunch.pid
    assert (await node.verdict(run)).verdict == "resumed"


@pytest.mark.heavy
async def test_a_run_that_resumes_and_crashes_while_no_collector_runs_has_exited(node):
    run = await node.train("--crash_at 50 --crash_always --gate gate")
    await node.ended(run)
    (node.folder / "gate").touch()
    await node.start(run)
    await node.stop_collecting()
    (node.folder / "gate").unlink()
    await until(lambda: not trainers_in(node.folder))
    node.collect()
    assert (await node.verdict(run)).verdict == "exited"


@pytest.mark.heavy
async def test_a_resumed_run_is_found_without_waiting_for_the_next_poll(node):
    run = await node.train("--crash_at 50")
    await node.ended(run)
    await node.stop_collecting()
    node.collect(interval=600)
    await node.plan(run)
    assert (await node.start(run)).relaunch.pid
    assert await node.new_run([run])


@pytest.mark.parametrize("new_collector", [False, True])
@pytest.mark.parametrize("trouble", ["--crash_at 50", "--hang_at 50"])
@pytest.mark.heavy
async def test_the_old_attempts_lines_are_not_taken_for_the_new_runs(node, trouble, new_collector):
    run = await node.train(f"{trouble} --gate gate")
    if "hang" in trouble:
        await node.kill(run)
    await node.ended(run)
    (node.folder / "gate").touch()
    await node.start(run)
    if new_collector:
        await node.stop_collecting()
        await until(lambda: "waiting" in node.log)
        follow._latest_reads.clear()  # as in a new process
        node.collect()
    new = await node.new_run([run])
    await until(lambda: "waiting" in node.log)
    await until(lambda: node.events_of(RunEvent, new)[-1].logs)
    await asyncio.sleep(0.3)
    assert node.events_of((ProgressEvent, ErrorEvent), new) == []
    assert (await node.ask(DiagnosticsRequest, new, with_code=False)).glimpse.lines == ["waiting"]
    assert (await node.ask(CheckResume, run, cancel=RESTART)).relaunch.verdict is None

    (node.folder / "gate").unlink()

    assert (await node.verdict(run)).verdict == "resumed"
    await until(lambda: node.events_of(ProgressEvent, new))
    assert node.events_of(ErrorEvent, new) == []


@pytest.mark.parametrize("folder_option", ["--output_dir", "--saves_to"])
@pytest.mark.heavy
async def test_a_restarted_run_is_restartable_and_its_words_do_not_pile_up(node, folder_option):
    first = f"{PYTHON} train.py {folder_option} out --hang_at 50 55"
    node.shell(f"exec {first} --resume > train.log 2>&1")
    run = await node.new_run()
    await node.stuck()
    assert (await node.restart(run)).verdict == "resumed"
    second = await node.new_run([run])
    await node.stuck(["hung_at_55"])  # it has made no checkpoint of its own

    assert (await node.restart(second, "89abcdef")).verdict == "resumed"

    resumed = f"{folder_option} out --hang_at 50 55 --resume {node.folder}/out/checkpoint-40"
    assert node.starts[1:] == [resumed, resumed]


async def test_a_half_written_checkpoint_is_put_aside(node):
    run = await node.train("--half_save_at 60 --resume --keep 1", {"GPUWARD_RESUMES": "1"})
    broken = f"{node.folder}/out/checkpoint-60"
    plan = (await node.plan(run)).plan
    assert (plan.checkpoint.step, plan.unfinished) == (40, [broken])
    assert "checkpoint-60" in node.saves  # a plan changes nothing

    relaunch = await node.restart(run)

    assert relaunch.verdict == "resumed"
    await until(lambda: "step 101/" in node.log)  # it has rotated its saves since
    assert Path(relaunch.put_aside[broken], "weights.bin").stat().st_size == 1024
    scanned = CheckpointScanner().scan([node.folder / "out"])
    assert not any(".gpuward" in each.path.parts for each in scanned)


async def test_a_run_that_begins_afresh_is_killed_before_it_saves_although_nobody_asks(node):
    run = await node.train("--hang_at 85 --save_every 40 --keep 1 --on_resume ignore")
    await node.kill(run)
    pid = (await node.start(run)).relaunch.pid

    await until(lambda: not trainers_in(node.folder))

    assert node.saves == ["checkpoint-80"]
    relaunch = await node.verdict(run)
    assert (relaunch.verdict, relaunch.pid) == ("from_start", pid)
    assert 0 < relaunch.step < 40
    second = await node.new_run([run])
    await node.ended(second)
    assert "began from the start" in (await node.plan(second)).refusal


@pytest.mark.parametrize("style", ["--keep 1", "--in_place"])
@pytest.mark.heavy
async def test_the_checkpoint_survives_a_fresh_start_while_no_collector_runs(node, style):
    run = await node.train(f"--hang_at 105 --on_resume ignore --gate gate {style}")
    await node.kill(run)
    (node.folder / "gate").touch()
    spare = Path((await node.start(run)).relaunch.spare_copy)
    await node.stop_collecting()
    (node.folder / "gate").unlink()
    await until(lambda: node.log.count("step 22/") == 2)

    node.collect()

    await until(lambda: not trainers_in(node.folder))
    assert (await node.verdict(run)).verdict == "from_start"
    if style == "--in_place":
        assert zipfile.ZipFile(spare).read("step") == b"100"
    else:
        assert "checkpoint-100" not in node.saves
        assert (spare / "trainer_state.json").read_text() == '{"global_step": 100}'


@pytest.mark.parametrize(
    ("on_resume", "verdict", "step"), [("resume", "resumed", 60), ("ignore", "from_start", 20)]
)
@pytest.mark.heavy
async def test_a_silent_run_is_judged_by_its_saves(node, on_resume, verdict, step):
    relaunch = await node.restart(await node.train(f"--hang_at 50 --quiet --on_resume {on_resume}"))
    assert (relaunch.verdict, relaunch.step) == (verdict, step)


@pytest.mark.heavy
async def test_a_run_that_counts_through_the_batches_that_it_skips_is_left_alone(node):
    relaunch = await node.restart(await node.train("--hang_at 70 --on_resume skip"))
    assert relaunch.verdict == "resumed"
    assert trainers_in(node.folder)


@pytest.mark.parametrize(
    ("on_resume", "verdict"), [("resume", "resumed"), ("ignore", "from_start")]
)
@pytest.mark.heavy
async def test_a_checkpoint_without_a_step_is_judged_by_the_old_log(node, on_resume, verdict):
    run = await node.train(f"--hang_at 90 --save_every 40 --in_place --on_resume {on_resume}")
    relaunch = await node.restart(run)
    assert relaunch.checkpoint.path == f"{node.folder}/out/last.pt"  # though best.pt is newer
    assert relaunch.verdict == verdict


@pytest.mark.parametrize(
    ("on_resume", "error"), [("raise", "KeyError: 'optimizer'"), ("exit", "exit status 3")]
)
@pytest.mark.heavy
async def test_a_run_that_ends_before_it_trains_is_reported_with_its_error(node, on_resume, error):
    run = await node.train(f"--crash_at 30 --on_resume {on_resume}")
    await node.ended(run)
    await node.start(run)
    relaunch = await node.verdict(run)
    assert relaunch.verdict == "exited"
    assert relaunch.error == error or (on_resume == "exit" and "is unknown" in relaunch.error)


@pytest.mark.heavy
async def test_a_run_that_saves_and_exits_as_if_finished_resumes_from_that_save(node):
    node.shell("exec TRAIN --save_every 1000 > train.log 2>&1")
    run = await node.new_run()
    await until(lambda: "step 20/" in node.log)
    plan = (await node.plan(run)).plan
    assert plan.checkpoint is None
    assert plan.command.endswith("--resume {checkpoint}")
    await node.ask(Prepare, run, cancel=RESTART, for_sigterm=True)
    await node.ask(Signal, run, cancel=RESTART)
    await node.ended(run)
    saved = (await node.ask(Verify, run, cancel=RESTART)).status.saved

    assert (await node.start(run, checkpoint=saved.path)).relaunch.checkpoint.step == saved.step
    assert (await node.verdict(run)).verdict == "resumed"


@pytest.mark.heavy
async def test_the_bots_word_ends_the_watch_and_removes_the_spare(node):
    run = await node.train("--hang_at 30 --gate gate")
    await node.kill(run)
    (node.folder / "gate").touch()
    spare = Path((await node.start(run)).relaunch.spare_copy)
    assert (spare / "weights.bin").samefile(node.folder / "out/checkpoint-20/weights.bin")
    assert (await node.verdict(run, resumed=True)).verdict == "resumed"
    assert not spare.exists()
    assert (node.folder / "out/checkpoint-20/weights.bin").exists()


@pytest.mark.heavy
async def test_a_run_that_only_inherits_a_restarts_variables_is_not_that_restart(node):
    inherited = {"ID": RESTART, "PID": "1", "ARGUMENTS": "2"}
    variables = {f"GPUWARD_RESTART_{name}": value for name, value in inherited.items()}
    run = await node.train("--hang_at 25", RESUME | variables)
    assert node.events_of(RunEvent, run)[-1].restart is None
    assert "--hang_at 25 --resume" in (await node.plan(run)).plan.command


async def test_the_owners_policy_is_reported(node):
    run = await node.train("--hang_at 5", {"GPUWARD_AUTO_RESTART": "Stall, failed"})
    described = node.events_of(RunEvent, run)[-1]
    assert (described.tuning.auto_restart, described.restart) == (["stall", "failed"], None)
