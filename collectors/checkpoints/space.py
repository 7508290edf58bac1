"""Room for the next checkpoint."""

import os
from pathlib import Path


def free_bytes(folder: Path) -> int | None:
    """What an ordinary user may still write there. The folder need not exist yet."""
    for path in (folder, *folder.parents):
        try:
            about = os.statvfs(path)
        except (FileNotFoundError, NotADirectoryError):
            continue
        except (OSError, ValueError):
            return None
        # Some FUSE file systems report no size at all, which does not mean that they are full.
        return about.f_bavail * about.f_frsize if about.f_blocks else None
    return None
