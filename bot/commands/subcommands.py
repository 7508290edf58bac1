"""The table of `/gpus` subcommands. A new subcommand is one entry in `SUBCOMMANDS`."""

import re
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from functools import partial
from typing import Protocol

from bot.charts.time_chart import TimeChart
from bot.commands import (
    accounts,
    broken_gpus,
    claims,
    drain,
    lists,
    mutes,
    past,
    preferences,
    restart,
    sharing,
    waitlist,
)
from bot.commands.base import Caller, CommandContext, CommandError
from bot.commands.cancel import CancelCommands
from bot.commands.detail import detail
from bot.commands.log import show_log
from bot.commands.lookup import UnknownRunError, find_node, find_run, find_users
from bot.commands.overview import gpu_table, overview
from bot.config import SlackSettings
from bot.engine import Engine
from bot.rules.registry import CLASH
from bot.state.run import Run
from bot.text.cards import Card, Reply
from collectors.common.units import DAY

Words = Sequence[str]


class ChatServices(Protocol):
    """What commands need from a chat that has members, such as Slack."""

    async def accounts_of(self, person: str) -> frozenset[str]:
        """The Unix accounts that are mapped to a member's id."""

    async def send_chart(self, person: str, run: Run) -> None:
        """Send a run's chart as a direct message. Raises `CommandError`."""

    def send_report_chart(self, person: str, chart: TimeChart) -> None:
        """Send a report's chart as a direct message, without waiting for it to be drawn."""


@dataclass(frozen=True)
class Invocation:
    """One use of a subcommand: everything that its handler is given."""

    context: CommandContext
    words: Words  # those after the subcommand's name
    caller: Caller
    chat: ChatServices | None
    save_chart: Callable[[Run], Awaitable[str]] | None
    is_shared: bool = False  # the Share button has run it again

    @property
    def engine(self) -> Engine:
        return self.context.engine

    @property
    def text(self) -> str:
        return " ".join(self.words)


@dataclass(frozen=True)
class Subcommand:
    """A subcommand's name, its line in `/gpus help`, and its handler."""

    name: str
    arguments: str
    help: str
    handler: Callable[[Invocation], Card | Reply | Awaitable[Card | Reply]]
    # Its reply gets a Share button, which runs the handler again and posts the result for everyone.
    # The handler must therefore change nothing, and show nothing private.
    shareable: bool = False


def with_command_names(text: str, slack: SlackSettings) -> str:
    """Replace `/gpus` and `/cancel` after a backtick with the commands' configured names."""
    names = {"gpus": slack.gpus_command, "cancel": slack.cancel_command}
    return re.sub(r"`/(gpus|cancel)\b", lambda found: f"`{names[found[1]]}", text)


async def _show_named(call: Invocation) -> Card:
    engine, cluster = call.engine, call.engine.cluster
    if not call.words:
        return overview(engine)
    first = call.words[0]
    if first.startswith("@"):
        return _runs_of(call, await _accounts_named(call, first))
    if node := find_node(cluster, call.text):
        return gpu_table(engine, [node])
    try:
        return detail(engine, find_run(cluster, call.text))
    except UnknownRunError:
        if users := find_users(cluster, call.text):
            return lists.runs(engine, users)
        if node := find_node(cluster, first):  # as in `gpu1 3`: the node's table shows that GPU
            return gpu_table(engine, [node])
        if card := await past.ended_run(call.context, call.text):
            return card
        known = [*SUBCOMMANDS, *cluster.nodes]
        if guesses := get_close_matches(first.lower(), known, n=1, cutoff=0.7):
            raise CommandError(
                f"Nothing is named `{first}`. Did you mean `{guesses[0]}`?"
            ) from None
        raise


async def _accounts_named(call: Invocation, mention: str) -> frozenset[str]:
    """The accounts that `@MEMBER_ID` or `@account` stands for."""
    if call.chat and (person := accounts.PERSON.fullmatch(mention)):
        return await call.chat.accounts_of(person[1])
    return find_users(call.engine.cluster, mention[1:]) or frozenset({mention[1:]})


