"""Requeues and drains on a real Slurm."""

import asyncio
from pathlib import Path

import pytest

from collectors.host.children import CommandResult
from collectors.schedulers.slurm import Slurm
from collectors.schedulers.slurm_avoid import Spares
from tests.support.processes import until
from tests.support.requeues import Restart, drain

pytestmark = pytest.mark.heavy

SAY = 'n=${SLURM_RESTART_COUNT:-0}; echo "out $n"; echo "err $n" >&2'
WAIT = f"{SAY}; exec sleep 300"
# Two more names that a job can exclude, outside the default partition.
SPARE_NAMES = "NodeName=off[1-2] State=FUTURE\nPartitionName=two Nodes=gpu[1-2] Default=YES"


async def reach(slurm, state, *ids):
    await until(
        lambda: all(slurm.state(each) == state for each in ids),
        30,
        what=lambda: slurm.command("squeue", "-t", "all"),
    )


def field(slurm, job, name):
    column = f"--format={name}" if name.startswith("%") else f"--Format={name}:"
    return slurm.command("squeue", "-hr", "-t", "all", "-j", job, column).strip()


async def holds(path, text):
    await until(lambda: Path(path).exists() and text in Path(path).read_text(errors="replace"), 30)


def changes(argv):
    return any(word in " ".join(argv) for word in ("requeuehold", "update", "release", "mv -T"))


async def test_every_log_survives_two_restarts_and_any_kill(slurm):
    folder = slurm.folder
    job = slurm.submit(WAIT, "-o", "%x-%j.out", "-e", "train.err", "-Jt", "--comment=a b")
    watcher = Slurm(slurm.commands_as("root"))
    await holds(folder / "train.err", "err 0")
    for count, account, old_log in [
        (1, "root", f"t-{job}.out"),
        (2, "nobody", f"t-{job}.restart1.out"),
    ]:
        await watcher.queue()
        restart = Restart(slurm.commands_as(account), job)
        assert (await restart.finish("check")).command == f"scontrol requeue {job}"
        assert field(slurm, job, "RestartCnt") == str(count - 1)

        held = await restart.finish_despite_kills("hold", changes)
        assert await restart.finish("hold") == held
        assert slurm.state(job) == "PENDING"
        assert f"{folder}/{old_log}" in held.notes[0]
        assert f"train.before-restart{count}.err" in held.notes[1]
        released = await restart.finish_despite_kills("release", changes)

        assert released.logs == [f"{folder}/t-{job}.restart{count}.out", f"{folder}/train.err"]
        assert released.notes == []
        await holds(released.logs[1], f"err {count}")  # long before the two minutes are over
        assert await restart.finish("release") == released
        assert "requeued since" in await restart.refusal("hold")
        assert (await watcher.job(job)).logs == released.logs
        assert [each.logs for each in (await watcher.queue()).jobs if each.id == job] == [
            released.logs
        ]
    firsts = {path.name: path.read_text()[:5] for path in folder.glob("t*")}
    assert firsts == {
        f"t-{job}.out": "out 0",
        f"t-{job}.restart1.out": "out 1",
        f"t-{job}.restart2.out": "out 2",
        "train.before-restart1.err": "err 0",
        "train.before-restart2.err": "err 1",
        "train.err": "err 2",
    }
    assert (field(slurm, job, "RestartCnt"), field(slurm, job, "Comment")) == ("2", "a b")


async def test_ended_jobs_array_tasks_and_odd_logs(slurm):
    run, folder = slurm.commands_as("root"), slurm.folder
    once = f'{SAY}; [ "$n" = 0 ] || exec sleep 300; exit '
    failed = slurm.submit(once + "3", "-o", "same", "-e", "same")
    completed = slurm.submit(once + "0", "-o", "caf\udce9-%N.log")
    silent = slurm.submit("kill -STOP $$", "-o", "/dev/null")  # paused, as by a cancel
    (roots := folder / "roots").mkdir(mode=0o755)  # the owner may write its file, but not rename it
    (roots / "err").touch()
    (roots / "err").chmod(0o666)
    guarded = slurm.submit(WAIT, "-e", roots / "err")
    array = slurm.submit(WAIT, "--array=1-3")
    await reach(slurm, "RUNNING", silent, guarded, f"{array}_1", f"{array}_3")
    await reach(slurm, "FAILED", failed)
    await reach(slurm, "COMPLETED", completed)
    await holds(folder / f"slurm-{array}_3.out", "out 0")

    async def restart(job):
        each = Restart(run, job)
        await each.finish("check")
        notes = (await each.finish_despite_kills("hold", changes)).notes
        return notes, (await each.finish("release")).logs

    # The bare id is also the number of the array's last task.
    same, by_node, none, unkept, task = await asyncio.gather(
        *map(restart, [failed, completed, silent, guarded, array])
    )

    await reach(slurm, "RUNNING", failed, completed, silent, f"{array}_3")
    assert same[0] == [f"The old `{folder}/same` is now `{folder}/same.before-restart1`."]
    await holds(folder / "same.before-restart1", "out 0")
    await holds(same[1][0], "out 1")
    assert "caf\ufffd-gpu" in by_node[0][0] and not any("n/a" in log for log in by_node[1])
    await until(
        lambda: sorted(x.read_text()[:5] for x in folder.glob("caf*")) == ["out 0", "out 1"]
    )
    assert none == ([], [])
    assert "could not be kept" in unkept[0][1] and list(roots.iterdir()) == [roots / "err"]
    assert task[1] == [f"{folder}/slurm-{array}_3.restart1.out"]
    await holds(task[1][0], "out 1")
    await holds(folder / f"slurm-{array}_3.out", "out 0")
    assert [field(slurm, f"{array}_{n}", "RestartCnt") for n in (1, 2, 3)] == ["0", "0", "1"]


