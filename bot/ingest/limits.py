"""Limits on the size and depth of an event from any source. Every limit is far above real use."""

import re
from collections.abc import Iterator
from typing import Any

from pydantic_core import from_json, to_json

from collectors.common.units import MIB
from collectors.events import BadEventError

MAX_EVENT_BYTES = MIB  # a `jobs` event is exempt, and may fill a whole request
MAX_DEPTH = 16
MAX_CHARACTERS = 4096  # in a string or a key
MAX_TEXT_CHARACTERS = 8192  # in a command line or an error's text
MAX_ITEMS = 4096  # in a list or an object
MAX_NODES = 16_384

MAX_BRACKETS = 1_000_000  # each list or object costs about 60 bytes once parsed
_MAX_JOBS = 120_000  # more than a collector can fit into an event
_MAX_ITEMS_IN = {"jobs": _MAX_JOBS, "nodes": MAX_NODES, "gpus": MAX_NODES, "runs": MAX_NODES}
MAX_GPUS = 256
_TEXT_FIELDS = ("command", "text")

# For the fast check, which reduces a line to an outline of its brackets and commas.
_BLOCK = MAX_CHARACTERS // 2
_BRACES_TO_BRACKETS = bytes.maketrans(b"{}", b"[]")
_NOT_STRUCTURAL = bytes(set(range(256)) - set(b'[]{}",'))
_STRING, _INNERMOST = re.compile(rb'"[^"]*"'), re.compile(rb"\[,*\]")
_TOO_MANY_COMMAS = b"," * MAX_ITEMS
_JOBS_START = re.compile(rb'\{[^\[{]{0,1000}"type":"jobs","jobs":\[')  # a collector's `jobs` event

FieldPath = tuple[str | int, ...]


def check(line: bytes) -> None:
    """Raise `BadEventError` if the line breaks a limit.

    A long `command` or `text` is allowed. The caller must shorten it.
    """
    if not _passes_fast_check(line):
        for _, path in _long_strings(_parsed(line), ()):
            if path[-1] not in _TEXT_FIELDS:
                raise _limit_error(path, f"over {MAX_CHARACTERS:,} characters")


def trimmed(line: bytes) -> bytes:
    """Like `check`, but return the line with its long strings cut instead of refusing it.

    Otherwise one user's long path would make the bot drop a whole `jobs` event.
    """
    if _passes_fast_check(line):
        return line
    event = _parsed(line)
    found = list(_long_strings(event, ()))
    for container, (*_, key) in found:
        container[key] = container[key][
            : MAX_TEXT_CHARACTERS if key in _TEXT_FIELDS else MAX_CHARACTERS
        ]
    return to_json(event) if found else line


def _passes_fast_check(line: bytes) -> bool:
    """Return true if the line is certainly within the limits, without parsing it.

    Nearly every line passes, in a fraction of the time that parsing takes. False means only that
    the line needs the full check.
    """
    if len(line) <= MAX_CHARACTERS and line.count(b"{") + line.count(b"[") <= MAX_DEPTH:
        return True
    is_jobs_event = bool(_JOBS_START.match(line))
    if not is_jobs_event and (len(line) > MAX_EVENT_BYTES or line.count(b"{") > MAX_GPUS):
        return False
    if b"\\" in line:  # blank out escapes, so that every quote begins or ends a string
        line = line.replace(b"\\\\", b"__").replace(b'\\"', b"__")
    # A string that is too long covers at least one whole block, which then holds no quote.
    for start in range(0, len(line) - _BLOCK + 1, _BLOCK):
        if line.find(b'"', start, start + _BLOCK) < 0:
            return False
    outline = _STRING.sub(
        b"", line.translate(_BRACES_TO_BRACKETS, _NOT_STRUCTURAL).replace(b'""', b"")
    )
    return _outline_is_within_limits(outline, is_jobs_event=is_jobs_event)


def _outline_is_within_limits(outline: bytes, *, is_jobs_event: bool) -> bool:
    """Check depth and item counts on an outline, which holds only square brackets and commas.

    Each pass removes the innermost lists. A list's own commas become adjacent once its nested
    lists are gone, so a long sequence of commas means too many items.
    """
    if len(outline) < MAX_ITEMS:  # too short for too many items, so only the depth matters
        outline = outline.replace(b",", b"")
        for _ in range(MAX_DEPTH):
            outline = outline.replace(b"[]", b"")
            if not outline:
                return True
        return False
    if outline.count(b"[") > MAX_BRACKETS:
        return False
    # In a `jobs` event, the first nested list holds the jobs, and has a higher limit of its own.
    jobs_at = outline.find(b"[", 1) + 1
    for _ in range(MAX_DEPTH):
        others = outline
        if is_jobs_event and outline[jobs_at - 1 : jobs_at] == b"[":
            others = outline[jobs_at:].lstrip(b",")
            if len(outline) - len(others) - jobs_at >= _MAX_JOBS:
                return False
            # Once the list of jobs is removed, another list takes its position in the outline.
            is_jobs_event = not others.startswith(b"]")
        if _TOO_MANY_COMMAS in others:
            return False
        if not (outline := _INNERMOST.sub(b"", outline)):
            return True
    return False


def _parsed(line: bytes) -> dict[str, Any]:
    """Parse the line, and check the limits on the event as a whole.

    Returns an empty dict for JSON that is not an object, which `parse_event` then reports.
    """
    if line.count(b"[") + line.count(b"{") > MAX_BRACKETS:
        raise _limit_error((), f"the event holds over {MAX_BRACKETS:,} lists and objects")
    try:
        event = from_json(line)
    except ValueError as error:
        # Refused here: `parse_event` retries more leniently, and might accept it unchecked.
        raise _limit_error((), f"Invalid JSON: {error}") from None
    if not isinstance(event, dict):
        return {}
    kind = event.get("type")
    if kind != "jobs" and len(line) > MAX_EVENT_BYTES:
        raise _limit_error((), f"the event is over {MAX_EVENT_BYTES // MIB} MiB")
    if kind == "gpu" and isinstance(gpus := event.get("gpus"), list) and len(gpus) > MAX_GPUS:
        raise _limit_error(("gpus",), f"over {MAX_GPUS} GPUs")
    return event


def _long_strings(
    value: dict[str, Any] | list[Any], path: FieldPath
) -> Iterator[tuple[Any, FieldPath]]:
    """Yield each overlong string's container and path. Raises `BadEventError` for other limits."""
    if len(path) >= MAX_DEPTH:
        raise _limit_error(path[:1], f"nested over {MAX_DEPTH} deep")
    if len(value) > MAX_ITEMS and len(value) > (limit := max_items(path)):
        raise _limit_error(path, f"over {limit:,} items")
    if isinstance(value, dict) and max(map(len, value), default=0) > MAX_CHARACTERS:
        raise _limit_error(path, f"a key of over {MAX_CHARACTERS:,} characters")
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        if isinstance(item, str):
            if len(item) > MAX_CHARACTERS:
                yield value, (*path, key)
        elif isinstance(item, (dict, list)) and (item or len(path) + 1 >= MAX_DEPTH):
            yield from _long_strings(item, (*path, key))


def max_items(path: FieldPath) -> int:
    """Return the limit on the items of the list or object at this path."""
    return _MAX_ITEMS_IN.get(str(path[-1]), MAX_ITEMS) if path else MAX_ITEMS


def _limit_error(path: FieldPath, problem: str) -> BadEventError:
    """Build the error for a broken limit. It names the field, and never quotes the value."""
    field = ".".join(map(str, path))[:100]
    return BadEventError(f"field `{field}`: {problem}" if path else problem)
