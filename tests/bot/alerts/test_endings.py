"""Each run gets one message about its end."""

import pytest

from tests.support.jobs import job, polling
from tests.support.timeline import Timeline

SLACK = {"slack": {"bot_token": "xoxb-1"}}


def error(kind, text="text"):
    return {"kind": kind, "text": text}


def killed(signal):
    return {"outcome": "failed", "signal": signal, "error": error("signal")}


def test_a_finished_run_gets_a_notice_with_its_duration_and_metrics(line, run):
    line.end(run, "finished", metrics={"eval_loss": 0.25})
    assert line.alerts == []
    assert "has finished on gpu1, after 20m" in line.text
    assert "eval_loss 0.25" in line.text


def test_a_run_that_vanishes_has_only_ended(line, run):
    line.end(run)
    assert line.alerts == []
    assert "has ended on gpu1" in line.text
    assert "fail" not in line.text and "finish" not in line.text


def test_a_process_that_never_worked_ends_in_silence(line):
    script = line.start("script")
    script.logs, script.load = False, "idle"
    line.play(5)
    line.end(script)
    assert line.messages == []


def test_a_training_with_no_log_still_gets_an_ending(line):
    run = line.start()
    run.logs = False
    line.play(5)
    line.end(run)
    (message,) = line.messages
    assert message.card.title.endswith("after 5m, and gpuward could not see why")


@pytest.mark.parametrize(
    ("state", "words"),
    [
        ("time_limit", "the job's time limit"),
        ("host_oom", "out of host memory"),
        ("failed", "the job failed"),
        ("running", "has ended"),
        ("finished", "has ended"),  # short of its last step
        ("cancelled", "was cancelled through its scheduler"),
        ("pending", "was requeued"),
    ],
)
def test_the_scheduler_says_how_a_run_ended_when_its_log_does_not(line, state, words):
    run = line.start(job="7")
    line.play(5, polling(line, job()))
    line.end(run)
    assert line.messages == []
    line.play(0.5, polling(line, job(state=state)))
    assert words in line.text and len(line.messages) == 1


@pytest.mark.parametrize(
    ("ended", "audience", "words"),
    [
        (killed("SIGSEGV"), "channel", "has failed on gpu1: killed by SIGSEGV"),
        (
            killed("SIGKILL") | {"error": error("host_oom")},
            "channel",
            "Cause: out of host memory",
        ),
        (
            {"outcome": "failed", "exit_code": 1, "error": error("exit_status", "no data")},
            "channel",
            "Cause: no data",
        ),
        (
            {"outcome": "cancelled", "signal": "SIGINT", "stopped_by": "ctrl_c"},
            "direct",
            "was cancelled with Ctrl-C (SIGINT)",
        ),
        ({"outcome": "cancelled", "requeued": True}, "direct", "was requeued"),
        ({"outcome": "finished", "exit_code": 0}, "direct", "has finished"),
    ],
)
def test_even_a_short_training_gets_one_message_if_its_end_was_seen(ended, audience, words):
    line = Timeline(SLACK)
    run = line.start()
    line.play(0.5)
    line.end(run, **ended)
    line.play(5)
    (message,) = line.messages
    assert message.audience == audience and words in line.text
    assert bool(message.card.mention) == ("Ctrl-C" not in words)


def test_a_sites_own_minimum_applies_to_every_run():
    line = Timeline(SLACK | {"alerts": {"endings_after": "1h"}})
    run = line.start()
    line.play(5)
    line.end(run, "finished", exit_code=0)
    assert line.messages == []


def test_stopping_a_notebook_or_a_false_start_is_no_failure():
    line = Timeline(SLACK)
    notebook, crashing = (line.start(n, gpus=[i], interactive=True) for i, n in enumerate("ab"))
    line.play(5)
    false_start = line.start("typo", gpus=[2])
    for run in (notebook, false_start):
        line.end(run, **killed("SIGKILL"))
    assert line.messages == []
    line.end(crashing, **killed("SIGSEGV"))
    assert line.alerts == ["failed fired"]


