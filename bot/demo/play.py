"""The demo's script."""

import asyncio
import os
import sys
import tempfile
from pathlib import Path

from bot.app import Bot, Options, running
from bot.cards import Card
from bot.config import Config, ServerSettings
from bot.demo.stage import Stage
from bot.rules.registry import Rules
from bot.state.site import Site
from bot.terminal.console import operator, show
from bot.terminal.text import as_menu
from collectors.config import CollectorSettings
from collectors.host.owners import user_name

_RULES = {"stall": {"after": 10}, "slow": {"after": 10}, "clash": {"after": 5}}
_SHOWN = frozenset(_RULES)
_INTRUDER_AFTER_S = 3
_PATIENCE_S = 75
_WELCOME = Card(
    "gpuward demo: the real bot and collector, toy training processes, simulated GPUs",
    lines=(
        "Within half a minute a second run will land on `llama`'s GPU, `resnet` will hang, and "
        "`whisper` will lose speed.",
        "The limits are shortened to seconds, and your account is treated as a shared one.",
    ),
)


async def play(given: Config, stop: asyncio.Event) -> bool:
    """Returns whether the demo showed all that it should, or was ended by a person."""
    with tempfile.TemporaryDirectory(prefix="gpuward-demo-") as name:
        folder = Path(name)
        stage = Stage(folder)
        try:
            async with running(_settings(given, folder), Options(gpus=stage)) as bot:
                script = asyncio.create_task(_script(bot, stage))
                script.add_done_callback(lambda _: stop.set())
                await stop.wait()
                return script.cancel() or script.result()
        finally:
            await stage.close()


def _settings(given: Config, folder: Path) -> Config:
    """Only the Slack settings are the user's, so that a real bot's state is never touched."""
    return Config.model_construct(
        slack=given.slack,
        server=ServerSettings(state_dir=folder / "state"),
        collector=CollectorSettings(node="simulated", interval=0.5, scheduler="none"),
        runs=Site(shared_accounts=(user_name(os.getuid()),)),
        rules=Rules.model_validate(_RULES),
    )


async def _script(bot: Bot, stage: Stage) -> bool:
    show(_WELCOME)
    stage.start("llama", 0)
    stage.start("resnet", 1, "--hang_at", "60")
    stage.start("whisper", 2, "--slow_at", "130")
    await asyncio.sleep(_INTRUDER_AFTER_S)
    await _type(bot, "gpus")
    stage.start("sweep", 0)
    if sys.stdin and sys.stdin.isatty():
        show(Card("Try /gpus, /gpus llama and /cancel sweep. Ctrl-C ends the demo."))
        await asyncio.Future()
    try:
        async with asyncio.timeout(_PATIENCE_S):
            while _SHOWN - {each.rule for each in bot.bus.engine.alerts if each.state == "firing"}:
                await asyncio.sleep(0.5)
            await asyncio.sleep(0.5)
            return await _cancel(bot, "sweep")
    except TimeoutError:
        show(Card("The demo did not get through its script in time.", "trouble"))
        return False


async def _cancel(bot: Bot, name: str) -> bool:
    offer = await _type(bot, "cancel", name)
    button = next(each for each in offer.buttons if each.action == "save")
    show(Card(f"There is no terminal to ask, so the demo presses “{button.label}”."))
    reply = await bot.commands.press(button.action, button.value, operator())
    outcome = await bot.commands.outcome(reply.cancel or "")
    await asyncio.sleep(1)
    await _type(bot, "gpus")
    return not outcome.failed


async def _type(bot: Bot, command: str, text: str = "") -> Card:
    print(f"> /{command} {text}", flush=True)
    card = (await bot.commands.run(command, text, operator())).card
    show(card, as_menu(card.buttons))
    return card
