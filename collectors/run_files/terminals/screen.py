"""Captures a GNU screen window, by having the user's screen write it to a private file."""

import fcntl
import os
import re
import struct
import tempfile
import termios
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from collectors.common.units import MIB
from collectors.host.as_user import find_program, run_as
from collectors.host.files import open_regular
from collectors.host.owners import Owner
from collectors.host.processes import Process, ProcessId, live_stat
from collectors.logs.bars import find_bar
from collectors.logs.pictures import Picture
from collectors.run_files.terminals.panes import TIMEOUT_S, Capturer

_MAX_BYTES = 2 * MIB
_MAX_ANSWER_BYTES = 64 * 1024
_POLL_S = 0.003
_VARIABLES = ("SCREENDIR", "HOME")  # these decide where screen looks for its sockets
# screen 4 writes only the low byte of each character. These are the ones in bars and frames.
_DRAWING = {byte: 0x2500 + byte for byte in (*range(9), *range(0x0B, 0x20), *range(0x80, 0xA0))}
_HALF_BARS = re.compile(r"(?<=━)[xz]|[xz](?=━)")  # Rich's `╸` and `╺`
_NUMBERS = re.compile(r"\s*\d[\d.]*")
_SHAPE_CHARS = 6


@dataclass(frozen=True)
class ScreenCapturer:
    """The `Capturer` of a screen window."""

    process: ProcessId
    user: Owner
    window: str
    tty: Path
    variables: tuple[tuple[str, str], ...]

    @property
    def server(self) -> object:
        return self.process, self.window  # one command addresses only one window

    def capture(self, requests: Sequence[tuple[Capturer, int]]) -> list[Picture | None]:
        width, height = self._size()
        rows = self._hardcopy().split(b"\n")
        return [_picture(rows, height + history_rows, width) for _, history_rows in requests]

    def _hardcopy(self) -> bytes:
        stat = live_stat(self.process)
        # A stopped screen would act later, and show its user an error about the missing folder.
        if not stat or stat.suspended:
            raise OSError("screen has stopped")
        with tempfile.TemporaryDirectory(prefix="gpuward-", dir="/tmp") as folder:
            with suppress(PermissionError):  # needed only if root's run is in a user's screen
                os.chown(folder, self.user.uid, -1)
            # The client does not wait for the server. A second file shows that the first is whole.
            copy, done = Path(folder, "copy"), Path(folder, "done")
            argv = [find_program("screen"), "-S", f"{self.process.pid}.", "-p", self.window]
            argv += ["-X", "eval", f"hardcopy -h {copy}", f"hardcopy {done}"]
            deadline, env = time.monotonic() + TIMEOUT_S, dict(self.variables)
            if run_as(
                self.user, argv, env, timeout_s=TIMEOUT_S, max_bytes=_MAX_ANSWER_BYTES
            ).status:
                raise OSError("screen cannot find the session")
            while not done.exists():
                if time.monotonic() > deadline:
                    raise TimeoutError("screen did not copy the window")
                time.sleep(_POLL_S)
            with open_regular(copy) as file:
                info = os.fstat(file.fileno())
                if info.st_uid != self.user.uid:
                    raise OSError("screen's copy of the window was replaced")
                return os.pread(file.fileno(), _MAX_BYTES, max(0, info.st_size - _MAX_BYTES))

    def _size(self) -> tuple[int, int]:
        """Return the window's width and height. Nothing is read from the terminal."""
        handle = os.open(self.tty, os.O_WRONLY | os.O_NOCTTY | os.O_NONBLOCK)
        try:
            size = fcntl.ioctl(handle, termios.TIOCGWINSZ, bytes(8))
        finally:
            os.close(handle)
        height, width, _, _ = struct.unpack("4H", size)
        return width, height


def screen_capturer(server: Process, leader: Process, run: Process, tty: Path) -> ScreenCapturer:
    """Return the capturer of the window whose command is `leader`. Raises OSError."""
    for process in (leader, run):  # a program that changes its title may overwrite its variables
        variables = process.environ
        is_this_session = variables.get("STY", "").startswith(f"{server.pid}.")
        if is_this_session and re.fullmatch(r"[0-9]{1,4}", window := variables.get("WINDOW", "")):
            needed = tuple((name, variables[name]) for name in _VARIABLES if name in variables)
            user = Owner(server.uid, server.gid, server.groups)
            return ScreenCapturer(server.id, user, window, tty, needed)
    raise OSError("the screen window's number cannot be found")


def _picture(all_rows: Sequence[bytes], max_rows: int, width: int) -> Picture:
    """Return the picture of the last rows. screen does not say which rows continue a line."""
    lines: list[str] = []
    above = ""
    for row in map(_decode, all_rows[-max_rows:]):
        if row and above and _continues(lines[-1], above, row, width):
            lines[-1] += " " * (width - len(above)) + row
        elif row:
            lines.append(row)
        above = row
    is_whole = len(all_rows) <= max_rows
    # The first row may be the end of a wrapped line, such as a secret without its name.
    return Picture(lines if is_whole else lines[1:], width, is_whole)


def _continues(line: str, above: str, row: str, width: int) -> bool:
    """Whether `row` is the rest of `line`, whose last row so far is `above`."""
    if len(above) < width - 1:  # a space in the last column is not written
        return False
    if line.endswith("]") and find_bar(line):  # tqdm fills the row exactly
        return False
    return _NUMBERS.sub("0", line[:40])[:_SHAPE_CHARS] != _NUMBERS.sub("0", row[:40])[:_SHAPE_CHARS]


def _decode(row: bytes) -> str:
    try:
        text = row.decode()
    except UnicodeDecodeError:
        text = row.decode("latin-1")
    if text.isprintable():
        return text.rstrip(" ")
    return _HALF_BARS.sub("╸", text.translate(_DRAWING)).rstrip(" ")
