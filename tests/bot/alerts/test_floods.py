"""Many endings at once, and crash loops, take few messages and hold no alert back."""

import pytest

from bot.alerts.alert import AlertChange
from bot.engine import Engine, EngineState
from tests.support.processes import until
from tests.support.timeline import Timeline

SLACK = {"slack": {"bot_token": "xoxb-1", "users": {"ana": "U1", "bo": "U2"}}}


def titles(line):
    return [message.card.title for message in line.messages]


def crash(line, text="CUDA out of memory: 20 MiB", minutes=0.5, **described):
    run = line.start(run_name := f"attempt{line.now:.0f}", **described)
    line.send("run", run, user="ana", **{"name": "train", "command": "python train.py"} | described)
    line.play(minutes)
    line.end(run, "failed", exit_code=1, error={"kind": "traceback", "text": text})
    line.play(0.2)
    return run_name


def test_a_sweep_that_ends_at_once_is_one_message_for_each_kind_of_ending():
    line = Timeline(SLACK)
    runs = [line.start(f"trial{number}", node=f"n{number}") for number in range(30)]
    line.play(4)
    for number, run in enumerate(runs):
        line.end(run, "cancelled" if number % 10 == 0 else "finished", metrics={"acc": number})
    assert titles(line) == ["3 of ana's runs have been cancelled", "27 of ana's runs have finished"]
    assert "run trial29 " in line.text and "acc 29" in line.text
    assert "and 7 before these" in line.text


def test_trials_that_end_one_by_one_share_the_third_message_until_a_pause():
    line = Timeline(SLACK)
    runs = [*((f"trial{number}", 0.5) for number in range(10)), ("other", 2), ("trial10", 12)]
    for name, minutes in runs:
        run = line.start(name)
        line.play(minutes)
        line.end(run, "finished", exit_code=0)
    first, second, shared, other, late = titles(line)
    assert "trial0" in first and "trial1" in second and shared == "8 of ana's runs have finished"
    assert "run other" in other and "trial10" in late


def test_unrelated_names_are_grouped_after_three_and_owners_never():
    line = Timeline(SLACK)
    names = ["red", "green", "blue", "cyan", "pink"]
    runs = [line.start(name, node=name) for name in names] + [line.start("red", "bo")]
    line.play(4)
    for run in runs:
        line.end(run, "finished")
    assert [message.to for message in line.messages] == ["ana", "ana", "ana", "bo"]
    assert all(f"run {name} " in line.text for name in names)


def test_a_failing_sweep_does_not_hide_another_failure():
    line = Timeline(SLACK)
    trials = [line.start(f"trial{number}", node=f"n{number}") for number in range(60)]
    real = line.start("pretrain")
    line.play(1)
    for run in (*trials[:50], real, *trials[50:]):
        line.end(run, "failed")
    line.play(0.2)
    posted = [message.card.title for message in line.messages if not message.if_posted]
    assert posted == ["ana's run pretrain (gpu1:6100) has failed on gpu1", "60 runs have failed"]


def word(number):
    return "".join(chr(ord("a") + int(digit)) for digit in str(number))


def posts(line):
    return [message for message in line.messages if not message.if_posted]


def end_together(line, endings):
    """Start a run for each (name, owner, outcome, exception), and end them all at once."""
    runs = [line.start(name, user, node=name, started=line.now - 600) for name, user, *_ in endings]
    line.play(0.2)
    for run, (*_, outcome, text) in zip(runs, endings, strict=True):
        line.end(run, outcome, error=text and {"kind": "traceback", "text": text})
    line.play(0.2)


@pytest.mark.parametrize("position", [0, 9, 20])
@pytest.mark.parametrize(
    ("owners", "real"),
    [(1, ("user0", "KeyError: 1")), (1, ("bo", "OSError: 1")), (7, ("bo", "KeyError: 1"))],
)
def test_a_failure_of_another_owner_or_cause_is_not_hidden(owners, real, position):
    line = Timeline(SLACK)
    endings = [(word(n), f"user{n % owners}", "failed", f"OSError: {n}") for n in range(25)]
    endings.insert(position, ("pretrain", real[0], "failed", real[1]))
    end_together(line, endings)
    first, storm = (message.card for message in posts(line))
    assert "pretrain" in first.title and first.summary.endswith(real[1])
    assert storm.title == "25 runs have failed" and "user0's run a " in storm.summary


def test_many_sweeps_that_fail_one_after_another_make_few_storms():
    line = Timeline(SLACK)
    end_together(line, [(f"t{n}", f"user{n // 10}", "failed", None) for n in range(60)])
    assert [each.card.title[:2] for each in posts(line)] == ["10", "10", "40"]


@pytest.mark.parametrize("owners", [["ana"], [f"not_in_slack{n}" for n in range(20)]])
def test_unlike_endings_take_few_messages(owners):
    line = Timeline(SLACK)
    outcomes = ["finished", "cancelled", "unknown"]
    endings = [(word(n), owners[n % len(owners)], outcomes[n % 3], None) for n in range(45)]
    end_together(line, endings)
    assert len(posts(line)) == 6
    assert all(f"run {name} " in line.text for name, *_ in endings)


