import pytest

from tests.support.timeline import Timeline


@pytest.mark.parametrize(
    ("load", "evidence"),
    [
        pytest.param("idle", "Its GPUs are idle", id="loader-deadlock"),
        pytest.param("spin", "100% at a flat 1", id="hung-collective"),
        pytest.param(["spin", "idle"], "Suspect gpu1 GPU 1 (rank 1)", id="one-rank-stuck"),
    ],
)
def test_a_hang_fires_once_within_minutes_and_names_its_pattern(line, load, evidence):
    run = line.start(gpus=[0, 1])
    line.season(run)
    run.hang(load)
    line.play(2.5)
    assert line.alerts == []
    line.play(1)
    assert line.alerts == ["stall fired"]
    line.play(120)
    assert line.alerts == ["stall fired"]
    (message,) = line.messages
    assert message.card.title == "ana's run train (gpu1:100) has stalled on gpu1"
    assert message.card.mention == ("ana",)
    assert evidence in line.text
    assert dict(message.card.facts)["Unsaved"].startswith("300 steps")


def test_progress_resolves_it_and_teaches_the_limit(line):
    run = line.start()
    line.season(run)
    for _ in range(2):
        run.hang()
        line.play(6)
        run.resume()
        line.play(3)
    assert line.alerts == ["stall fired", "stall resolved"]
    message, reply = line.messages
    assert message.card.title.startswith("Resolved: ")
    assert (reply.thread, reply.card.title) == (message.key, "It is making progress again.")


def test_a_flicker_of_load_is_no_recovery(line):
    run = line.start()
    line.season(run)
    run.hang()
    line.play(5)
    run.load = "work"
    line.play(0.2)
    run.load = "idle"
    line.play(30)
    assert line.alerts == ["stall fired"]


def test_another_runs_work_is_no_recovery(line):
    run = line.start()
    line.season(run)
    run.hang()
    line.play(5)
    line.start("other")
    line.play(10)
    assert line.alerts == ["stall fired"]


def test_warnings_and_repeated_steps_are_not_progress(line):
    run = line.start()
    line.season(run)
    run.hang()
    line.play(4, lambda: (line.send("output", run), line.send("progress", run, step=int(run.step))))
    assert line.alerts == ["stall fired"]


def test_a_silent_evaluation_is_no_stall_but_an_endless_one_is(line):
    run = line.start()
    line.season(run)
    run.hang("work")
    line.play(40)
    assert line.alerts == []
    line.play(6)
    assert line.alerts == ["stall fired"]


def test_an_evaluations_bar_counts_as_activity(line):
    run = line.start()
    line.season(run)
    run.hang("spin")
    line.play(90, lambda: line.send("output", run, working=True))
    assert line.alerts == []


def test_a_growing_checkpoint_is_no_stall_but_a_stuck_one_is(line):
    run = line.start()
    line.season(run)
    run.hang()
    line.play(30, lambda: line.save(run, complete=False, size_bytes=int(line.now)))
    assert line.alerts == []
    line.play(4, lambda: line.save(run, complete=False, size_bytes=7))
    assert line.alerts == ["stall fired"]
    assert "/out/checkpoint-1200 has stopped growing" in line.text


@pytest.mark.parametrize(
    ("load", "expected"),
    [
        pytest.param("idle", [], id="compiling-or-scoring"),
        pytest.param(["idle", "spin"], [], id="rank-0-scores-while-the-rest-wait"),
        pytest.param("spin", ["stall fired"], id="a-spinning-rank-burns-a-core-too"),
    ],
)
def test_busy_cpus_extend_the_limit_only_beside_an_idle_gpu(line, load, expected):
    run = line.start(gpus=[0, 1])
    run.cpu_cores = 1.0
    line.season(run)
    run.hang(load)
    line.play(15)
    assert line.alerts == expected
    line.play(6)
    assert line.alerts == ["stall fired"]


