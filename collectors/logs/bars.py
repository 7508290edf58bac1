"""Recognises progress bars: those of tqdm, Rich and Keras, and their imitations."""

import re
from dataclasses import dataclass

from collectors.common.copying import copy_with
from collectors.logs.fields import as_count, as_number

# A count, perhaps scaled: `30`, `1.2k` or `4.5G`. Only k and M are applied to the value.
_AMOUNT = r"(?P<{0}>\d{{1,18}}(?:\.\d{{1,3}})?)(?P<{0}_scale>[kM])?[GT]?"
_DONE, _TOTAL = _AMOUNT.format("done"), _AMOUNT.format("total")
_BAR_CHAR = "[━╸╺─█▏▎▍▌▋▊▉░]"
_TQDM_START = r"(?:(?:\d{1,3}%)?\|[^|]{0,300}+\||\d{1,3}%)"
# The times and rate after tqdm's count: ` [00:05<00:09,  6.37it/s`.
_TQDM_END = r" \[[\d:]{4,12}(?:<[\d:?]{1,12})?(?:, +(?P<rate>[^,\]]{1,30}))?"
# The same up to the closing bracket. The postfix may hold brackets of its own: `lr=[0.001]`.
_TQDM_BRACKET = re.compile(
    r" \[[\d:]{4,12}+(?:<[\d:?]{1,12}+)?, +[\d.?]++ ?[A-Za-z]*+/(?:[^\[\]]++|\[[^\[\]]*+\])*+\]"
    r"(?! ?[,|-] )"  # a custom layout goes on after the bracket
)
_TQDM_SIGN = re.compile(r" \[[\d:]{4}")
# For speed, each style is tried only on lines that have the sign paired with it. A sign starts with
# fixed characters, which a search finds several times faster.
_STYLES = [
    # tqdm: `33%|███▎      | 30/90 [00:05<00:09,  6.37it/s]`, or with no width, `33% 30/90 [00:05`
    (_TQDM_SIGN, re.compile(rf"{_TQDM_START} *+{_DONE}/(?:{_TOTAL}|\?){_TQDM_END}")),
    # tqdm through a logger: `Progress on: 2.30kit/50.0kit rate:1.7it/s`
    (
        re.compile("it rate:"),
        re.compile(rf"Progress on: {_DONE}it/{_TOTAL}it (?P<logged>rate:)"),
    ),
    # tqdm with no total: `30it [00:05,  6.37it/s]`
    (_TQDM_SIGN, re.compile(rf"(?<![\w./]){_DONE}(?:it|batch|step|ba|B| examples){_TQDM_END}")),
    # Keras: `469/469 [======] - 12s 26ms/step - loss: 0.13` or `10/10 - 2s - 217ms/step`
    (
        re.compile(r" (?:ETA: |\d++s)"),
        re.compile(
            rf"(?<![\w./]){_DONE}/(?:{_TOTAL}|Unknown) (?:\[[=>.]++\] - |{_BAR_CHAR}++ |- )?"
            r"(?:ETA: [\d:]++s?|(?P<seconds>\d{1,7})s(?: -)?"
            r"(?: \d++[mun]?s/(?:step|epoch|sample))?)"
            r"(?= - | *+$)"
        ),
    ),
    # Rich: `━━━━━━━━━━━━━━━━ 12/12 0:00:01`
    (
        re.compile(_BAR_CHAR),
        re.compile(
            rf"(?:\d{{1,3}}% )?(?<!{_BAR_CHAR}){_BAR_CHAR}{{5,}}+ ++{_DONE}/(?:{_TOTAL}|--)"
        ),
    ),
]


@dataclass(frozen=True)
class Bar:
    """One drawing of a progress bar."""

    title: str  # the text before the bar, such as `Epoch 2`
    done: int
    total: int | None
    unit: str  # from the rate: `it` for `6.37it/s`
    rest: str  # the postfix, and whatever was printed onto the bar's end
    seconds: float | None  # how long the bar took, which only a full Keras bar shows
    logged: bool = False  # a logger prints it now and then, with rounded counts


_EMPTY_BAR = Bar("", 0, None, "", "", None)  # copying it is faster than making a new one


def find_bar(line: str) -> Bar | None:
    """Return the progress bar in the line, or None if there is none."""
    match = _search(line)
    return _bar_of(match) if match else None


def locate_bar(line: str) -> tuple[re.Pattern[str], int] | None:
    """Return the style and the start of the line's bar. They hold for any line of its shape."""
    match = _search(line)
    return (match.re, match.start()) if match else None


def bar_at(line: str, style: re.Pattern[str], start: int) -> Bar | None:
    """As `find_bar`, given what `locate_bar` has returned."""
    match = style.match(line, start)
    return _bar_of(match) if match else None


def _search(line: str) -> re.Match[str] | None:
    for sign, style in _STYLES:
        if sign.search(line) and (match := style.search(line)):
            return match
    return None


def _bar_of(match: re.Match[str]) -> Bar | None:
    line, parts = match.string, match.groupdict()
    done = int(as_number(parts["done"], parts["done_scale"]))
    total = None
    if parts.get("total"):
        total = as_count(as_number(parts["total"], parts["total_scale"]))
    if as_count(done) is None:
        return None
    return copy_with(
        _EMPTY_BAR,
        title=line[: match.start()].strip(" :"),
        done=done,
        total=total or None,
        unit=_unit_of(parts.get("rate") or ""),
        rest=line[match.end() :],
        seconds=float(parts["seconds"]) if parts.get("seconds") and done == total else None,
        logged="logged" in parts,
    )


def split_after_bars(line: str) -> list[str]:
    """Split a line after each tqdm bar that has more text behind it.

    A bar does not end its line, so whatever is printed next lands on the bar's end.
    """
    pieces, start = [], 0
    while (bar := _TQDM_BRACKET.search(line, start)) and line[bar.end() :].strip():
        pieces.append(line[start : bar.end()])
        start = bar.end()
    return [*pieces, line[start:]]


def _unit_of(rate: str) -> str:
    """Return `it` for `6.37it/s` or `2.35s/it`, and `B` for `12.3MB/s`."""
    return rate.lstrip("0123456789.?kMG ").replace("s/", "", 1).removesuffix("/s").strip()
