"""Routes a typed command or a pressed button to its handler, and turns errors into replies."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import replace

from bot.alerts.messages import ACKNOWLEDGE, NORMAL, OFFER_CANCEL, OFFER_RESTART, SHOW_LOG, SNOOZE
from bot.cancel.planning import LABELS
from bot.cancel.report import CALL_OFF, STOP_NOW
from bot.commands import (
    broken_gpus,
    claims,
    drain,
    feedback,
    mutes,
    past,
    preferences,
    restart,
    sharing,
)
from bot.commands.base import STALE_BUTTON, Caller, CommandContext, CommandError
from bot.commands.cancel import CancelCommands, cancel_reply
from bot.commands.cancel_prompts import END_JOB, OFFER_JOB
from bot.commands.detail import detail
from bot.commands.log import show_log
from bot.commands.lookup import run_by_id
from bot.commands.overview import gpu_table
from bot.commands.run_actions import SHOW_CHART, SHOW_NODE, SHOW_RUN
from bot.commands.subcommands import (
    DEFAULT,
    SUBCOMMANDS,
    ChatServices,
    Invocation,
    Subcommand,
    Words,
    show_chart,
    with_command_names,
)
from bot.state.run import Run
from bot.text.cards import Button, Card, Reply, shorten

SHARE = "share"
# These buttons answer a confirmation prompt, so their reply replaces the prompt.
CONFIRMATION_ACTIONS = frozenset(
    {*LABELS, END_JOB, OFFER_JOB, STOP_NOW, CALL_OFF, *broken_gpus.CHOICE_ACTIONS, *restart.ACTIONS}
)
# The reply to a changed setting is the updated list of settings, which replaces the old list.
REPLACING_ACTIONS = CONFIRMATION_ACTIONS | preferences.ACTIONS

_MAX_TYPED_CHARACTERS = 300
_POLL_S = 0.2


class Commands:
    """The entry point that Slack, the terminal and the HTTP routes call."""

    def __init__(self, bus: CommandContext) -> None:
        self.chat: ChatServices | None = None
        # For a caller outside a chat: writes a run's chart to a file, and returns the path.
        self.save_chart: Callable[[Run], Awaitable[str]] | None = None
        self._context, self._engine, self._cancels = bus, bus.engine, CancelCommands(bus)

    @property
    def context(self) -> CommandContext:
        return self._context

    async def run(self, command: str, text: str, caller: Caller) -> Reply:
        """Answer a slash command. `command` is "gpus" or "cancel", and `text` is what follows."""
        words = [word.strip("`'\"“”‘’") for word in shorten(text, _MAX_TYPED_CHARACTERS).split()]
        words = [word for word in words if word]
        if command == "cancel":
            words.insert(0, "cancel")
        subcommand, arguments = _parse(words)
        try:
            reply = await self._invoke(subcommand, arguments, caller)
        except CommandError as error:
            return self._refusal(error)
        if subcommand.shareable and caller.person:
            share = Button("Share", SHARE, " ".join(words) or " ")  # Slack refuses an empty value
            return Reply(replace(reply.card, buttons=(*reply.card.buttons, share)))
        return reply

    async def press(self, action: str, value: str, caller: Caller) -> Reply:
        """Answer a button, given its `action` and `value`."""
        cancels = self._cancels
        prompts = {
            OFFER_CANCEL: cancels.offer,
            OFFER_JOB: cancels.offer_job,
            END_JOB: cancels.end_job,
        }
        try:
            if action == SHARE:
                return await self._share(value.split(), caller)
            if action in (SHOW_CHART, SHOW_LOG, SHOW_NODE, SHOW_RUN):
                return Reply(await self._show(action, value, caller))
            if action in (ACKNOWLEDGE, SNOOZE, NORMAL):
                return Reply(mutes.press(self._context, action, value, caller))
            if action in broken_gpus.ACTIONS:
                return Reply(broken_gpus.press(self._context, action, value, caller))
            if action == OFFER_RESTART:
                run = run_by_id(self._engine.cluster, value)
                return await restart.offer(self._context, run, caller)
            if action in restart.ACTIONS:
                return restart.begin(self._context, action, value, caller)
            for module in (claims, drain, feedback, preferences, sharing):
                if action in module.ACTIONS:
                    return Reply(await module.press(self._context, action, value, caller))
            if action in (STOP_NOW, CALL_OFF):
                return cancels.overrule(value, caller, stop=action == STOP_NOW)
            if mode := next((mode for mode in LABELS if mode == action), None):
                return cancels.begin(mode, value, caller)
            if action in prompts and value.strip():
                return prompts[action](value, caller)
            raise CommandError(STALE_BUTTON)
        except CommandError as error:
            return self._refusal(error)

    async def outcome(self, cancel_id: str, *, or_overdue: bool = False) -> Reply:
        """Wait until a cancel is over or needs a person's decision, and return its report.

        With `or_overdue`, also return when its wait for a checkpoint has become unusually long.
        """
        while (cancel := self._engine.cancels.get(cancel_id)) is not None:
            is_overdue = or_overdue and cancel.stage == "waiting" and cancel.overdue
            if cancel.stage == "done" or cancel.needs_decision or is_overdue:
                return cancel_reply(cancel)
            await asyncio.sleep(_POLL_S)
        return self._refusal(CommandError("That cancel is no longer known."))

    async def _show(self, action: str, value: str, caller: Caller) -> Card:
        """Answer a button that shows something about the node or the run that `value` names."""
        engine, cluster = self._engine, self._engine.cluster
        if action == SHOW_NODE:
            if value not in cluster.nodes:
                raise CommandError("That node is no longer known. `/gpus` lists the nodes.")
            return gpu_table(engine, [cluster.nodes[value]])
        is_archived = action == SHOW_RUN and value not in cluster.runs
        if is_archived and (card := await past.ended_run(self._context, value)):
            return card
        run = run_by_id(cluster, value)
        if action == SHOW_LOG:
            return await show_log(self._context, run, caller)
        if action == SHOW_CHART:
            call = Invocation(self._context, (), caller, self.chat, self.save_chart)
            return await show_chart(call, run)
        return detail(engine, run)

    async def _invoke(
        self, subcommand: Subcommand, arguments: Words, caller: Caller, *, shared: bool = False
    ) -> Reply:
        call = Invocation(self._context, arguments, caller, self.chat, self.save_chart, shared)
        result = subcommand.handler(call)
        if isinstance(result, Awaitable):
            result = await result
        return result if isinstance(result, Reply) else Reply(result)

    async def _share(self, words: Words, caller: Caller) -> Reply:
        subcommand, arguments = _parse(words)
        if not subcommand.shareable:
            raise CommandError(STALE_BUTTON)
        card = (await self._invoke(subcommand, arguments, caller, shared=True)).card
        lines = (*card.lines, f"Shared by {caller.name}.")
        return Reply(replace(card, lines=lines, buttons=()), shared=True)

    def _refusal(self, error: CommandError) -> Reply:
        text = with_command_names(str(error), self._engine.config.slack)
        return Reply(Card(text, "trouble"), failed=True)


def _parse(words: Words) -> tuple[Subcommand, Words]:
    """The subcommand that the words name, and its arguments."""
    lower = [word.lower() for word in words]
    if lower[:1] in (["--help"], ["?"]) or lower[1:] == ["help"]:
        return SUBCOMMANDS["help"], ()
    if words and lower[0] in SUBCOMMANDS:
        return SUBCOMMANDS[lower[0]], words[1:]
    return DEFAULT, words
