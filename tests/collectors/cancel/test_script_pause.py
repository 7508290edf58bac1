"""Pausing processes below real wrappers, which stop themselves when their child stops."""

import shlex
import sys

import psutil
import pytest

from collectors.cancel.script_pause import ScriptPauses
from collectors.host.processes import read_process
from tests.support.processes import until

# It prints more than a terminal holds when the file `save` appears, and exits when `exit` does.
TRAINER = """
echo $$ >pid.new; mv pid.new pid
until [ -e save ]; do sleep 0.02; done
seq 100000; touch saved
until [ -e exit ]; do sleep 0.02; done
"""
# A wrapper that gpuward does not know by name.
UNKNOWN = """
import os, signal, sys
child = os.spawnvp(os.P_NOWAIT, "sh", ["sh", "-c", sys.argv[1]])
while os.WIFSTOPPED(os.waitpid(child, os.WUNTRACED)[1]):
    os.kill(os.getpid(), signal.SIGSTOP)
    os.kill(child, signal.SIGCONT)
"""
WRAPPERS = {
    "script": "script -qefc {} /dev/null",
    "su": "su root -s /bin/sh -c {}",
    "su-pty": "su --pty root -s /bin/sh -c {}",
    "runuser": "runuser -u root -- sh -c {}",
    "timeout": "timeout 600 sh -c {}",
    "unshare": "unshare --fork sh -c {}",
    "unknown": f"{sys.executable} -S wrapper.py {{}}",
}
NESTINGS = [*WRAPPERS, "script script", "script su", "su script", "unknown unknown"]


class Job:
    """A trainer, the shell that waits for it, and wrappers around both (outermost first)."""

    def __init__(self, children, folder, nesting, then="touch went-on"):
        (folder / "train.sh").write_text(TRAINER)
        (folder / "wrapper.py").write_text(UNKNOWN)
        command = f"sh train.sh; {then}"
        for name in reversed(nesting.split()):
            command = "exec " + WRAPPERS[name].format(shlex.quote(command))
        self.folder = folder
        self.top = children.start(["sh", "-c", f"{command} >/dev/null </dev/null"], cwd=folder)

    async def shell(self):
        await until((self.folder / "pid").exists)
        self.trainer = psutil.Process(int((self.folder / "pid").read_text()))
        return read_process(self.trainer.ppid()).id

    def stopped(self):
        above = self.trainer.parents()
        above = above[: [each.pid for each in above].index(self.top.pid) + 1]
        return [each.pid for each in above if each.status() == psutil.STATUS_STOPPED]

    async def save(self):
        (self.folder / "save").touch()
        await until((self.folder / "saved").exists)

    async def finish(self):
        await self.save()
        (self.folder / "exit").touch()
        await until(lambda: self.top.poll() is not None)


@pytest.fixture
def start(children, tmp_path):
    def start(nesting, **options):
        if psutil.Process().uids().real and ("su" in nesting or "runuser" in nesting):
            pytest.skip("su and runuser need root")
        return Job(children, tmp_path, nesting, **options)

    return start


@pytest.mark.parametrize("nesting", NESTINGS)
async def test_the_trainer_can_print_during_a_pause_and_nothing_stays_stopped(start, nesting):
    job, pauses = start(nesting), ScriptPauses()
    shell = await job.shell()
    for _ in range(2):
        pauses.pause([shell])
    await job.save()
    assert shell.pid in job.stopped()
    pauses.resume([shell])
    assert job.stopped() == []
    await job.finish()


@pytest.mark.parametrize("nesting", ["script", "su script", "unknown"])
async def test_a_job_ends_if_its_trainer_exited_during_the_pause(start, nesting):
    job, pauses = start(nesting), ScriptPauses()
    shell = await job.shell()
    pauses.pause([shell])
    await job.save()
    (job.folder / "exit").touch()
    await until(lambda: job.trainer.status() == psutil.STATUS_ZOMBIE)
    assert not (job.folder / "went-on").exists()
    pauses.resume([shell])
    await job.finish()
    assert (job.folder / "went-on").exists()


@pytest.mark.heavy
@pytest.mark.parametrize("attempt", range(5))  # about half the time, `script` misses such an exit
async def test_script_ends_when_its_shell_exits_the_moment_that_it_is_continued(start, attempt):
    job, pauses = start("script", then="exit 3"), ScriptPauses()
    shell = await job.shell()
    pauses.pause([shell])
    job.trainer.kill()
    await until(lambda: job.trainer.status() == psutil.STATUS_ZOMBIE)
    pauses.resume([shell])
    await until(lambda: job.top.poll() is not None)
    assert job.top.returncode != 0


@pytest.mark.parametrize("nesting", ["script su", "unknown"])
@pytest.mark.parametrize("recorded", [True, False])
async def test_a_pause_lapses_in_the_next_collector(start, nesting, recorded, tmp_path):
    job, now, file = start(nesting), 0, {"file": tmp_path / "pauses"} if recorded else {}
    shell = await job.shell()
    ScriptPauses(**file).pause([shell])
    await until(lambda: len(job.stopped()) > 1)
    pauses = ScriptPauses(lambda: now, **file)
    if not recorded:
        pauses.inherit([shell])
    now = 91
    pauses.resume_lapsed()
    assert job.stopped() == []
    await job.finish()
    assert not (tmp_path / "pauses").exists()


@pytest.mark.parametrize("nesting", ["script", "su", "script su", "unknown"])
async def test_wrappers_end_after_their_paused_child_is_killed(start, nesting):
    job, pauses = start(nesting), ScriptPauses()
    shell = await job.shell()
    frozen = [shell, read_process(job.trainer.pid).id]
    pauses.pause(frozen)
    for each in frozen[::-1]:
        psutil.Process(each.pid).kill()
    pauses.release(frozen)
    await until(lambda: job.top.poll() is not None)


@pytest.mark.parametrize("which", ["shell", "wrapper"])
@pytest.mark.parametrize("restart", [False, True])
async def test_what_its_user_had_stopped_stays_stopped(start, which, restart, tmp_path):
    job, file = start("script"), {"file": tmp_path / "pauses"} if restart else {}
    shell = await job.shell()
    psutil.Process(shell.pid if which == "shell" else job.top.pid).suspend()
    await until(lambda: job.top.pid in job.stopped())
    before = job.stopped()
    pauses = ScriptPauses(**file)
    pauses.pause([shell])
    await until(lambda: shell.pid in job.stopped())
    if restart:
        pauses = ScriptPauses(**file)
        pauses.inherit([shell])
    pauses.resume([shell])
    assert job.stopped() == before
