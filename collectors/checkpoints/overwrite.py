"""Detects from one look that a save is being overwritten in place.

A writer ends each save with a marker file, such as `.metadata` or `latest`. When it saves into the
same folder again, the old marker stays until the end, and the files before it become newer than it.
A copy that does not preserve times (`cp -r`) can also leave files newer than the marker. The
difference is that a copy creates new files, one straight after another.
"""

from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

from collectors.checkpoints.disk import Stamp
from collectors.common.units import MIB
from collectors.host.files import creation_time

_COPY_PAUSE_S = 1.0  # the longest that a copy is expected to pause at one file
_SLOW_COPY_BYTES_PER_S = 1 * MIB
# Without creation times, a slow copy looks like a pause between two saves, so less is allowed.
_FAST_COPY_BYTES_PER_S = 50 * MIB


def is_overwritten(files: Mapping[Path, Stamp], marker: Path, members: Iterable[Path]) -> bool:
    """Return whether any of `members`, which are written before `marker`, is from a later save.

    `files` holds all of the save's files.
    """
    previous = marked = files[marker].written
    newer = {path for path in members if files[path].written > marked}
    if not newer:
        return False
    if any_created_before(newer, marker):
        return True
    for written, path in sorted((stamp.written, path) for path, stamp in files.items()):
        if path in newer and not _may_be_copied_next(path, files[path], previous):
            return True
        previous = max(previous, written)
    return False


def any_created_before(paths: Iterable[Path], other: Path) -> bool:
    """Return whether any of the files is known to have been created before `other`."""
    limit = creation_time(other)
    return limit is not None and any((creation_time(path) or limit) < limit for path in paths)


def is_a_save_ahead(files: Mapping[Path, Stamp], one: Collection[Path], other: Path) -> bool:
    """Return whether the files in `one` were created before `other`, but rewritten well after."""
    lead_s = min(files[path].written for path in one) - files[other].written
    writing_s = _COPY_PAUSE_S + sum(files[path].size for path in one) / _FAST_COPY_BYTES_PER_S
    return lead_s > writing_s and any_created_before(one, other)


def _may_be_copied_next(path: Path, stamp: Stamp, previous: float) -> bool:
    """Return whether a copy that finished a file at `previous` could have written this one next."""
    created = creation_time(path)
    if created is None or created > stamp.written:  # the latter if its time was set afterwards
        return stamp.written - previous <= _COPY_PAUSE_S + stamp.size / _FAST_COPY_BYTES_PER_S
    return (
        created - previous <= _COPY_PAUSE_S
        and stamp.written - created <= _COPY_PAUSE_S + stamp.size / _SLOW_COPY_BYTES_PER_S
    )
