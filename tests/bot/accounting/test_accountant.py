"""What each GPU's time is charged to. A simulated node has 4 GPUs, and is sampled every 10 s."""

import pytest

from tests.support.timeline import START


@pytest.fixture
def line(stored_line):
    line = stored_line()
    line.play(1 / 6)  # the first sample, from which time is counted
    return line


def about(**minutes):
    """A change of use is seen at the next sample, so each amount may be a poll out for each GPU."""
    return {use: pytest.approx(amount, abs=0.7) for use, amount in minutes.items()}


def trained(line, gpus=(0,), **described):
    """A run that has worked for 20 minutes, and saved after 15."""
    run = line.start(gpus=gpus, **described)
    run.mem_util = 40
    line.season(run)
    return run


def job(user="bo", gpus=2, **fields):
    about = {"id": "7", "user": user, "state": "running", "started": START, "gpus": {"gpu1": gpus}}
    return about | fields


async def test_a_healthy_run_works_and_the_other_gpus_are_free(line):
    trained(line)
    assert await line.minutes() == about(working=20, free=60)


@pytest.mark.parametrize("load", ["idle", "spin"])
async def test_a_hang_counts_from_when_it_began(line, load):
    run = trained(line, gpus=(0, 1))
    run.hang(load)
    line.play(30)
    assert line.alerts == ["stall fired"]
    assert await line.minutes("ana") == about(working=40, hung=60)
    run.resume()
    line.play(10)
    assert await line.minutes("ana") == about(working=60, hung=60)


async def test_a_hang_with_busy_gpus_counts_from_the_last_step(line):
    run = trained(line)
    run.steps_per_s = 0
    line.play(40)
    assert await line.minutes("ana") == about(working=60)
    line.play(20)
    assert await line.minutes("ana") == about(working=20, hung=60)


async def test_a_hang_counts_even_if_no_alert_reports_it(line):
    trained(line, tuning={"quiet": True}).hang()
    line.play(30)
    assert (line.alerts, await line.minutes("ana")) == ([], about(working=20, hung=30))


async def test_a_flicker_of_work_does_not_end_a_hang(line):
    run = trained(line)
    for load, minutes in (("idle", 10), ("work", 1 / 6), ("idle", 10)):
        run.hang(load)
        line.play(minutes)
    assert await line.minutes("ana") == about(working=20, hung=20)


async def test_a_pause_within_the_limit_is_idle(line):
    run = trained(line)
    run.hang()
    line.play(2)
    run.resume()
    line.play(5)
    assert await line.minutes("ana") == about(working=25, held_idle=2)


async def test_a_pause_that_its_owner_calls_normal_is_no_hang(line):
    trained(line).hang()
    line.play(10)
    (alert,) = line.engine.alerts
    line.keep(line.engine.accept_as_normal(alert, "ana", line.now)[1])
    line.play(1)
    assert await line.minutes("ana") == about(working=20, held_idle=11)


async def test_start_up_and_saves_are_set_apart(line):
    run = line.start()
    run.hang()
    line.play(10)
    run.resume()
    line.play(20)
    run.hang()
    line.play(2, lambda: line.save(run, complete=False, size_bytes=int(line.now)))
    line.save(run)
    run.resume()
    line.play(5)
    assert await line.minutes("ana") == about(working=25, starting_and_saving=12, held_idle=0.2)


async def test_a_notebook_that_waits_is_idle_and_loses_nothing(line):
    run = line.start(interactive=True)
    run.hang()
    line.play(10)
    run.load = "work"
    line.play(10)
    line.end(run, "failed", exit_code=1)
    assert await line.minutes("ana") == about(working=10, held_idle=10)


@pytest.mark.parametrize(
    ("ending", "lost"),
    [
        ({"outcome": "failed", "exit_code": 1}, 5),
        ({"outcome": "failed", "signal": "SIGKILL"}, 5),
        ({"outcome": "cancelled", "stopped_by": "preempted"}, 5),
        ({"outcome": "cancelled", "stopped_by": "ctrl_c"}, 0),
        ({"outcome": "finished"}, 0),
        ({"outcome": "unknown"}, 0),
    ],
)
async def test_work_since_the_last_checkpoint_is_lost_only_to_a_failure(line, ending, lost):
    line.end(trained(line), **ending)
    minutes = {"lost": 0} | await line.minutes("ana")
    assert minutes == about(working=20 - lost, lost=lost)


async def test_a_run_that_never_saved_loses_all_its_work_across_a_restart_of_the_bot(line):
    run = line.start()
    line.play(90)
    line.snapshot()
    line.crash()
    line.play(30)
    line.end(run, "failed", exit_code=1)
    assert await line.minutes("ana") == about(lost=120)


