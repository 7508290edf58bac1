"""The events of one run that are in memory, on their way to a case."""

import gzip
from dataclasses import dataclass, field

from bot.alerts.alert import Alert
from bot.state.run import Run

_COMPRESS_AT_BYTES = 16_384  # a few polls of a node with 8 GPUs
_OVERHEAD_BYTES = 1024  # about what an empty capture takes


def compressed(lines: bytes | bytearray) -> bytes:
    """Return the lines as one gzip member. Members that are joined make one gzip file."""
    return gzip.compress(lines, compresslevel=1) if lines else b""


@dataclass(eq=False, slots=True)
class Capture:
    """The lines that have been collected for one rule and run, and not yet written."""

    rule: str
    run: Run
    nodes: list[str]
    began: float
    alert: Alert | None = None  # None until the rule fires
    write_at: float = 0.0  # when its lines are next due on the disk
    on_disk: bool = False  # its file has been started
    total_bytes: int = 0  # compressed, including what has been written
    _older: bytearray = field(default_factory=bytearray)  # compressed
    _newer: bytearray = field(default_factory=bytearray)

    @property
    def memory_bytes(self) -> int:
        return _OVERHEAD_BYTES + len(self._older) + len(self._newer)

    def add(self, lines: bytes) -> None:
        self._newer += lines
        if len(self._newer) >= _COMPRESS_AT_BYTES:
            self.compress()

    def compress(self) -> None:
        member, self._newer = compressed(self._newer), bytearray()
        self._older += member
        self.total_bytes += len(member)

    def take(self) -> bytes:
        """Return the lines, compressed, and forget them."""
        self.compress()
        taken, self._older = bytes(self._older), bytearray()
        return taken
