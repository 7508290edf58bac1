"""Which Slack member is which Unix account, and who the admins are."""

import logging
import time
from collections.abc import Iterable

from bot.commands.base import Caller
from bot.config import SlackSettings
from bot.slack.api import RefusedError, SlackApi, SlackError

log = logging.getLogger(__name__)

_EMAIL_S = 3600.0
_GROUP_S = 60.0  # short, since leaving the group must end an admin's rights


class Directory:
    def __init__(self, settings: SlackSettings, api: SlackApi) -> None:
        self._settings, self._api = settings, api
        self._cache: dict[str, tuple[float, list[str]]] = {}
        self._warned: set[str] = set()

    async def people(self, accounts: Iterable[str]) -> list[str]:
        """Raises `SlackError` if Slack cannot say just now."""
        entries = filter(None, map(self._settings.users.get, accounts))
        found = [person for entry in entries for person in await self._members(entry)]
        return list(dict.fromkeys(found))

    async def caller(self, person: str, name: str) -> Caller:
        """Rights that cannot be confirmed are not granted."""
        users, admins = self._settings.users, self._settings.admins
        accounts = [account for account in users if await self._includes(users[account], person)]
        admin = any([await self._includes(entry, person) for entry in admins])
        return Caller(accounts[0] if accounts else name, frozenset(accounts), admin)

    async def _includes(self, entry: str, person: str) -> bool:
        try:
            return person in await self._members(entry)
        except SlackError:
            return False

    async def _members(self, entry: str) -> list[str]:
        is_email = "@" in entry
        if not is_email and not entry.startswith("S"):
            return [entry]
        expires, members = self._cache.get(entry, (0.0, []))
        if time.monotonic() < expires:
            return members
        try:
            if is_email:
                members = [(await self._api.call("users.lookupByEmail", email=entry))["user"]["id"]]
            else:
                members = (await self._api.call("usergroups.users.list", usergroup=entry))["users"]
        except RefusedError as refusal:
            members = []
            if entry not in self._warned:
                self._warned.add(entry)
                log.warning("Could not find %s in Slack: %s", entry, refusal)
        self._cache[entry] = (
            time.monotonic() + (_EMAIL_S if is_email and members else _GROUP_S),
            members,
        )
        return members
