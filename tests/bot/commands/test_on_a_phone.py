"""Replies as Slack shows them: lists that need no wide code block, and each run's actions."""

import re

import pytest

from bot.bus import Bus
from bot.commands.base import Caller
from bot.commands.router import Commands
from bot.slack.blocks import render
from bot.store.opening import open_store
from bot.terminal.text import as_text
from tests.standins.slack.workspace import Workspace

ANA = Caller("ana", frozenset({"ana"}), person="U1")
ACTIONS = ["Details", "Log", "Chart", "Cancel…", "Restart…"]


@pytest.fixture
def commands(line, tmp_path):
    with open_store(tmp_path) as store:
        yield Commands(Bus(line.engine, store, lambda: line.now))


@pytest.fixture
def ask(commands):
    async def ask(text):
        return Workspace()._revision(render((await commands.run("gpus", text, ANA)).card))

    return ask


@pytest.mark.parametrize("typed", ["", "gpu1", "runs", "me", "@ana", "alerts"])
async def test_each_listed_run_has_its_actions_once(line, ask, typed):
    run = line.start("llama", gpus=(0, 1))
    line.season(run)
    run.hang()
    line.play(15)
    shown = await ask(typed)
    assert [option.text for option in shown.options if "llama" in option.beside] == ACTIONS
    assert "```" not in shown.text


async def test_a_node_shows_each_gpu_and_the_terminal_keeps_its_table(line, commands, ask):
    line.start("llama", gpus=(1,))
    line.play(1)
    text = (await ask("gpu1")).text
    assert re.search(r"3 of 4 free\nGPU 0: free.*\nGPU 1: ana · \d+% load.*\nGPU 2,3: free", text)
    assert "ana · gpu1 GPU 1 · step 60/100000" in text
    printed = as_text((await commands.run("gpus", "gpu1", ANA)).card)
    assert "NODE  GPU  USER" in printed and "·" not in printed


async def test_a_crowded_overview_shows_every_node_and_the_runs_with_alerts(line, ask):
    runs = [line.start(f"t{n}", gpus=(n % 4,), node=f"gpu{1 + n // 4}") for n in range(64)]
    line.play(1)
    line.end(runs[0], "finished")
    runs[-1].suspended = True
    line.play(1)
    shown = await ask("")
    assert "gpu16 · 0 of 4 free" in shown.text
    assert shown.options[0].beside.startswith("t63 ")
    assert f"… and {63 - len(shown.options) // len(ACTIONS)} more" in shown.text


async def test_a_large_clusters_nodes_open_with_a_button(line, commands, ask):
    line.nodes += [f"gpu{n}" for n in range(2, 20)]
    line.start("llama", node="gpu19")
    line.play(0.5)
    *_, last_node, _share = (await ask("")).buttons
    card = (await commands.press(last_node.action_id, last_node.value, ANA)).card
    assert "llama" in as_text(card)
    assert (await commands.press(last_node.action_id, "gone", ANA)).failed


async def test_history_opens_a_run_that_is_only_in_the_archive(team):
    await team.start()
    await team.train("llama")
    await team.send("run_ended", run="llama", outcome="finished")
    await team.delivered()
    listed = await team.ask("history")
    assert [option.text for option in listed.options] == ["Details", "Log", "Chart"]
    await team.slack.wait_for("has finished")
    team.engine.cluster.runs.clear()
    assert "Started: " in (await (await team.slack.choose(listed, "Details")).wait()).text


async def test_free_counts_and_never_names_a_granted_closed_or_faulty_gpu(line, commands, ask):
    line.nodes += ["gpu2", "gpu3"]
    line.play(0.5)
    job = {"id": "7", "user": "bo", "state": "running", "gpus": {"gpu1": 3}}
    nodes = dict.fromkeys(line.nodes)
    line.send("jobs", jobs=[job], nodes=nodes, closed_nodes={"gpu2": "draining"})
    gpus = [line._gpu("gpu3", n) | {"reset_required": n in (0, 2)} for n in range(4)]
    line.send("gpu", node="gpu3", gpus=gpus)
    assert (await ask("free")).text.endswith(
        "gpu3 · 2 free\nGPU 1,3 · H100\n\ngpu1 · 1 free\nGPU 3 · H100\nShare"
    )
    table = (await commands.run("gpus", "free", ANA)).card.table
    assert [row[:3] for row in table[1:]] == [("gpu3", "2", "GPU 1,3"), ("gpu1", "1", "GPU 3")]


async def test_a_shared_lists_actions_are_authorised_and_answered_privately(team, slack):
    await team.start()
    await team.train("llama")
    shared = await team.click(await team.ask("runs"), "Share")
    expected = {"Details": "has run for"} | dict.fromkeys(
        ("Log", "Cancel", "Restart"), "not allowed"
    )
    for label, answer in expected.items():
        reply = await (await slack.choose(shared, label, "U2", beside="llama")).wait(answer)
        assert (reply.visibility, reply.user) == ("ephemeral", "U2")
    assert len(shared.revisions) == 1


@pytest.mark.heavy
async def test_chart_sends_the_chart_to_whoever_chose_it(team, slack):
    await team.start()
    await team.train("llama")
    reply = await slack.choose(await team.ask("runs", "U2"), "Chart", "U2")
    await reply.wait("is in your direct messages", timeout=60)
    assert [file.message.user for file in slack.files] == ["U2"]


async def test_a_bare_cancel_offers_each_run_and_pending_job(line, ask):
    line.start("llama")
    line.send("jobs", jobs=[{"id": "7", "user": "ana", "state": "pending"}])
    shown = await ask("cancel")
    assert [option.text for option in shown.options] == ACTIONS
    assert [(button.action_id, button.value) for button in shown.buttons] == [("offer_job", "7")]
