"""`stall` on GPUs that report memory utilisation: hung collectives, and what resembles them."""

import pytest

BARRIER = ["idle", "spin", "spin", "spin"]


def start(line, gpus=4, mem_util=40, **described):
    """A run whose GPUs draw nearly as much power waiting as working, and whose CPUs stay busy."""
    run = line.start(gpus=range(gpus), **described)
    run.mem_util, run.spin_power_w, run.cpu_cores = mem_util, 470, 1.0
    return run


def trained(line, **options):
    run = start(line, **options)
    line.play(3)
    line.save(run)
    line.play(1)
    return run


def fires_between(line, earliest, latest, each_poll=lambda: None):
    line.play(earliest, each_poll)
    assert line.alerts == []
    line.play(latest - earliest, each_poll)
    assert line.alerts == ["stall fired"]


@pytest.mark.parametrize("gpus", [1, 4])
def test_every_gpu_spinning_fires_within_two_minutes_at_any_power(line, gpus):
    run = trained(line, gpus=gpus)
    run.hang("spin")
    fires_between(line, 1, 2)
    assert "100% with 0% memory utilisation, against its usual 40%" in line.text
    assert "rank" not in line.text
    line.play(20)
    assert line.alerts == ["stall fired"]
    run.resume()
    line.play(1)
    assert line.alerts == ["stall fired", "stall resolved"]


def test_an_earlier_idle_pause_does_not_delay_it(line):
    run = trained(line)
    run.hang()
    line.play(10)
    run.hang("spin")
    fires_between(line, 1, 2)


def test_a_busy_cpu_does_not_excuse_ranks_that_wait_for_an_idle_one(line):
    run = trained(line)
    run.activity = {"written_bytes": 20_000}  # its metrics go on being logged
    run.hang(BARRIER)
    fires_between(line, 2.5, 3.5)
    assert "Suspect gpu1 GPU 0 (rank 0): idle" in line.text


def test_warnings_only_delay_it(line):
    run = trained(line)
    run.hang(BARRIER)
    fires_between(line, 7, 9, lambda: line.send("output", run))


def test_no_rank_is_named_when_several_are_idle(line):
    trained(line).hang(["idle", "idle", "spin", "spin"])
    line.play(4)
    assert "gpu1 GPU 0,1: idle" in line.text
    assert "(rank" not in line.text and "Suspect" not in line.text


@pytest.mark.parametrize(
    ("sign", "minutes"), [("growing file", 3.5), ("bytes written", 3.5), ("moving bar", 9)]
)
def test_a_sign_of_life_excuses_a_wait_while_it_lasts(line, sign, minutes):
    run = trained(line)
    run.hang(BARRIER)
    show = {
        "growing file": lambda: line.save(run, complete=False, size_bytes=int(line.now)),
        "bytes written": lambda: line.send("activity", run, written_bytes=10**8),
        "moving bar": lambda: line.send("output", run, working=True),
    }[sign]
    line.play(25, show)
    fires_between(line, 2, minutes)


@pytest.mark.parametrize(
    ("load", "minutes"),
    [pytest.param("spin", 2, id="first-step"), pytest.param(BARRIER, 4, id="joining")],
)
def test_a_hang_at_the_start_is_neither_waited_out_nor_learnt(line, load, minutes):
    run = start(line)
    run.hang()
    line.play(2)
    run.hang(load)
    fires_between(line, 1, minutes)
    line.play(20)
    assert line.alerts == ["stall fired"]


def test_a_lone_gpu_that_loses_its_traffic_in_the_first_step_has_hung(line):
    run = start(line, gpus=1)
    run.hang("work")
    line.play(0.5)
    run.hang("spin")
    fires_between(line, 1, 2)


def test_one_gpu_that_keeps_working_does_not_clear_the_run(line):
    run = trained(line)
    run.hang(["spin", "spin", "work", "spin"])
    fires_between(line, 11, 13)
    assert "Suspect gpu1 GPU 2 (rank 2)" in line.text
    line.play(10)
    assert line.alerts == ["stall fired"]


def test_one_gpu_that_waits_beside_many_that_work_is_no_hang(line):
    trained(line).hang(["spin", "work", "work", "work"])
    line.play(20)
    assert line.alerts == []


def test_another_runs_work_on_one_gpu_does_not_clear_the_run(line):
    run = trained(line)
    line.start("other", gpus=[0]).mem_util = 40
    run.hang("spin")
    fires_between(line, 2, 4)
    assert "(rank" not in line.text


def test_a_slow_decay_of_power_is_not_learnt_as_usual(line):
    run = line.start(gpus=[0, 1])
    line.season(run)
    run.hang("spin")
    for power_w in range(480, 330, -5):
        run.spin_power_w = power_w
        line.play(0.5)
    line.play(9)
    assert line.alerts == ["stall fired"]


@pytest.mark.parametrize("load", ["idle", BARRIER], ids=str)
def test_a_hang_after_a_finished_save_does_not_get_the_time_for_a_save(line, load):
    run = trained(line)
    run.cpu_cores = 0.0
    line.play(2)
    line.send("epoch", run, epoch=1)
    line.save(run)
    line.send("output", run)
    run.hang(load)
    fires_between(line, 2.5, 3.5)


def test_scoring_after_an_evaluation_gets_longer(line):
    run = trained(line)
    run.hang("work")
    line.play(2)
    run.hang(BARRIER)
    fires_between(line, 7, 9)


def test_a_lone_gpu_that_never_had_memory_traffic_is_working(line):
    run = start(line, gpus=1)
    run.load, run.spin_power_w, run.steps_per_s = "spin", 200, 1 / 900
    line.play(50)
    assert line.alerts == []


def test_several_gpus_that_step_without_memory_traffic_are_working(line):
    run = start(line)
    run.load = "spin"
    line.play(2)
    run.steps_per_s = 0
    line.play(15)
    assert line.alerts == []


def test_memory_traffic_at_a_low_flat_power_is_work(line):
    trained(line).hang("work")
    line.readings = {"util": 100, "power_w": 250}
    line.play(15)
    assert line.alerts == []


def test_the_owners_own_limit_replaces_the_wait_limits(line):
    trained(line, tuning={"stall_after_s": 600}).hang("spin")
    fires_between(line, 9, 11)


def test_a_hang_that_ended_in_a_restart_does_not_excuse_the_next(line):
    run = trained(line)
    run.hang("spin")
    line.play(10)
    run.resume()
    line.play(30)
    run.hang("spin")
    line.play(2)
    assert line.alerts == ["stall fired", "stall resolved", "stall fired"]


def test_a_trace_of_memory_traffic_does_not_hide_a_hang(line):
    trained(line).hang("spin")
    line.readings = {"mem_util": 2}
    fires_between(line, 1, 2)


@pytest.mark.parametrize("loading_minutes", [0.5, 3])
def test_loading_data_does_not_show_that_a_lone_gpus_work_has_traffic(line, loading_minutes):
    run = start(line, gpus=1)
    run.logs, line.readings = False, {"util": 30, "mem_util": 10, "power_w": 150}
    line.play(loading_minutes)
    line.readings = {"util": 100, "mem_util": 0, "power_w": 300}
    line.play(20)
    assert line.alerts == []
