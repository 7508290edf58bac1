"""What the bot makes of Kubernetes workloads, on a supplied clock."""

import pytest

from bot.cancel.planning import job_ending
from bot.text.cards import Notice
from tests.support.timeline import START, Timeline

JOB = "vision/llama"


@pytest.fixture
def line():
    line = Timeline()
    for name in ("gpu1", "gpu2", "bot"):
        line.engine.cluster.node(name, line.now).source = "collector"
    line.nodes = ["gpu1", "gpu2"]
    line.play(minutes=0.5)
    return line


def queue(line, state="running", stops=(), **workload):
    stops = [{"kind": kind, "time": at, "text": f"pod a: {kind}"} for kind, at in stops]
    job = {"id": JOB, "user": "ana", "state": state, "started": START, "gpus": {"gpu1": 1}}
    job["workload"] = {"kind": "Job", "stops": stops} | workload
    line.send("jobs", node="bot", jobs=[job], nodes={"gpu1": None, "gpu2": None})
    line.keep(line.engine.tick(line.now))


def pod(line, name="a", **more):
    trainee = line.start(name, job=JOB, group="Job vision/llama", **more)
    return trainee, line.engine.cluster.run_of(trainee.id)


@pytest.mark.parametrize("user", ["an unknown user", "ana"])
def test_pods_that_were_reported_first_get_their_workloads_owner_and_settings(line, user):
    for name in ("gpu1", "gpu2"):
        pod(line, user=user, node=name)
    queue(line, settings={"STALL_AFTER": "2m", "AUTO_CANCEL": "stall"})
    (run,) = line.engine.cluster.runs.values()
    assert (run.user, len(run.parts)) == ("ana", 2)
    assert (run.stall_after_s, run.auto_cancel) == (120, ["stall"])


@pytest.mark.parametrize(
    ("ended", "state", "stops", "expected"),
    [
        ({"outcome": "finished", "exit_code": 0}, "finished", ["evicted"], ("failed", "evicted")),
        ({"outcome": "failed", "exit_code": 1}, "running", ["exited", "suspended"], ("cancelled",)),
        ({"outcome": "failed", "signal": "SIGKILL"}, "pending", ["preempted"], ("cancelled",)),
        ({"outcome": "unknown"}, "running", ["deleted", "host_oom"], ("failed", "host_oom")),
        ({"outcome": "unknown"}, "pending", ["exited"], ("failed", "exit_status")),
        ({"outcome": "finished", "exit_code": 0}, "finished", ["exited"], ("finished",)),
    ],
)
def test_the_cause_of_an_ending(line, ended, state, stops, expected):
    trainee, run = pod(line)
    queue(line)
    line.play(minutes=2)
    line.end(trainee, **ended)
    at = line.now
    line.play(minutes=0.2)
    assert not run.concluded
    queue(line, state, [(kind, at) for kind in stops])
    assert run.concluded
    assert (run.outcome, *([run.error.kind] if run.error else [])) == expected
    assert ("failed fired" in line.alerts) == (run.outcome == "failed")


def test_an_earlier_containers_crash_is_not_this_runs(line):
    trainee, run = pod(line)
    line.play(minutes=2)
    line.end(trainee, "cancelled", exit_code=143, signal="SIGTERM")
    line.play(minutes=0.5)
    queue(line, stops=[("host_oom", run.started - 5)])
    assert (run.outcome, run.concluded) == ("cancelled", True)


def test_an_ending_waits_for_a_slow_kubelet_to_give_its_cause(line):
    trainee, run = pod(line)
    line.play(minutes=2, each_poll=lambda: queue(line))
    line.end(trainee, "failed", signal="SIGKILL")
    at = line.now
    line.play(minutes=0.2, each_poll=lambda: queue(line))
    line.now += 5
    queue(line, stops=[("evicted", at)])
    assert (run.concluded, run.error.kind) == (True, "evicted")


def test_a_workload_that_replaces_its_pods_stays_small_and_can_finish(line):
    steady, run = pod(line)
    queue(line)
    for number in range(150):
        line.end(pod(line, f"b{number}", node="gpu2")[0], "failed", exit_code=1)
    assert len(run.parts) <= 65
    line.play(minutes=1)
    line.end(steady, "finished", exit_code=0)
    queue(line, "finished")
    assert run.outcome == "finished"


