import pytest

from bot.bus import Bus
from bot.commands.base import Caller
from bot.commands.router import SHARE, Commands
from bot.commands.subcommands import SUBCOMMANDS, Subcommand
from bot.store.opening import open_store
from bot.text.cards import Card

ADMIN = Caller("root", admin=True, person="U1")


@pytest.fixture
def commands(line, tmp_path):
    with open_store(tmp_path) as store:
        yield Commands(Bus(line.engine, store, lambda: line.now))


async def test_one_entry_is_routed_listed_suggested_and_shared(commands, monkeypatch):
    entry = Subcommand("echo", "TEXT", "repeats it", lambda call: Card(call.text), shareable=True)
    monkeypatch.setitem(SUBCOMMANDS, "echo", entry)

    card = (await commands.run("gpus", "Echo hi there", ADMIN)).card
    assert card.title == "hi there"
    shared = await commands.press(SHARE, card.buttons[0].value, ADMIN)
    assert (shared.card.title, shared.shared) == ("hi there", True)
    help_card = (await commands.run("gpus", "help", ADMIN)).card
    assert ("/gpus echo TEXT", "repeats it") in help_card.facts
    assert "Did you mean `echo`?" in (await commands.run("gpus", "echoo", ADMIN)).card.title


@pytest.mark.parametrize("value", ["mute stall 2h", "audit"])
async def test_share_runs_no_subcommand_that_acts_or_is_private(commands, line, value):
    reply = await commands.press(SHARE, value, ADMIN)
    assert (reply.failed, reply.shared, line.engine.board.mutes) == (True, False, [])
