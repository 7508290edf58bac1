"""Expands host ranges in Slurm's bracket notation, such as `rack[1-2]n[01-08,12]`."""

import math
import re
from itertools import product

_BRACKETS = re.compile(r"\[([^\[\]]*)\]")


class TooManyHostsError(ValueError):
    """A pattern stands for more hosts than the caller allows."""


def expand_pattern(pattern: str, max_hosts: int) -> list[str]:
    """Return the names that one pattern stands for. The last bracket varies fastest.

    Numbers are padded with zeros to the width of the range's first number. A falling range is
    empty. Text outside brackets is copied unchecked, so the caller validates the names.

    Raises `TooManyHostsError` before building any name, and ValueError for a non-numeric range.
    """
    pieces = _BRACKETS.split(pattern)  # literal text at even positions, brackets at odd ones
    brackets = [[_parse_range(text) for text in _split(piece)] for piece in pieces[1::2]]
    # `len` would overflow on a huge range.
    sizes = [sum(max(0, span.stop - span.start) for span, _ in ranges) for ranges in brackets]
    # Each size is checked too, because one empty bracket makes the product zero.
    if max([math.prod(sizes), *sizes]) > max_hosts:
        raise TooManyHostsError(f"{pattern!r} stands for more than {max_hosts} hosts")
    choices = [[piece] for piece in pieces]
    choices[1::2] = [
        [str(number).zfill(width) for span, width in ranges for number in span]
        for ranges in brackets
    ]
    return ["".join(parts) for parts in product(*choices)]


def ranges_in(pattern: str) -> list[str]:
    """Return the text of each range, for validation: `1-3` and `7` for `gpu[1-3,7]`."""
    return [text for bracket in _BRACKETS.findall(pattern) for text in _split(bracket)]


def _split(bracket: str) -> list[str]:
    return [text.strip() for text in bracket.split(",")]


def _parse_range(text: str) -> tuple[range, int]:
    """Return the numbers of `08-10` or `7`, and the width to pad them to."""
    first, _, last = text.partition("-")
    return range(int(first), int(last or first) + 1), len(first)