@pytest.mark.parametrize(
    ("later", "words"),
    [
        ({"state": "cancelled"}, "was cancelled through its scheduler"),
        ({"state": "time_limit"}, "Cause: the job's time limit"),
        ({"state": "pending"}, "was requeued"),
        ({"started": 1_800_000_310}, "was requeued"),
        ({"restarts": 1}, "was requeued"),
        ({"state": "failed"}, "Cause: killed by SIGTERM"),
        ({}, "Cause: killed by SIGTERM"),
    ],
)
def test_the_scheduler_says_who_sent_a_sigterm_even_if_it_takes_a_while(line, later, words):
    running = job(started=line.now, restarts=0)
    run = line.start(job="7")
    line.play(5, polling(line, running))
    line.send("run", run, user="ana", job="7")  # a collector repeats this each minute
    line.end(run, **killed("SIGTERM"))
    line.play(0.3, polling(line, running))
    assert line.messages == []
    line.play(1, polling(line, running | later))
    assert words in line.text and len(line.messages) == 1


def test_a_queue_from_before_the_run_shows_no_requeue(line):
    polling(line, job(state="pending"))()
    line.play(0.2)
    run = line.start(job="7")
    line.play(1)
    line.end(run, **killed("SIGKILL"))
    line.play(3)
    assert "killed by SIGKILL" in line.text and "requeued" not in line.text


@pytest.mark.parametrize(
    "peer",
    [
        killed("SIGTERM"),
        {"outcome": "cancelled", "signal": "SIGTERM", "stopped_by": "job_cancelled"},
        {"outcome": "failed", "exit_code": 1, "error": error("traceback", "Connection closed by")},
    ],
)
def test_the_part_that_crashed_is_the_cause_whichever_is_heard_first(line, peer):
    first, second = (line.start(node=node, group="g") for node in ("gpu1", "gpu2"))
    line.play(5)
    line.end(first, **peer)
    line.end(second, **killed("SIGSEGV"))
    assert len(line.messages) == 1
    assert "Cause: killed by SIGSEGV" in line.text and "Connection" not in line.text


def test_a_run_killed_in_mid_save_names_the_broken_folder_and_the_last_good_one(line, run):
    line.save(run, complete=False)
    line.end(run, **killed("SIGKILL"))
    assert "It left /out/checkpoint-1200 incomplete" in line.text
    assert "The last good checkpoint is /out/checkpoint-900 (step 900" in line.text


def test_an_earlier_runs_broken_save_is_not_blamed_on_this_one(line):
    run = line.start()
    line.save(run, complete=False, age_s=3600, historic=True)
    line.play(5)
    line.end(run, **killed("SIGKILL"))
    assert "SIGKILL" in line.text and "incomplete" not in line.text


def test_a_failure_is_still_told_if_its_rule_is_off():
    line = Timeline({"rules": {"failed": {"enabled": False}}})
    run = line.start()
    line.play(5)
    line.end(run, **killed("SIGSEGV"))
    (message,) = line.messages
    assert message.audience == "direct" and "killed by SIGSEGV" in message.card.title


def test_an_owner_hears_of_a_bare_terminal_once(line):
    line.start("notebook", "cy", gpus=[3], bare_terminal=True, interactive=True)
    brief = line.start("brief", "bo", gpus=[2], bare_terminal=True)
    brief.logs = False
    line.play(0.3)
    line.end(brief)
    for gpu, name in enumerate(("first", "second")):
        line.start(name, gpus=[gpu], bare_terminal=True)
        line.play(2)
    (message,) = line.messages
    assert (message.audience, message.to) == ("direct", "ana")
    assert "run first" in message.card.title and "tmux" in line.text


@pytest.mark.parametrize(
    ("logs", "minutes", "steps", "audience"),
    [
        (["tmux pane %1"], 0.5, False, "direct"),
        ([], 0.5, False, "direct"),
        (["tmux pane %1"], 0.5, True, "channel"),
        (["tmux pane %1"], 2, False, "channel"),
        (["/home/ana/nohup.out"], 0.5, False, "channel"),
    ],
)
def test_a_short_script_that_fails_on_a_terminal_is_told_only_to_its_owner(
    logs, minutes, steps, audience
):
    line = Timeline(SLACK)
    run = line.start(logs=logs)
    run.logs = steps
    line.play(minutes)
    line.end(run, "failed", exit_code=1, error=error("traceback"))
    (message,) = line.messages
    assert (message.audience, message.to) == (audience, "ana" if audience == "direct" else None)
