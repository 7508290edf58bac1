"""Commands whose effect depends on what else is going on."""

import pytest

from bot.bus import Bus
from bot.commands.base import Caller
from bot.commands.json_views import list_runs
from bot.commands.router import Commands
from bot.store.opening import open_store
from bot.terminal.text import as_text
from tests.support.policy import AUTO, requests, stalled_run
from tests.support.timeline import Timeline

ANA = Caller("Ana", frozenset({"ana"}), person="U1")
ADMIN = Caller("the admin", admin=True)


@pytest.fixture
def commands_of(tmp_path):
    with open_store(tmp_path) as store:
        yield lambda line: Commands(Bus(line.engine, store, lambda: line.now))


async def test_this_is_normal_calls_off_a_policys_warning(commands_of):
    line, _ = stalled_run(AUTO)
    assert "will be cancelled" in line.text
    (stall,) = line.engine.alerts.by_id
    await commands_of(line).press("normal", stall, ANA)
    line.play(600)
    assert requests(line) == []


async def test_a_number_that_is_both_a_job_and_a_pid_is_not_guessed(commands_of):
    line = Timeline()
    line.start("outside", pids=[4242])
    line.engine.cluster.nodes["gpu1"].source = "collector"
    line.send("jobs", jobs=[{"id": "4242", "name": "queued", "user": "ana", "state": "pending"}])
    commands = commands_of(line)

    refusal = (await commands.run("cancel", "4242", ANA)).card
    assert "Name `job 4242`, or `gpu1:4242`" in refusal.title and not refusal.buttons
    assert "queued" in str((await commands.run("cancel", "job 4242", ANA)).card)
    assert "outside" in (await commands.run("cancel", "gpu1:4242", ANA)).card.title


@pytest.fixture
def ask(line, commands_of):
    commands = commands_of(line)

    async def ask(text):
        return as_text((await commands.run("gpus", text, ADMIN)).card)

    return ask


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("free a100 4", "1 node with at least 4 free a100 GPUs"),
        ("free 4x A100 gpus", "1 node with at least 4 free A100 GPUs"),
        ("free a100 80 2", "1 node with at least 2 free a100 80 GPUs"),
        ("free a100 80", "1 node with at least 1 free a100 80 GPU"),
        ("free a100 8", "Ask for 1 to 4 GPUs"),
        ("free 80", "Ask for 1 to 4 GPUs"),
        ("free a10", "No GPU here is a `a10`"),
        ("notify a100 4", "when one node has 4 a100 GPUs free"),
    ],
)
async def test_a_count_is_distinguished_from_a_model(line, ask, typed, expected):
    line.readings = {"name": "NVIDIA A100-SXM4-80GB"}
    line.play(0.2)
    assert expected in await ask(typed)


@pytest.mark.parametrize(
    ("name", "rest", "target", "seconds"),
    [
        ('"my big run"', "2h", "gpu1-my big run", 7200),
        ("my big run", "for 1 hour 30 minutes", "gpu1-my big run", 5400),
        ("job 13917", "", "gpu1-my big run", 3600),
        ("JOB 13917", "2h", "gpu1-my big run", 7200),
        ("pythia 70m", "", "gpu1-pythia 70m", 3600),
        ("pythia 70m", "2h", "gpu1-pythia 70m", 7200),
        ("gpu1.lab.org", "2h", "gpu1", 7200),
        ("node down", "2h", "node_down", 7200),
    ],
)
async def test_a_name_of_several_words_is_muted_and_unmuted(line, ask, name, rest, target, seconds):
    line.start("my big run", job="13917")
    line.start("pythia 70m")
    await ask(f"mute {name} {rest}")
    assert [(m.target, m.until - line.now) for m in line.engine.board.mutes] == [(target, seconds)]
    await ask(f"unmute {name}")
    assert line.engine.board.mutes == []


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("mute my big run soon", "`soon` is not a duration"),
        ("mute gpu1 30", "`30` is not a duration"),
        ("mute my bog run for 2h", "No run is named `my bog run`. Did you mean `my big run`?"),
        ("mute job 4 2h", "No run is named `job 4`"),
    ],
)
async def test_a_refused_mute_names_the_part_that_is_wrong(line, ask, typed, expected):
    line.start("my big run")
    assert expected in await ask(typed)
    assert line.engine.board.mutes == []


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("gpu1 0", "3 of 4 GPUs free"),
        ("ROOT", "1 run of root"),
        ("@ROOT", "1 run of root"),
        ("@bo.lee", "1 run of Bo.Lee"),
    ],
)
async def test_nodes_and_users_are_found_as_people_type_them(line, ask, typed, expected):
    line.start(user="root")
    line.start("other", "Bo.Lee")
    line.play(0.2)
    assert expected in await ask(typed)


@pytest.mark.parametrize("suspended", [False, True], ids=["stalled", "suspended"])
async def test_a_run_that_stands_still_shows_no_speed_or_eta(line, ask, suspended):
    run = line.start()
    line.play(3)
    moving = await ask("train")
    assert "Speed" in moving and "ETA" in moving
    run.hang()
    run.suspended = suspended
    line.play(6)
    halted = await ask("train")
    assert "Speed" not in halted and "ETA" not in halted
    assert [each["eta_seconds"] for each in list_runs(line.engine)] == [None]


async def test_a_run_is_warned_of_rules_that_will_not_cancel_it(line, ask):
    line.start(tuning={"auto_cancel": ["failed", "stalled", "yes"]})
    text = await ask("train")
    assert "`stalled` is ignored, as it is no rule that cancels. Did you mean `stall`?" in text
    assert "`yes` is ignored, as it is no rule that cancels. Those that do: stall, slow" in text
    assert "`failed`" not in text
