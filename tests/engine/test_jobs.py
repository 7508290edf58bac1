"""Rules that need a scheduler."""

from itertools import count

import pytest

from tests.support.timeline import START, Timeline


def job(job_id="7", user="ana", state="running", gpus=1, **more):
    return {"id": job_id, "user": user, "state": state, "gpus": {"gpu1": gpus}} | more


def polling(line, *jobs, reason=None):
    return lambda: line.send("jobs", node="head", jobs=list(jobs), nodes={"gpu1": reason})


def test_using_more_than_was_granted_counts_gpus_outside_any_job_too(line):
    line.start(gpus=[0, 1], job="7")
    loose = line.start("loose", gpus=[2])
    line.play(2, polling(line, job()))
    assert line.alerts == ["overuse fired"]
    assert "ana is using more GPUs than requested on gpu1: 3 used / 1 requested" in line.text
    assert "outside any job, is on gpu1 GPU 2" in line.text
    assert line.messages[0].card.mention == ("ana",)
    line.end(loose)
    line.play(1, polling(line, job(), job("8")))
    assert line.alerts == ["overuse fired", "overuse resolved"]


def test_granted_gpus_left_unused(line):
    line.start(job="7")
    line.play(29, polling(line, job(gpus=4)))
    assert line.alerts == []
    line.play(2, polling(line, job(gpus=4)))
    assert "leaving 3 granted GPUs unused on gpu1: 1 used / 4 requested" in line.text


@pytest.mark.parametrize("granted", [job(gpus=None), job(gpus=0, shares_gpus=True)], ids=str)
def test_a_grant_that_cannot_be_counted_is_no_overuse(line, granted):
    line.start(job="7")
    line.play(60, polling(line, granted))
    assert line.alerts == []


def test_an_answer_from_before_the_job_began_is_no_evidence(line):
    line.play(1, polling(line))
    line.start(job="7")
    line.play(10, lambda: line.send("heartbeat", node="head"))
    assert line.alerts == []


def test_a_machine_that_no_scheduler_hands_out_has_no_overuse(line):
    line.start(node="desk")
    line.play(10, polling(line))
    assert line.alerts == []


def test_a_clash_names_the_jobs_unless_they_were_granted_shares():
    for shares, expected in [(False, ["clash fired"]), (True, [])]:
        line = Timeline()
        line.start(job="38")
        line.start("other", job="9")
        array_task = job("34_1", aliases=["38"], shares_gpus=shares)
        polling(line, array_task, job("9", shares_gpus=shares))()
        line.send("run", line.runs[0], user="ana", job="38")
        line.play(3, polling(line, array_task, job("9", shares_gpus=shares)))
        assert line.alerts == expected
        assert shares or ("(job 34_1)" in line.text and "(job 9)" in line.text)


def test_a_sites_own_users_get_alerts_and_others_only_when_they_clash_with_one():
    line = Timeline({"runs": {"only_users": ["ana"]}})
    runs = [
        line.start(user, user, [gpu]) for user, gpu in [("ana", 0), ("bo", 0), ("cy", 1), ("di", 1)]
    ]
    line.play(20)
    runs[2].hang()
    runs[3].hang()
    line.play(90)
    assert [message.card.mention for message in line.messages] == [("ana", "bo")]


@pytest.mark.parametrize(("reason", "expected"), [(None, ["node_down fired"]), ("drained", [])])
def test_a_node_that_is_out_of_service_is_not_down(line, reason, expected):
    line.play(1, polling(line))
    line.silent = {"gpu1"}
    line.play(10, polling(line, reason=reason))
    assert line.alerts == expected


@pytest.mark.parametrize(
    ("state", "told"),
    [
        ("time_limit", "the job's time limit"),
        ("host_oom", "out of host memory"),
        ("failed", "the job failed"),
        ("running", "has ended"),
        ("finished", "has ended"),  # short of its last step
        ("cancelled", ""),
    ],
)
def test_the_scheduler_says_how_a_run_ended_when_its_log_does_not(line, state, told):
    run = line.start(job="7")
    line.play(5, polling(line, job()))
    line.end(run)
    assert line.messages == []
    line.play(0.5, polling(line, job(state=state)))
    assert told in line.text and len(line.messages) == bool(told)


