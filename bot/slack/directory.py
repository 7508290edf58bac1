"""Maps between Slack members and Unix accounts, and decides who is an admin or on call."""

import asyncio
import logging
import re
import time
from collections import ChainMap
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

from bot.commands.base import Caller
from bot.config import SlackSettings
from bot.slack.api import NOT_FOUND, Json, RefusedError, SlackApi, SlackError, UnreachableError
from bot.slack.ids import is_group_id
from bot.state.run_settings import RunSettings

log = logging.getLogger(__name__)

_EMAIL_TTL_S = 3600.0
_GROUP_TTL_S = 60.0  # short, because an admin who leaves the group must soon lose their rights
_NOT_FOUND_TTL_S = 60.0
# Refusals that are cached as "nobody". Without the scope, no lookup works until a reinstall.
_NOBODY_CODES = (*NOT_FOUND, "missing_scope")
_LOOKUP_S = 2.0  # a lookup's timeout; short, because an alert or a person is waiting

_Reader = Callable[[Json], list[str]]
# By API method: the name of its argument, how to read its response, and how long to cache that.
_LOOKUPS: dict[str, tuple[str, _Reader, float]] = {
    "users.lookupByEmail": ("email", lambda response: [response["user"]["id"]], _EMAIL_TTL_S),
    "users.info": ("user", lambda response: _profile(response["user"]), _EMAIL_TTL_S),
    "usergroups.users.list": ("usergroup", lambda response: response["users"], _GROUP_TTL_S),
}


@dataclass(frozen=True)
class UnconfirmedCaller(Caller):
    """A caller for whom a Slack lookup failed, and who may have more rights than are recorded."""


class Directory:
    """Finds the Slack members for Unix accounts, and the accounts and rights of a member.

    An account's entry is a member id or an email. The entry comes from `slack.users`, or else from
    an account link, or else from `slack.email_pattern`. Lookups in Slack are cached.
    """

    def __init__(
        self,
        settings: SlackSettings,
        api: SlackApi,
        links: dict[str, str] | None = None,
        site: RunSettings | None = None,
    ) -> None:
        """`links` holds the board's account links, which admins change while the bot runs."""
        self._settings, self._api, self._run_settings = settings, api, site or RunSettings()
        self._users = ChainMap(settings.users, {} if links is None else links)
        # By email or Slack id: the expiry time on the monotonic clock, and the lookup's result.
        self._cache: dict[str, tuple[float, list[str]]] = {}
        self._warned: set[tuple[str, str]] = set()  # the query and Slack's error code

    async def people(self, accounts: Iterable[str]) -> list[str]:
        """Return the Slack member ids of these Unix accounts, leaving out accounts that have none.

        Raises `SlackError` if a lookup fails and the cache has no earlier result for it.
        """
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
        """Return the member ids of these accounts from the settings and the cache alone.

        Expired results are used too. They are good enough for a mention, but not to grant rights.
        """
        found: list[str] = []
        for entry in self._entries(accounts):
            if "@" not in entry:
                found.append(entry)
            elif entry in self._cache:
                _, member_ids = self._cache[entry]
                found += member_ids
        return list(dict.fromkeys(found))

    async def caller(self, person: str, name: str) -> Caller:
        """Return the Unix accounts, rights and time zone of the member whose id is `person`.

        If a lookup fails, the rights that depend on it are not granted, and the result is an
        `UnconfirmedCaller`. The caller is named after their first account, or else `name`.
        """
        users, admins = self._users, self._settings.admins
        oncall = self._settings.oncall
        groups = list({entry for entry in (*admins, oncall or "") if is_group_id(entry)})
        entries = (*users.values(), *admins, self._settings.email_pattern or "")
        uses_emails = any("@" in entry for entry in entries)
        # Look up this member's email. Looking up every email in the settings would exceed the
        # rate limit.
        profile, *memberships = await asyncio.gather(
            self._try_look_up("users.info", person),
            *(self._try_look_up("usergroups.users.list", group) for group in groups),
        )
        email, timezone = profile or ("", "")
        emails = [email] if email else []
        identities = {person.casefold(), *map(str.casefold, emails)}
        for group, members in zip(groups, memberships, strict=True):
            if members and person in members:
                identities.add(group.casefold())
        accounts = [account for account, entry in users.items() if entry.casefold() in identities]
        accounts += filter(None, map(self._account_by_pattern, emails))
        admin = any(entry.casefold() in identities for entry in admins)
        is_unconfirmed = None in memberships or (profile is None and uses_emails)
        return (UnconfirmedCaller if is_unconfirmed else Caller)(
            accounts[0] if accounts else name,
            frozenset(accounts),
            admin,
            person,
            oncall=oncall is not None and oncall.casefold() in identities,
            timezone=timezone or None,
        )

    def _entries(self, accounts: Iterable[str]) -> Iterable[str]:
        """Yield the member id or email of each account that has one."""
        for account in accounts:
            if entry := self._users.get(account) or self._email_of(account):
                yield entry

    def _email_of(self, account: str) -> str | None:
        pattern = self._settings.email_pattern
        if not pattern or self._run_settings.is_shared(account):
            return None
        return pattern.format(user=account)

    def _account_by_pattern(self, email: str) -> str | None:
        """Return the Unix account that `slack.email_pattern` gives for this email, if any.

        The pattern never grants a shared account, or an account that already has an entry.
        """
        before, _, after = (self._settings.email_pattern or "").casefold().partition("{user}")
        if not after:
            return None
        match = re.fullmatch(f"{re.escape(before)}(.+){re.escape(after)}", email.casefold())
        if not match:
            return None
        account = match[1]
        if account in self._users or self._run_settings.is_shared(account):
            return None
        return account

    async def first_admin(self, without: Collection[str] = ()) -> str | None:
        """Return the id of the first member in `slack.admins`, or None. Raises `SlackError`.

        Groups, emails that Slack does not know, and the ids in `without` are skipped.
        """
        for entry in self._settings.admins:
            found = await self._look_up("users.lookupByEmail", entry) if "@" in entry else [entry]
            if found and not is_group_id(found[0]) and found[0] not in without:
                return found[0]
        return None

    async def _try_look_up(self, method: str, query: str) -> list[str] | None:
        """Return the result of `_look_up`, or None if the lookup failed."""
        try:
            return await self._look_up(method, query)
        except SlackError:
            return None

    async def _look_up(self, method: str, query: str) -> list[str]:
        """Return a lookup's result, from the cache if it has not expired.

        The result is empty if Slack knows no such member or group. A lookup that failed for another
        reason says nothing about them, so it raises `SlackError` and leaves the cache as it was.
        """
        expires, found = self._cache.get(query, (0.0, []))
        if time.monotonic() < expires:
            return found
        argument, read, ttl_s = _LOOKUPS[method]
        try:
            async with asyncio.timeout(_LOOKUP_S):
                found = read(await self._api.call(method, **{argument: query}))
        except TimeoutError:
            raise UnreachableError("Slack did not answer in time.") from None
        except RefusedError as refusal:
            if (query, refusal.code) not in self._warned:
                self._warned.add((query, refusal.code))
                log.warning("Could not find %s in Slack: %s", query, refusal)
            if refusal.code not in _NOBODY_CODES:
                raise
            found = []
        self._cache[query] = (time.monotonic() + (ttl_s if found else _NOT_FOUND_TTL_S), found)
        return found


def _profile(user: Json) -> list[str]:
    """Return a member's email and time zone, either of which may be empty."""
    return [user.get("profile", {}).get("email") or "", user.get("tz") or ""]
