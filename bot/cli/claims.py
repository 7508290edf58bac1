"""`gpuward claim`, `gpuward release` and `gpuward claims`."""

import json
import os
import re
import shlex
import sys
from collections.abc import Awaitable, Callable
from dataclasses import asdict, replace
from pathlib import Path

from bot.claims.devices import DEVICE_ORDER
from bot.cli.client import with_bot
from bot.cli.errors import FAILED, plain_errors
from bot.config import load_config
from bot.http.client import BotClient, BotError
from bot.terminal.text import as_text
from collectors.host.owners import user_name


def claim(
    text: str, user: str | None, config_file: Path | None, url: str | None, *, as_json: bool
) -> None:
    """Claim GPUs. Only the variables go to standard output, so that a shell can `eval` it."""
    node = _this_node(config_file)

    async def ask(bot: BotClient) -> None:
        reply, made = await bot.claim(text, user or _person_at_terminal(), node)
        if as_json:
            print(json.dumps({"ok": True} | made, indent=2))
            return
        lines = reply.card.lines
        if made["node"] != node:
            lines = (f"These GPUs are on {made['node']}, and you are on {node}.", *lines)
        print(as_text(replace(reply.card, lines=lines)), file=sys.stderr, flush=True)
        print(f"export {DEVICE_ORDER}")
        # A publisher chooses the UUIDs of its GPUs, so they could hold a shell's syntax.
        print(f"export CUDA_VISIBLE_DEVICES={shlex.quote(made['cuda_visible_devices'])}")

    _with_refusals(ask, config_file, url, as_json=as_json)


def release(
    text: str,
    user: str | None,
    config_file: Path | None,
    url: str | None,
    *,
    force: bool,
    as_json: bool,
) -> None:
    """Release the user's claims, or with `force` anyone's claim on the GPUs that `text` names."""
    node = _this_node(config_file)

    async def ask(bot: BotClient) -> None:
        card = (await bot.release(text, user or _person_at_terminal(), node, force=force)).card
        print(json.dumps({"ok": True} | asdict(card), indent=2) if as_json else as_text(card))

    _with_refusals(ask, config_file, url, as_json=as_json)


def claims(config_file: Path | None, url: str | None, *, as_json: bool) -> None:
    """Print every claim."""

    async def ask(bot: BotClient) -> None:
        if as_json:
            print(json.dumps(await bot.claims(), indent=2))
        else:
            print(as_text((await bot.command("gpus", "claims")).card))

    with_bot(ask, config_file, url)


def _person_at_terminal() -> str:
    """Return the account of whoever typed the command, who may need sudo to reach the bot."""
    return os.environ.get("SUDO_USER") or user_name(os.geteuid())


def _this_node(config_file: Path | None) -> str:
    with plain_errors():
        return load_config(config_file).collector.node


def _with_refusals(
    ask: Callable[[BotClient], Awaitable[None]],
    config_file: Path | None,
    url: str | None,
    *,
    as_json: bool,
) -> None:
    """Run `ask`. A refusal names this program's commands, and not the chat's."""

    async def reworded(bot: BotClient) -> None:
        try:
            await ask(bot)
        except BotError as error:
            text = re.sub(r"`/gpus (?=claims?\b)", "`gpuward ", str(error))
            text = text.replace("`/gpus", "`gpuward gpus")
            text = text.replace("an admin can release it.", "--force can release it.")
            if not as_json:
                raise BotError(text) from None
            print(json.dumps({"ok": False, "title": text}, indent=2))
            raise SystemExit(FAILED) from None

    with_bot(reworded, config_file, url)
