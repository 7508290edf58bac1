"""Joins the notices of runs that end together, as a sweep's trials do, into one edited message."""

import re
from collections import deque
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from bot.state.run import Run
from bot.text import phrases
from bot.text.cards import Card, Notice, shorten
from collectors.common.units import DAY, MINUTE

_AT_ONCE_S = 5.0  # runs of one sweep that end this close together share a message from the start
_SWEEP_GAP_S = 10 * MINUTE  # a longer gap between two endings of a sweep starts a new message
_MAX_MESSAGES = 3  # for one sweep; also for one owner in a minute, whatever the runs are named
_MAX_IN_ONE_PLACE = 6  # in a minute, for all kinds of ending and all owners together
_MAX_LISTED = 20
_MAX_LINE_CHARACTERS = 400
_VERBS = {
    "finished": "finished",
    "failed": "failed",
    "killed": "been killed",
    "cancelled": "been cancelled",
    "requeued": "been requeued",
}


def name_without_numbers(run: Run) -> str:
    """What the names of one sweep's runs have in common."""
    return re.sub("[0-9]+", "", run.name)


class _Listed(NamedTuple):
    run_id: str
    line: str


@dataclass
class _Group:
    """One message, and the runs that it reports."""

    first: Notice
    ending: str | None
    sweep: str
    joined_at: float  # when the latest run joined
    total: int = 0
    owners: list[str] = field(default_factory=list)
    listed: deque[_Listed] = field(default_factory=lambda: deque(maxlen=_MAX_LISTED))  # the latest


class EndingGroups:
    """The recent messages about endings. After a restart of the bot, each group begins anew."""

    def __init__(self) -> None:
        # By the account that gets them, or None for the channel. Each list is oldest first.
        self._groups: dict[str | None, list[_Group]] = {}

    def add(self, run: Run, notice: Notice, now: float, *, in_channel: bool) -> Notice:
        """Return the run's own notice, or the new version of the message that it has joined.

        `in_channel` says that the owner is not in the chat, so the notice goes to the channel.
        """
        groups = self._groups.setdefault(None if in_channel else run.user, [])
        sweep = f"array {run.array}" if run.array else f"of {run.user} {name_without_numbers(run)}"
        if (group := _group_to_join(groups, run, sweep, now)) is None:
            groups.append(group := _Group(notice, run.ending, sweep, now))
        group.total, group.joined_at = group.total + 1, now
        group.listed.append(_Listed(run.id, _as_line(notice.card)))
        if phrases.owner(run) not in group.owners:
            group.owners.append(phrases.owner(run))
        return notice if group.total == 1 else _summary(group)

    def prune(self, now: float) -> None:
        """Forget the groups that no run can join any more."""
        for key, groups in list(self._groups.items()):
            # Earlier messages of a sweep that goes on still count towards its limit.
            live = {group.sweep for group in groups if _is_open(group, now)}
            groups[:] = [group for group in groups if group.sweep in live][-100:]
            if not groups:
                del self._groups[key]


def _is_array(sweep: str) -> bool:
    return sweep.startswith("array ")


def _is_open(group: _Group, now: float) -> bool:
    return now - group.joined_at < (DAY if _is_array(group.sweep) else _SWEEP_GAP_S)


def _group_to_join(groups: list[_Group], run: Run, sweep: str, now: float) -> _Group | None:
    # An ending of another kind is a new message and not an edit, which notifies nobody.
    alike = [group for group in groups if (group.ending, group.sweep) == (run.ending, sweep)]
    if alike and _is_open(latest := alike[-1], now):
        is_at_once = now - latest.joined_at <= _AT_ONCE_S
        if is_at_once or _is_array(sweep) or len(alike) >= _MAX_MESSAGES:
            return latest
    recent = [group for group in groups if now - group.joined_at < MINUTE]
    same_kind = [group for group in recent if group.ending == run.ending]
    own = [group for group in same_kind if phrases.owner(run) in group.owners]
    if len(own) >= _MAX_MESSAGES or (same_kind and len(recent) >= _MAX_IN_ONE_PLACE):
        return (own or same_kind)[-1]
    return None


def _as_line(card: Card) -> str:
    facts = "; ".join(f"{name}: {value}" for name, value in card.facts)
    return shorten(" ".join([f"{card.title}.", *card.lines, facts]).strip(), _MAX_LINE_CHARACTERS)


def _summary(group: _Group) -> Notice:
    verb = _VERBS.get(group.ending or "", "ended, and gpuward could not see why")
    lines = [each.line for each in group.listed]
    if (more := group.total - len(lines)) > 0:
        lines.append(f"… and {more:,} before these. The `history` subcommand lists them.")
    title = f"{group.total:,} of {group.owners[0]}'s runs have {verb}"
    if len(group.owners) > 1:
        title = f"{group.total:,} runs of {phrases.listed(group.owners)} have {verb}"
    first = group.first.card
    card = Card(title, first.tone, tuple(lines), mention=first.mention)
    return replace(group.first, card=card, runs=tuple(each.run_id for each in group.listed))
