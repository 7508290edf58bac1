"""Writing events to a file, for replay."""

import json
import logging
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from collectors.events import Event
from collectors.settings import ConfigError

log = logging.getLogger(__name__)

# Before this line nobody was listening, so the gap is no node's silence.
STARTED = "recording_started"


class Recorder:
    def __init__(self, path: Path, now: float) -> None:
        try:
            handle = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        except OSError as error:
            raise ConfigError(f"--record: cannot write to {path}: {error.strerror}.") from None
        self._path, self._file, self._failed = path, os.fdopen(handle, "w", encoding="utf-8"), False
        # A crash may have left half a line.
        separator = "\n" * bool(os.fstat(handle).st_size)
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
