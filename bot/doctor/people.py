"""Checks that the members, emails and groups in the settings exist in Slack."""

import asyncio
import random
from collections import defaultdict
from collections.abc import AsyncIterator

from bot.config import SlackSettings
from bot.doctor.result import Result, listed, note, ok, problem
from bot.slack.api import NOT_FOUND, RefusedError, SlackApi, SlackError
from bot.slack.ids import is_group_id

# The number of entries to check in each setting. Slack allows 50 lookups a minute, and a running
# bot needs some of them for mentions.
_MAX_LOOKUPS = {"admins": 10, "users": 20, "oncall": 1, "oncall_group": 1}


async def check_people(settings: SlackSettings, api: SlackApi) -> AsyncIterator[Result]:
    """Check the entries of `slack.admins`, `slack.users` and the two on-call groups."""
    entries_by_setting = {
        "admins": settings.admins,
        "users": settings.users.values(),
        "oncall": [settings.oncall] if settings.oncall else [],
        "oncall_group": [settings.oncall_group] if settings.oncall_group else [],
    }
    for name, entries in entries_by_setting.items():
        for result in await _check_setting(name, sorted(set(entries)), api):
            yield result
    if not settings.admins and settings.app_token:
        text = "No admins are set, so in Slack only a run's owner can cancel it."
        yield note("admins", text, "List them in slack.admins.")


async def _check_setting(name: str, entries: list[str], api: SlackApi) -> list[Result]:
    """Look up a random sample of one setting's entries, and return a problem for each fault."""
    sampled = sorted(random.sample(entries, min(len(entries), _MAX_LOOKUPS[name])))
    answers = await asyncio.gather(
        *(_find_fault(api, entry) for entry in sampled), return_exceptions=True
    )
    faults: dict[str, list[str]] = defaultdict(list)  # the entries that have each fault
    found = 0
    for entry, answer in zip(sampled, answers, strict=True):
        if answer is None:
            found += 1
        elif isinstance(answer, str):
            faults[answer].append(entry)
        elif not isinstance(answer, SlackError):  # after a `SlackError` the entry stays unchecked
            raise answer
    fix = f"Correct slack.{name}. Use a profile's email or member id, or a group's id (S…)."
    results = [problem(name, f"{listed(bad)}: {fault}.", fix) for fault, bad in faults.items()]
    if unchecked := len(entries) - found - sum(map(len, faults.values())):
        text = f"{found} of {len(entries):,} in slack.{name} resolve; {unchecked:,} are unchecked."
        results.append(note(name, text, "Slack limits lookups, so the doctor checks a random few."))
    elif entries and not faults:
        results.append(ok(name, f"Every entry in slack.{name} resolves ({len(entries)})."))
    return results


async def _find_fault(api: SlackApi, entry: str) -> str | None:
    """Return what is wrong with the entry, or None. Raises `SlackError` if Slack did not answer."""
    try:
        if "@" in entry:
            answer = await api.call("users.lookupByEmail", email=entry)
        elif is_group_id(entry):
            answer = await api.call("usergroups.users.list", usergroup=entry)
            return None if answer["users"] else "the group is empty"
        else:
            answer = await api.call("users.info", user=entry)
    except RefusedError as refusal:
        if refusal.code in NOT_FOUND:
            return "not found in Slack"
        return f"Slack refused the lookup ({refusal.code})"
    return "deactivated in Slack" if answer["user"].get("deleted") else None