def test_a_crash_loop_may_change_its_seed_port_and_folder():
    line = Timeline(SLACK)
    for n in range(3):
        crash(line, command=f"python train.py --seed {n} --master_port 2950{n} --out runs/{n}")
    assert len(line.messages) == 2
    (alert,) = line.engine.alerts
    assert alert.card.title.endswith("3 times in a row")  # receivers and lists show this title


def test_a_failure_escalates_by_the_gpus_that_its_run_has_left():
    line = Timeline({"alerts": {"escalate": ["failed"], "escalate_min_gpus": 2}})
    run = line.start(gpus=(0, 1))
    line.play(2)
    run.gpus = []
    line.play(0.2)
    line.end(run, "failed")
    line.play(16)
    assert titles(line)[1].startswith("Unacknowledged")


def test_a_crash_loop_is_one_thread_with_a_count_and_survives_a_restart_of_the_bot():
    line = Timeline(SLACK | {"alerts": {"escalate": ["failed"], "escalate_after": 120}})
    for number in range(12):
        crash(line, f"CUDA out of memory: {number} MiB")
        if number == 5:
            old = line.engine
            state = EngineState(
                old.cluster.nodes.values(), old.cluster.runs.values(), list(old.alerts)
            )
            line.engine = Engine(line.config, line.now, state)
    main, reply, escalation = line.messages
    assert main.card.title.endswith("has failed on gpu1, 12 times in a row")
    assert "11 MiB" in " ".join(main.card.lines)
    assert (reply.thread, reply.card.mention) == (main.key, ("ana",))
    assert escalation.audience == "oncall" and "12 times" in escalation.card.title
    assert escalation.topic == "failed"  # so the outbox posts it first, and limits its edits
    assert len(list(line.engine.alerts)) == 1


@pytest.mark.parametrize("change", ["cause", "command", "pause"])
def test_a_crash_that_is_no_repeat_is_a_new_message(change):
    line = Timeline(SLACK)
    crash(line)
    line.play(10 if change == "pause" else 0)
    second = {"cause": {"text": "KeyError: 'lr'"}, "command": {"command": "python train.py -v"}}
    crash(line, **second.get(change, {}))
    assert [message.thread for message in line.messages] == [None, None]


def test_runs_of_one_command_side_by_side_are_no_loop():
    line = Timeline(SLACK)
    runs = [line.start(f"r{gpu}", gpus=[gpu]) for gpu in range(2)]
    for run in runs:
        line.send("run", run, user="ana", name="train", command="python train.py")
    line.play(5)
    for run in runs:
        line.end(run, "failed")
    assert len(line.messages) == 2 and "in a row" not in line.text


def test_an_escalated_failure_is_closed_when_its_alert_is():
    line = Timeline({"alerts": {"escalate": ["failed"]}})
    crash(line)
    line.play(20)
    assert titles(line)[1].startswith("Unacknowledged")
    line.play(45)
    assert titles(line)[1].startswith("Closed") and line.messages[1].card.buttons == ()


@pytest.mark.parametrize("count", [1, 4])
def test_an_escalation_follows_its_alert_or_storm_to_the_end(count):
    line = Timeline({"alerts": {"escalate": ["stall"], "storm_size": 3}})
    runs = [line.start(f"run{number}", node=f"gpu{number}") for number in range(count)]
    line.play(20)
    for run in runs:
        run.hang()
    line.play(25)

    def on_call():
        return [each for each in line.messages if each.audience == "oncall" and not each.if_posted]

    for run in runs:
        assert [each.card.title[:14] for each in on_call()] == ["Unacknowledged"]
        run.resume()
        line.play(2)
    copy, reply = on_call()
    assert copy.card.title.startswith("Resolved") and copy.card.buttons == ()
    assert (reply.thread, reply.card.tone) == (copy.key, "good")
    alerts = (change.alert for _, change in line.changes if isinstance(change, AlertChange))
    assert len({alert.id for alert in alerts if alert.escalated}) == 1


async def test_a_failure_is_posted_before_the_endings_that_wait(team, slack):
    await team.start()
    # None of these owners is in Slack, so each ending is a post in the channel.
    for number in range(30):
        await team.train(f"run{number}", f"user{number}", f"n{number}")
    await team.train("real", "bo")
    for number in range(30):
        await team.send("run_ended", f"n{number}", run=f"run{number}", outcome="finished")
    await until(lambda: len(team.posted("finished")) >= 3)
    await team.send("run_ended", run="real", outcome="failed")
    await until(lambda: "failed" in team.engine.alerts.firing_on("run real"))
    before = len(team.posted())
    failure = await slack.wait_for("failed", 60)
    assert team.posted().index(failure) <= before + 1  # one post may have been under way
