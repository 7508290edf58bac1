"""Shows a supervisor, such as the kubelet, that the process's event loop still runs."""

import asyncio
from pathlib import Path

from collectors.common.settings import ConfigError

_INTERVAL_S = 5.0


async def keep_creating(path: Path) -> None:
    """Create or touch the file every few seconds, until cancelled. Raises `ConfigError`."""
    while True:
        try:
            path.touch()
        except OSError as error:
            raise ConfigError(
                f"--alive-file: cannot write {path}: {error.strerror}. Choose another path."
            ) from None
        await asyncio.sleep(_INTERVAL_S)
