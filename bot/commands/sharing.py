"""`/gpus watch`, `/gpus unwatch` and `/gpus handover`.

Only an owner or an admin can name a watcher or a deputy. A deputy cannot, because what they granted
could outlast their own handover.
"""

from collections.abc import Iterable, Sequence

from bot.alerts.personal import Follower, Role
from bot.cancel.record import AuditEntry
from bot.clock import time_of_day
from bot.commands import sharing_words
from bot.commands.base import Caller, CommandContext, CommandError, not_allowed
from bot.commands.sharing_words import Target
from bot.engine import Change
from bot.people import followers
from bot.state.run import Run
from bot.text.cards import Button, Card, Item
from collectors.common.units import DAY, format_duration

_END = "end_following"  # its value is a follower's id
ACTIONS = frozenset({_END})

_DEFAULT_FOR_ALL_S = 7 * DAY  # one run's followers end with it, but an account's would never end
_MAX_PER_OWNER = 100
_MAX_LISTED = 20
_TAKE_BACK = ("off", "back", "end", "stop", "cancel", "revoke", "undo", "none")
_VERBS = {"watcher": "watches", "deputy": "looks after"}
_LEAVE_LABELS = {"watcher": "Stop watching", "deputy": "Hand it back"}
_REMOVE_LABELS = {"watcher": "Remove", "deputy": "Take it back"}
_EFFECTS = {
    "watcher": "A watcher hears of alerts and endings, and gains no rights.",
    "deputy": (
        "A deputy hears of alerts and endings, and may acknowledge, mute, read the log, cancel and "
        "restart, under their own name."
    ),
}


async def press(bus: CommandContext, action: str, value: str, caller: Caller) -> Card:
    """Handle the button that removes a watcher or ends a handover."""
    follower = next((each for each in bus.engine.people.followers if each.id == value), None)
    if follower is None:
        raise CommandError("That has already ended. Nothing was changed.")
    return _end(bus, [follower], caller)


def watch(bus: CommandContext, words: Sequence[str], caller: Caller) -> Card:
    """Handle `watch [RUN|all [@person…] [DURATION]]`."""
    if not words:
        return _overview(bus, caller)
    request = sharing_words.parse(bus.engine, words, caller)
    readers = request.readers or [*filter(None, [caller.reader])]
    if not (request.targets and readers):
        raise CommandError("Name a run and a person: `/gpus watch RUN @person`.")
    return _begin(bus, "watcher", request.targets, readers, request.seconds, caller)


def unwatch(bus: CommandContext, words: Sequence[str], caller: Caller) -> Card:
    """Handle `unwatch RUN|all [@person…]`. With no person, a watcher removes only themselves."""
    if not words:
        raise CommandError("Name a run, or say `all`: `/gpus unwatch RUN [@person]`.")
    return _end(bus, _named(bus, "watcher", words, caller), caller)


def handover(bus: CommandContext, words: Sequence[str], caller: Caller) -> Card:
    """Handle `handover RUN|all @person [DURATION]` and `handover [RUN] off`."""
    if not words:
        return _overview(bus, caller)
    words = [each for each in words if each.lower() not in ("take", "it")] or words
    for word, rest in ((words[-1], words[:-1]), (words[0], words[1:])):
        if word.lower() in _TAKE_BACK:
            return _end(bus, _named(bus, "deputy", rest, caller), caller)
    request = sharing_words.parse(bus.engine, words, caller)
    if not request.targets or len(request.readers) != 1:
        raise CommandError(
            "Name a run or say `all`, and pick one person: `/gpus handover RUN @person 3d`. "
            "Nothing was changed."
        )
    return _begin(bus, "deputy", request.targets, request.readers, request.seconds, caller)


