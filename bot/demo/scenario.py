"""The demo's scenario: toy trainers clash, hang and slow down; one is cancelled, one restarted."""

import asyncio
import os
import sys
import tempfile
from pathlib import Path

from bot.app import Bot, Options, running
from bot.commands.restart import RESTART_NOW
from bot.config import Config, ServerSettings
from bot.demo.simulated_node import SimulatedNode
from bot.rules.registry import Rules
from bot.state.run_settings import RunSettings
from bot.terminal.console import operator, show
from bot.terminal.text import as_menu
from bot.text.cards import Card
from collectors.config import CollectorSettings
from collectors.host.owners import user_name

_RULES = {"stall": {"after": 10}, "slow": {"after": 10}, "clash": {"after": 5}}
_EXPECTED_RULES = frozenset(_RULES)
_CLASH_AFTER_S = 3
_TIMEOUT_S = 75  # for the alerts, the restart and the cancel, when there is no terminal
_WELCOME = Card(
    "gpuward demo: the real bot and collector, toy training processes, simulated GPUs",
    lines=(
        "Within half a minute a second run will land on `llama`'s GPU, `resnet` will hang, and "
        "`whisper` will lose speed.",
        "The limits are shortened to seconds, and your account is treated as a shared one.",
    ),
)


async def run_demo(given: Config, stop: asyncio.Event) -> bool:
    """Run the demo. Return True if it showed all that it should, or if `stop` ended it early."""
    with tempfile.TemporaryDirectory(prefix="gpuward-demo-") as name:
        folder = Path(name)
        node = SimulatedNode(folder)
        try:
            async with running(_demo_config(given, folder), Options(gpus=node)) as bot:
                scenario = asyncio.create_task(_run_scenario(bot, node))
                scenario.add_done_callback(lambda _: stop.set())
                await stop.wait()
                if scenario.done():
                    return scenario.result()
                scenario.cancel()
                return True
        finally:
            await node.close()


def _demo_config(given: Config, folder: Path) -> Config:
    """Take only the user's Slack settings, so that the demo never touches a real bot's state."""
    return Config.model_construct(
        slack=given.slack,
        server=ServerSettings(state_dir=folder / "state"),
        collector=CollectorSettings(node="simulated", interval=0.5, scheduler="none"),
        runs=RunSettings(shared_accounts=(user_name(os.getuid()),)),
        rules=Rules.model_validate(_RULES),
    )


async def _run_scenario(bot: Bot, node: SimulatedNode) -> bool:
    """Start the trainers. With no terminal, also restart the hung run and cancel another.

    Returns whether both succeeded in time. At a terminal the user types the commands, and this
    function never returns.
    """
    show(_WELCOME)
    node.start("llama", 0)
    node.start("resnet", 1, "--hang_at", "60")
    node.start("whisper", 2, "--slow_at", "130")
    await asyncio.sleep(_CLASH_AFTER_S)
    await _run_command(bot, "gpus")
    node.start("sweep", 0)
    if sys.stdin and sys.stdin.isatty():
        show(Card("Try /gpus, /gpus restart resnet and /cancel sweep. Ctrl-C ends the demo."))
        await asyncio.Future()
    try:
        async with asyncio.timeout(_TIMEOUT_S):
            while _EXPECTED_RULES - _firing_rules(bot):
                await asyncio.sleep(0.5)
            await asyncio.sleep(0.5)  # lets the outbox deliver the last alert
            restarted = await _choose(bot, "gpus", "restart resnet", RESTART_NOW)
            cancelled = await _choose(bot, "cancel", "sweep", "save")
            await _run_command(bot, "gpus")
            return restarted and cancelled
    except TimeoutError:
        show(Card("The demo did not finish in time.", "trouble"))
        return False


def _firing_rules(bot: Bot) -> set[str]:
    return {alert.rule for alert in bot.bus.engine.alerts if alert.state == "firing"}


async def _choose(bot: Bot, command: str, text: str, action: str) -> bool:
    """Type a command and press a button of its prompt. Return whether what it began succeeded."""
    prompt = await _run_command(bot, command, text)
    if (button := next((each for each in prompt.buttons if each.action == action), None)) is None:
        return False
    show(Card(f"There is no terminal to ask, so the demo presses “{button.label}”."))
    reply = await bot.commands.press(button.action, button.value, operator())
    outcome = await bot.commands.outcome(reply.cancel or "")
    await asyncio.sleep(1)
    return not outcome.failed


async def _run_command(bot: Bot, command: str, text: str = "") -> Card:
    """Print a command as if it had been typed, run it, and print and return its reply."""
    print(f"> /{command} {text}", flush=True)
    card = (await bot.commands.run(command, text, operator())).card
    show(card, as_menu(card.buttons))
    return card
