"""Works around the length limit on a Unix socket's address."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def short_name(path: Path) -> Iterator[str]:
    """Yield a short address for the socket at `path`, which is valid inside the `with` block.

    An address is limited to 107 bytes, and `path` may be longer. The short address reaches the
    socket through a file descriptor of its folder.
    """
    folder = os.open(path.parent, os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{folder}/{path.name}"
    finally:
        os.close(folder)