def _begin(
    bus: CommandContext,
    role: Role,
    targets: list[Target],
    readers: list[str],
    seconds: float | None,
    caller: Caller,
) -> Card:
    for target in targets:
        _check(bus, target, readers, caller)
    if seconds is None and not isinstance(targets[0], Run):
        seconds = _DEFAULT_FOR_ALL_S
    until = None if seconds is None else bus.clock() + seconds
    added = [followers.new(role, reader, each, until) for each in targets for reader in readers]
    changes: list[Change] = []
    for follower in added:
        changes += _replace_earlier(bus, follower, caller)
        changes += _addition(bus, follower, caller)
    bus.commit(changes)
    first, *others = (_describe(bus, each) for each in added)
    buttons = () if others else (_end_button(added[0], caller),)
    return Card(first, lines=(*others, _EFFECTS[role]), buttons=buttons)


def _check(bus: CommandContext, target: Target, readers: list[str], caller: Caller) -> None:
    """Refuse unless the caller may give the target these followers."""
    people = bus.engine.people
    owner, title = (
        (target.user, target.title) if isinstance(target, Run) else (target, "those runs")
    )
    if not caller.may_control(owner):
        raise CommandError(f"{not_allowed(caller, title, owner)} Nothing was changed.")
    if isinstance(target, Run) and target.ended_at and not (target.ended_early or target.requeued):
        raise CommandError(f"{title} has already ended. Nothing was changed.")
    owners = caller.readers if owner in caller.accounts else {people.roster.reader(owner or "")}
    if not owners.isdisjoint(readers):
        raise CommandError(
            f"{owner} owns {title}, and already hears of everything. Name someone else, as in "
            "`@Bo`. Nothing was changed."
        )
    if sum(each.owner == owner for each in people.followers) + len(readers) > _MAX_PER_OWNER:
        raise CommandError(
            f"One person's runs can have {_MAX_PER_OWNER} watchers and deputies in all. Remove "
            "some, and say `all` in place of each run. Nothing was changed."
        )


def _replace_earlier(bus: CommandContext, new: Follower, caller: Caller) -> Iterable[Change]:
    """Remove the same watcher's earlier entry, or the earlier deputy for the same runs."""
    for old in bus.engine.people.followers:
        run_id = new.runs[0] if new.runs else None
        is_same_scope = bool(old.runs) == bool(new.runs) and old.covers(new.owner, run_id)
        if old.role == new.role and is_same_scope:
            if old.reader == new.reader:
                yield from bus.engine.people.followers.remove(old)
            elif new.role == "deputy":
                yield from _removal(bus, old, caller)


def _named(bus: CommandContext, role: Role, words: Sequence[str], caller: Caller) -> list[Follower]:
    """The followers that the caller means to remove. Raises `CommandError` if there are none."""
    people = bus.engine.people
    is_all = [word.lower() for word in words] in ([], ["all"])
    request = sharing_words.parse(bus.engine, [] if is_all else words, caller)
    found = [each for each in people.followers if each.role == role]
    if request.readers:
        found = [each for each in found if people.roster.canonical(each.reader) in request.readers]
    if request.targets:
        found = [each for each in found if any(_is_about(each, t) for t in request.targets)]
    own = [each for each in found if each.reader in caller.readers]
    given = [each for each in found if each.owner in caller.accounts]
    if request.readers:
        found = found if request.targets or caller.admin else given + own
    elif role == "deputy":
        # An admin's bare `off` must not end everyone's handovers.
        found = given or own or (found if request.targets else [])
    else:
        found = own or given or (found if request.targets else [])
    if not found:
        raise CommandError(
            f"There is no such {role}. Nothing was changed. `/gpus watch` lists them, and "
            "whether each is for one run or for `all`."
        )
    return found


def _is_about(follower: Follower, target: Target) -> bool:
    if isinstance(target, Run):
        return bool(follower.runs) and follower.covers(target.user, target.id)
    return follower.owner == target


