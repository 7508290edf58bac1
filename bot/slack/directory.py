"""Which Slack member is which Unix account, and who the admins are."""

import asyncio
import logging
import re
import time
from collections import ChainMap
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from bot.commands.base import Caller
from bot.config import SlackSettings
from bot.slack.api import Json, RefusedError, SlackApi, SlackError, UnreachableError
from bot.state.site import Site

log = logging.getLogger(__name__)

_EMAIL_S = 3600.0
_GROUP_S = 60.0  # short, since leaving the group must end an admin's rights
_LOOKUP_S = 2.0  # an alert or a person is waiting

_Reader = Callable[[Json], list[str]]
# Each method's argument, how to read its answer, and for how long that holds.
_LOOKUPS: dict[str, tuple[str, _Reader, float]] = {
    "users.lookupByEmail": ("email", lambda answer: [answer["user"]["id"]], _EMAIL_S),
    "users.info": ("user", lambda answer: _emails(answer["user"]), _EMAIL_S),
    "usergroups.users.list": ("usergroup", lambda answer: answer["users"], _GROUP_S),
}


@dataclass(frozen=True)
class UnconfirmedCaller(Caller):
    """Slack did not answer a lookup, so they may have more rights than these."""


class Directory:
    def __init__(
        self,
        settings: SlackSettings,
        api: SlackApi,
        links: dict[str, str] | None = None,
        site: Site | None = None,
    ) -> None:
        """`links` are those that admins make while the bot runs."""
        self._settings, self._api, self._site = settings, api, site or Site()
        self._users = ChainMap(settings.users, {} if links is None else links)
        self._cache: dict[str, tuple[float, list[str]]] = {}
        self._warned: set[str] = set()

    async def people(self, accounts: Iterable[str]) -> list[str]:
        """Raises `SlackError` if Slack cannot say just now, and has never said."""
        accounts = list(accounts)
        for entry in self._entries(accounts):
            if "@" in entry:
                try:
                    await self._look_up("users.lookupByEmail", entry)
                except SlackError:
                    if entry not in self._cache:
                        raise
        return self.known_people(accounts)

    def known_people(self, accounts: Iterable[str]) -> list[str]:
        """Without asking Slack. An old answer will do for a mention, though not for rights."""
        found: list[str] = []
        for entry in self._entries(accounts):
            found += self._cache.get(entry, (0.0, []))[1] if "@" in entry else [entry]
        return list(dict.fromkeys(found))

    async def caller(self, person: str, name: str) -> Caller:
        """Rights that cannot be confirmed are not granted."""
        users, admins = self._users, self._settings.admins
        groups = [entry for entry in admins if entry.startswith("S") and "@" not in entry]
        # Their one email is asked for: looking up a whole lab's would pass the rate limit.
        entries = (*users.values(), *admins, self._settings.email_pattern or "")
        uses_emails = any("@" in entry for entry in entries)
        emails, *memberships = await asyncio.gather(
            self._ask("users.info", person) if uses_emails else asyncio.sleep(0, []),
            *(self._ask("usergroups.users.list", group) for group in groups),
        )
        joined = (
            g for g, members in zip(groups, memberships, strict=True) if person in (members or ())
        )
        identities = {each.casefold() for each in (person, *(emails or ()), *joined)}
        accounts = [account for account, entry in users.items() if entry.casefold() in identities]
        accounts += filter(None, map(self._account_by_pattern, emails or ()))
        admin = any(entry.casefold() in identities for entry in admins)
        kind = UnconfirmedCaller if None in (emails, *memberships) else Caller
        return kind(accounts[0] if accounts else name, frozenset(accounts), admin, person)

    def _entries(self, accounts: Iterable[str]) -> Iterable[str]:
        return filter(None, (self._users.get(each) or self._email_of(each) for each in accounts))

    def _email_of(self, account: str) -> str | None:
        pattern = self._settings.email_pattern
        return (
            pattern.format(user=account) if pattern and not self._site.is_shared(account) else None
        )

    def _account_by_pattern(self, email: str) -> str | None:
        """Never one that has been given to someone, or that is shared."""
        before, _, after = (self._settings.email_pattern or "").casefold().partition("{user}")
        found = after and re.fullmatch(
            f"{re.escape(before)}(.+){re.escape(after)}", email.casefold()
        )
        if not found or found[1] in self._users or self._site.is_shared(found[1]):
            return None
        return found[1]

    async def first_admin(self) -> str | None:
        """Raises `SlackError`."""
        for entry in self._settings.admins:
            if "@" in entry:
                return next(iter(await self._look_up("users.lookupByEmail", entry)), None)
            if not entry.startswith("S"):
                return entry
        return None

    async def _ask(self, method: str, subject: str) -> list[str] | None:
        try:
            return await self._look_up(method, subject)
        except SlackError:
            return None

    async def _look_up(self, method: str, subject: str) -> list[str]:
        expires, found = self._cache.get(subject, (0.0, []))
        if time.monotonic() < expires:
            return found
        argument, read, life_s = _LOOKUPS[method]
        try:
            async with asyncio.timeout(_LOOKUP_S):
                found = read(await self._api.call(method, **{argument: subject}))
        except TimeoutError:
            raise UnreachableError("Slack did not answer in time.") from None
        except RefusedError as refusal:
            found = []
            if subject not in self._warned:
                self._warned.add(subject)
                log.warning("Could not find %s in Slack: %s", subject, refusal)
        self._cache[subject] = (time.monotonic() + (life_s if found else _GROUP_S), found)
        return found


def _emails(user: Json) -> list[str]:
    email = user.get("profile", {}).get("email")
    return [email] if email else []
