"""`/gpus drain`, `/gpus undrain` and the Drain button: an admin keeps new work off a node.

A node's scheduler does the draining. Without one, the node's GPUs only stop counting as free.
"""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import Literal, NoReturn

from bot.alerts.alert import node_key
from bot.alerts.messages import follow_up
from bot.cancel.machine import REQUEST_LIFE_S
from bot.cancel.record import AuditEntry
from bot.commands.base import STALE_BUTTON, Caller, CommandContext, CommandError
from bot.commands.lookup import find_node
from bot.engine import Change
from bot.rules.gpu_fault import DRAIN_NODE
from bot.rules.registry import GPU_FAULT
from bot.state import drains
from bot.state.cluster import Cluster
from bot.text.cards import Card, shorten, strip_control_chars
from collectors.requests import DrainNode
from collectors.schedulers.base import NO_SCHEDULER

ACTIONS = frozenset({DRAIN_NODE})

_MAX_REASON_CHARACTERS = 200
_MAX_ANSWER_CHARACTERS = 600

_Verb = Literal["drain", "undrain"]


@dataclass
class _SchedulerReply:
    """What the collectors that were asked have made of a `DrainNode`."""

    note: str | None = None  # what the scheduler did; None unless it succeeded
    problems: dict[str, str] = field(default_factory=dict)  # for each cause, who first gave it
    in_doubt: bool = False  # a request failed, so the scheduler may yet have acted on it

    @property
    def causes(self) -> str:
        return " ".join(f"From {node}: {cause}." for cause, node in self.problems.items())


async def drain(bus: CommandContext, words: Sequence[str], caller: Caller) -> Card:
    """Handle `drain NODE REASON`."""
    example = "`/gpus drain gpu1 its fan is failing`"
    command = _command(bus, "drain", words, caller, example)
    if not (reason := _one_line(" ".join(words[1:]), _MAX_REASON_CHARACTERS)):
        raise CommandError(f"Give a reason after the node, as in {example}. Nothing was changed.")
    return await command.drain(reason)


async def undrain(bus: CommandContext, words: Sequence[str], caller: Caller) -> Card:
    """Handle `undrain NODE`."""
    command = _command(bus, "undrain", words, caller, "`/gpus undrain gpu1`")
    if len(words) > 1:
        raise CommandError(f"Name one node only: `/gpus undrain {words[0]}`. Nothing was changed.")
    return await command.undrain()


async def press(bus: CommandContext, action: str, value: str, caller: Caller) -> Card:
    """Handle the Drain button of a `gpu_fault` alert. The fault becomes the reason."""
    command = _Command(bus, "drain", _one_line(value, _MAX_REASON_CHARACTERS), caller)
    command.authorise()
    alert = bus.engine.alerts.get(GPU_FAULT, node_key(value))
    if alert is None or alert.card is None:
        raise CommandError(STALE_BUTTON)
    fault = next(iter(alert.card.lines), alert.card.title)
    return await command.drain(_one_line(fault, _MAX_REASON_CHARACTERS))


def _command(
    bus: CommandContext, verb: _Verb, words: Sequence[str], caller: Caller, example: str
) -> "_Command":
    """Return the command for the node that the first word names, if the caller may give it."""
    if not words:
        raise CommandError(f"Name a node, as in {example}.")
    cluster, typed = bus.engine.cluster, _one_line(words[0], _MAX_REASON_CHARACTERS)
    # A scheduler may list nodes that have no collector.
    names = [*cluster.nodes, *(name for queue in cluster.queues for name in queue.nodes)]
    node = find_node(cluster, typed)
    name = node.name if node else next((n for n in names if n.casefold() == typed.casefold()), None)
    command = _Command(bus, verb, name or typed, caller)
    command.authorise()
    if name is None:
        guesses = get_close_matches(typed, names, n=1)
        hint = f" Did you mean `{guesses[0]}`?" if guesses else ""
        raise CommandError(
            f"No node is named `{typed}`, so nothing was changed.{hint} `/gpus` lists the nodes."
        )
    return command


