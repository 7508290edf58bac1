"""Masks secrets in incoming events, whose sender may be a script or an older collector."""

import re
from functools import lru_cache

from bot.ingest import limits
from collectors.events import Event, JobsEvent
from collectors.host.masking import mask
from collectors.requests import Answer

# Every run's command arrives again each minute, and every job's name at each poll.
_MAX_CACHED_CHARACTERS = 1000
_cached_mask = lru_cache(maxsize=16_384)(mask)
# A name like this is too short to be a token, and has no separator before a value.
_SHORT_WORD = re.compile(r"[\w.-]{0,19}")


def masked(event: Event) -> Event:
    """Return the event with secrets masked in its command line, names and error text."""
    if event.type == "run":
        command = event.command and _mask_text(event.command, limits.MAX_TEXT_CHARACTERS)
        name = event.name and _mask_text(event.name, limits.MAX_CHARACTERS)
        workdir = event.workdir and _mask_text(event.workdir, limits.MAX_CHARACTERS)
        return event.model_copy(update={"command": command, "name": name, "workdir": workdir})
    if (event.type == "error" or event.type == "run_ended") and event.error:
        text = _mask_text(event.error.text, limits.MAX_TEXT_CHARACTERS)
        return event.model_copy(update={"error": event.error.model_copy(update={"text": text})})
    if event.type == "jobs":
        return _with_masked_job_names(event)
    return event


def masked_answer(answer: Answer) -> Answer:
    """Return the answer with secrets masked in its log lines and stacks."""
    if not (seen := answer.glimpse):
        return answer
    limit = limits.MAX_TEXT_CHARACTERS
    lines = [_mask_text(line, limit) for line in seen.lines]
    stacks = [_mask_text(stack, limit) for stack in seen.stacks]
    shown = seen.model_copy(update={"lines": lines, "stacks": stacks})
    return answer.model_copy(update={"glimpse": shown})


def _with_masked_job_names(event: JobsEvent) -> JobsEvent:
    # The whole queue arrives at every poll, so only the distinct names that could hold a secret
    # are masked.
    names = {job.name for job in event.jobs if not _SHORT_WORD.fullmatch(job.name)}
    shown = {name: _mask_text(name, limits.MAX_CHARACTERS) for name in names}
    jobs = [
        job.model_copy(update={"name": shown[job.name]}) if job.name in shown else job
        for job in event.jobs
    ]
    return event.model_copy(update={"jobs": jobs})


def _mask_text(text: str, limit: int) -> str:
    """Mask secrets in the text, and truncate it to the limit."""
    # Truncating before masking bounds the work. That first cut is at twice the limit, so a secret
    # that straddles the limit is still whole enough to be recognised.
    masker = _cached_mask if len(text) <= _MAX_CACHED_CHARACTERS else mask
    return masker(text[: 2 * limit])[:limit]
