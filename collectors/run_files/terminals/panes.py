"""Reads a run's output from a tmux pane or a screen window, both called a pane here.

It decides when to take a picture of the pane, and which of the pane's lines are the run's.
"""

import re
import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Protocol
from weakref import WeakValueDictionary

from collectors.host.processes import TICKS_PER_SECOND, Process, read_process
from collectors.logs.pictures import Picture, Transcript, as_text, with_nesting
from collectors.logs.relayed import History
from collectors.logs.succession import start_of_run
from collectors.run_files.locations import FileId
from collectors.run_files.terminals.prompts import Prompt, is_common_prompt
from collectors.run_files.writers import RunWriter
from collectors.runs import commands

TIMEOUT_S = 2.0  # for one call of tmux or screen
_FEW_ROWS, _ALL_ROWS = 40, 2000  # of history, above the visible screen
# Each picture costs a child process, so the time between pictures grows with their number.
# Its limit is just under the default `collector.interval`, at which every poll may take one.
_GAP_S_PER_SERVER, _GAP_S_PER_PANE, _MAX_GAP_S = 0.4, 0.5, 9.0
# The kernel moves a terminal's modification time only once in each span of 8 s.
_MTIME_STEP_S = 8
_MAX_UNSEEN_S = 60.0  # on older kernels, a write through /dev/tty does not move that time at all
# Retries become rare, because a screen with a password shows its user a message at each.
_FIRST_RETRY_S, _MAX_RETRY_S = 1.0, 900.0
_SHOWN_LINES = 50

# A terminal echoes Ctrl-C where its cursor is: at the start of a line, or at the end of a bar.
_ECHOED_CTRL_C = re.compile(r"(?:^|(?<=\]))\^C", re.MULTILINE)
_EXCEPTION = re.compile(r"(?:\[\w+\]: ?)?[\w.]*(?:Error|Exception|KeyboardInterrupt)(?::|$)")
_RUNS_SOMETHING = re.compile(r"python|torchrun|accelerate|\.py\b|\b(?:for|while|until|do)\b")


class Capturer(Protocol):
    """Takes pictures of one pane."""

    @property
    def server(self) -> object:
        """A value that is the same for the panes that one command can capture together."""

    def capture(self, requests: Sequence[tuple["Capturer", int]]) -> list[Picture | None]:
        """Capture these panes of its server, each with so many rows of history.

        A picture is None while a full-screen program covers the pane. Raises OSError.
        """


@dataclass(frozen=True)
class Pane:
    """A pane to which a run prints."""

    id: FileId
    name: str
    tty: Path
    leader: Process  # the pane's own command, usually a shell
    capturer: Capturer


_open: "WeakValueDictionary[int, PaneRelay]" = WeakValueDictionary()


def read_afresh(logs: Collection[FileId]) -> None:
    """Make the next read of any pane among these logs show all that has been printed by now."""
    for relay in _open_relays():
        if relay.pane.id in logs:
            relay.wanted_at = time.monotonic()


def _open_relays() -> list["PaneRelay"]:
    # Other threads add and remove relays, and `valuerefs` copies them in one step.
    return [relay for reference in _open.valuerefs() if (relay := reference()) is not None]


