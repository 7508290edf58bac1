"""Commands whose effect depends on what else is going on."""

import pytest

from bot.bus import Bus
from bot.commands.base import Caller
from bot.commands.router import Commands
from bot.store.opening import open_store
from tests.engine.test_policies import AUTO, requests, stalled_run
from tests.support.timeline import Timeline

ANA = Caller("Ana", frozenset({"ana"}), person="U1")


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
