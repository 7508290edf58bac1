"""Follows output that reaches gpuward through another program: tmux, screen or a runtime."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from collectors.logs.reader import LogReader
from collectors.logs.reading import Reading
from collectors.logs.succession import Writer, end_of_run
from collectors.logs.tail import last_lines

_KEPT_BYTES = 32 * 1024
_MAX_PARSED_BYTES = 128 * 1024  # in one poll; older lines are skipped


@dataclass(frozen=True)
class History:
    """What a relay holds when it is first read."""

    own: bytes = b""  # known to be this run's
    unattributed: bytes = b""  # the lines before those: they are shown, but not parsed


class Relay(Protocol):
    """A source of a run's output. Its methods may block, and raise OSError."""

    problems: list[str]  # messages for the run's owner
    unseen_work: int  # rises when the run is known to have printed progress that is held back
    has_others_text: bool  # its owner has used the terminal while the run printed to it

    def history(self) -> History:
        """Return the output so far. Once this has succeeded, only `read` is called."""

    def read(self, *, exited: bool) -> bytes:
        """Return the output since the previous call. `exited` means that the run is gone."""

    def close(self) -> None: ...


class RelayFollower:
    """The `Follower` of a `Relay`. It keeps the last lines, which may not outlast the run."""

    def __init__(self, relay: Relay, patterns: Sequence[str], writer: Writer) -> None:
        self._relay, self._writer = relay, writer
        self._reader = LogReader(patterns)
        self.problems = self._reader.problems
        self._recent = b""
        self._history_is_read = False
        self._next_run_has_begun = False

    def poll(self) -> bool:
        if self._next_run_has_begun:
            return False
        exited, unseen_work = self._writer.has_exited(), self._relay.unseen_work
        try:
            if not self._history_is_read:
                return not exited and self._read_history()
            data = self._relay.read(exited=exited)
        except OSError:
            if exited:  # a pane closes with its command, and a container may be removed
                return False
            raise
        data = _newest_lines(data, _MAX_PARSED_BYTES)
        if exited and data:
            length = end_of_run(self._reader, data, has_successor=self._writer.has_successor())
            data, self._next_run_has_begun = data[:length], length < len(data)
        self._take(data)
        return bool(data) or self._relay.unseen_work > unseen_work

    def reading(self, final: bool = False) -> Reading:
        reading = self._reader.reading(final)
        if self._relay.has_others_text:  # a message is posted, and any line would pass for one
            reading = replace(reading, messages=())
        if unseen_work := self._relay.unseen_work:
            return replace(reading, side_work=reading.side_work + unseen_work)
        return reading

    def tail(self, lines: int) -> list[str]:
        return last_lines(self._recent.decode(errors="surrogateescape"), lines) if lines > 0 else []

    def close(self) -> None:
        self._relay.close()

    def _read_history(self) -> bool:
        history = self._relay.history()
        self._recent = history.unattributed
        self._take(_newest_lines(history.own, _MAX_PARSED_BYTES))
        self._reader.mark_history()
        self._history_is_read = True
        return bool(history.own)

    def _take(self, data: bytes) -> None:
        if data:
            self._reader.feed(data)
            self.problems = [*self._reader.problems, *self._relay.problems]
            self._recent = _newest_lines(self._recent + data, _KEPT_BYTES)


def _newest_lines(data: bytes, max_bytes: int) -> bytes:
    """Shorten `data` at a line's start, since a secret cut off from its name is not masked."""
    if len(data) <= max_bytes:
        return data
    breaks = (data.find(mark, -max_bytes) for mark in (b"\n", b"\r"))
    return data[min((at for at in breaks if at >= 0), default=len(data)) :]
