"""Rewrites the numbers in a table's cells without thousands separators, and with a decimal point.

`1,400` and `1.400` can each be 1400 or 1.4. The table's other numbers usually show which.
"""

import re
from collections.abc import Iterable

# A cell of digits and separators. The groups are its sign, those characters and its exponent.
_NUMBER = re.compile(r"([-+]?)([\d.,][\d.,'\u2019\s]*+)(e[-+]?\d++|%)?", re.IGNORECASE)
_AMBIGUOUS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
# By decimal mark: a number whose whole part may be grouped, as in `1,400`, `1 400` or `1,40,000`.
_SPELLINGS = {
    mark: re.compile(
        rf"(\d*|[1-9]\d{{0,2}}(?:[{other}'\u2019\s]\d{{2,3}})*[{other}'\u2019\s]\d{{3}})"
        rf"(?:[{mark}](\d+))?"
    )
    for mark, other in (".,", ",.")
}


def decimal_marks(cells: Iterable[str]) -> set[str]:
    """Return the decimal marks of the cells that can be read in only one way."""
    marks = set()
    for cell in cells:
        if (number := _NUMBER.fullmatch(cell)) and not _AMBIGUOUS.fullmatch(cell):
            fitting = [mark for mark in _SPELLINGS if _SPELLINGS[mark].fullmatch(number[2].strip())]
            if len(fitting) == 1:
                marks.add(fitting[0])
    return marks


def plain_number(cell: str, decimal_mark: str | None, *, is_count: bool) -> str:
    """Return the cell's number in plain form, or "" if it is in doubt. Other cells are unchanged.

    `decimal_mark` is the table's, if known. `is_count` says that the column holds whole numbers.
    """
    if cell.isdecimal() or not (number := _NUMBER.fullmatch(cell)):
        return cell
    marks = ".,"
    if _AMBIGUOUS.fullmatch(cell):
        # Only a table that uses decimal points can write a count as `100.000`.
        if is_count and ("," in cell or decimal_mark != "."):
            return cell.replace(",", "").replace(".", "")
        marks = decimal_mark or ""
    for mark in marks:
        if parts := _SPELLINGS[mark].fullmatch(number[2].strip()):
            whole = re.sub(r"\D", "", parts[1]) or "0"
            return f"{number[1]}{whole}{f'.{parts[2]}' if parts[2] else ''}{number[3] or ''}"
    return cell if cell.removesuffix(".").isdecimal() else ""