async def test_check_names_the_cause_and_the_fix(slurm):
    root = slurm.commands_as("root")
    plain, fixed, cancelled = (slurm.submit(WAIT, *x) for x in ([], ["--no-requeue"], []))
    waiting = slurm.submit(WAIT, "--hold", "--array=1-3")
    mixed = slurm.submit("#!/bin/sh\n#SBATCH -n1\n#SBATCH hetjob\n#SBATCH -n1\nexec sleep 300")
    slurm.command("salloc", "--no-shell", "-J", "shell", user="nobody")
    shell = slurm.command("squeue", "-h", "-n", "shell", "-o", "%i").strip()
    await reach(slurm, "RUNNING", plain, fixed, cancelled, f"{mixed}+0")
    slurm.command("scancel", cancelled)
    await reach(slurm, "CANCELLED", cancelled)

    for restart, words in [
        (Restart(root, shell), "Submit it with sbatch"),
        (Restart(root, fixed), f"scontrol update JobId={fixed} Requeue=1"),
        (Restart(root, cancelled), "was cancelled"),
        (Restart(root, waiting), "already waiting"),
        (Restart(root, mixed), "heterogeneous"),
        (Restart(root, "99999"), "Submit it again"),
        (Restart(root, f"{plain},{fixed}"), "no longer lists"),
        (Restart(root, plain, user="daemon"), "belongs to nobody"),
        (Restart(slurm.commands_as("daemon"), plain), "Run the collector as root"),
    ]:
        assert words in await restart.refusal("check")
    restart = Restart(root, plain)
    assert "which attempt" in await restart.refusal("hold")
    await restart.finish("check")
    assert "nothing to release" in await restart.refusal("release")
    slurm.command("scontrol", "hold", plain)  # it runs on
    for step in ("check", "hold"):
        assert "not gpuward's" in await restart.refusal(step)
    assert field(slurm, plain, "RestartCnt") == "0"


async def test_what_a_person_does_meanwhile_stands(slurm):
    run = slurm.commands_as("root")
    jobs = [slurm.submit(WAIT) for _ in range(6)]
    cancelled, raced, cancelled_held, their_hold, held_again, requeued = jobs
    await reach(slurm, "RUNNING", *jobs)
    restarts = {job: Restart(run, job) for job in jobs}
    for restart in restarts.values():
        await restart.finish("check")

    slurm.command("scancel", cancelled)
    assert "was cancelled" in await restarts[cancelled].refusal("hold")

    async def cancelling_at_the_last_moment(argv, env, timeout):
        if "requeuehold" in argv:
            slurm.command("scancel", raced)
            await reach(slurm, "CANCELLED", raced)
        return await run(argv, env, timeout)

    assert (
        "was cancelled"
        in (await restarts[raced].ask("hold", cancelling_at_the_last_moment)).refusal
    )

    await restarts[cancelled_held].finish("hold")
    slurm.command("scancel", cancelled_held)
    assert "was cancelled" in await restarts[cancelled_held].refusal("release")

    slurm.command("scontrol", "requeuehold", their_hold, user="nobody")
    slurm.command("scontrol", "requeue", requeued, user="nobody")
    for step in ("hold", "release"):
        assert "not gpuward's" in await restarts[their_hold].refusal(step)

    async def denying_the_skip(argv, env, timeout):
        if "StartTime=now" in argv:
            return CommandResult(1, "", "Access/permission denied")
        return await run(argv, env, timeout)

    restarts[held_again].run = denying_the_skip
    (note,) = (await restarts[held_again].finish("hold", "release")).notes
    assert "did not let gpuward skip" in note
    slurm.command("scontrol", "hold", held_again, user="nobody")
    assert "not gpuward's" in await restarts[held_again].refusal("release")

    slurm.command("scontrol", "update", f"JobId={requeued}", "StartTime=now")
    await reach(slurm, "RUNNING", requeued)
    for step in ("check", "hold"):
        assert "requeued since" in await restarts[requeued].refusal(step)

    states = ["CANCELLED"] * 3 + ["PENDING"] * 2 + ["RUNNING"]
    assert [slurm.state(job) for job in jobs] == states
    assert [field(slurm, job, "RestartCnt") for job in jobs] == list("001111")
    assert {field(slurm, job, "PriorityLong") for job in (their_hold, held_again)} == {"0"}


