"""Reschedulings and drains on a real Grid Engine."""

import asyncio
from pathlib import Path

import pytest

from tests.support.processes import until
from tests.support.requeues import Restart, drain

pytestmark = pytest.mark.heavy

WAIT = 'echo "attempt $RESTARTED"; exec sleep 300'


async def reach(cluster, state, *ids):
    await until(
        lambda: all(cluster.state(each) == state for each in ids),
        60,
        what=lambda: cluster.command("qstat", "-u", "*"),
    )


def changes(argv):
    return not {"qalter", "qhold", "qmod", "qrls"}.isdisjoint(argv)


async def test_a_job_or_one_task_runs_again_once_whatever_is_killed(grid_engine):
    cluster = grid_engine
    cluster.command("qconf", "-mattr", "queue", "rerun", "TRUE", "gpu.q")
    cluster.command("qconf", "-ao", "daemon")
    plain, array = cluster.submit(WAIT, "-j", "y"), cluster.submit(WAIT, "-j", "y", "-t", "1-3")
    await reach(cluster, "r", plain, *(f"{array}.{task}" for task in (1, 2, 3)))

    async def restart(job, account):
        each = Restart(cluster.commands_as(account), job)
        assert (await each.finish("check")).command == f"qmod -rj {job}"
        await each.finish_despite_kills("hold", changes)
        await each.finish("hold")
        assert cluster.state(job) == "hRq"
        (log,) = (await each.finish_despite_kills("release", changes)).logs
        await until(lambda: Path(log).read_text() == "attempt 0\nattempt 1\n", 60)
        await reach(cluster, "Rr", job)
        assert (await each.finish("release")).logs == [log]
        for step in ("check", "hold"):
            assert "requeued since" in await each.refusal(step)

    await asyncio.sleep(3)  # so that the next attempt's start is clearly later
    await asyncio.gather(
        restart(plain, "root"), restart(f"{array}.1", "nobody"), restart(f"{array}.3", "daemon")
    )

    assert cluster.state(f"{array}.2") == "r"
    assert "gpuward_restart" not in cluster.command("qstat", "-j", f"{plain},{array}")


async def test_refusals_and_what_a_person_does_meanwhile(grid_engine):
    cluster, root = grid_engine, grid_engine.commands_as("root")
    default, never = cluster.submit(WAIT), cluster.submit(WAIT, "-r", "n")
    held, deleted, held_later = (cluster.submit(WAIT, "-r", "y") for _ in range(3))
    array = cluster.submit(WAIT, "-r", "y", "-t", "1-2")
    await reach(cluster, "r", default, never, held, deleted, held_later, f"{array}.2")
    cluster.command("qhold", held, user="nobody")

    for restart, words in [
        (Restart(root, default), f"qalter -r y {default}"),
        (Restart(root, never), "not rerunnable"),
        (Restart(root, held), "not gpuward's"),
        (Restart(root, array), "not in Grid Engine's queue"),
        (Restart(root, "*"), "not in Grid Engine's queue"),
        (Restart(root, deleted, user="daemon"), "belongs to nobody"),
        (Restart(cluster.commands_as("daemon"), deleted), "manager or operator"),
    ]:
        assert words in await restart.refusal("check")

    restart = Restart(root, deleted)
    await restart.finish("check")
    assert "nothing to release" in await restart.refusal("release")
    cluster.command("qdel", deleted)
    assert "Submit it again" in await restart.refusal("hold")

    restart = Restart(root, held_later)
    await restart.finish("check", "hold")
    cluster.command("qhold", held_later, user="nobody")
    assert "not gpuward's" in await restart.refusal("release")
    assert [cluster.state(job) for job in (default, held, held_later)] == ["r", "hr", "hRq"]


async def test_drains_respect_other_drains_rights_and_outages(grid_engine):
    cluster, root = grid_engine, grid_engine.commands_as("root")
    second = cluster.folder / "second.q"
    second.write_text(cluster.command("qconf", "-sq", "gpu.q").replace("gpu.q", "second.q"))
    cluster.command("qconf", "-Aq", second)
    cluster.command("qmod", "-d", "second.q")

    def disabled():
        return cluster.command("qselect", "-qs", "d", check=False).split()

    assert (
        "must be manager" in (await drain(cluster.commands_as("nobody"), "localhost", "x")).refusal
    )
    assert "no queue on a host" in (await drain(root, "*", "x")).refusal
    assert disabled() == ["second.q@localhost"]
    for _ in range(2):
        assert "already disabled second.q@localhost;" in (await drain(root, "localhost", "x")).note
    assert disabled() == ["gpu.q@localhost", "second.q@localhost"]

    assert "enabled gpu.q@localhost again" in (await drain(root, "localhost", None)).note
    assert "not gpuward's" in (await drain(root, "localhost", None)).refusal
    assert disabled() == ["second.q@localhost"]
    assert cluster.command("qconf", "-shgrpl", check=False) == ""
    cluster.command("qmod", "-e", "second.q")
    assert "nothing to undo" in (await drain(root, "localhost", None)).note

    cluster.command("qmod", "-d", "*")
    assert "leaves that as it is" in (await drain(root, "localhost", "x")).refusal

    cluster.stop_controller()
    assert (await drain(root, "localhost", "x")).failure
