"""From what was typed or pressed to an answer, for every chat alike."""

import asyncio

from bot.alerts.messages import OFFER_CANCEL, SHOW_LOG
from bot.bus import Bus
from bot.cancel.report import CALL_OFF, STOP_NOW
from bot.cancel.ways import LABELS
from bot.cards import Card, Reply, shorten
from bot.commands.base import Caller, CommandError
from bot.commands.cancelling import Cancelling, about
from bot.commands.detail import detail
from bot.commands.naming import find_run, run_by_id
from bot.commands.offers import END_JOB, OFFER_JOB
from bot.commands.overview import overview
from bot.commands.peek import peek

# The buttons that answer a question, and so take its place.
ANSWERS = frozenset({*LABELS, END_JOB, OFFER_JOB, STOP_NOW, CALL_OFF})

_HELP = Card("gpuward's commands", facts=(("/gpus", "every GPU at a glance"),))
_MOST_TYPED_CHARACTERS = 300
_WATCH_S = 0.2


class Commands:
    def __init__(self, bus: Bus) -> None:
        self._bus, self._engine, self._cancelling = bus, bus.engine, Cancelling(bus)

    async def run(self, command: str, text: str, caller: Caller) -> Reply:
        """`command` is "gpus" or "cancel"."""
        text = shorten(" ".join(text.split()), _MOST_TYPED_CHARACTERS)
        word, _, rest = text.partition(" ")
        try:
            if word.lower() == "help":
                return Reply(_HELP)
            if command == "cancel" or word.lower() == "cancel":
                return self._cancelling.typed(text if command == "cancel" else rest, caller)
            if word.lower() == "audit":
                return Reply(self._cancelling.audit(caller))
            if word.lower() == "log" and rest:
                return Reply(await peek(self._bus, find_run(self._engine.cluster, rest), caller))
            if text:
                return Reply(detail(self._engine, find_run(self._engine.cluster, text)))
            return Reply(overview(self._engine))
        except CommandError as error:
            return _refusal(error)

    async def press(self, action: str, value: str, caller: Caller) -> Reply:
        cancelling = self._cancelling
        try:
            if action == SHOW_LOG:
                return Reply(await peek(self._bus, run_by_id(self._engine.cluster, value), caller))
            if action in (STOP_NOW, CALL_OFF):
                return cancelling.overrule(value, caller, stop=action == STOP_NOW)
            if mode := next((mode for mode in LABELS if mode == action), None):
                return cancelling.begin(mode, value, caller)
            handlers = {
                OFFER_CANCEL: cancelling.offer,
                OFFER_JOB: cancelling.offer_job,
                END_JOB: cancelling.end_job,
            }
            if action in handlers and value.strip():
                return handlers[action](value, caller)
            raise CommandError("That button no longer does anything.")
        except CommandError as error:
            return _refusal(error)

    async def outcome(self, cancel_id: str) -> Reply:
        """Wait until the cancel is over or needs a person."""
        while (cancel := self._engine.cancels.get(cancel_id)) is not None:
            if cancel.stage in ("done", "asking"):
                return about(cancel)
            await asyncio.sleep(_WATCH_S)
        return _refusal(CommandError("That cancel is no longer known."))


def _refusal(error: CommandError) -> Reply:
    return Reply(Card(str(error), "trouble"), failed=True)
