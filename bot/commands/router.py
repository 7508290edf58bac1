"""From what was typed or pressed to an answer, for every chat alike."""

import asyncio

from bot.alerts.messages import OFFER_CANCEL, SHOW_LOG
from bot.bus import Bus
from bot.cancel.record import Cancel, Mode
from bot.cancel.report import CALL_OFF, STOP_NOW, report
from bot.cards import Card, Reply, shorten
from bot.commands import cancelling
from bot.commands.base import Caller, CommandError
from bot.commands.detail import detail
from bot.commands.naming import find_run
from bot.commands.overview import overview
from bot.commands.peek import peek
from bot.state.run import Run

_HELP = Card(
    "gpuward's commands",
    facts=(
        ("/gpus", "every GPU at a glance"),
        ("/gpus RUN", "one run"),
        ("/gpus log RUN", "its last lines, and where each rank is; for its owner and admins"),
        ("/cancel RUN", "what would stop, and how; the same as /gpus cancel RUN"),
        ("RUN", "a job id, node:pid, a pid or a name"),
    ),
)
_MOST_TYPED_CHARACTERS = 300
_WATCH_S = 0.2


class Commands:
    def __init__(self, bus: Bus) -> None:
        self._bus, self._engine = bus, bus.engine

    async def run(self, command: str, text: str, caller: Caller) -> Reply:
        """`command` is "gpus" or "cancel"."""
        text = shorten(" ".join(text.split()), _MOST_TYPED_CHARACTERS)
        word, _, rest = text.partition(" ")
        try:
            if word.lower() == "help":
                return Reply(_HELP)
            if command == "cancel" or word.lower() == "cancel":
                return self._cancel(text if command == "cancel" else rest, caller)
            if word.lower() == "log" and rest:
                return Reply(await peek(self._bus, find_run(self._engine.cluster, rest), caller))
            if text:
                return Reply(detail(self._engine, find_run(self._engine.cluster, text)))
            return Reply(overview(self._engine))
        except CommandError as error:
            return _refusal(error)

    async def press(self, action: str, value: str, caller: Caller) -> Reply:
        """Every press is authorised afresh: the button may be old, or someone else's."""
        try:
            if action == OFFER_CANCEL:
                return self._offer(self._run(value), caller)
            if action == SHOW_LOG:
                return Reply(await peek(self._bus, self._run(value), caller))
            if action in (STOP_NOW, CALL_OFF):
                return self._steer(action, value, caller)
            for mode in cancelling.LABELS:
                if action == mode:
                    return self._begin(self._run(value), mode, caller)
            raise CommandError("That button no longer does anything.")
        except CommandError as error:
            return _refusal(error)

    async def outcome(self, cancel_id: str) -> Reply:
        """Wait until the cancel is over or needs a person."""
        while (cancel := self._engine.cancels.get(cancel_id)) is not None:
            if cancel.stage in ("done", "asking"):
                return _about(cancel)
            await asyncio.sleep(_WATCH_S)
        return _refusal(CommandError("That cancel is no longer known."))

    def _cancel(self, text: str, caller: Caller) -> Reply:
        if not text:
            return Reply(cancelling.cancellable(self._engine, caller))
        return self._offer(find_run(self._engine.cluster, text), caller)

    def _run(self, run_id: str) -> Run:
        if run := self._engine.cluster.runs.get(run_id):
            return run
        raise CommandError(
            "That run ended a while ago, and is no longer known. Nothing was changed."
        )

    def _offer(self, run: Run, caller: Caller) -> Reply:
        cancelling.check_cancellable(self._engine, run, caller)
        if cancel := self._engine.cancels.active_on(run):
            return _about(cancel)
        return Reply(cancelling.offer(self._engine, run))

    def _begin(self, run: Run, mode: Mode, caller: Caller) -> Reply:
        cancelling.check_cancellable(self._engine, run, caller)
        if cancel := self._engine.cancels.active_on(run):
            return _about(cancel)  # a second click
        offered = cancelling.modes(self._engine, run)
        if mode not in offered:
            others = " or ".join(f"“{cancelling.LABELS[each]}”" for each in offered)
            raise CommandError(
                f"“{cancelling.LABELS[mode]}” would not work on {run.title}, so nothing was "
                f"signalled. Use {others}."
            )
        cancel, changes = self._engine.cancels.begin(
            run, mode, caller.name, by_owner=run.user in caller.accounts, now=self._bus.clock()
        )
        self._bus.carry_out(changes)
        return _about(cancel)

    def _steer(self, action: str, cancel_id: str, caller: Caller) -> Reply:
        desk = self._engine.cancels
        if (cancel := desk.get(cancel_id)) is None:
            raise CommandError("That cancel is over, so nothing was changed.")
        cancelling.authorise(caller, cancel.owner, cancel.title)
        steer = desk.stop_now if action == STOP_NOW else desk.call_off
        self._bus.carry_out(steer(cancel, self._bus.clock()))
        return _about(cancel)


def _about(cancel: Cancel) -> Reply:
    failed = cancel.stage == "asking" or (cancel.stage == "done" and not cancel.succeeded)
    return Reply(report(cancel), failed=failed, cancel=cancel.id)


def _refusal(error: CommandError) -> Reply:
    return Reply(Card(str(error), "trouble"), failed=True)
