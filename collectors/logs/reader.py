"""Turning a log's bytes into a reading."""

import copy
import math
import re
from collections.abc import Sequence
from dataclasses import replace

from collectors.logs.reading import Reading

_MOST_LINE_BYTES = 4096
_MOST_EPOCHS = 64
_BREAK = re.compile(rb"[\r\n]")
_ESCAPE = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")
_NUMBER = r"(-?(?:\d+\.?\d*(?:e[-+]?\d+)?|nan|inf))"
_BAR = re.compile(r"^\s*\d+%\|[^|]*\| (\d+)/(\d+) \[[^\]]*\]")
_STEP = re.compile(r"\bstep[ :=]+(\d+)(?:/(\d+))?", re.IGNORECASE)
_LOSS = re.compile(rf"(?<![\w-])(?<!val )(?:train[_ -])?loss'?[ :=]+'?{_NUMBER}", re.IGNORECASE)
_EPOCH = re.compile(rf"\bepoch'?[ :=#]+'?{_NUMBER}", re.IGNORECASE)
_TIME = re.compile(rf"\btime[ :=]+{_NUMBER} ?s\b", re.IGNORECASE)


class LogReader:
    def __init__(self, patterns: Sequence[str] = ()) -> None:
        self._reading = Reading()
        self._unfinished = b""

    def feed(self, data: bytes) -> None:
        *lines, rest = _BREAK.split(self._unfinished + data)
        self._unfinished = rest[:_MOST_LINE_BYTES]
        for line in lines:
            self._read(line[:_MOST_LINE_BYTES])

    def reading(self, final: bool = False) -> Reading:
        """Includes the unterminated last line, less a number that may be half written."""
        ahead = copy.copy(self)
        ahead._read(self._unfinished if final else re.sub(rb"[\d.e+-]+$", b"", self._unfinished))
        return ahead._reading

    def _read(self, raw: bytes) -> None:
        line, now = _ESCAPE.sub("", raw.decode(errors="replace")), self._reading
        # An evaluation's bar is nested, so it ends by moving the cursor up.
        counter = _STEP.search(line) or (b"\x1b[A" not in raw and _BAR.search(line))
        if counter:
            total = int(counter[2]) if counter[2] else now.total_steps
            now = replace(now, step=int(counter[1]), total_steps=total)
        if (loss := _LOSS.search(line)) and "train_runtime" not in line:
            hidden_nan = float(loss[1]) == 0 and re.search(r"'grad_norm': '?nan", line)
            now = replace(now, loss=math.nan if hidden_nan else float(loss[1]))
        if (epoch := _EPOCH.search(line)) and math.isfinite(number := float(epoch[1])):
            now = replace(now, epoch=number)
            if not counter and (time := _TIME.search(line)) and math.isfinite(float(time[1])):
                times = (*now.epoch_times, (number, float(time[1])))
                now = replace(now, epoch_times=times[-_MOST_EPOCHS:])
        self._reading = now
