"""Records events to a file, for `gpuward replay`."""

import json
import logging
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from collectors.common.settings import ConfigError
from collectors.events import Event

log = logging.getLogger(__name__)

# The type of the line that marks each start of the bot. The bot was not listening before that line,
# so a replay must not count the gap as the nodes' silence.
STARTED = "recording_started"


class Recorder:
    """Appends events to a JSON Lines file. After a write error, it logs once and stops."""

    def __init__(self, path: Path, now: float) -> None:
        try:
            handle = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        except OSError as error:
            raise ConfigError(f"--record: cannot write to {path}: {error.strerror}.") from None
        self._path = path
        self._file = os.fdopen(handle, "w", encoding="utf-8")
        self._failed = False
        # A crash may have left half a line, so start on a new line.
        separator = "\n" if os.fstat(handle).st_size else ""
        self._append(f"{separator}{json.dumps({'type': STARTED, 'time': now, 'node': '-'})}\n")

    def write(self, events: Iterable[Event]) -> None:
        self._append("".join(f"{event.model_dump_json()}\n" for event in events))

    def _append(self, text: str) -> None:
        if self._failed:
            return
        try:
            self._file.write(text)
            self._file.flush()
        except OSError as error:
            self._failed = True
            log.error("Recording to %s has stopped: %s.", self._path, error.strerror)

    def close(self) -> None:
        with suppress(OSError):
            self._file.close()
