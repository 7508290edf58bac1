"""Reads a line by putting its numbers into the statement of an earlier line of the same shape.

This gives exactly what the parser would give, several times faster. It relies on `_traits` making
every distinction between two numbers that the parser makes.
"""

import math
import re
import sys
import threading
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from collectors.common.copying import copy_with
from collectors.logs.fields import (
    Field,
    as_count,
    find_numbers,
    number_of,
    read_fields,
    rewritten,
)
from collectors.logs.figures import LARGEST_EPOCH, Statement
from collectors.logs.labels import Role
from collectors.logs.layouts import MAX_UNNAMED_EPOCHS, MIN_BRACKETED_STEP
from collectors.logs.shapes import by_shape

Parser = Callable[[str, bool], Statement]
_Number = tuple[float, int | None]  # a value and its total

_MAX_TEMPLATES_PER_SHAPE = 12
# Learning costs more than parsing, and is wasted on a kind of line that does not come again. So it
# is done for only one in this many of a shape's lines that have no template.
_LINES_PER_LEARNING = 3
# The parser treats alike all the values that are above one of these, and at most the next.
_LIMITS = (
    -math.inf,
    math.nextafter(0, -1),
    0.0,
    math.nextafter(MIN_BRACKETED_STEP, 0),
    float(MAX_UNNAMED_EPOCHS),
    LARGEST_EPOCH,
    math.nextafter(2**63, 0),  # the largest count
    sys.float_info.max,
)
# The start of `1,000`, which is one number, or of `0,123`, which is two.
_GROUP_START = re.compile(r"(?<![0-9])(?=[0-9]{1,3}[,_][0-9]{3})")
_DIGIT = re.compile("[0-9]")
_learning = threading.Lock()


class _Template(NamedTuple):
    """A statement, and which of a line's numbers are its step, its epoch and its loss."""

    statement: Statement
    step: int | None
    epoch: int | None
    loss: int | None

    def fill(self, numbers: list[_Number]) -> Statement | None:
        """Return the statement with these numbers, or None if the parser must decide."""
        statement = copy_with(self.statement, metrics={})
        if self.step is not None and statement.count:
            done, total = numbers[self.step]
            # In `step 5 batch 5/100`, the step takes the total of the number that equals it.
            for index, (value, its_total) in enumerate(numbers):
                if its_total and value == done and index != self.step:
                    return None
            statement.count = copy_with(statement.count, done=int(done), total=total)
        if self.epoch is not None:
            statement.epoch, statement.total_epochs = numbers[self.epoch]
        if self.loss is not None:
            statement.loss = numbers[self.loss][0]
        return statement


class _Layout:
    """Where the numbers are in the lines of one shape."""

    def __init__(self, line: str) -> None:
        line, self._rewrites = rewritten(line)
        matches = find_numbers(line)
        # For each number: its span if `float` alone can read it, or else the spans of its parts.
        self._numbers = [_spans_of(match) for match in matches]
        ends = [0, *(match.end() for match in matches)]
        labels = ((end, match.start()) for end, match in zip(ends, matches, strict=False))
        # A digit in a label, as in `top5`, is part of its meaning.
        self._labels = [slice(a, b) for a, b in labels if _DIGIT.search(line, a, b)]
        parts = [match.span(name) for match in matches for name in ("clock", "value", "total")]
        self._group_starts = [
            (at, line[at] == "0")
            for at in map(re.Match.start, _GROUP_START.finditer(line))
            if not any(a < at < b for a, b in parts)
        ]

    def read(self, line: str) -> tuple[list[_Number], tuple[object, ...]] | None:
        """Return the line's numbers and traits, or None if its digits give it another layout.

        The traits are all that the parser's choices can depend on, apart from the line's shape.
        """
        for rewrite in self._rewrites:
            line = rewrite(line)
        for at, is_zero in self._group_starts:
            if (line[at] == "0") != is_zero:
                return None
        numbers = [
            (float(line[spans]), None)
            if isinstance(spans, slice)
            else number_of(*[span and line[span] for span in spans])
            for spans in self._numbers
        ]
        return numbers, (bytes(map(_traits, numbers)), *map(line.__getitem__, self._labels))


