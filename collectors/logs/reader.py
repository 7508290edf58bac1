"""Turns a text log's bytes into a `Reading`, by passing each line through the parsers."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from collectors.common.copying import copy_with
from collectors.logs.bars import split_after_bars
from collectors.logs.endings import Endings, is_routine
from collectors.logs.fields import as_count, read_fields
from collectors.logs.figures import LARGEST_EPOCH, USER_PATTERN_PRIORITY, Count, Statement
from collectors.logs.lines import (
    CURSOR_UP,
    MAX_LINE_CHARS,
    LineSplitter,
    clean,
    without_last_number,
)
from collectors.logs.patterns import UserPatterns
from collectors.logs.progress import Progress
from collectors.logs.reading import Reading, Trainer
from collectors.logs.rounds import Rounds, names_a_round
from collectors.logs.shapes import by_shape
from collectors.logs.statement import read_statement, reader_for
from collectors.logs.tables import Tables

# Output that identifies a trainer: `{'loss': 2.5, 'learning_rate': 0.001}` for Hugging Face, and
# `TPU available: False` or `v_num=0` for Lightning.
_TRAINERS: dict[Trainer, re.Pattern[str]] = {
    "huggingface": re.compile(
        r"\{'loss': .{0,200}'learning_rate': |\{'(?:eval_loss|train_runtime)': "
        r"|Num update steps per epoch|JIT checkpoint|\[INFO\|trainer\.py"
    ),
    "lightning": re.compile(r"TPU available: |v_num[=:]|`Trainer\.fit` stopped"),
}


def _trainer_in(line: str) -> Trainer | None:
    return next((name for name, sign in _TRAINERS.items() if sign.search(line)), None)


class _RoutineLine(NamedTuple):
    """A shape of line that can report figures, and nothing else that a log's state would note."""

    read: Callable[[str, bool], Statement]
    trainer: Trainer | None
    may_be_a_message: bool  # unless it advances training


@by_shape
def _as_routine(shape: str) -> _RoutineLine | None:
    if (
        not shape.strip()
        or shape.count("{") > shape.count("}")
        or not is_routine(shape, is_progress=True)
        or names_a_round(shape)
        or len(split_after_bars(shape)) > 1
        or Tables().with_header(shape)
    ):
        return None
    may_be_a_message = not is_routine(shape, is_progress=False)
    return _RoutineLine(reader_for(shape), _trainer_in(shape), may_be_a_message)


def _is_nested(raw: str) -> bool:
    """Return whether the line is a nested bar, after which tqdm moves the cursor back up."""
    return CURSOR_UP in raw and (raw.rstrip().endswith(CURSOR_UP) or f"]{CURSOR_UP}" in raw)


class _LogState:
    """Everything that has been learnt from the lines so far."""

    def __init__(self, patterns: UserPatterns) -> None:
        self.progress = Progress()
        self.endings = Endings()
        self.rounds = Rounds()
        self.tables = Tables()
        self.trainer: Trainer | None = None
        self._patterns = patterns
        self._matched_groups: frozenset[str] = frozenset()

    def copy(self) -> "_LogState":
        """Return a copy that can read a line without changing this state."""
        clone = copy_with(self)
        clone.progress, clone.endings = self.progress.copy(), copy_with(self.endings)
        clone.rounds = copy_with(self.rounds)
        return clone

    def take(self, raw: str, *, whole: bool, history_chars: int) -> None:
        """Read one line. `whole` is false if the rest of the line may not have been written yet.

        The first `history_chars` characters give no error, interruption or end (see
        `LogReader.mark_history`).
        """
        line = clean(raw)
        is_whole = whole and len(raw) < MAX_LINE_CHARS
        # An unfinished bar is the usual last line. It ends in a bracket, so it lacks no digits.
        if is_whole or (line.endswith("]") and "%|" in line):
            is_custom = self.tables.headers or self._patterns.in_use or self._matched_groups
            if not (is_custom or history_chars) and (routine := _as_routine(line)):
                statement = routine.read(line, _is_nested(raw))
                if not whole:
                    statement.epoch_seconds = None
                self._take_routine(line, routine, statement)
                return
        if not line.strip():
            return
        # A flushed buffer can end inside a dict, with a bar's redraw straight after it:
        # `{'loss': '1` and then the bar. The last number of such a line may lack digits.
        cut = not is_whole or line.count("{") > line.count("}")
        text = without_last_number(line) if cut else line
        heading = self.progress.under_evaluation_heading
        if not cut and (tables := self.tables.with_header(line, evaluation=heading)):
            self.tables, statements = tables, [Statement()]
        else:
            statements = [
                read_statement(piece, self.tables, nested=_is_nested(raw))
                for piece in split_after_bars(text)
            ]
        if (found := self._patterns.search(text)) or self._matched_groups:
            for statement in statements:
                self._apply_user_patterns(statement, found if statement is statements[-1] else {})
        if not whole:
            statements[-1].epoch_seconds = None  # `1m` may yet become `1m 30s`
        self.rounds.take(text, trained=self.progress.begun)
        self._advance(statements)
        was_closed = self.endings.closed
        self.endings.take(
            clean(raw[history_chars:]) if history_chars else line, trained=self.progress.begun
        )
        if self.endings.closed and not was_closed:
            self.rounds.clear_announcement()
        self.trainer = self.trainer or _trainer_in(line)

    def _take_routine(self, line: str, routine: _RoutineLine, statement: Statement) -> None:
        """Do what the rest of `take` would, leaving out all that the line's shape rules out."""
        moved = self._advance([statement])
        if (routine.may_be_a_message and not moved) or not self.endings.skip_routine(line):
            self.endings.take(line, trained=self.progress.begun)
        self.trainer = self.trainer or routine.trainer

    def _advance(self, statements: list[Statement]) -> bool:
        """Apply one line's statements, and return whether training has advanced."""
        before = self.progress.position
        for statement in statements:
            self.progress.take(statement)
        if (position := self.progress.position) == before:
            return False
        if self.endings.stop and _went_back(before, position):
            self.endings.note_new_attempt()
        self.endings.progressed(by_bar=self.progress.led_by_bar)
        self.rounds.clear_announcement()
        return True

    def _apply_user_patterns(self, statement: Statement, found: Mapping[str, str]) -> None:
        """Override the statement with the text that the user's patterns `found`, by group name.

        Once a group such as `loss` has matched, the built-in parser's value for it is ignored on
        every later line.
        """
        fields = {group: read[0] for group, text in found.items() if (read := read_fields(text))}
        values = {group: field.value for group, field in fields.items()}
        self._matched_groups = self._matched_groups.union(values)
        if values:
            statement.evaluation = statement.summary = False
        total = as_count(values.get("total_steps", math.nan)) or None
        if "step" in self._matched_groups:
            step = as_count(values.get("step", math.nan))
            if step is None:
                # On a line that no pattern matched, the built-in parser's count is side work.
                if not values and statement.side is None:
                    statement.side = statement.count
                statement.count = None
            else:
                statement.count = Count("pattern", USER_PATTERN_PRIORITY, step, total)
                statement.side = None
        if total:
            self.progress.users_total = total
        if "epoch" in self._matched_groups:
            epoch = values.get("epoch", math.nan)
            statement.epoch = epoch if 0 <= epoch <= LARGEST_EPOCH else None
            statement.epoch_sure = True
        if "loss" in self._matched_groups:
            statement.loss, statement.loss_rank = values.get("loss"), USER_PATTERN_PRIORITY
            statement.says_training = True
        if "epoch_seconds" in self._matched_groups:
            seconds = fields["epoch_seconds"].seconds if "epoch_seconds" in fields else None
            statement.epoch_seconds = seconds if seconds and 0 < seconds < math.inf else None


