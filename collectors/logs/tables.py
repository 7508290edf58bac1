"""Rows whose names are only in a header: CSV and printed tables."""

import re
from dataclasses import dataclass, replace

from collectors.logs.labels import Role, read_label

_MOST_HEADERS = 4
_BORDERS = " \t|│┃#!"
_SEPARATORS = [re.compile(each) for each in (",", ";", "\t", "[|│┃]", r"\s{2,}", r"\s+")]
_COUNTER = re.compile(r"epoch|step|iter|batch", re.IGNORECASE)
_FIGURE = re.compile(r"(?<![^\s,;|\[(])[-+]?\d")
_NUMERIC = re.compile(r"[-+]?(?:\.?\d[\w.:/%+, -]{0,30}|nan|inf)", re.IGNORECASE)
_DECIMAL_COMMA = re.compile(r"-?\d++,\d++(?:e[-+]?\d++)?", re.IGNORECASE)
_NAME_AND_VALUE = re.compile(r"\s*+[|│]([^|│]++)[|│]([^|│]++)[|│]\s*+")


@dataclass(frozen=True)
class _Header:
    separator: re.Pattern[str]
    names: tuple[str, ...]
    evaluation: bool


@dataclass(frozen=True)
class Tables:
    headers: tuple[_Header, ...] = ()

    def with_header(self, line: str, *, evaluation: bool = False) -> "Tables | None":
        """None if the line is no header. `evaluation`: the table stands under such a heading."""
        if not _COUNTER.search(line) or "=" in line or ": " in line or _FIGURE.search(line):
            return None
        found = []
        for separator in _SEPARATORS:
            names = _cells(line, separator)
            if len(names) < 2 or any(_NUMERIC.fullmatch(name) for name in names):
                continue
            roles = {read_label(name[-40:]).role for name in names}
            prose = separator is _SEPARATORS[-1] and Role.LOSS not in roles
            if roles & {Role.STEP, Role.EPOCH} and not prose:
                found.append(_Header(separator, names, evaluation))
        return replace(self, headers=(*found, *self.headers)[:_MOST_HEADERS]) if found else None

    def labelled(self, line: str) -> str:
        """A row, with each value after its name. Any other line is left as it is."""
        for header in self.headers:
            cells = _cells(line, header.separator)
            if len(cells) != len(header.names):
                continue
            numbers = sum(bool(_NUMERIC.fullmatch(cell)) for cell in cells)
            if numbers < 2 or numbers * 2 <= sum(map(bool, cells)):
                continue
            if header.separator.pattern == ";":
                cells = tuple(
                    cell.replace(",", ".") if _DECIMAL_COMMA.fullmatch(cell) else cell
                    for cell in cells
                )
            pairs = zip(header.names, cells, strict=True)
            row = " | ".join(f"{name}: {cell}" for name, cell in pairs if cell)
            return f"validation | {row}" if header.evaluation else row
        if pair := _NAME_AND_VALUE.fullmatch(line):
            return f"{pair[1].strip()}: {pair[2].strip()}"
        return line


def _cells(line: str, separator: re.Pattern[str]) -> tuple[str, ...]:
    borders = " #" if separator.pattern == "\t" else _BORDERS
    cells = (cell.strip(' "') for cell in separator.split(line.strip(borders)))
    return tuple(cell for cell in cells if cell != "#")
