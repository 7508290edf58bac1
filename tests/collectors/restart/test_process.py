"""The new process is like the old one, has no more rights, and is started at most once."""

import asyncio
import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import psutil
import pytest

from collectors.restart import recorder, starter
from tests.support.processes import NOBODY, needs_root, until
from tests.support.restarts import PYTHON, RESTART, RESUME, trainers_in

QUICK = "--save_every 5 --hang_at 12"
SPY = """
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>
__attribute__((constructor)) static void note(void) {
    FILE *file = fopen(getenv("SPY_LOG"), "a");
    fprintf(file, "%d\\n", geteuid());
    fclose(file);
}
"""


def traits(pid):
    process, proc = psutil.Process(pid), Path(f"/proc/{pid}")
    wanted = ("Umask", "Uid", "Gid", "Groups", "NoNewPrivs", "Cap", "Cpus_allowed:", "SigBlk")
    return {
        "status": [x for x in (proc / "status").read_text().splitlines() if x.startswith(wanted)],
        "limits": (proc / "limits").read_text(),
        "oom": (proc / "oom_score_adj").read_text(),
        "nice": process.nice(),
        "cwd": process.cwd(),
        "files": {fd: str((proc / "fd" / fd).readlink()) for fd in "012"},
        "environ": {k: v for k, v in process.environ().items() if "GPUWARD_RESTART" not in k},
    }


async def as_nobody(node, env=None, prefix=""):
    os.chown(node.folder, NOBODY, NOBODY)
    line = f"exec {prefix} TRAIN {QUICK} > train.log 2>&1"
    node.shell(line, RESUME | (env or {}), user=NOBODY, group=NOBODY, extra_groups=[4242])
    run = await node.new_run()
    await node.stuck()
    return run


async def test_it_has_the_old_ones_arguments_variables_and_limits(node):
    odd = "--odd '' 'a b' '$HOME' $'\\xff' ''"
    setup = "umask 027; ulimit -Sn 300; ulimit -Hn 400; echo 500 > /proc/self/oom_score_adj"
    cpu = min(os.sched_getaffinity(0))
    line = f"{setup}; exec nice -n 7 taskset -c {cpu} TRAIN {QUICK} {odd} > a.log 2> b.log"
    old = node.shell(line, RESUME | {"TOKEN": "a=b\nc\udcff"})
    run = await node.new_run()
    await node.stuck()
    before, argv = traits(old.pid), psutil.Process(old.pid).cmdline()

    relaunch = await node.restart(run)

    assert traits(relaunch.pid) == before
    new = psutil.Process(relaunch.pid)
    assert new.cmdline() == [*argv, "--resume", relaunch.checkpoint.path]
    assert os.getsid(new.pid) == new.pid
    assert os.getpid() not in [parent.pid for parent in new.parents()]
    assert not any("started.json" in file.path for file in new.open_files())


@pytest.mark.parametrize("script", ["train.py", "$PWD/train.py"])
@pytest.mark.heavy
async def test_it_begins_in_the_first_folder_although_it_has_changed_to_another(node, script):
    (node.folder / "work").mkdir()
    source = node.folder / "train.py"
    source.write_text(f"import os\nos.chdir('work')\n{source.read_text()}")
    await node.stop_collecting()
    node.shell(f"exec {PYTHON} {script} --output_dir $PWD/out {QUICK} > train.log 2>&1")
    await node.stuck()
    node.collect()
    assert (await node.restart(await node.new_run())).verdict == "resumed"


@needs_root
async def test_another_users_run_gets_only_that_users_rights(node):
    run = await as_nobody(node, {"PYTHONPATH": "."}, "setpriv --no-new-privs")
    before = traits(trainers_in(node.folder)[0].pid)
    (node.folder / "out" / "checkpoint-15").mkdir()
    os.chown(node.folder / "out" / "checkpoint-15", NOBODY, NOBODY)

    relaunch = await node.restart(run)

    assert (relaunch.verdict, len(relaunch.put_aside)) == ("resumed", 1)
    assert traits(relaunch.pid) == before
    assert "Groups:\t4242 " in before["status"]
    assert {path.lstat().st_uid for path in (node.folder / "out/.gpuward").rglob("*")} == {NOBODY}


@needs_root
@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
@pytest.mark.heavy
async def test_the_owners_variables_never_reach_a_process_of_roots(node):
    library, spy_log = node.folder / "spy.so", node.folder / "uids.txt"
    compile_it = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", library]
    subprocess.run(compile_it, input=SPY.encode(), check=True)
    run = await as_nobody(node, {"LD_PRELOAD": str(library), "SPY_LOG": str(spy_log)})
    spy_log.write_text("")
    assert (await node.restart(run)).verdict == "resumed"
    assert spy_log.read_text().split() == [str(NOBODY)]