def _spans_of(match: re.Match[str]) -> slice | tuple[slice | None, ...]:
    if match[0] == match["value"] and "," not in match[0]:
        return slice(*match.span())
    groups = enumerate(match.groups(), start=1)
    return tuple(slice(*match.span(group)) if text else None for group, text in groups)


@dataclass(slots=True)
class _Shape:
    """What is known about the lines of one shape."""

    lines: int = 0  # how many had no template
    layout: _Layout | None = None
    # By the line's traits, and whether it is on a bar. None stands for lines that need the parser.
    templates: dict[tuple[object, bool], _Template | None] = field(default_factory=dict)

    def learn(self, line: str, on_bar: bool, statement: Statement) -> None:
        """Record how the parser has read one of the shape's lines."""
        # Several threads may be here at once, and all must use the same layout.
        with _learning:
            layout = self.layout = self.layout or _Layout(line)
            if (found := layout.read(line)) is None:
                return
            numbers, traits = found
            if (traits, on_bar) in self.templates or not _sources_are_clear(statement, numbers):
                return
            if len(self.templates) >= _MAX_TEMPLATES_PER_SHAPE:
                del self.templates[next(iter(self.templates))]
            self.templates[traits, on_bar] = _template_of(statement, read_fields(line))


@by_shape
def _shape_of(shape: str) -> _Shape | None:
    # `Time for 1 epoch` is rewritten, and `Time for 2 epochs` is not.
    return None if "for 0 epoch" in shape else _Shape()


def read_by_template(line: str, on_bar: bool, parse: Parser) -> Statement:
    """Return what `parse` returns for the line, without calling it if that can be avoided."""
    if (shape := _shape_of(line)) is None:
        return parse(line, on_bar)
    found = shape.layout.read(line) if shape.layout else None
    if found and (template := shape.templates.get((found[1], on_bar))):
        return template.fill(found[0]) or parse(line, on_bar)
    statement = parse(line, on_bar)
    shape.lines += 1
    if shape.lines % _LINES_PER_LEARNING == 0:
        shape.learn(line, on_bar, statement)
    return statement


def _traits(number: _Number) -> int:
    """Return a code that differs between any two numbers that the parser could treat unalike."""
    value, total = number
    of_total = 0 if total is None else 1 + (value <= total) + 2 * (total <= MAX_UNNAMED_EPOCHS)
    return 10 * bisect_left(_LIMITS, value) + 2 * of_total + value.is_integer()


def _figures(statement: Statement) -> tuple[float | None, ...]:
    step = statement.count.done if statement.count else None
    return step, statement.epoch, statement.loss


def _sources_are_clear(statement: Statement, numbers: list[_Number]) -> bool:
    """Whether the step, the epoch and the loss each equal exactly one of the line's numbers."""
    values = [value for value, _ in numbers]
    return all(values.count(each) == 1 for each in _figures(statement) if each is not None)


def _template_of(statement: Statement, fields: list[Field]) -> _Template | None:
    """Return the statement's template, or None if it holds figures that a template cannot fill."""
    values = [number.value for number in fields]
    step, epoch, loss = (None if v is None else values.index(v) for v in _figures(statement))
    others = (statement.side, statement.fraction, statement.bare_number, statement.evaluation_loss)
    if statement.metrics or statement.evaluation or any(each is not None for each in others):
        return None
    if statement.count and step is not None and statement.count.total != fields[step].total:
        return None
    if any(_may_time_the_epoch(number, statement) for number in fields):
        return None
    return _Template(copy_with(statement), step, epoch, loss)


def _may_time_the_epoch(number: Field, statement: Statement) -> bool:
    is_time = number.label.role is Role.TIME
    if statement.count or as_count(statement.epoch if statement.epoch is not None else -1) is None:
        return is_time and number.label.rank > 0
    return is_time or number.spelled_seconds is not None