def _went_back(
    before: tuple[int | None, float | None, str], after: tuple[int | None, float | None, str]
) -> bool:
    """Whether training is at an earlier epoch and step than it was, as after a resume."""
    return (after[1] or 0, after[0] or 0) < (before[1] or 0, before[0] or 0)


class LogReader:
    """An incremental parser for one text log. It is fed bytes and does no I/O.

    `patterns` are the user's regular expressions. `problems` explains any that are not in use.
    """

    def __init__(self, patterns: Sequence[str] = ()) -> None:
        user_patterns = UserPatterns(patterns)
        self.problems = user_patterns.problems
        self._lines = LineSplitter()
        self._state = _LogState(user_patterns)
        self._history_chars = 0
        self._history_position: object = None

    def feed(self, data: bytes) -> None:
        """Parse the log's next bytes, which may end anywhere in a line."""
        for line in self._lines.feed(data):
            self._state.take(line, whole=True, history_chars=self._history_chars)
            self._history_chars = 0

    def jump(self, head: bytes, *, mid_record: bool) -> None:
        """Prepare for bytes that do not follow the last ones, after a skip or in a new file.

        `head` is the start of the file, if known. `mid_record` discards the first, partial line.
        """
        self._lines, self._history_chars = LineSplitter(head, mid_line=mid_record), 0
        # A CSV file names its columns only on its first line, which may have been skipped.
        for line in LineSplitter().feed(head)[:1]:
            tables = self._state.tables
            self._state.tables = tables.with_header(clean(line)) or tables

    def mark_history(self) -> None:
        """Treat all that was fed so far as old: its progress counts, but not how it ended.

        An error, interruption or end in that part may belong to an earlier run.
        """
        self._history_chars = len(self._lines.unfinished)
        self._history_position = self._state_with_last_line(final=False).progress.position
        self._state.endings = Endings()

    def reading(self, final: bool = False) -> Reading:
        """Return the current reading, which includes the unterminated last line.

        Unless `final`, that line's last number is ignored, because it may lack digits.
        """
        state = self._state_with_last_line(final)
        progress, endings = state.progress, state.endings
        reading = progress.reading()
        # Hugging Face's Trainer prints its usual summary even after a signal has stopped it.
        stopped_early = state.trainer == "huggingface" and progress.bar_is_unfinished
        reached_total = reading.finished and progress.position != self._history_position
        closed = endings.closed or (endings.weakly_closed and progress.may_be_at_end)
        more_to_come = state.rounds.more_to_come
        return copy_with(
            reading,
            error=endings.error or (endings.cut_traceback if final else None),
            interrupted=endings.interrupted,
            recovery=endings.recovery,
            finished=(reached_total or (closed and not stopped_early)) and not more_to_come,
            more_to_come=more_to_come,
            trainer=state.trainer,
            stop=endings.stop,
            messages=endings.messages,
        )

    def _state_with_last_line(self, final: bool) -> _LogState:
        """Return the state plus the unterminated line, on a copy because the line may grow."""
        if not self._lines.unfinished:
            return self._state
        state = self._state.copy()
        state.take(self._lines.unfinished, whole=final, history_chars=self._history_chars)
        return state
