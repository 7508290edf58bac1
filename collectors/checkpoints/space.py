"""Measures the disk space that is left for the next checkpoint."""

import os
from pathlib import Path


def free_bytes(folder: Path) -> int | None:
    """Return how many bytes a user other than root may still write there, or None if unknown.

    The folder need not exist yet: its nearest existing parent is measured.
    """
    for path in (folder, *folder.parents):
        try:
            stats = os.statvfs(path)
        except (FileNotFoundError, NotADirectoryError):
            continue
        except (OSError, ValueError):
            return None
        # Some FUSE file systems report no size at all, which does not mean that they are full.
        return stats.f_bavail * stats.f_frsize if stats.f_blocks else None
    return None
