"""Turning a text log's bytes into a reading."""

import copy
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from collectors.logs.endings import Endings
from collectors.logs.fields import as_count, read_fields
from collectors.logs.lines import (
    CURSOR_UP,
    MOST_LINE_CHARS,
    LineSplitter,
    clean,
    without_last_number,
)
from collectors.logs.patterns import UserPatterns
from collectors.logs.progress import Progress
from collectors.logs.reading import Reading, Trainer
from collectors.logs.rounds import Rounds
from collectors.logs.statement import LARGEST_EPOCH, USERS_PATTERN, Count, Statement, read_statement
from collectors.logs.tables import Tables

_TRAINERS: dict[Trainer, re.Pattern[str]] = {
    "huggingface": re.compile(
        r"\{'loss': .{0,200}'learning_rate': |\{'(?:eval_loss|train_runtime)': "
        r"|Num update steps per epoch|JIT checkpoint|\[INFO\|trainer\.py"
    ),
    "lightning": re.compile(r"TPU available: |v_num[=:]|`Trainer\.fit` stopped"),
}


class _Understanding:
    """All that the lines so far have said."""

    def __init__(self, patterns: UserPatterns) -> None:
        self.progress = Progress()
        self.endings = Endings()
        self.rounds = Rounds()
        self.tables = Tables()
        self.trainer: Trainer | None = None
        self._patterns = patterns
        self._users_groups: frozenset[str] = frozenset()

    def copy(self) -> "_Understanding":
        twin = copy.copy(self)
        twin.progress, twin.endings = self.progress.copy(), copy.copy(self.endings)
        twin.rounds = copy.copy(self.rounds)
        return twin

    def take(self, raw: str, *, whole: bool, old_chars: int) -> None:
        """The line's first `old_chars` characters are history."""
        line = clean(raw)
        if not line.strip():
            return
        # A flushed buffer can end inside a dict, with a bar's redraw straight after it.
        cut = not whole or len(raw) >= MOST_LINE_CHARS or line.count("{") > line.count("}")
        text = without_last_number(line) if cut else line
        heading = self.progress.under_evaluation_heading
        if not cut and (tables := self.tables.with_header(line, evaluation=heading)):
            self.tables, said = tables, Statement()
        else:
            said = read_statement(text, self.tables, nested=raw.rstrip().endswith(CURSOR_UP))
        if (found := self._patterns.search(text)) or self._users_groups:
            self._overrule(said, found)
        if not whole:
            said.epoch_seconds = None  # `1m` may yet become `1m 30s`
        before = self.progress.position
        self.rounds.take(text, trained=self.progress.begun)
        self.progress.take(said)
        if self.progress.position != before:
            self.endings.progressed(by_bar=self.progress.led_by_bar)
            self.rounds.settle()
        was_closed = self.endings.closed
        self.endings.take(
            clean(raw[old_chars:]) if old_chars else line, trained=self.progress.begun
        )
        if self.endings.closed and not was_closed:
            self.rounds.settle()
        if self.trainer is None:
            self.trainer = next(
                (name for name, sign in _TRAINERS.items() if sign.search(line)), None
            )

    def _overrule(self, said: Statement, found: Mapping[str, str]) -> None:
        """Once a user's pattern has given a value, the general reader no longer gives that one."""
        fields = {group: each[0] for group, text in found.items() if (each := read_fields(text))}
        values = {group: each.value for group, each in fields.items()}
        self._users_groups = self._users_groups.union(values)
        if values:
            said.evaluation = said.summary = False
        total = as_count(values.get("total_steps", math.nan)) or None
        if "step" in self._users_groups:
            step = as_count(values.get("step", math.nan))
            if step is None:
                said.count, said.side = None, said.side or (None if values else said.count)
            else:
                said.count, said.side = Count("pattern", USERS_PATTERN, step, total), None
        if total:
            self.progress.users_total = total
        if "epoch" in self._users_groups:
            epoch = values.get("epoch", math.nan)
            said.epoch, said.epoch_sure = epoch if 0 <= epoch <= LARGEST_EPOCH else None, True
        if "loss" in self._users_groups:
            said.loss, said.loss_rank, said.says_training = values.get("loss"), USERS_PATTERN, True
        if "epoch_seconds" in self._users_groups:
            seconds = fields["epoch_seconds"].seconds if "epoch_seconds" in fields else None
            said.epoch_seconds = seconds if seconds and 0 < seconds < math.inf else None


class LogReader:
    def __init__(self, patterns: Sequence[str] = ()) -> None:
        users = UserPatterns(patterns)
        self.problems = users.problems
        self._lines = LineSplitter()
        self._understood = _Understanding(users)
        self._old_chars = 0
        self._old_position: object = None

    def feed(self, data: bytes) -> None:
        for line in self._lines.feed(data):
            self._understood.take(line, whole=True, old_chars=self._old_chars)
            self._old_chars = 0

    def jump(self, head: bytes, *, mid_record: bool) -> None:
        """The next bytes do not follow the last. `head` is how their file starts, if known."""
        self._lines, self._old_chars = LineSplitter(head, mid_line=mid_record), 0
        # A CSV file names its columns once.
        for line in LineSplitter().feed(head)[:1]:
            tables = self._understood.tables
            self._understood.tables = tables.with_header(clean(line)) or tables

    def mark_history(self) -> None:
        """What has been fed so far gives no error, interruption or end."""
        self._old_chars = len(self._lines.unfinished)
        self._old_position = self._ahead(final=False).progress.position
        self._understood.endings = Endings()

    def reading(self, final: bool = False) -> Reading:
        """Includes the unterminated last line; unless `final`, less its last number."""
        understood = self._ahead(final)
        progress, endings = understood.progress, understood.endings
        reading = progress.reading()
        # Hugging Face's Trainer closes with the same words after a signal has stopped it.
        stopped_early = understood.trainer == "huggingface" and progress.bar_is_short
        counted_out = reading.finished and progress.position != self._old_position
        more_to_come = understood.rounds.more_to_come
        return replace(
            reading,
            error=endings.error or (endings.cut_traceback if final else None),
            interrupted=endings.interrupted,
            recovery=endings.recovery,
            finished=(counted_out or (endings.closed and not stopped_early)) and not more_to_come,
            more_to_come=more_to_come,
            trainer=understood.trainer,
        )

    def _ahead(self, final: bool) -> _Understanding:
        if not self._lines.unfinished:
            return self._understood
        ahead = self._understood.copy()
        ahead.take(self._lines.unfinished, whole=final, old_chars=self._old_chars)
        return ahead