def test_a_job_that_alone_names_its_owner_is_no_overuse(line):
    pod(line, user="an unknown user")
    line.play(minutes=3, each_poll=lambda: queue(line))
    assert line.alerts == []
    assert line.engine.cluster.nodes["gpu1"].gpus[0].occupants[0].user == "ana"


def test_a_crash_loop_is_one_message_even_if_a_crash_leaves_no_log(line):
    error = {"kind": "traceback", "text": "KeyError: 'x'"}
    for number, ended in enumerate([{"error": error}, {}, {"error": error}]):
        trainee, _ = pod(line, f"a{number}")
        line.play(minutes=0.5)
        line.end(trainee, "failed", exit_code=1, **ended)
        at = line.now
        line.play(minutes=0.2)
        queue(line, stops=[("crash_loop", at)])
        line.play(minutes=5.5, each_poll=lambda: queue(line))
    notices = [change for _, change in line.changes if isinstance(change, Notice)]
    assert len({notice.key for notice in notices if notice.thread is None}) == 1
    assert any("3 times in a row" in notice.card.title for notice in notices)


IMPORT_ERROR = {"kind": "traceback", "text": "ModuleNotFoundError: No module named 'flash_attn'"}


def crashed(line, kind, at, state="running"):
    text = "container a exited with status 1, and is in a crash loop (CrashLoopBackOff)"
    stop = {"kind": kind, "time": at, "text": text, "container": "c1"}
    job = {"id": JOB, "user": "ana", "state": state, "started": START, "gpus": {"gpu1": 1}}
    job["workload"] = {"kind": "Job", "stops": [stop]}
    line.send("jobs", node="bot", jobs=[job], nodes={"gpu1": None, "gpu2": None})
    line.keep(line.engine.tick(line.now))


def posted(line):
    notices = (change for _, change in line.changes if isinstance(change, Notice))
    return list({each.key: each.card for each in notices if each.thread is None}.values())


@pytest.mark.parametrize("log_is_read", [True, False])
def test_a_crash_before_any_gpu_is_used_waits_a_while_for_its_log(line, log_is_read):
    queue(line)
    at = line.now
    crashed(line, "crash_loop", at)
    assert posted(line) == []
    if log_is_read:
        line.send("heartbeat", node="gpu1", container_errors={"c1": IMPORT_ERROR})
    line.play(minutes=1, each_poll=lambda: crashed(line, "crash_loop", at))
    (card,) = posted(line)
    assert ("flash_attn" in str(card.lines)) == log_is_read


@pytest.mark.parametrize(("quiet", "count"), [(False, 1), (True, 0)])
def test_one_pod_that_keeps_crashing_beside_a_healthy_one_is_reported_once(line, quiet, count):
    _, run = pod(line, tuning={"quiet": quiet})
    line.play(minutes=1, each_poll=lambda: queue(line))
    line.send("heartbeat", node="gpu2", container_errors={"c1": IMPORT_ERROR})
    line.play(minutes=4, each_poll=lambda: crashed(line, "crash_loop", line.now))
    assert run.ended_at is None
    assert len(posted(line)) == count
    for card in posted(line):
        assert card.title == "A pod of ana's run a (vision/llama) is in a crash loop"
        assert (card.lines[0], card.mention) == (IMPORT_ERROR["text"], ("ana",))


def test_a_stop_that_the_run_has_trained_on_after_is_not_why_it_ended(line):
    trainee, run = pod(line)
    line.play(minutes=1, each_poll=lambda: queue(line))
    stops = [("host_oom", line.now)]
    line.play(minutes=3, each_poll=lambda: queue(line, stops=stops))
    line.end(trainee, "unknown", exit_code=0)
    queue(line, "cancelled", [*stops, ("deleted", line.now)])
    assert (run.outcome, run.stopped_by) == ("cancelled", "job_cancelled")


def test_a_run_does_not_share_its_job_with_a_deleted_job_of_the_same_name(line):
    queue(line)
    old, new = (line.start(uid, job=JOB, group=f"Job {JOB} {uid}") for uid in ("u1", "u2"))
    cluster = line.engine.cluster
    for run in (cluster.run_of(old.id), cluster.run_of(new.id)):
        assert job_ending(run, cluster).run_started == run.started
