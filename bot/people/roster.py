"""Says which member of the chat a Unix account belongs to, without asking the chat."""

from collections.abc import Iterable

from bot.alerts.board import Board
from bot.config import Config


def reader_for(member: str) -> str:
    """The reader that stands for the member with this id."""
    return f"@{member}"


def member_of(reader: str) -> str | None:
    """The reader's id in the chat, or None if the reader is a Unix account."""
    return reader[1:] if reader.startswith("@") else None


class Roster:
    """Turns Unix accounts into readers, and readers into names."""

    def __init__(self, config: Config, board: Board) -> None:
        self._config, self._board = config, board

    def reader(self, account: str) -> str:
        """The account's member if that is known, or else the account itself."""
        entry = self.entry(account)
        member = self._board.members.get(entry.casefold()) if entry and "@" in entry else entry
        return reader_for(member) if member else account

    def canonical(self, reader: str) -> str:
        """The same reader as a member, if it is an account whose member has become known."""
        return reader if member_of(reader) else self.reader(reader)

    def entry(self, account: str) -> str | None:
        """The member id or the email to which the account is mapped."""
        slack = self._config.slack
        if entry := slack.users.get(account) or self._board.links.get(account):
            return entry
        if slack.email_pattern and not self._config.runs.is_shared(account):
            return slack.email_pattern.format(user=account)
        return None

    def learn(self, member: str, accounts: Iterable[str]) -> bool:
        """Remember the member behind these accounts' emails. Returns whether that was news."""
        emails = (entry for entry in map(self.entry, accounts) if entry and "@" in entry)
        found = {email.casefold(): member for email in emails}
        is_news = not found.items() <= self._board.members.items()
        self._board.members.update(found)
        return is_news

    def name(self, reader: str) -> str:
        """The reader's Unix account if one is listed, or else their id."""
        if (member := member_of(reader)) is None:
            return reader
        listed = (*self._config.slack.users, *self._board.links)
        accounts = (account for account in listed if self.reader(account) == reader)
        return next(accounts, f"Slack member {member}")
