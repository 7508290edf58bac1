"""Reads CSV files and printed tables, whose numbers are named only in a header."""

import csv
import re
from contextlib import suppress
from dataclasses import dataclass, field, replace

from collectors.logs.cells import decimal_marks, plain_number
from collectors.logs.labels import Role, read_label
from collectors.logs.prefixes import without_time_and_level

_MAX_HEADERS = 4
_BORDERS = " \t|│┃#!"
_SEPARATORS = [re.compile(pattern) for pattern in (",", ";", "\t", "[|│┃]", r"\s{2,}", r"\s+")]
# A header names a counter and holds no number: `epoch,step,train_loss`.
_COUNTER_NAME = re.compile(r"epoch|step|iter|batch", re.IGNORECASE)
_NUMBER_START = re.compile(r"(?<![^\s,;|\[(])[-+]?\d")
# A cell that holds a value: `0.52`, `4/120`, `7.42G`, `01:12` or `nan`.
_NUMERIC = re.compile(r"[-+]?(?:[.,]?\d[\w.:/%+,'\u2019\s-]{0,30}|nan|inf)", re.IGNORECASE)
_FRACTION = re.compile(r"\d{1,9}/\d{1,9}")
# A row of a two-column table, as Stable-Baselines3 prints: `| value_loss | 51.2 |`.
_NAME_AND_VALUE = re.compile(r"\s*+[|│]([^|│]++)[|│]([^|│]++)[|│]\s*+")


@dataclass(frozen=True)
class _Header:
    """A header line's column names, as one separator splits them."""

    separator: re.Pattern[str]
    names: tuple[str, ...]
    evaluation: bool  # the table stands under an evaluation's heading
    counts: tuple[bool, ...]  # whether each column holds a step, and so a whole number
    marks: set[str] = field(default_factory=set, compare=False)  # the decimal marks seen in rows
    # The columns in which a row has had a fraction, such as `4/120`. The ways to split one header
    # line share this set.
    fractions: set[int] = field(default_factory=set, compare=False)

    def fits(self, cells: tuple[str, ...]) -> bool:
        """Return whether the cells are a row of this table, and not of another as wide."""
        numbers = sum(bool(_NUMERIC.fullmatch(cell)) for cell in cells)
        # A row has at least two numbers, and numbers fill most of its non-empty cells.
        if numbers < 2 or numbers * 2 <= sum(map(bool, cells)):
            return False
        fractions = {index for index, cell in enumerate(cells) if _FRACTION.fullmatch(cell)}
        if any(cells[index] for index in self.fractions - fractions if index < len(cells)):
            return False
        self.fractions.update(fractions)
        return True

    def plain_numbers(self, cells: tuple[str, ...]) -> list[str]:
        """Return a row's cells with each number in plain form, and those in doubt left empty."""
        in_row = decimal_marks(cells)
        self.marks.update(in_row)
        marks = in_row or self.marks
        return [
            plain_number(cell, self._decimal_mark(cell, marks, is_count), is_count=is_count)
            for cell, is_count in zip(cells, self.counts, strict=True)
        ]

    def _decimal_mark(self, cell: str, seen: set[str], is_count: bool) -> str | None:
        """Return the decimal mark that applies to a cell, or None if it cannot be told."""
        if len(seen) == 1:
            return next(iter(seen))
        if self.separator.pattern == ";" and is_count:
            return ","
        if "," not in cell:
            return "."
        if seen or self.separator.pattern == "\t":
            return None
        return "," if self.separator.pattern == ";" else "."


@dataclass(frozen=True)
class Tables:
    """The table headers that were last seen in a log, newest first."""

    headers: tuple[_Header, ...] = ()

    def with_header(self, line: str, *, evaluation: bool = False) -> "Tables | None":
        """Return a copy that also knows this header, or None if the line is not a header.

        `evaluation` means that the table stands under a heading such as `Validation`.
        """
        line = without_time_and_level(line)
        if (
            "=" in line
            or ": " in line
            or _NUMBER_START.search(line)
            or not _COUNTER_NAME.search(line)
        ):
            return None
        found = []
        fractions: set[int] = set()
        for separator in _SEPARATORS:
            names = _cells(line, separator)
            if len(names) < 2 or any(_NUMERIC.fullmatch(name) for name in names):
                continue
            roles = [read_label(name[-40:]).role for name in names]
            # Any sentence splits at single spaces, so such a header must also name a loss.
            prose = separator is _SEPARATORS[-1] and Role.LOSS not in roles
            if (Role.STEP in roles or Role.EPOCH in roles) and not prose:
                counts = tuple(role is Role.STEP for role in roles)
                found.append(_Header(separator, names, evaluation, counts, fractions=fractions))
        return replace(self, headers=(*found, *self.headers)[:_MAX_HEADERS]) if found else None

    def labelled(self, line: str) -> str:
        """Return a table row with each value after its name. Other lines are returned unchanged.

        Under the header `step,loss`, the row `500,1.91` becomes `step: 500 | loss: 1.91`.
        """
        bare = without_time_and_level(line) if self.headers else line
        for header in self.headers:
            cells = _cells(bare, header.separator)
            if len(cells) != len(header.names) or not header.fits(cells):
                continue
            pairs = zip(header.names, header.plain_numbers(cells), strict=True)
            row = " | ".join(f"{name}: {cell}" for name, cell in pairs if cell)
            return f"validation | {row}" if header.evaluation else row
        if self.headers and len(cells := tuple(bare.split())) > 2 and _FRACTION.fullmatch(cells[0]):
            # The row has too few or too many cells, so only its first is certain of its name.
            header = self.headers[0]
            if not header.evaluation and all(_NUMERIC.fullmatch(cell) for cell in cells):
                return f"{header.names[0]}: {cells[0]}"
        if pair := _NAME_AND_VALUE.fullmatch(line):
            return f"{pair[1].strip()}: {pair[2].strip()}"
        return line


def _cells(line: str, separator: re.Pattern[str]) -> tuple[str, ...]:
    # In a tab-separated row, a leading or trailing tab marks an empty cell and must stay.
    borders = " #" if separator.pattern == "\t" else _BORDERS
    line = line.strip(borders)
    fields = separator.split(line)
    if '"' in line and separator.pattern in (",", ";", "\t"):
        with suppress(csv.Error):
            fields = next(csv.reader([line], delimiter=separator.pattern, skipinitialspace=True))
    cells = (cell.strip(' "') for cell in fields)
    return tuple(cell for cell in cells if cell != "#")