@needs_root
@pytest.mark.heavy
async def test_a_log_that_has_become_a_link_to_roots_file_is_not_written(node):
    run = await as_nobody(node)
    await node.kill(run)
    (private := node.folder / "roots.txt").write_text("root's")
    (node.folder / "train.log").unlink()
    (node.folder / "train.log").symlink_to(private)
    assert "is closed to its owner" in (await node.start(run)).refusal
    assert private.read_text() == "root's"


@pytest.mark.heavy
async def test_a_start_that_fails_says_why_and_can_be_tried_again(node):
    run = await node.train(QUICK)
    await node.kill(run)
    (node.folder / "train.log").unlink()
    os.mkfifo(node.folder / "train.log")
    refusal = (await node.start(run)).refusal
    assert refusal.startswith(f"it could not be started ({node.folder}/train.log: ")
    assert not (node.folder / "out/.gpuward").exists()

    (node.folder / "train.log").unlink()

    assert (await node.start(run)).refusal == refusal
    assert (await node.start(run, "89abcdef")).relaunch
    assert (await node.verdict(run, "89abcdef")).verdict == "resumed"


async def test_concurrent_and_repeated_requests_start_it_once(node):
    run = await node.train(QUICK)
    await node.kill(run)
    answers = await asyncio.gather(*(node.start(run) for _ in range(5)))
    assert len({answer.relaunch.pid for answer in answers}) == 1
    await node.verdict(run)
    os.kill(answers[0].relaunch.pid, signal.SIGKILL)
    await node.stop_collecting()
    node.collect()

    assert (await node.start(run)).relaunch.pid == answers[0].relaunch.pid
    assert "already been started" in (await node.start(run, "89abcdef")).refusal
    assert "already been started" in (await node.plan(run)).refusal
    assert len(node.starts) == 2


@pytest.mark.parametrize("restart", [RESTART, "89abcdef"])
@pytest.mark.heavy
async def test_helpers_that_a_dead_collector_left_behind_start_nothing(node, monkeypatch, restart):
    run = await node.train(f"{QUICK} --half_save_at 10")
    await node.kill(run)
    spawn, delayed = starter._spawn, []

    def die(*arguments):
        delayed.append(arguments)
        raise OSError("the collector is killed here")

    monkeypatch.setattr(starter, "_spawn", die)
    assert (await node.start(run)).failure
    await node.stop_collecting()
    node.collect()

    def spawn_with_the_late_ones(*arguments):
        for _ in range(3):
            spawn(*delayed[0])
        return spawn(*arguments)

    monkeypatch.setattr(starter, "_spawn", spawn_with_the_late_ones)

    relaunch = (await node.start(run, restart)).relaunch

    assert list(relaunch.put_aside) == [f"{node.folder}/out/checkpoint-10"]
    assert (await node.verdict(run, restart)).verdict == "resumed"
    assert len(node.starts) == 2


async def test_its_record_is_private_and_nothing_of_its_environment_is_sent(node):
    run = await node.train(QUICK, RESUME | {"SOME_NAME": "plain-value"})
    answers = [await node.plan(run), await node.restart(run)]
    sent = "".join(each.model_dump_json() for each in [*answers, *node.events])
    stored = [path for path in (node.state_dir / "restarts").rglob("*") if path.is_file()]
    assert "plain-value" not in sent
    assert any("plain-value" in path.read_text() for path in stored)
    assert {path.stat().st_mode & 0o777 for path in stored if path.exists()} == {0o600}


def launches(node):
    return list(node.state_dir.rglob("launch.json"))


async def test_a_finished_runs_record_is_deleted_at_once(node):
    node.shell("exec TRAIN --steps 40 > train.log 2>&1")
    run = await node.new_run()
    await until(lambda: launches(node))
    assert (await node.ended(run)).outcome == "finished"
    await until(lambda: not launches(node))
    assert "it finished" in (await node.plan(run)).refusal


@pytest.mark.parametrize(("hours", "is_kept"), [(23, True), (25, False)])
@pytest.mark.heavy
async def test_a_failed_runs_record_is_kept_for_a_day(node, monkeypatch, hours, is_kept):
    run = await node.train("--crash_at 30")
    await node.ended(run)
    assert (await node.plan(run)).plan
    await node.stop_collecting()

    class Later:
        time = staticmethod(lambda: time.time() + hours * 3600)

    monkeypatch.setattr(recorder, "time", Later)
    node.collect()
    await asyncio.sleep(0.3)
    assert bool(launches(node)) == is_kept


@pytest.mark.heavy
async def test_saves_made_while_no_collector_ran_are_found(node):
    node.shell(f"exec {PYTHON} train.py --saves_to out --crash_at 90 > train.log 2>&1")
    run = await node.new_run()

    async def has_a_checkpoint():
        return (await node.plan(run)).plan.checkpoint

    assert (await until(has_a_checkpoint)).step < 80
    await node.stop_collecting()
    await until(lambda: not trainers_in(node.folder))
    node.collect()
    assert (await node.plan(run)).plan.checkpoint.step == 80
