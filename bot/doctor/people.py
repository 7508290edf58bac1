"""Whether the members, emails and groups that the settings name exist in Slack."""

import asyncio
import random
from collections import defaultdict
from collections.abc import AsyncIterator

from bot.config import SlackSettings
from bot.doctor.result import Result, listed, note, ok, problem
from bot.slack.api import RefusedError, SlackApi, SlackError

# Slack allows 50 lookups a minute, and a running bot needs its share for mentions.
_MOST_LOOKUPS = {"admins": 10, "users": 20, "oncall_group": 1}
_NOT_FOUND = ("users_not_found", "user_not_found", "no_such_subteam")


async def check_people(settings: SlackSettings, api: SlackApi) -> AsyncIterator[Result]:
    group = filter(None, [settings.oncall_group])
    named = {"admins": settings.admins, "users": settings.users.values(), "oncall_group": group}
    for name, entries in named.items():
        for result in await _check(name, sorted(set(entries)), api):
            yield result
    if not settings.admins and settings.app_token:
        text = "There are none, so in Slack only a run's owner can cancel it."
        yield note("admins", text, "List them in slack.admins.")


async def _check(name: str, entries: list[str], api: SlackApi) -> list[Result]:
    chosen = sorted(random.sample(entries, min(len(entries), _MOST_LOOKUPS[name])))
    answers = await asyncio.gather(*(_fault(api, each) for each in chosen), return_exceptions=True)
    faults, found = defaultdict(list), 0
    for entry, answer in zip(chosen, answers, strict=True):
        if answer is None:
            found += 1
        elif isinstance(answer, str):
            faults[answer].append(entry)
        elif not isinstance(answer, SlackError):
            raise answer
    mend = f"Correct slack.{name}. Use a profile's email or member id, or a group's id (S…)."
    results = [problem(name, f"{listed(bad)}: {fault}.", mend) for fault, bad in faults.items()]
    if unchecked := len(entries) - found - sum(map(len, faults.values())):
        text = f"{found} of {len(entries):,} in slack.{name} resolve; {unchecked:,} are unchecked."
        results.append(note(name, text, "Slack limits lookups, so each run checks some at random."))
    elif entries and not faults:
        results.append(ok(name, f"Every entry in slack.{name} resolves ({len(entries)})."))
    return results


async def _fault(api: SlackApi, entry: str) -> str | None:
    """Raises `SlackError` if Slack cannot say."""
    try:
        if "@" in entry:
            answer = await api.call("users.lookupByEmail", email=entry)
        elif entry.startswith("S"):
            answer = await api.call("usergroups.users.list", usergroup=entry)
            return None if answer["users"] else "the group is empty"
        else:
            answer = await api.call("users.info", user=entry)
    except RefusedError as refusal:
        if refusal.code in _NOT_FOUND:
            return "not found in Slack"
        return f"Slack refused the lookup ({refusal.code})"
    return "deactivated in Slack" if answer["user"].get("deleted") else None
