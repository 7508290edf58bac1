"""From what was typed or pressed to an answer, for every chat alike."""

import asyncio
import re
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from difflib import get_close_matches
from typing import Protocol

from bot.alerts.messages import ACKNOWLEDGE, NORMAL, OFFER_CANCEL, SHOW_LOG, SNOOZE
from bot.bus import Bus
from bot.cancel.report import CALL_OFF, STOP_NOW
from bot.cancel.ways import LABELS
from bot.cards import Button, Card, Reply, shorten
from bot.commands import lists, people, quieting
from bot.commands.base import Caller, CommandError
from bot.commands.cancelling import Cancelling, about
from bot.commands.detail import detail
from bot.commands.naming import UnknownRunError, find_node, find_run, find_users, run_by_id
from bot.commands.offers import END_JOB, OFFER_JOB
from bot.commands.overview import gpu_table, overview
from bot.commands.peek import peek
from bot.state.run import Run
from collectors.units import DAY

SHARE = "share"
# The buttons that answer a question, and so take its place.
ANSWERS = frozenset({*LABELS, END_JOB, OFFER_JOB, STOP_NOW, CALL_OFF})

_HELP = {
    "": "every GPU at a glance",
    "RUN": "one run, by its job id, node:pid, pid or name",
    "NODE": "one node's GPUs",
    "@user": "someone's runs",
    "me": "your runs",
    "free [N] [MODEL]": "nodes with that many free GPUs",
    "notify N [MODEL]": "one message when there is such a node",
    "runs": "every run, those in trouble first",
    "users": "who holds how many GPUs",
    "usage [7d]": "GPU-hours held, and held idle, by user",
    "alerts": "open alerts, and mutes",
    "clashes": "GPUs that are being shared",
    "mute NODE|RUN|RULE 2h": "no new alerts for that long",
    "unmute NODE|RUN|RULE": "lift a mute",
    "log RUN": "its last lines, and where each rank is; for its owner and admins",
    "chart RUN": "its speed, loss, load and power",
    "cancel RUN": "what would stop, and how; the same as `/cancel` RUN",
    "audit": "who cancelled what",
    "link ACCOUNT @person": "say whose a Unix account is; for admins",
    "unlink ACCOUNT": "undo that",
    "help": "this",
}
_SUBCOMMANDS = [usage.split()[0] for usage in _HELP if usage[:1].islower()]
_MOST_TYPED_CHARACTERS = 300
_WATCH_S = 0.2

Words = Sequence[str]


class ChatServices(Protocol):
    """What only a chat with people in it can do."""

    async def accounts_of(self, person: str) -> frozenset[str]: ...

    async def send_chart(self, person: str, run: Run) -> None:
        """Raises `CommandError`."""


