"""`/gpus link` and `/gpus unlink`: map a Unix account to a member of the chat."""

import re
from collections.abc import Sequence

from bot.cancel.record import AuditEntry
from bot.commands.base import Caller, CommandContext, CommandError
from bot.engine import Change
from bot.text.cards import Card

PERSON = re.compile(r"@?([UW][A-Z0-9]+)")  # a Slack member id

_ACCOUNT = re.compile(r"\w[\w.@$-]{0,63}")


def link(bus: CommandContext, words: Sequence[str], caller: Caller) -> Card:
    """Handle `link ACCOUNT @person`, with the two in either order."""
    _require_admin(caller)
    people = [found[1] for found in map(PERSON.fullmatch, words) if found]
    accounts = [word for word in words if not PERSON.fullmatch(word) and word.lower() != "to"]
    if len(people) != 1 or len(accounts) != 1 or not _ACCOUNT.fullmatch(accounts[0]):
        raise CommandError(
            "Name a Unix account, and pick a person from Slack's list: `link ana @Ana`."
        )
    account, person = accounts[0], people[0]
    if account in bus.engine.config.slack.users:
        raise CommandError(f"`{account}` is set under slack.users, so it is changed there.")
    changes = bus.engine.link_account(account, person)
    return _commit_audited(bus, changes, caller, account, f"linked {account} to {person}")


def unlink(bus: CommandContext, words: Sequence[str], caller: Caller) -> Card:
    """Handle `unlink ACCOUNT`."""
    _require_admin(caller)
    links = bus.engine.board.links
    if len(words) != 1 or words[0] not in links:
        raise CommandError(f"Name one linked account. They are: {', '.join(links) or 'none'}.")
    account = words[0]
    changes = bus.engine.unlink_account(account)
    return _commit_audited(bus, changes, caller, account, f"unlinked {account}")


def _require_admin(caller: Caller) -> None:
    if not caller.admin:
        raise CommandError(
            "That is not allowed: only an admin can link accounts. Nothing was changed."
        )


def _commit_audited(
    bus: CommandContext, changes: list[Change], caller: Caller, account: str, what: str
) -> Card:
    entry = AuditEntry(bus.clock(), caller.name, what, f"account {account}", account)
    bus.commit([*changes, entry])
    return Card(f"{what[0].upper()}{what[1:]}")
