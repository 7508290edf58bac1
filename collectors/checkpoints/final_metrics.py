"""Reading the final_metrics.json that a run leaves when it finishes."""

import json
import math
from collections.abc import Collection, Iterable, Iterator
from itertools import islice
from pathlib import Path

from collectors.checkpoints.disk import list_folder, stamp_of
from collectors.host.files import read_whole
from collectors.units import MIB

_NAME = "final_metrics.json"
_MOST_BYTES = 8 * MIB
_MOST_VALUES = 12
_MOST_DEPTH = 6
_MOST_KEY_LENGTH = 80
_MOST_FOLDERS = 1000


def read_final_metrics(
    folders: Iterable[Path], since: float, without: Collection[Path] = ()
) -> dict[str, float] | None:
    """The finite numbers in the newest such file written after `since`, if it parses."""
    places = (place for folder in folders for place in _places(folder))
    files = (place / _NAME for place in places if place not in without)
    fresh = [(s.written, file) for file in files if (s := stamp_of(file)) and s.written > since]
    if not fresh:
        return None
    try:
        # Given bytes, json detects a BOM and UTF-16. Integers beyond a float become infinite.
        metrics = json.loads(read_whole(max(fresh)[1], _MOST_BYTES) or b"", parse_int=float)
    except (ValueError, RecursionError):
        return None
    return dict(islice(_numbers(metrics, ()), _MOST_VALUES))


def _places(folder: Path) -> list[Path]:
    try:
        listing = list_folder(folder)
    except (OSError, ValueError):
        return [folder]
    # Runs are mostly named by date or number, so the last names are the newest.
    below = sorted(name for name in listing.folders + listing.links if not name.startswith("."))
    return [folder, *(folder / name for name in below[-_MOST_FOLDERS:])]


def _numbers(value: object, keys: tuple[str, ...]) -> Iterator[tuple[str, float]]:
    if isinstance(value, dict) and len(keys) < _MOST_DEPTH:
        for key, inner in value.items():
            yield from _numbers(inner, (*keys, key))
    elif keys and isinstance(value, float) and math.isfinite(value):
        # JSON can spell half a character, which could not be sent on.
        yield ".".join(keys)[:_MOST_KEY_LENGTH].encode(errors="replace").decode(), value