def test_a_pause_at_an_epochs_end_gets_longer(line):
    run = line.start()
    line.season(run)
    line.send("epoch", run, epoch=1, seconds=1200)
    run.hang()
    line.play(7)
    assert line.alerts == []
    line.play(2)
    assert line.alerts == ["stall fired"]


def test_start_up_gets_half_an_hour(line):
    run = line.start(gpus=[0, 1])
    run.hang("spin")
    line.play(29)
    assert line.alerts == []
    line.play(2)
    assert line.alerts == ["stall fired"]


def test_a_run_with_no_log_is_judged_by_its_gpus(line):
    run = line.start()
    run.logs = False
    line.play(180)
    assert line.alerts == []
    run.hang("spin")
    line.play(4)
    run.resume()
    line.play(2)
    assert line.alerts == ["stall fired", "stall resolved"]


def test_with_only_checkpoints_they_give_the_step_and_the_usual_interval(line):
    run = line.start()
    run.logs = False
    for _ in range(4):
        line.play(30)
        line.save(run)
    assert line.engine.cluster.runs[run.id].training.step == 7200
    line.play(70)
    assert line.alerts == []
    line.play(10)
    assert line.alerts == ["stall fired"]


def test_without_power_readings_a_rank_that_dropped_out_is_still_seen(line):
    line.readings = {"power_w": None}
    run = line.start(gpus=[0, 1])
    line.season(run)
    run.hang(["idle", "spin"])
    line.play(4)
    assert line.alerts == ["stall fired"]


def test_unknown_load_is_not_idle_so_only_a_long_silence_counts(line):
    run = line.start()
    line.season(run)
    run.hang()
    line.readings = {"util": None}
    line.play(29)
    assert line.alerts == []
    line.play(2)
    assert line.alerts == ["stall fired"]


@pytest.mark.parametrize(
    "described",
    [
        {"interactive": True},
        {"command": "/opt/env/bin/python /opt/env/bin/vllm serve model"},
        {"command": "python -m vllm.entrypoints.openai.api_server"},
        {"tuning": {"quiet": True}},
        {"tuning": {"stall_after_s": 7200}},
    ],
    ids=str,
)
def test_these_do_not_stall(line, described):
    run = line.start(**described)
    line.season(run)
    run.hang()
    line.play(50)
    assert line.alerts == []


def test_a_training_that_only_mentions_a_server_does_stall(line):
    run = line.start(command="/envs/vllm/bin/python grpo.py --rollouts vllm")
    line.season(run)
    run.hang()
    line.play(4)
    assert line.alerts == ["stall fired"]


def test_a_suspended_run_is_not_stalled_even_on_waking(line):
    run = line.start()
    line.season(run)
    run.hang()
    run.suspended = True
    line.play(50)
    run.suspended = False
    line.play(1)
    assert line.alerts == []


def test_a_fixed_limit_replaces_the_learnt_ones():
    line = Timeline({"rules": {"stall": {"after": "20m"}}})
    idle, busy = line.start("idle"), line.start("busy", gpus=[1])
    line.play(5)
    idle.hang()
    busy.hang("work")
    line.play(19.5)
    assert line.alerts == []
    line.play(1)
    assert line.alerts == ["stall fired", "stall fired"]


def test_a_fixed_limit_spares_start_up_and_a_working_run_with_no_log():
    line = Timeline({"rules": {"stall": {"after": "30s"}}})
    starting, unlogged = line.start(), line.start("unlogged", gpus=[1])
    starting.hang()
    line.send("progress", starting, step=0, total_steps=200)
    unlogged.logs = False
    line.play(10)
    assert line.alerts == []


def test_files_that_do_not_answer_are_not_silence():
    line = Timeline({"rules": {"stall": {"after": "5m"}}})
    run = line.start()
    line.play(5)
    run.logs, line.heartbeat = False, {"unreadable": [run.id]}
    line.play(60)
    assert line.alerts == []


