"""Linking accounts to people, and waiting for free GPUs."""

import re
from collections.abc import Sequence

from bot.alerts.board import Wish
from bot.bus import Bus
from bot.cancel.record import AuditEntry
from bot.cards import Card
from bot.commands.base import Caller, CommandError
from bot.commands.lists import count_and_model
from collectors.units import DAY, plural

PERSON = re.compile(r"@?([UW][A-Z0-9]+)")

_WISH_S = 7 * DAY


def link(bus: Bus, words: Sequence[str], caller: Caller) -> Card:
    _need_admin(caller)
    people = [found[1] for found in map(PERSON.fullmatch, words) if found]
    accounts = [word for word in words if not PERSON.fullmatch(word) and word.lower() != "to"]
    if len(people) != 1 or len(accounts) != 1 or not re.fullmatch(r"\w[\w.@$-]{0,63}", accounts[0]):
        raise CommandError(
            "Name a Unix account, and pick a person from Slack's list: `link ana @Ana`."
        )
    if accounts[0] in bus.engine.config.slack.users:
        raise CommandError(f"`{accounts[0]}` is set under slack.users, so it is changed there.")
    bus.engine.board.links[accounts[0]] = people[0]
    return _done(bus, caller, accounts[0], f"linked {accounts[0]} to {people[0]}")


def unlink(bus: Bus, words: Sequence[str], caller: Caller) -> Card:
    _need_admin(caller)
    links = bus.engine.board.links
    if len(words) != 1 or links.pop(words[0], None) is None:
        raise CommandError(f"Name one linked account. They are: {', '.join(links) or 'none'}.")
    return _done(bus, caller, words[0], f"unlinked {words[0]}")


def notify(bus: Bus, words: Sequence[str], caller: Caller) -> Card:
    board = bus.engine.board
    others = [
        each for each in board.wishes if (each.person, each.name) != (caller.person, caller.name)
    ]
    if [word.lower() for word in words] in (["off"], ["stop"], ["cancel"]):
        board.wishes[:], card = others, Card("You are no longer waiting for GPUs")
    else:
        count, model = count_and_model(bus.engine, words)
        wish = Wish(caller.person, caller.name, count, model, bus.clock() + _WISH_S)
        board.wishes[:] = [*others, wish]
        wanted = plural(count, f"{model} GPU".strip())
        lines = ("It replaces what you asked before, and lapses in a week. `notify off` ends it.",)
        card = Card(f"You will get one message when one node has {wanted} free", lines=lines)
    bus.carry_out([board])
    return card


def _need_admin(caller: Caller) -> None:
    if not caller.admin:
        raise CommandError(
            "That is not allowed: only an admin can link accounts. Nothing was changed."
        )


def _done(bus: Bus, caller: Caller, account: str, what: str) -> Card:
    entry = AuditEntry(bus.clock(), caller.name, what, f"account {account}", account)
    bus.carry_out([bus.engine.board, entry])
    return Card(f"{what[0].upper()}{what[1:]}")