def _end(bus: CommandContext, ending: list[Follower], caller: Caller) -> Card:
    for each in ending:
        if not (caller.may_control(each.owner) or each.reader in caller.readers):
            raise CommandError(
                f"{not_allowed(caller, each.title, each.owner)} Nothing was changed."
            )
    bus.commit([change for each in ending for change in _removal(bus, each, caller)])
    first, *others = (_ended(bus, each) for each in ending)
    return Card(first, lines=tuple(others))


def _addition(bus: CommandContext, follower: Follower, caller: Caller) -> Iterable[Change]:
    """Add a follower, and tell them and the owner, except for whoever did it."""
    people, now, role = bus.engine.people, bus.clock(), follower.role
    name, term = people.roster.name(follower.reader), _term(follower, now)
    yield from people.followers.add(follower)
    what = f"made {name} a {role} {term}"
    yield AuditEntry(now, caller.name, what, follower.title, follower.owner)
    if follower.reader not in caller.readers:
        title = f"{caller.name} has made you a {role} of {follower.title}, {term}"
        leave = Button(_LEAVE_LABELS[role], _END, follower.id)
        card = Card(title, lines=(_EFFECTS[role],), buttons=(leave,))
        yield from people.followers.tell(follower, follower.reader, "start", card)
    if follower.owner not in caller.accounts:
        card = Card(f"{caller.name} has made {name} a {role} of {follower.title}, {term}")
        yield from people.followers.tell(follower, follower.owner, "start", card)


def _removal(bus: CommandContext, follower: Follower, caller: Caller) -> Iterable[Change]:
    """Remove a follower, and tell them and a deputy's owner, except for whoever did it."""
    people = bus.engine.people
    yield from people.followers.remove(follower)
    what = f"removed the {follower.role} {people.roster.name(follower.reader)}"
    yield AuditEntry(bus.clock(), caller.name, what, follower.title, follower.owner)
    lines = (f"{caller.name} has ended that.",)
    if follower.reader not in caller.readers:
        card = Card(f"You are no longer a {follower.role} of {follower.title}", lines=lines)
        yield from people.followers.tell(follower, follower.reader, "end", card)
    if follower.role == "deputy" and follower.owner not in caller.accounts:
        card = Card(_ended(bus, follower), lines=lines)
        yield from people.followers.tell(follower, follower.owner, "end", card)


def _overview(bus: CommandContext, caller: Caller) -> Card:
    """The watchers and deputies that the caller may remove, their own first."""
    own, others = [], []
    for each in bus.engine.people.followers:
        if each.owner in caller.accounts or each.reader in caller.readers:
            own.append(each)
        elif caller.admin:
            others.append(each)
    shown = [*own, *others][:_MAX_LISTED]
    command = bus.engine.config.slack.gpus_command
    lines = [f"Add one with `{command} watch RUN @person` or `{command} handover RUN @person 3d`."]
    if more := len(own) + len(others) - len(shown):
        lines.append(f"{more} more are not shown.")
    return Card(
        "Watchers and deputies" if shown else "You have no watchers or deputies, and follow no run",
        lines=tuple(lines),
        items=tuple(
            Item(_describe(bus, each), buttons=(_end_button(each, caller),)) for each in shown
        ),
    )


def _end_button(follower: Follower, caller: Caller) -> Button:
    labels = _LEAVE_LABELS if follower.reader in caller.readers else _REMOVE_LABELS
    return Button(labels[follower.role], _END, follower.id)


def _describe(bus: CommandContext, follower: Follower) -> str:
    name = bus.engine.people.roster.name(follower.reader)
    return f"{name} {_VERBS[follower.role]} {follower.title}, {_term(follower, bus.clock())}"


def _ended(bus: CommandContext, follower: Follower) -> str:
    name = bus.engine.people.roster.name(follower.reader)
    return f"{name} no longer {_VERBS[follower.role]} {follower.title}"


def _term(follower: Follower, now: float) -> str:
    if follower.until is None:
        return "until the run ends"
    return f"for {format_duration(follower.until - now)} (until {time_of_day(follower.until)})"