@pytest.mark.parametrize(
    ("gpus", "power_w", "expected"),
    [
        pytest.param([0], 350, [], id="a-lone-gpu-generates"),
        pytest.param([0], 130, ["stall fired"], id="a-lone-gpu-spins"),
        pytest.param([0, 1], 350, ["stall fired"], id="peers-may-be-waiting"),
    ],
)
def test_a_flat_drop_in_power(line, gpus, power_w, expected):
    run = line.start(gpus=gpus)
    line.season(run)
    run.hang()
    line.readings = {"util": 100, "power_w": power_w}
    line.play(3.5)
    assert line.alerts == expected
    line.play(30)
    assert line.alerts == expected


def test_a_lone_gpu_that_idles_at_half_its_limit_is_still_seen_to_spin(line):
    run = line.start()
    for util, power_w, minutes in [(0, 34, 1), (99, 68, 50), (100, 38, 3.5)]:
        line.readings = {"util": util, "power_w": power_w, "power_limit_w": 70}
        run.steps_per_s = float(util == 99)
        line.play(minutes)
    assert line.alerts == ["stall fired"]


@pytest.mark.parametrize(
    ("command", "minutes", "load"),
    [
        pytest.param("python train.py", 2, "idle", id="by-its-name"),
        pytest.param("python main.py --num_epochs 3", 2, "idle", id="by-its-options"),
        pytest.param("python main.py", 11, "idle", id="by-its-sustained-work"),
        pytest.param("python main.py", 2, "spin", id="no-app-waits-by-spinning"),
    ],
)
def test_a_training_with_no_log_is_distinguished_from_an_app(line, command, minutes, load):
    run = line.start(command=command)
    run.logs = False
    line.play(minutes)
    run.hang(load)
    line.play(6)
    assert line.alerts == ["stall fired"]


@pytest.mark.parametrize(
    ("names", "gaps", "expected"),
    [
        pytest.param(["best.pt"], [5, 5, 5, 5], [], id="named-best"),
        pytest.param(["best_model/model.pt"], [5, 5, 5, 5], [], id="in-a-folder-named-best"),
        pytest.param(["model.pt"], [5, 5, 5, 10], [], id="passed-over-a-turn"),
        pytest.param(["model.pt", "ema.pt"], [5], [], id="two-files-of-one-save"),
        pytest.param(["best.pt", "last.pt"], [5, 5, 5, 5], ["stall fired"], id="also-by-the-clock"),
    ],
)
def test_saves_made_only_on_improving_may_stop(line, names, gaps, expected):
    run = line.start()
    run.logs = False
    for minutes in gaps:
        line.play(minutes)
        for name in names:
            line.send("checkpoint", run, path=f"/out/{name}", complete=True, age_s=0)
    line.play(120)
    assert line.alerts == expected
    run.hang()
    line.play(9)
    assert line.alerts == ["stall fired"]


@pytest.mark.parametrize(
    ("first_minutes", "seconds"),
    [
        pytest.param(60, 3600, id="from-its-start"),
        pytest.param(60, None, id="with-no-epoch-time"),
        pytest.param(5, 3600, id="attached-late-in-an-epoch"),
    ],
)
def test_two_lines_at_an_epochs_end_are_not_its_usual_interval(line, first_minutes, seconds):
    run = line.start()
    run.logs = False
    for epoch, minutes in enumerate([first_minutes, 60, 60], 1):
        line.play(minutes)
        line.send("epoch", run, epoch=epoch, seconds=seconds)
        line.play(1 / 3)
        line.send("progress", run, epoch=epoch, loss=1 / epoch)
    assert line.alerts == []
    line.play(155)
    assert line.alerts == ["stall fired"]


def test_long_epochs_do_not_extend_the_limit_for_a_run_that_reports_within_them(line):
    run = line.start()
    line.play(60)
    line.send("epoch", run, epoch=1, seconds=3600)
    run.hang("work")
    line.play(46)
    assert line.alerts == ["stall fired"]