class Commands:
    def __init__(self, bus: Bus) -> None:
        self.chat: ChatServices | None = None
        self.save_chart: Callable[[Run], Awaitable[str]] | None = None  # returns where it is
        self._bus, self._engine, self._cancelling = bus, bus.engine, Cancelling(bus)

    async def run(self, command: str, text: str, caller: Caller) -> Reply:
        """`command` is "gpus" or "cancel"."""
        words = [word.strip("`'\"“”‘’") for word in shorten(text, _MOST_TYPED_CHARACTERS).split()]
        words = ["cancel"] * (command == "cancel") + [word for word in words if word]
        first, rest = words[0].lower() if words else "", words[1:]
        try:
            if first in ("help", "--help", "?") or [word.lower() for word in rest] == ["help"]:
                return Reply(self._help())
            if first == "cancel":
                return self._cancelling.typed(" ".join(rest), caller)
            if card := await self._act(first, rest, caller):
                return Reply(card)
            card, share = (
                await self._show(words, caller),
                Button("Share", SHARE, " ".join(words) or " "),
            )
            return Reply(replace(card, buttons=(*card.buttons, share)) if caller.person else card)
        except CommandError as error:
            return self._refusal(error)

    async def press(self, action: str, value: str, caller: Caller) -> Reply:
        cancelling = self._cancelling
        handlers = {
            OFFER_CANCEL: cancelling.offer,
            OFFER_JOB: cancelling.offer_job,
            END_JOB: cancelling.end_job,
        }
        try:
            if action == SHARE:
                card = await self._show(value.split(), caller)
                lines = (*card.lines, f"Shared by {caller.name}.")
                return Reply(replace(card, lines=lines, buttons=()), shared=True)
            if action == SHOW_LOG:
                return Reply(await peek(self._bus, run_by_id(self._engine.cluster, value), caller))
            if action in (ACKNOWLEDGE, SNOOZE, NORMAL):
                return Reply(quieting.press(self._bus, action, value, caller))
            if action in (STOP_NOW, CALL_OFF):
                return cancelling.overrule(value, caller, stop=action == STOP_NOW)
            if mode := next((mode for mode in LABELS if mode == action), None):
                return cancelling.begin(mode, value, caller)
            if action in handlers and value.strip():
                return handlers[action](value, caller)
            raise CommandError("That button no longer does anything.")
        except CommandError as error:
            return self._refusal(error)

    async def outcome(self, cancel_id: str) -> Reply:
        """Wait until the cancel is over or needs a person."""
        while (cancel := self._engine.cancels.get(cancel_id)) is not None:
            if cancel.stage in ("done", "asking"):
                return about(cancel)
            await asyncio.sleep(_WATCH_S)
        return self._refusal(CommandError("That cancel is no longer known."))

    async def _act(self, first: str, rest: Words, caller: Caller) -> Card | None:
        """The subcommands whose answers are not for sharing."""
        changing = {
            "mute": quieting.mute,
            "unmute": quieting.unmute,
            "notify": people.notify,
            "link": people.link,
            "unlink": people.unlink,
        }
        if first in changing:
            return changing[first](self._bus, rest, caller)
        if first == "audit":
            return self._cancelling.audit(caller)
        if first not in ("log", "chart"):
            return None
        if not rest:
            raise CommandError(f"Name a run: `/gpus {first} RUN`.")
        run = find_run(self._engine.cluster, " ".join(rest))
        return await (peek(self._bus, run, caller) if first == "log" else self._chart(run, caller))

    async def _show(self, words: Words, caller: Caller) -> Card:
        engine, first, rest = self._engine, words[0].lower() if words else "", words[1:]
        plain: dict[str, Callable[[], Card]] = {
            "": lambda: overview(engine),
            "free": lambda: lists.free(engine, rest),
            "runs": lambda: lists.runs(engine),
            "users": lambda: lists.users(engine),
            "alerts": lambda: lists.alerts(engine),
            "clashes": lambda: lists.alerts(engine, "clash"),
            "usage": lambda: self._usage(" ".join(rest)),
        }
        if first in plain:
            return plain[first]()
        if first == "me" or first.startswith("@"):
            return lists.runs(engine, await self._accounts(words[0], caller))
        typed = " ".join(words)
        if node := find_node(engine.cluster, typed):
            return gpu_table(engine, [node])
        try:
            return detail(engine, find_run(engine.cluster, typed))
        except UnknownRunError:
            if users := find_users(engine.cluster, typed):
                return lists.runs(engine, users)
            if node := find_node(engine.cluster, first):  # the rest may be a GPU, which it lists
                return gpu_table(engine, [node])
            known = [*_SUBCOMMANDS, *engine.cluster.nodes]
            if guesses := get_close_matches(first, known, n=1, cutoff=0.7):
                raise CommandError(
                    f"Nothing is named `{words[0]}`. Did you mean `{guesses[0]}`?"
                ) from None
            raise

    def _usage(self, typed: str) -> Card:
        seconds = quieting.duration(typed, 7 * DAY, 365 * DAY)
        since = self._engine.now - seconds
        return lists.usage(self._bus.store.usage(since, self._engine.cluster.meter), seconds)

    async def _accounts(self, typed: str, caller: Caller) -> frozenset[str]:
        if typed.lower() == "me":
            accounts = caller.accounts
        elif self.chat and (person := people.PERSON.fullmatch(typed)):
            accounts = await self.chat.accounts_of(person[1])
        else:
            accounts = find_users(self._engine.cluster, typed[1:]) or frozenset({typed[1:]})
        if not accounts:
            raise CommandError(
                "That person is not linked to a Unix account; an admin can link them."
            )
        return accounts

    async def _chart(self, run: Run, caller: Caller) -> Card:
        if self.chat and caller.person:
            await self.chat.send_chart(caller.person, run)
            return Card(f"The chart of {run.title} is in your direct messages")
        if self.save_chart is None:
            raise CommandError("Charts cannot be shown here.")
        return Card(f"The chart of {run.title} is at {await self.save_chart(run)}")

    def _help(self) -> Card:
        facts = (
            (self._named(f"`/gpus {usage}".strip())[1:], self._named(what))
            for usage, what in _HELP.items()
        )
        return Card("gpuward's commands", facts=tuple(facts))

    def _refusal(self, error: CommandError) -> Reply:
        return Reply(Card(self._named(str(error)), "trouble"), failed=True)

    def _named(self, text: str) -> str:
        """With the commands' configured names."""
        slack = self._engine.config.slack
        names = {"gpus": slack.gpus_command, "cancel": slack.cancel_command}
        return re.sub(r"`/(gpus|cancel)\b", lambda found: f"`{names[found[1]]}", text)
