"""Reads the final_metrics.json that a run may write when it finishes."""

import json
import math
from collections.abc import Collection, Iterable, Iterator
from itertools import islice
from pathlib import Path

from collectors.checkpoints.disk import list_folder, stamp_of
from collectors.common.units import MIB
from collectors.host.files import read_whole

_NAME = "final_metrics.json"
_MAX_BYTES = 8 * MIB
_MAX_VALUES = 12
_MAX_DEPTH = 6
_MAX_KEY_LENGTH = 80
_MAX_FOLDERS = 1000


def read_final_metrics(
    folders: Iterable[Path], since: float, without: Collection[Path] = ()
) -> dict[str, float] | None:
    """Return the first finite numbers in the newest metrics file written after `since`.

    The file may be in one of `folders` or one level below, except in the folders in `without`.
    Returns None if there is no such file, or if it does not parse.
    """
    candidates = (candidate for folder in folders for candidate in _folder_and_children(folder))
    files = (candidate / _NAME for candidate in candidates if candidate not in without)
    fresh = [(s.written, file) for file in files if (s := stamp_of(file)) and s.written > since]
    if not fresh:
        return None
    try:
        # Given bytes, json detects a byte order mark and UTF-16. Integers too large for a float
        # become infinite, and so are left out.
        metrics = json.loads(read_whole(max(fresh)[1], _MAX_BYTES) or b"", parse_int=float)
    except (ValueError, RecursionError):
        return None
    return dict(islice(_numbers(metrics, ()), _MAX_VALUES))


def _folder_and_children(folder: Path) -> list[Path]:
    try:
        listing = list_folder(folder)
    except (OSError, ValueError):
        return [folder]
    # Runs are mostly named by date or number, so the limit keeps the last names as the newest.
    below = sorted(name for name in listing.folders + listing.links if not name.startswith("."))
    return [folder, *(folder / name for name in below[-_MAX_FOLDERS:])]


def _numbers(value: object, keys: tuple[str, ...]) -> Iterator[tuple[str, float]]:
    """Yield each finite number with its dotted path: `test.acc` for `{"test": {"acc": 0.9}}`."""
    if isinstance(value, dict) and len(keys) < _MAX_DEPTH:
        for key, inner in value.items():
            yield from _numbers(inner, (*keys, key))
    elif keys and isinstance(value, float) and math.isfinite(value):
        # A JSON key can hold a lone surrogate, which could not be encoded for sending.
        yield ".".join(keys)[:_MAX_KEY_LENGTH].encode(errors="replace").decode(), value
