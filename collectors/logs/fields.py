"""Finding the labelled numbers in a line, be it prose, JSON or a printed dict."""

import math
import re
from dataclasses import dataclass

from collectors.logs.labels import Label, read_label

_MOST_LABEL_CHARS = 100
_MOST_FIELDS = 80
_LARGEST_COUNT = 2**63 - 1

_GROUPED = r"[1-9]\d{0,2}(?:(?:,\d{3}){1,6}(?![\d.])|(?:_\d{3}){1,6}(?!\d|\.\d))"
_FIELD = re.compile(
    r"(?:(?<![\w.@])(?<![\w]-)|(?<=epoch)|(?<=step)|(?<=iter)|(?<=\.\.\.))"
    r"(?:(?P<clock>\d{1,3}:\d\d(?::\d\d)?(?:[.,]\d{1,9})?(?![\d/]))"
    rf"|(?P<value>{_GROUPED}|[-+]?(?:\d++(?:\.\d++)?|\.\d++)(?:e[-+]?\d{{1,3}})?"
    r"|[-+]?(?:nan|inf|infinity)\b(?! [a-z]+s\b))(?P<scale>(?-i:[kKM])\b)?"
    rf"(?:(?: {{0,12}}/ {{0,12}}| of | out of )(?P<total>{_GROUPED}|\d++(?:\.\d++)?)"
    r"(?P<total_scale>(?-i:[kKM])\b)?)?)",
    re.IGNORECASE | re.ASCII,
)
# Dates, and files' names such as epoch=3-step=500.ckpt, only look like progress.
_DATE = re.compile(
    r"(?<!\d)(?:\d{4}[-/]\d\d[-/]\d\d[T_]?|\d\d/\d\d/\d{2,4}|\d\d/\d\d(?= \d\d:\d\d:\d\d))"
)
_FILE = re.compile(
    r"(?<![^\s'\"(\[])(?:\.{0,2}/[A-Za-z][^\s'\"]*+"
    r"|[^\s'\"(\[]{1,200}\.(?:ckpt|pth?|py|safetensors|h5|keras|bin|tar|pkl|npz|png|json)\b)"
)
# Layouts that do not put a name and then its number: prose, ESPnet's and torchtune's. Each is
# tried only on lines that hold its clue.
_REWRITES = [
    (clue, re.compile(layout), usual)
    for clue, layout, usual in (
        ("for ", r"[Tt]ime (?:taken )?for (?:1|one|this|the) epoch(?! \d+:)", "epoch time"),
        ("", r"(?<![^\s\[])([Ee]poch|[Ss]tep|[Ii]ter)[-_](?=\d++[\s\]:,/])", r"\1 "),
        ("fter ", r"\b[Aa]fter (\d{1,18}) (?:training )?(step|iteration|epoch)s\b", r"at \2 \1"),
        ("epoch", r"\b(\d{1,9}(?:/\d{1,9})?)epoch\b", r"epoch \1 "),
        ("batch", r"\b\d{1,9}-(\d{1,9})batch\b", r" batch \1"),
        ("|Loss", r"^(\d{1,9})\|\d{1,18}\|(?=Loss)", r"epoch \1 | "),
    )
]
_DURATION_PART = re.compile(
    r"(?: and|,|:)? ?(\d{1,9}(?:\.\d{1,20})?) ?(?:[(\[](?=[A-Za-z]{1,7}[)\]]))?"
    r"([hms]|(?i:days?|hours?|hrs?|min(?:ute)?s?|sec(?:ond)?s?))"
    r"(?![a-z])(?! ?/ ?(?!epoch)[a-z])"
)
_SMALL_UNIT = re.compile(r" ?(?:[(\[]?(?:[mµun]s(?:ecs?)?\b|milli|micros)|%)")
_OTHER_UNIT = re.compile(rf"{_SMALL_UNIT.pattern}| ?(?:s|sec)? ?/ ?[a-z]")
_UNIT_S = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_SCALE = {"k": 1e3, "K": 1e3, "M": 1e6}


@dataclass(slots=True)
class Field:
    label: Label
    before: str
    value: float
    total: int | None
    whole: bool  # written as an integer
    clock: bool  # written as 0:01:37; the value is in seconds
    text: str  # the line from this number on, as far as a duration could reach
    length: int

    @property
    def after(self) -> str:
        return self.text[self.length :]

    @property
    def spelled_seconds(self) -> float | None:
        """The duration, if it has units: `41.2s`, `1m 23s`, `2 minutes and 5 seconds`."""
        seconds, position, larger_s = 0.0, 0, math.inf
        while part := _DURATION_PART.match(self.text, position):
            if (unit_s := _UNIT_S[part[2][0].lower()]) >= larger_s:
                break
            larger_s, position = unit_s, part.end()
            seconds += float(part[1]) * unit_s
        return seconds if position else None

    @property
    def has_unit(self) -> bool:
        return self.spelled_seconds is not None or bool(_SMALL_UNIT.match(self.after))

    @property
    def seconds(self) -> float | None:
        if (spelled := self.spelled_seconds) is not None:
            return spelled
        unit_s = self.label.unit_s
        if self.total or _OTHER_UNIT.match(self.after) or unit_s is None:
            return None
        if self.clock:  # under `time (h)`, 1:30 is not a minute and a half
            return self.value if unit_s <= 60 else None
        return round(self.value * unit_s, 9)


def as_count(value: float) -> int | None:
    return int(value) if 0 <= value <= _LARGEST_COUNT and value == int(value) else None


def as_number(digits: str, scale: str | None = None) -> float:
    value = float(digits.replace(",", "").replace("_", ""))
    return round(value * _SCALE[scale], 3) if scale else value


def read_fields(line: str) -> list[Field]:
    line = _FILE.sub("|", _DATE.sub("|", line))
    for clue, layout, usual in _REWRITES:
        if clue in line and layout.search(line):
            line = layout.sub(usual, line)
    fields: list[Field] = []
    position = 0
    for match in _FIELD.finditer(line):
        before = line[max(position, match.start() - _MOST_LABEL_CHARS) : match.start()]
        position = match.end()
        if clock := match["clock"]:
            parts = reversed(clock.replace(",", ".").split(":"))
            value = sum(float(part) * 60.0**place for place, part in enumerate(parts))
        else:
            value = as_number(match["value"], match["scale"])
        total = match["total"] and as_count(as_number(match["total"], match["total_scale"]))
        fields.append(
            Field(
                label=read_label(before),
                before=before,
                value=value,
                total=total or None,
                whole=not clock and (bool(match["scale"]) or "." not in match["value"]),
                clock=bool(clock),
                text=line[match.start() : position + 50],
                length=position - match.start(),
            )
        )
        if len(fields) == _MOST_FIELDS:
            break
    return fields
