"""Reads the words of `watch`, `unwatch` and `handover`: which runs, which people, and how long."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from bot.commands.accounts import PERSON
from bot.commands.base import Caller, CommandError
from bot.commands.lookup import UnknownRunError, find_run, find_users
from bot.commands.mutes import duration
from bot.engine import Engine
from bot.people.roster import reader_for
from bot.state.run import Run
from collectors.common.units import DAY

_MAX_S = 90 * DAY
_ALL = ("all", "everything", "mine")
_FILLER = ("to", "for", "with", "and", "from", "of", "my", "runs")
_WEEKS = re.compile(r"\b(\d{1,3}|a|one) ?(?:w|wks?|weeks?)\b")

Target = Run | str  # one run, or an account that stands for all its runs


@dataclass(frozen=True)
class Request:
    """What was typed. Any part may be missing."""

    targets: list[Target]
    readers: list[str]
    seconds: float | None


def parse(engine: Engine, typed: Sequence[str], caller: Caller) -> Request:
    """Read `RUN|all [ACCOUNT] PERSON… [DURATION]`. Raises `CommandError`."""
    words = [
        word for each in typed for word in re.split(r",|(?<=\w)(?=@[UW][A-Z0-9])", each) if word
    ]
    run, words = _take_run(engine, words)
    words = [word for word in words if word.lower() not in _FILLER]
    is_all = run is None and any(word.lower() in _ALL for word in words)
    named, rest = [], []
    for word in words:
        if _is_person(engine, word):
            named.append(word)
        elif not (is_all and word.lower() in _ALL):
            rest.append(word)
    targets: list[Target] = [run] if run else []
    if is_all and len(named) > 1 and not named[0].startswith("@"):  # as in `all ana @bo`
        targets = [named.pop(0)]
    elif is_all and not caller.accounts:
        raise CommandError(
            "You are not linked to a Unix account, so you have no runs. An admin can link you, or "
            "name the owner, as in `all ana @Bo`. Nothing was changed."
        )
    elif is_all:
        targets = [*sorted(caller.accounts)]
    if rest and not targets and not _is_duration(rest):
        find_run(engine.cluster, " ".join(rest[:1]))  # raises, and suggests a name
    readers = dict.fromkeys(_reader(engine, word, caller) for word in named)
    return Request(targets, list(readers), _seconds(rest, has_person=bool(named)))


def _take_run(engine: Engine, words: list[str]) -> tuple[Run | None, list[str]]:
    """Find the run whose name begins the words, or follows a person. The longest name wins."""
    start = next((n for n, word in enumerate(words) if not word.startswith("@")), len(words))
    if start == len(words) or words[start].lower() in _ALL:
        return None, words
    for end in range(len(words), start, -1):
        try:
            run = find_run(engine.cluster, " ".join(words[start:end]))
        except UnknownRunError:
            continue
        return run, [*words[:start], *words[end:]]
    return None, words


def _is_person(engine: Engine, word: str) -> bool:
    if word.startswith("@") or word.lower() == "me":
        return True
    return _is_account(engine, word)


def _is_account(engine: Engine, name: str) -> bool:
    is_listed = name in engine.config.slack.users or name in engine.board.links
    return is_listed or name in find_users(engine.cluster, name)


def _reader(engine: Engine, word: str, caller: Caller) -> str:
    if word.lower() == "me" and caller.reader:
        return caller.reader
    if member := PERSON.fullmatch(word):
        return reader_for(member[1])
    account, roster = word.removeprefix("@"), engine.people.roster
    if not (_is_account(engine, account) and roster.entry(account)):
        raise CommandError(
            f"`{word}` is nobody that gpuward can reach. Type @ and pick one person from Slack's "
            "list. Nothing was changed."
        )
    return roster.reader(account)


def _is_duration(words: list[str]) -> bool:
    return bool(re.fullmatch(r"(?i)(\d[\d.]* ?[a-z]+ ?)+", " ".join(words)))


def _seconds(words: list[str], *, has_person: bool) -> float | None:
    if not words:
        return None
    text = _WEEKS.sub(_in_days, " ".join(words).lower())
    if not has_person and not text[0].isdecimal():
        raise CommandError(
            f"`{words[0]}` is nobody that gpuward can reach. Type @ and pick one person from "
            "Slack's list. Nothing was changed."
        )
    return duration(text, 0, _MAX_S)


def _in_days(weeks: re.Match[str]) -> str:
    return f"{7 * (int(weeks[1]) if weeks[1].isdecimal() else 1)}d"