@pytest.mark.parametrize(
    ("save_every_minutes", "steps_per_s", "expected"),
    [
        pytest.param(None, 1, ["time_limit fired"], id="never-saves"),
        pytest.param(70, 1, ["time_limit fired"], id="next-save-is-too-late"),
        pytest.param(55, 1, [], id="will-save-just-in-time"),
        pytest.param(None, 15, [], id="will-finish-first"),
    ],
)
def test_a_time_limit_matters_only_if_it_would_cost_work(
    line, save_every_minutes, steps_per_s, expected
):
    run = line.start(job="7")
    run.steps_per_s = steps_per_s
    for minute in range(1, 111):
        line.play(1, polling(line, job(ends_by=START + 7200)))
        if save_every_minutes and minute % save_every_minutes == 0:
            line.save(run)
    assert line.alerts == expected
    if expected:
        assert "reaches its time limit in 30m" in line.text
        line.save(run)
        line.play(1, polling(line, job(ends_by=START + 7200)))
        assert line.alerts == [*expected, "time_limit resolved"]


def test_nothing_is_judged_while_a_backlog_drains_but_a_failure_in_it_is_reported(line):
    hung, crashed = line.start("hung"), line.start("crashed", gpus=[1])
    line.season(hung)
    backlog, apply = [], line.engine.apply
    line.engine.apply = lambda event: backlog.append(event) or []
    hung.hang()
    line.end(crashed, "failed")
    line.play(10)
    hung.resume()
    line.play(1)
    for seq, event in enumerate(backlog):
        line.keep(apply(event.model_copy(update={"stream": "a", "seq": seq})))
        line.keep(line.engine.tick(line.now))
    assert line.alerts == ["node_down fired", "failed fired", "node_down resolved"]


@pytest.mark.parametrize(("resumes", "told"), [(True, []), (False, ["stall fired"])])
def test_a_run_is_not_judged_through_one_node_while_another_catches_up(resumes, told):
    line = Timeline({"rules": {"stall": {"after": "5m"}}})
    waiting, apply, numbers = [], line.engine.apply, count()
    line.engine.apply = lambda event: (
        apply(event) if event.node == "gpu2" else waiting.append(event) or []
    )

    def deliver(most=None):
        for event in waiting[:most]:
            line.keep(apply(event.model_copy(update={"stream": "a", "seq": next(numbers)})))
            line.keep(line.engine.tick(line.now))
        del waiting[:most]

    lead = line.start(group="ring")
    deliver()
    other = line.start(node="gpu2", group="ring")
    other.logs = False
    line.play(10, deliver)
    lead.hang()
    line.play(280 / 60, deliver)
    line.play(30 / 60)  # the first node's link is down
    if resumes:
        lead.resume()
    line.play(20 / 60)
    line.play(10 / 60, lambda: deliver(9))  # all that it saw of the hang
    line.play(1, deliver)
    assert line.alerts == told


@pytest.mark.parametrize("lag_s", [0, 5], ids=["prompt", "always-late"])
@pytest.mark.parametrize(("resumes", "told"), [(True, []), (False, ["stall fired"])])
def test_the_end_of_a_short_backlog_is_not_judged_before_it_has_all_come(lag_s, resumes, told):
    line = Timeline({"rules": {"stall": {"after": "5m"}}})
    waiting, apply, numbers = [], line.engine.apply, count()
    line.engine.apply = lambda event: waiting.append(event) or []

    def deliver():
        while waiting:
            event = waiting.pop(0)
            stamp = {"stream": "a", "seq": next(numbers), "time": event.time - lag_s}
            line.keep(apply(event.model_copy(update=stamp)))
            line.keep(line.engine.tick(line.now))

    run = line.start()
    line.play(10, deliver)
    run.hang()
    line.play(290 / 60, deliver)
    line.play(10 / 60)  # the link is down for two polls
    if resumes:
        run.resume()
    line.play(10 / 60)
    line.play(1, deliver)
    assert line.alerts == told