@pytest.mark.parametrize("slurm", [SPARE_NAMES], ids=[""], indirect=True)
async def test_a_node_is_avoided_only_if_the_job_can_still_start(slurm, monkeypatch):
    run = slurm.commands_as("nobody")
    wide = slurm.submit(WAIT, "-N2")
    free = slurm.submit(WAIT, "--gres=gpu:1", "--exclude=off[1-2]")
    named = slurm.submit(WAIT, "-w", "gpu1")
    picky = slurm.submit(WAIT, "--exclude=gpu2")
    misjudged = slurm.submit(WAIT, "--exclude=gpu2")
    await reach(slurm, "RUNNING", free, named, picky, wide, misjudged)
    first = field(slurm, free, "NodeList")

    async def restart(job, *avoid):
        each = Restart(run, job, avoid=avoid)
        return (await each.finish("check")).avoidable, (await each.finish("hold", "release")).notes

    moved, *stuck = await asyncio.gather(
        restart(free, first), *(restart(job, "gpu1") for job in (named, picky, wide))
    )
    monkeypatch.setattr(Spares, "choose", lambda self, wanted: wanted)
    stuck.append(await restart(misjudged, "gpu1"))

    await reach(slurm, "RUNNING", free, named, picky, wide, misjudged)
    assert moved == ([first], [])
    assert field(slurm, free, "NodeList") != first
    assert set(field(slurm, free, "%x").split(",")) == {first, "off[1-2]"}
    assert field(slurm, picky, "%x") == field(slurm, misjudged, "%x") == "gpu2"
    for avoidable, (note,) in stuck:
        assert avoidable == [] and "may start on gpu1 again" in note
    slurm.command("scontrol", "update", "NodeName=gpu2", "State=DRAIN", "Reason=fan")
    last = slurm.submit(WAIT)
    await reach(slurm, "RUNNING", last)
    assert (await Restart(run, last).finish("check")).avoidable == []


# Without ReturnToService=0, a node that is set down comes back whenever its slurmd next registers.
@pytest.mark.parametrize("slurm", ["MessageTimeout=2\nReturnToService=0"], indirect=True)
async def test_drains_respect_other_drains_rights_and_outages(slurm):
    root = slurm.commands_as("root")
    job = slurm.submit(WAIT, "-w", "gpu1")
    await reach(slurm, "RUNNING", job)
    slurm.command("scontrol", "update", "NodeName=gpu2", "State=DRAIN", "Reason=bad fan")

    def nodes():
        return slurm.command("sinfo", "-hN", "-o", "%T %E").splitlines()

    assert "administrator" in (await drain(slurm.commands_as("nobody"), "gpu1", "x")).refusal
    for name in ("ALL", "gpu[1-2]"):
        assert "no node named" in (await drain(root, name, "x")).refusal
    for reason in ("first", 'Xid 79\nState=RESUME "$(id)"'):
        assert "starts no more jobs" in (await drain(root, "gpu1", reason)).note
    assert "by root (bad fan)" in (await drain(root, "gpu2", "mine")).refusal
    assert "not gpuward's" in (await drain(root, "gpu2", None)).refusal
    assert nodes() == ["draining gpuward: Xid 79 State=RESUME '$(id)'", "drained bad fan"]

    assert "no longer drained" in (await drain(root, "gpu1", None)).note
    assert "nothing to undo" in (await drain(root, "gpu1", None)).note
    assert nodes()[0].startswith("mixed") and slurm.state(job) == "RUNNING"
    slurm.command("scontrol", "update", "NodeName=gpu2", "State=DOWN", "Reason=moved")
    slurm.command("scontrol", "update", "NodeName=gpu2", "State=UNDRAIN")
    assert "overwrite" in (await drain(root, "gpu2", "mine")).refusal

    slurm.stop_controller()
    down = await asyncio.gather(drain(root, "gpu1", "x"), Restart(root, job).ask("check"))
    assert all("Unable to contact" in answer.failure for answer in down)