class PaneRelay:
    """The `Relay` of a pane."""

    def __init__(self, pane: Pane, writer: RunWriter) -> None:
        self.pane = pane
        self.problems: list[str] = []
        self.unseen_work = 0
        self.has_others_text = False
        self.wanted_at = 0.0  # a picture from before this time is too old
        self._writer = writer
        self._transcript: Transcript | None = None
        self._rows = _FEW_ROWS
        self._taken_at = 0.0
        self._taken_at_wall = 0.0  # the same moment, to compare with the terminal's times
        # A picture that was taken along with another run's, and when.
        self._waiting: tuple[float, Picture | None] | None = None
        self._failure: OSError | None = None
        self._retry_at, self._retry_s = 0.0, _FIRST_RETRY_S
        self._prompt = Prompt()
        self._at_prompt = False  # the run has exited, and the rest is its shell's
        _open[id(self)] = self

    def history(self) -> History:
        if (picture := self._capture(_ALL_ROWS)) is None:
            return History()
        self._transcript = Transcript(picture)
        self._prompt = Prompt(picture.lines, " ".join(_as_typed(self._writer.run.root)[:2]))
        lines = with_nesting(picture.lines)
        if (start := self._first_own_line(lines)) is not None:
            own = _encode(as_text(lines[start:]))
            return History(own[start_of_run(own, ()) :])
        if self._written_at() <= self._writer.run.started:
            return History()
        # The run has printed something, so at least the last line is its own, with any bars above.
        start = max(0, len(lines) - 1)
        while start and len(lines) - start < _SHOWN_LINES and lines[start] != picture.lines[start]:
            start -= 1
        earlier = _since_last_ending(lines[:start][-_SHOWN_LINES:])
        return History(_encode(as_text(lines[start:])), _encode("\n".join([*earlier, ""])))

    def read(self, *, exited: bool) -> bytes:
        if self._at_prompt:
            return b""
        if exited:
            self.wanted_at, self._retry_at = time.monotonic(), 0.0
        waiting, self._waiting = self._waiting, None
        if waiting and waiting[0] >= self.wanted_at:
            picture = waiting[1]
        elif self._failure or self.wanted_at > self._taken_at or self._is_due():
            picture = self._capture(self._rows, with_others=True)
        else:
            return b""
        if self._transcript is None:  # the pane has been covered since the run was found
            self._transcript = Transcript(picture) if picture else None
            return b""
        if picture and self._rows < _ALL_ROWS and not self._transcript.reaches_back(picture):
            picture = self._capture(_ALL_ROWS)
        if picture is None:
            return b""
        text = self._transcript.advance(picture)
        # A line may fill two rows, and the next picture may have twice as many to cover.
        self._rows = min(_ALL_ROWS, _FEW_ROWS + 4 * text.count("\n"))
        if self._writer.in_background:
            self.has_others_text = True
            return _encode(text)
        if exited:
            text = self._before_prompt(text)
        elif any(map(is_common_prompt, text.split("\n"))):  # as between Ctrl-Z and `fg`
            self.has_others_text = True
        # The echo may be the only sign of Ctrl-C, if the run catches it, saves and exits with 0.
        return _encode(_ECHOED_CTRL_C.sub("\n^C (SIGINT received)\n", text))

    def close(self) -> None:
        _open.pop(id(self), None)

    def _is_due(self) -> bool:
        waited_s = time.monotonic() - self._taken_at
        gap_s = len(_open) * _GAP_S_PER_PANE
        if waited_s >= min(gap_s, _MAX_GAP_S):  # counting the servers costs more
            gap_s += len({each.pane.capturer.server for each in _open_relays()}) * _GAP_S_PER_SERVER
        return waited_s >= min(gap_s, _MAX_GAP_S) and self._may_have_changed()

    def _may_have_changed(self) -> bool:
        last_write = (self._written_at() // _MTIME_STEP_S + 1) * _MTIME_STEP_S
        unseen_s = time.monotonic() - self._taken_at
        # The extra second is for the server, which reads the terminal some time after the write.
        return self._taken_at_wall < last_write + 1 or unseen_s > _MAX_UNSEEN_S

    def _written_at(self) -> float:
        with suppress(OSError):
            return self.pane.tty.stat().st_mtime
        return time.time()

    def _capture(self, rows: int, *, with_others: bool = False) -> Picture | None:
        """Take a picture. `with_others` also takes one for each busy pane of the same server."""
        now, now_wall, capturer = time.monotonic(), time.time(), self.pane.capturer
        if self._failure and now < self._retry_at:
            raise self._failure.with_traceback(None)
        others = [each for each in _open_relays() if with_others and self._can_capture_for(each)]
        requests = [(capturer, rows), *((each.pane.capturer, each._rows) for each in others)]
        try:
            picture, *theirs = capturer.capture(requests)
        except OSError as error:
            if others and not isinstance(error, TimeoutError):  # one of their panes has closed
                return self._capture(rows)
            self._failure, self._retry_at = error, time.monotonic() + self._retry_s
            self._retry_s = min(2 * self._retry_s, _MAX_RETRY_S)
            raise
        self._failure, self._retry_s = None, _FIRST_RETRY_S
        for other, their_picture in zip(others, theirs, strict=True):
            other._waiting = (now, their_picture)
        for relay in (self, *others):
            relay._taken_at, relay._taken_at_wall = now, now_wall
        return picture

    def _can_capture_for(self, other: "PaneRelay") -> bool:
        return (
            other is not self
            and other.pane.capturer.server == self.pane.capturer.server
            and other._transcript is not None
            and not (other._failure or other._waiting)
            and other._may_have_changed()
        )

    def _first_own_line(self, lines: Sequence[str]) -> int | None:
        """Return where the run's output begins among the pane's lines, if that can be told."""
        root = self._writer.run.root
        if root.id.start_ticks - self.pane.leader.id.start_ticks <= TICKS_PER_SECOND:
            # The pane was opened for the run.
            prompts = (at for at, line in enumerate(lines) if is_common_prompt(line))
            return max(prompts, default=-1) + 1
        parent = read_process(root.parent)
        if not parent or not commands.is_shell(parent) or commands.runs_a_script(parent):
            return None
        # The command was typed, so the shell has echoed it, unless it came from a loop or an alias.
        typed = " ".join(_as_typed(root))
        for index in reversed(range(len(lines))):
            before, found, _ = re.sub("['\"]", "", lines[index]).rpartition(typed)
            if found:
                is_latest = not any(map(is_common_prompt, lines[index + 1 :]))
                return index + 1 if is_latest and not _RUNS_SOMETHING.search(before) else None
        return None

    def _before_prompt(self, text: str) -> str:
        lines = text.split("\n")
        if (index := self._prompt.find(lines)) is None:
            return text
        self._at_prompt = True
        return "\n".join([*lines[:index], ""]) if any(lines[:index]) else ""


def _as_typed(process: Process) -> list[str]:
    """Return the words with which the process was probably started, without its folder."""
    words = process.argv
    if PurePath(words[0]).name.startswith("python") and words[1:] and words[1].startswith("/"):
        words = words[1:]  # a script that was found on the PATH, such as torchrun
    return [PurePath(words[0]).name, *words[1:]]


def _since_last_ending(lines: Sequence[str]) -> Sequence[str]:
    """Drop the lines up to the last sign that an earlier command ended."""
    for index in reversed(range(len(lines))):
        if is_common_prompt(lines[index]) or _EXCEPTION.match(lines[index]):
            return lines[index + 1 :]
    return lines


def _encode(text: str) -> bytes:
    return text.encode(errors="surrogateescape")