async def test_a_run_that_is_stopped_while_hung_has_lost_its_unsaved_work(line):
    run = trained(line)
    run.hang("spin")
    line.play(30)
    line.engine.cluster.runs[run.id].stopped_by = "restart"
    line.end(run, "cancelled")
    assert await line.minutes("ana") == about(working=15, lost=5, hung=30)
    (record,) = await line.ended()
    assert (record.cause, record.was_hung) == ("restart", True)


async def test_every_node_of_a_run_is_charged(line):
    parts = [line.start(node=node, group="both") for node in ("gpu1", "gpu2")]
    line.season(parts[0])
    for part in parts:
        part.hang()
    line.play(30)
    for part in parts:
        line.end(part, "failed", exit_code=1)
    report = await line.report()
    assert await line.minutes("ana") == about(working=30, lost=10, hung=60)
    assert report.nodes["gpu2"].gpu_s["hung"] == pytest.approx(1800, abs=20)
    assert [round(each.amount.whole_s / 60) for each in report.incidents] == [70]


async def test_a_shared_gpu_is_counted_once(line):
    line.start()
    line.start("other", user="bo")
    line.play(20)
    assert await line.minutes() == about(working=20, free=60)
    assert await line.minutes("bo") == about(working=10)


async def test_a_mig_slice_is_its_share_of_the_gpu(line):
    slices = [{"id": 1, "mem_total_mib": 20_000}, {"id": 2, "mem_total_mib": 60_000}]
    line.readings = {"slices": slices, "util": None}
    line.start().slice = 1
    line.play(40)
    minutes = await line.minutes()
    assert (minutes["working"], minutes["free"]) == pytest.approx((10, 150), abs=0.3)


async def test_granted_gpus_are_charged_to_the_jobs_that_leave_them_unused(line):
    line.start(job="8")
    line.play(30, lambda: line.queue(job(), job("ana", 1, id="8")))
    assert await line.minutes("bo") == about(granted_unused=60)
    assert await line.minutes("ana") == about(working=30)
    assert (await line.minutes())["free"] == pytest.approx(30, abs=0.7)


async def test_unused_gpus_are_not_free_while_the_scheduler_is_silent(line):
    line.queue()
    line.heartbeat = {"sources": {"scheduler": {"state": "blind"}}}
    line.play(10)
    assert await line.minutes() == about(not_observed=40)


async def test_a_closed_nodes_gpus_are_not_free(line):
    line.queue(closed_nodes={"gpu1": "draining"})
    line.play(10)
    assert await line.minutes() == about(out_of_service=40)


@pytest.mark.parametrize(
    ("readings", "use"),
    [
        ({"lost": True}, "out_of_service"),
        ({"recovery_action": 1}, "out_of_service"),
        ({"processes": None}, "not_observed"),
    ],
)
async def test_a_gpu_that_is_broken_or_unreadable_is_neither_free_nor_working(line, readings, use):
    line.readings = readings
    line.start()
    line.play(10)
    assert await line.minutes() == about(**{use: 40 - 2 / 3}, free=2 / 3)


async def test_a_silent_node_is_not_observed_both_while_it_is_down_and_afterwards(line):
    trained(line)
    line.silent = {"gpu1"}
    line.play(60)
    assert await line.minutes() == about(working=20, free=60, not_observed=240)
    line.silent = set()
    line.play(10)
    assert await line.minutes() == about(working=30, free=89.7, not_observed=240.6)


async def test_a_forgotten_nodes_time_is_kept(line):
    line.play(10)
    line.now += 15 * 86_400
    line.keep(line.engine.tick(line.now))
    line.snapshot()
    line.crash()
    assert line.engine.cluster.nodes == {}
    assert (await line.report(30 * 86_400)).total.gpu_s == {"free": 2400}


async def test_usage_counts_hung_and_granted_gpus_as_held_idle(line):
    trained(line, gpus=(0, 1)).hang("spin")
    line.play(60, lambda: line.queue(job(gpus=1), job("ana", 2, id="8")))
    for _ in range(2):
        rows = [row.split() for row in (await line.ask("usage")).splitlines()]
        assert ["ana", "2.7", "2.0", "2.0", "0.0"] in rows
        assert ["bo", "1.0", "1.0", "0.0", "1.0"] in rows
        line.snapshot()
        line.crash()


async def test_an_account_stays_small_however_often_its_load_changes(line):
    run = line.start()

    def flicker():
        run.load = "idle" if run.load == "work" else "work"

    line.play(120, flicker)
    accounts = line.engine.cluster.nodes["gpu1"].accounts.values()
    assert max(len(account.stretches) for account in accounts) <= 24
    assert await line.minutes("ana") == about(working=60, held_idle=60)