def _runs_of(call: Invocation, users: frozenset[str]) -> Card:
    if not users:
        raise CommandError("That person is not linked to a Unix account; an admin can link them.")
    return lists.runs(call.engine, users)


def _named_run(call: Invocation, subcommand: str) -> Run:
    if not call.words:
        raise CommandError(f"Name a run: `/gpus {subcommand} RUN`.")
    return find_run(call.engine.cluster, call.text)


def _usage(call: Invocation) -> Card:
    seconds = mutes.duration(call.text, 7 * DAY, 365 * DAY)
    by_user = call.context.store.usage(call.engine.now - seconds, call.engine.cluster.meter)
    return lists.usage(by_user, seconds)


def _alerts(call: Invocation, rule: str | None = None) -> Card:
    return lists.alerts(call.engine, rule, as_items=call.caller.person is not None)


async def show_chart(call: Invocation, run: Run) -> Card:
    """Send or save the run's chart, and say where it is."""
    if call.chat and call.caller.person:
        await call.chat.send_chart(call.caller.person, run)
        return Card(f"The chart of {run.title} is in your direct messages")
    if call.save_chart is None:
        raise CommandError("Charts cannot be shown here.")
    return Card(f"The chart of {run.title} is at {await call.save_chart(run)}")


async def _report(call: Invocation) -> Card:
    async def deliver(chart: TimeChart) -> str:
        if not (call.chat and call.caller.person):
            return await past.save_report_chart(call.context, chart)
        call.chat.send_report_chart(call.caller.person, chart)
        return "Its chart follows in your direct messages."

    return await past.report(call.context, call.text, None if call.is_shared else deliver)


def _help(call: Invocation) -> Card:
    slack = call.engine.config.slack
    lines = {
        "": "every GPU at a glance",
        "RUN": "one run, by its job id, node:pid, pid or name",
        "NODE": "one node's GPUs",
        "@user": "someone's runs",
    }
    lines |= {f"{each.name} {each.arguments}": each.help for each in SUBCOMMANDS.values()}
    facts = (
        (f"{slack.gpus_command} {usage}".strip(), with_command_names(text, slack))
        for usage, text in lines.items()
    )
    return Card("gpuward's commands", facts=tuple(facts))


# It handles everything that is not a subcommand: nothing at all, a run, a node or a user.
DEFAULT = Subcommand("", "", "", _show_named, shareable=True)

