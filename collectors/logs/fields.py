"""Finds the numbers in a line of prose, JSON or a printed dict, each with its label."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import islice

from collectors.logs.labels import Label, read_label

Rewrite = Callable[[str], str]

_MAX_LABEL_CHARS = 100
_MAX_FIELDS = 80
_LARGEST_COUNT = 2**63 - 1

# A number with thousands separators: `1,000` or `20_123`.
_GROUPED = r"[1-9]\d{0,2}(?:(?:,\d{3}){1,6}(?![\d.])|(?:_\d{3}){1,6}(?!\d|\.\d))"
# A clock time (`0:01:37`), or a number (`1.5e-3`, `nan`, `1.2k`) with an optional total (`10/500`,
# `3 of 10`). Digits inside a name (`resnet50`, `top-1`, `Acc@5`) are no number, except after a
# counter's name (`epoch3`).
_FIELD = re.compile(
    r"(?=[-+.\d]|nan|inf)"  # only for speed
    r"(?:(?<![\w.@])(?<![\w]-)|(?<=epoch)|(?<=step)|(?<=iter)|(?<=\.\.\.))"
    r"(?:(?P<clock>\d{1,3}:\d\d(?::\d\d)?(?:[.,]\d{1,9})?(?![\d/]))"
    rf"|(?P<value>{_GROUPED}|[-+]?(?:\d++(?:\.\d++)?|\.\d++)(?:e[-+]?\d{{1,3}})?"
    r"|[-+]?(?:nan|inf|infinity)\b(?! [a-z]+s\b))(?P<scale>(?-i:[kKM])\b)?"
    rf"(?:(?: {{0,12}}/ {{0,12}}| of | out of )(?P<total>{_GROUPED}|\d++(?:\.\d++)?)"
    r"(?P<total_scale>(?-i:[kKM])\b)?)?)",
    re.IGNORECASE | re.ASCII,
)
# Dates would be read as numbers or fractions: `2026-03-04`, `04/03/2026`, `03/16 15:47:40`.
_DATE = re.compile(
    r"(?<!\d)(?:\d{4}[-/]\d\d[-/]\d\d[T_]?|\d\d/\d\d/\d{2,4}|\d\d/\d\d(?= \d\d:\d\d:\d\d))"
)
_DATE_SIGN = re.compile(r"[-/]\d\d[-/ ]\d\d")  # much faster to search for
# Paths and file names would be read as progress: `/runs/step_10`, `epoch=3-step=500.ckpt`.
_FILE = re.compile(
    r"(?<![^\s'\"(\[])(?:\.{0,2}/[A-Za-z][^\s'\"]*+"
    r"|[^\s'\"(\[]{1,200}\.(?:ckpt|pth?|py|safetensors|h5|keras|bin|tar|pkl|npz|png|json)\b)"
)
_FILE_SIGN = re.compile(r"[/.][A-Za-z]")
# Rewrites unusual layouts as a name followed by its number. For speed, each is tried only on lines
# that contain its `required_text`.
_REWRITES = [
    (required_text, re.compile(layout), replacement)
    for required_text, layout, replacement in (
        # `Time taken for 1 epoch: 44 secs`
        ("for ", r"[Tt]ime (?:taken )?for (?:1|one|this|the) epoch(?! \d+:)", "epoch time"),
        # `Epoch-3 step_100 loss 0.5`
        *(
            (end, r"(?<![^\s\[])([Ee]poch|[Ss]tep|[Ii]ter)[-_](?=\d++[\s\]:,/])", r"\1 ")
            for end in ("poch-", "poch_", "tep-", "tep_", "ter-", "ter_")
        ),
        # `After 100 steps, the training loss is 1.2`
        ("fter ", r"\b[Aa]fter (\d{1,18}) (?:training )?(step|iteration|epoch)s\b", r"at \2 \1"),
        # `3rd epoch`, `20-th batch`
        *(
            (suffix, rf"(\d{{1,9}}+)-?{suffix}((?i:epoch|step|iter(?:ation)?|batch))\b", r"\2 \1 ")
            for suffix in ("st ", "nd ", "rd ", "th ")
        ),
        # Darknet's step and loss: `100: 4.2, 4.1 avg loss`
        (" avg", r"^ ?(\d{1,9}): (?=\S{1,20}, \S{1,20} avg)", r"step \1 loss "),
        # ESPnet, this and the next: `3epoch:train:101-200batch:`
        ("epoch", r"(\d(?<!\w\d)\d{0,8}(?:/\d{1,9})?)epoch\b", r"epoch \1 "),
        ("batch", r"\b\d{1,9}-(\d{1,9})batch\b", r" batch \1"),
        # MXNet: `Batch [20-40]`
        ("Batch [", r"Batch \[\d{1,9}-(?=\d)", "Batch ["),
        # torchtune's epoch and step: `1|3|Loss: 1.70`
        ("|Loss", r"^(\d{1,9})\|\d{1,18}\|(?=Loss)", r"epoch \1 | "),
    )
]
# One part of a duration: `1m`, ` 23s`, ` and 5 seconds` or `2.5 (min)`. A rate such as `2s/it` is
# not one, but `2s/epoch` is.
_DURATION_PART = re.compile(
    r"(?: and|,|:)? ?(\d{1,9}(?:\.\d{1,20})?) ?(?:[(\[](?=[A-Za-z]{1,7}[)\]]))?"
    r"([hms]|(?i:days?|hours?|hrs?|min(?:ute)?s?|sec(?:ond)?s?))"
    r"(?![a-z])(?! ?/ ?(?!epoch)[a-z])"
)
# Units that rule out a step or an epoch, as in `Step: 61ms` or `Epoch: 50%`.
_SMALL_UNIT = re.compile(r" ?(?:[(\[]?(?:[mµun]s(?:ecs?)?\b|milli|micros)|%)")
# Those units and rates (`2.3 s/it`), none of which is an epoch's duration.
_OTHER_UNIT = re.compile(rf"{_SMALL_UNIT.pattern}| ?(?:s|sec)? ?/ ?[a-z]")
_UNIT_S = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_SCALE = {"k": 1e3, "K": 1e3, "M": 1e6}


@dataclass(slots=True, eq=False)
class Field:
    """One number in a line, with its label and the text around it."""

    label: Label
    before: str  # the text between the previous number and this one
    value: float
    total: int | None  # the 500 in `10/500`
    whole: bool  # written as an integer
    clock: bool  # written as 0:01:37; the value is in seconds
    text: str  # the line from this number on, as far as a duration could reach
    length: int  # how many characters of `text` are the number and its total

    @property
    def after(self) -> str:
        """The text that follows the number and its total."""
        return self.text[self.length :]

    @property
    def spelled_seconds(self) -> float | None:
        """The duration, if it has units: `41.2s`, `1m 23s` or `2 minutes and 5 seconds`."""
        seconds, position, previous_unit_s = 0.0, 0, math.inf
        while part := _DURATION_PART.match(self.text, position):
            if (unit_s := _UNIT_S[part[2][0].lower()]) >= previous_unit_s:
                break
            previous_unit_s, position = unit_s, part.end()
            seconds += float(part[1]) * unit_s
        return seconds if position else None

    @property
    def has_unit(self) -> bool:
        """Whether a unit of time or a percent sign follows the number."""
        return self.spelled_seconds is not None or bool(_SMALL_UNIT.match(self.after))

    @property
    def seconds(self) -> float | None:
        """The number as a duration, or None if it cannot be an epoch's duration.

        The unit follows the number or is in its label (`time (min): 2.5`). The default is seconds.
        """
        if (spelled := self.spelled_seconds) is not None:
            return spelled
        unit_s = self.label.unit_s
        if self.total or _OTHER_UNIT.match(self.after) or unit_s is None:
            return None
        if self.clock:  # under `time (h)`, 1:30 is not a minute and a half
            return self.value if unit_s <= 60 else None
        return round(self.value * unit_s, 9)


def as_count(value: float) -> int | None:
    """Return the value as an int if it is whole, not negative and fits 64 bits, or else None."""
    return int(value) if 0 <= value <= _LARGEST_COUNT and value == int(value) else None


def as_number(digits: str, scale: str | None = None) -> float:
    """Parse a number such as `1,000` or `20_123`, scaled by a suffix of k, K or M."""
    value = float(digits.replace(",", "").replace("_", ""))
    return round(value * _SCALE[scale], 3) if scale else value


def rewritten(line: str) -> tuple[str, list[Rewrite]]:
    """Return the line without dates and file names, and with unusual layouts rewritten.

    Also return the functions that make those changes, in order, to another line of its shape.
    """
    rewrites: list[Rewrite] = []
    for sign, pattern in ((_DATE_SIGN, _DATE), (_FILE_SIGN, _FILE)):
        if sign.search(line) and (spans := [match.span() for match in pattern.finditer(line)]):
            rewrites.append(partial(_blank_out, spans))
            line = rewrites[-1](line)
    for required_text, layout, replacement in _REWRITES:
        if required_text in line and layout.search(line):
            rewrites.append(partial(layout.sub, replacement))
            line = rewrites[-1](line)
    return line, rewrites


def _blank_out(spans: list[tuple[int, int]], line: str) -> str:
    for start, end in reversed(spans):
        line = f"{line[:start]}|{line[end:]}"
    return line


def find_numbers(line: str) -> list[re.Match[str]]:
    """Find the numbers in a `rewritten` line. Each match's groups are `number_of`'s arguments."""
    return list(islice(_FIELD.finditer(line), _MAX_FIELDS))


def number_of(
    clock: str | None,
    digits: str | None,
    scale: str | None,
    total_digits: str | None,
    total_scale: str | None,
) -> tuple[float, int | None]:
    """Return a number's value and its total. A clock time's value is in seconds."""
    if clock:
        parts = reversed(clock.replace(",", ".").split(":"))
        return sum(float(part) * 60.0**place for place, part in enumerate(parts)), None
    total = (as_count(as_number(total_digits, total_scale)) or None) if total_digits else None
    return as_number(digits or "", scale), total


def read_fields(line: str) -> list[Field]:
    """Return the line's numbers in order, ignoring those in dates and file names."""
    line, _ = rewritten(line)
    fields: list[Field] = []
    position = 0
    for match in find_numbers(line):
        clock, digits, scale, total_digits, total_scale = match.groups()
        start, end = match.span()
        before = line[position:start][-_MAX_LABEL_CHARS:]
        position = end
        value, total = number_of(clock, digits, scale, total_digits, total_scale)
        whole = not clock and (bool(scale) or "." not in digits)
        label, text = read_label(before), line[start : end + 50]
        fields.append(Field(label, before, value, total, whole, bool(clock), text, end - start))
    return fields
