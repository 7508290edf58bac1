"""How large and how deep an event may be, on any link. Every limit is far above real use."""

import re
from collections.abc import Iterator
from typing import Any

from pydantic_core import from_json, to_json

from collectors.events import BadEventError
from collectors.units import MIB

MOST_EVENT_BYTES = MIB  # but a `jobs` event may fill a request
MOST_DEPTH = 16
MOST_CHARACTERS = 4096
MOST_TEXT_CHARACTERS = 8192
MOST_ITEMS = 4096
MOST_NODES = 16_384

_MOST_BRACKETS = 1_000_000  # each costs some 60 bytes once parsed
_MOST_JOBS = 120_000  # more than a collector can fit into an event
_MOST_ITEMS_IN = {"jobs": _MOST_JOBS, "nodes": MOST_NODES, "gpus": MOST_NODES, "runs": MOST_NODES}
_MOST_GPUS = 256
_TEXTS = ("command", "text")

_BLOCK = MOST_CHARACTERS // 2
_SQUARE = bytes.maketrans(b"{}", b"[]")
_ALL_BUT_MARKS = bytes(set(range(256)) - set(b'[]{}",'))
_STRING, _INNERMOST = re.compile(rb'"[^"]*"'), re.compile(rb"\[,*\]")
_TOO_MANY = b"," * MOST_ITEMS
_QUEUE = re.compile(rb'\{[^\[{]{0,1000}"type":"jobs","jobs":\[')  # as a collector's begins

Place = tuple[str | int, ...]


def check(line: bytes) -> None:
    """Raises `BadEventError` for the limit that it breaks. Long texts are the caller's to cut."""
    if not _is_plainly_within(line):
        for _, place in _long_strings(_parsed(line), ()):
            if place[-1] not in _TEXTS:
                raise _excess(place, f"over {MOST_CHARACTERS:,} characters")


def trimmed(line: bytes) -> bytes:
    """As `check`, but it cuts long strings, or one user's long path would cost a whole queue."""
    if _is_plainly_within(line):
        return line
    event = _parsed(line)
    found = list(_long_strings(event, ()))
    for holder, (*_, key) in found:
        holder[key] = holder[key][: MOST_TEXT_CHARACTERS if key in _TEXTS else MOST_CHARACTERS]
    return to_json(event) if found else line


def _is_plainly_within(line: bytes) -> bool:
    """Nearly every line is, and this takes a fraction of the time that parsing it would."""
    if len(line) <= MOST_CHARACTERS and line.count(b"{") + line.count(b"[") <= MOST_DEPTH:
        return True
    is_queue = bool(_QUEUE.match(line))
    if not is_queue and (len(line) > MOST_EVENT_BYTES or line.count(b"{") > _MOST_GPUS):
        return False
    if b"\\" in line:  # so that every quote begins or ends a string
        line = line.replace(b"\\\\", b"__").replace(b'\\"', b"__")
    # A string that is too long covers a whole block.
    for start in range(0, len(line) - _BLOCK + 1, _BLOCK):
        if line.find(b'"', start, start + _BLOCK) < 0:
            return False
    outline = _STRING.sub(b"", line.translate(_SQUARE, _ALL_BUT_MARKS).replace(b'""', b""))
    return _is_modest(outline, is_queue=is_queue)


def _is_modest(outline: bytes, *, is_queue: bool) -> bool:
    """Given only the brackets and commas. A list's commas meet once what it holds is gone."""
    if len(outline) < MOST_ITEMS:  # so only its depth is in question
        outline = outline.replace(b",", b"")
        return any(not (outline := outline.replace(b"[]", b"")) for _ in range(MOST_DEPTH))
    if outline.count(b"[") > _MOST_BRACKETS:
        return False
    jobs_at = outline.find(b"[", 1) + 1
    for _ in range(MOST_DEPTH):
        others = outline
        if is_queue and outline[jobs_at - 1 : jobs_at] == b"[":
            others = outline[jobs_at:].lstrip(b",")
            if len(outline) - len(others) - jobs_at >= _MOST_JOBS:
                return False
            is_queue = not others.startswith(b"]")  # the next list takes its place
        if _TOO_MANY in others:
            return False
        if not (outline := _INNERMOST.sub(b"", outline)):
            return True
    return False


def _parsed(line: bytes) -> dict[str, Any]:
    """Empty if it is no object: the event's own parser says what is wrong."""
    if line.count(b"[") + line.count(b"{") > _MOST_BRACKETS:
        raise _excess((), f"the event holds over {_MOST_BRACKETS:,} lists and objects")
    try:
        event = from_json(line)
    except ValueError as error:
        # Not left to that parser, whose second try is more lenient and would pass it unchecked.
        raise _excess((), f"Invalid JSON: {error}") from None
    if not isinstance(event, dict):
        return {}
    kind = event.get("type")
    if kind != "jobs" and len(line) > MOST_EVENT_BYTES:
        raise _excess((), f"the event is over {MOST_EVENT_BYTES // MIB} MiB")
    if kind == "gpu" and isinstance(gpus := event.get("gpus"), list) and gpus[_MOST_GPUS:]:
        raise _excess(("gpus",), f"over {_MOST_GPUS} GPUs")
    return event


def _long_strings(value: dict[str, Any] | list[Any], place: Place) -> Iterator[tuple[Any, Place]]:
    """What holds each, and its place. Raises `BadEventError` for any other excess."""
    if len(place) >= MOST_DEPTH:
        raise _excess(place[:1], f"nested over {MOST_DEPTH} deep")
    if len(value) > MOST_ITEMS and len(value) > (most := _most_items(place)):
        raise _excess(place, f"over {most:,} items")
    if isinstance(value, dict) and max(map(len, value), default=0) > MOST_CHARACTERS:
        raise _excess(place, f"a key of over {MOST_CHARACTERS:,} characters")
    for key, each in value.items() if isinstance(value, dict) else enumerate(value):
        if isinstance(each, str):
            if len(each) > MOST_CHARACTERS:
                yield value, (*place, key)
        elif isinstance(each, (dict, list)) and (each or len(place) + 1 >= MOST_DEPTH):
            yield from _long_strings(each, (*place, key))


def _most_items(place: Place) -> int:
    return _MOST_ITEMS_IN.get(str(place[-1]), MOST_ITEMS) if place else MOST_ITEMS


def _excess(place: Place, problem: str) -> BadEventError:
    """It names fields, and never their values."""
    field = ".".join(map(str, place))[:100]
    return BadEventError(f"field `{field}`: {problem}" if place else problem)