@dataclass(frozen=True)
class _Command:
    """One person's drain or undrain of one node."""

    bus: CommandContext
    verb: _Verb
    name: str
    caller: Caller

    @property
    def _cluster(self) -> Cluster:
        return self.bus.engine.cluster

    def authorise(self) -> None:
        if not self.caller.admin:
            self._refuse(f"That is not allowed: only an admin can {self.verb} a node.")
        if self.bus.engine.config.alerts.shadow:
            self._refuse(f"gpuward is in shadow mode, and {self.verb}s nothing.")

    async def drain(self, reason: str) -> Card:
        poller = self._poller()
        if poller:  # recorded first, in case the bot dies before the scheduler answers
            self.bus.commit([self._audit(f"asked its scheduler to drain it: {reason}")])
        reply = await self._ask_scheduler(poller, f"{reason} ({self.caller.name})")
        node, changes = self._cluster.nodes.get(self.name), []
        if reply.note:
            drains.note_scheduler_drain(self._cluster, self.name)
            lines = [reply.note]
        elif poller or node is None:
            self._fail(reply)
        else:
            lines = [
                "Its GPUs no longer count as free. gpuward cannot stop anyone from using them."
            ]
            if reply.problems:
                lines.append(f"If it has a scheduler, that may still start jobs. {reply.causes}")
            if node.drain:
                lines.append(f"This replaces the drain by {node.drain.by}: {node.drain.reason}")
            changes = drains.mark_drained(node, reason, self.caller.name, self.bus.clock())
        self._record(f"drained it: {reason}", lines, changes)
        undo = (
            f"To undo this, type `{self.bus.engine.config.slack.gpus_command} undrain {self.name}`."
        )
        return Card(f"Drained {self.name}", lines=(*lines, undo), facts=(("Reason", reason),))

    async def undrain(self) -> Card:
        poller = self._poller()
        if poller:
            self.bus.commit([self._audit("asked its scheduler to undrain it")])
        reply = await self._ask_scheduler(poller, None)
        node, changes = self._cluster.nodes.get(self.name), []
        lines = [reply.note] if reply.note else []
        if node and node.drain:
            lines.append(f"gpuward has removed the drain by {node.drain.by}: {node.drain.reason}")
            if reply.problems:
                lines.append(f"A scheduler may still have it drained. {reply.causes}")
            changes = drains.mark_undrained(node)
        elif reply.note is None and (poller or reply.problems):
            self._fail(reply)
        elif reply.note is None:
            self._refuse(f"{self.name} is not drained.")
        self._record("undrained it", lines, changes)
        return Card(f"Undrained {self.name}", "good", tuple(lines))

    def _poller(self) -> str | None:
        """Return the node whose collector polls this node's scheduler, if that is known."""
        queues = (queue for queue in self._cluster.queues if self.name in queue.nodes)
        pollers = (self._cluster.nodes[queue.poller] for queue in queues)
        # A publisher may list any node in a queue of its own, and takes no requests.
        return next((node.name for node in pollers if node.source != "publisher"), None)

    async def _ask_scheduler(self, poller: str | None, reason: str | None) -> _SchedulerReply:
        """Ask the collectors that may reach the node's scheduler, until one of them succeeds."""
        if poller is None and self.name not in self.bus.collectors:
            # A scheduler that has been down since the bot started has listed no nodes.
            nodes = self._cluster.nodes.values()
            poller = next((n.name for n in nodes if "scheduler" in n.failing_sources), None)
        # The node's own collector comes first. It usually runs as root, and the bot's does not.
        own = self.name if self.name in self.bus.collectors else None
        reply = _SchedulerReply()
        for node in dict.fromkeys(filter(None, (own, poller))):
            expires = self.bus.clock() + REQUEST_LIFE_S
            request = DrainNode(id=uuid.uuid4().hex, run=self.name, expires=expires, reason=reason)
            answer = await self.bus.ask(node, request)
            if not (cause := answer.refusal or answer.failure):
                return _SchedulerReply(_one_line(answer.note or "", _MAX_ANSWER_CHARACTERS) or None)
            if cause != NO_SCHEDULER:
                reply.problems.setdefault(
                    _one_line(cause, _MAX_ANSWER_CHARACTERS).rstrip("."), node
                )
                reply.in_doubt |= answer.refusal is None
        return reply

    def _record(self, what: str, lines: list[str], changes: Sequence[Change]) -> None:
        """Store the changes with an audit entry, and tell the thread of the node's fault."""
        entry = self._audit(f"{what.rstrip('.')}. {' '.join(lines)}")
        changes = [*changes, entry]
        alert = self.bus.engine.alerts.get(GPU_FAULT, node_key(self.name))
        if alert and alert.card and alert.message:
            card = Card(f"{self.caller.name} has {self.verb}ed {self.name}", lines=tuple(lines))
            changes.append(follow_up(alert, f"{self.verb}-{entry.time}", card))
        self.bus.commit(changes)

    def _fail(self, reply: _SchedulerReply) -> NoReturn:
        if not reply.in_doubt:
            self._refuse(f"The scheduler did not {self.verb} {self.name}. {reply.causes}")
        why = f"The scheduler has not confirmed the {self.verb} of {self.name}. {reply.causes}"
        self.bus.commit([self._audit(f"failed: {why}")])
        raise CommandError(f"{why} Try again; a repeat does no harm.")

    def _refuse(self, why: str) -> NoReturn:
        self.bus.commit([self._audit(f"was refused: {why}")])
        raise CommandError(f"{why} Nothing was changed.")

    def _audit(self, what: str) -> AuditEntry:
        return AuditEntry(self.bus.clock(), self.caller.name, what, f"node {self.name}", None)


def _one_line(text: str, most: int) -> str:
    return shorten(" ".join(strip_control_chars(text).split()), most)