# In the order in which `/gpus help` lists them.
_TABLE = (
    Subcommand("me", "", "your runs", lambda c: _runs_of(c, c.caller.accounts), shareable=True),
    Subcommand(
        "free",
        "[N] [MODEL]",
        "nodes with that many free GPUs",
        lambda c: lists.free(c.engine, c.words),
        shareable=True,
    ),
    Subcommand(
        "notify",
        "N [MODEL]",
        "get one message when a node has that many free GPUs",
        lambda c: waitlist.notify(c.context, c.words, c.caller),
    ),
    Subcommand(
        "claim",
        "NODE GPU 8h [NOTE]",
        "tell others that you will use these GPUs; or any two, as in `2 a100 8h`",
        lambda c: claims.claim(c.context, c.words, c.caller),
    ),
    Subcommand(
        "release",
        "[NODE [GPU]]",
        "end your claims",
        lambda c: claims.release(c.context, c.words, c.caller),
    ),
    Subcommand(
        "claims",
        "",
        "who has claimed which GPUs",
        lambda c: claims.claims(c.context, c.words, c.caller),
        shareable=True,
    ),
    Subcommand(
        "runs",
        "",
        "every run, those with alerts first",
        lambda c: lists.runs(c.engine),
        shareable=True,
    ),
    Subcommand(
        "users", "", "who holds how many GPUs", lambda c: lists.users(c.engine), shareable=True
    ),
    Subcommand("usage", "[7d]", "GPU-hours held, and held idle, by user", _usage, shareable=True),
    Subcommand(
        "history",
        "[me|@user|NODE|NAME] [7d]",
        "runs that have ended, newest first",
        lambda c: past.history(c.context, c.words, c.caller, partial(_accounts_named, c)),
        shareable=True,
    ),
    Subcommand("report", "[7d]", "what the GPU-hours were spent on", _report, shareable=True),
    Subcommand("alerts", "", "open alerts, and mutes", _alerts, shareable=True),
    Subcommand(
        "clashes",
        "",
        "GPUs that are being shared",
        lambda c: _alerts(c, CLASH),
        shareable=True,
    ),
    Subcommand(
        "mute",
        "NODE|RUN|RULE 2h",
        "no new alerts for that long",
        lambda c: mutes.mute(c.context, c.words, c.caller),
    ),
    Subcommand(
        "unmute",
        "NODE|RUN|RULE",
        "lift a mute",
        lambda c: mutes.unmute(c.context, c.words, c.caller),
    ),
    Subcommand(
        "settings",
        "[dm|channel|quiet 22:00-07:00|off RULE]",
        "what you hear of, where, and your quiet hours",
        lambda c: preferences.settings(c.context, c.words, c.caller),
    ),
    Subcommand(
        "watch",
        "RUN @person",
        "let someone else hear of your run",
        lambda c: sharing.watch(c.context, c.words, c.caller),
    ),
    Subcommand(
        "unwatch",
        "RUN [@person]",
        "remove a watcher",
        lambda c: sharing.unwatch(c.context, c.words, c.caller),
    ),
    Subcommand(
        "handover",
        "RUN|all @person [3d]",
        "let someone act for you while you are away; `handover off` takes it back",
        lambda c: sharing.handover(c.context, c.words, c.caller),
    ),
    Subcommand(
        "log",
        "RUN",
        "a run's last lines, and where each rank is; for its owner, admins and on-call",
        lambda c: show_log(c.context, _named_run(c, "log"), c.caller),
    ),
    Subcommand(
        "chart",
        "RUN",
        "a run's speed, loss, load and power",
        lambda c: show_chart(c, _named_run(c, "chart")),
    ),
    Subcommand(
        "cancel",
        "RUN",
        "what would stop, and how; the same as `/cancel` RUN",
        lambda c: CancelCommands(c.context).typed(c.text, c.caller),
    ),
    Subcommand(
        "restart",
        "RUN",
        "start a hung or failed run again from its last checkpoint",
        lambda c: restart.offer(c.context, _named_run(c, "restart"), c.caller),
    ),
    Subcommand(
        "audit",
        "",
        "who cancelled, restarted or drained what",
        lambda c: CancelCommands(c.context).audit(c.caller),
    ),
    Subcommand(
        "retire",
        "NODE [GPU]",
        "say that a missing or broken GPU is gone for good; for admins",
        lambda c: broken_gpus.typed(c.context, broken_gpus.RETIRE, c.words, c.caller),
    ),
    Subcommand(
        "repaired",
        "NODE [GPU]",
        "say that a faulty GPU has been reset or repaired; for admins",
        lambda c: broken_gpus.typed(c.context, broken_gpus.REPAIRED, c.words, c.caller),
    ),
    Subcommand(
        "drain",
        "NODE REASON",
        "let no new work start on a node; for admins",
        lambda c: drain.drain(c.context, c.words, c.caller),
    ),
    Subcommand(
        "undrain",
        "NODE",
        "let work start there again; for admins",
        lambda c: drain.undrain(c.context, c.words, c.caller),
    ),
    Subcommand(
        "link",
        "ACCOUNT @person",
        "map a Unix account to a person; for admins",
        lambda c: accounts.link(c.context, c.words, c.caller),
    ),
    Subcommand(
        "unlink",
        "ACCOUNT",
        "remove that mapping",
        lambda c: accounts.unlink(c.context, c.words, c.caller),
    ),
    Subcommand("help", "", "this list", _help),
)
SUBCOMMANDS = {subcommand.name: subcommand for subcommand in _TABLE}
