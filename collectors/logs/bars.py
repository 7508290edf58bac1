"""Recognising progress bars: tqdm's, Rich's, Keras's and their imitations."""

import re
from dataclasses import dataclass

from collectors.logs.fields import as_count, as_number

_AMOUNT = r"(?P<{0}>\d{{1,18}}(?:\.\d{{1,3}})?)(?P<{0}_scale>[kM])?[GT]?"
_DONE, _TOTAL = _AMOUNT.format("done"), _AMOUNT.format("total")
_RULE = "[━╸╺─█▏▎▍▌▋▊▉░]"
_TQDM_END = r" \[[\d:]{4,12}(?:<[\d:?]{1,12})?(?:, +(?P<rate>[^,\]]{1,30}))?"
_STYLES = [
    (" [", re.compile(rf"(?:\d{{1,3}}%)?\|[^|]{{0,300}}+\| *+{_DONE}/(?:{_TOTAL}|\?){_TQDM_END}")),
    (" [", re.compile(rf"(?<![\w./]){_DONE}(?:it|batch|step|ba|B| examples){_TQDM_END}")),
    (
        "/",
        re.compile(
            rf"(?<![\w./]){_DONE}/(?:{_TOTAL}|Unknown) (?:\[[=>.]++\] - |{_RULE}++ |- )?"
            r"(?:ETA: [\d:]++s?|(?P<seconds>\d{1,7})s(?: -)?"
            r"(?: \d++[mun]?s/(?:step|epoch|sample))?)"
            r"(?= - | *+$)"
        ),
    ),
    ("/", re.compile(rf"(?:\d{{1,3}}% )?(?<!{_RULE}){_RULE}{{5,}}+ ++{_DONE}/(?:{_TOTAL}|--)")),
]


@dataclass(frozen=True)
class Bar:
    title: str
    done: int
    total: int | None
    unit: str
    rest: str  # the postfix, and whatever was printed onto the bar's end
    seconds: float | None  # how long it took, where a full bar says so


def find_bar(line: str) -> Bar | None:
    for clue, style in _STYLES:
        if clue not in line or not (match := style.search(line)):
            continue
        parts = match.groupdict()
        done = int(as_number(parts["done"], parts["done_scale"]))
        total = parts.get("total") and as_count(as_number(parts["total"], parts["total_scale"]))
        if as_count(done) is None:
            return None
        return Bar(
            title=line[: match.start()].strip(" :"),
            done=done,
            total=total or None,
            unit=(parts.get("rate") or "")
            .lstrip("0123456789.?kMG ")
            .replace("s/", "", 1)
            .removesuffix("/s")
            .strip(),
            rest=line[match.end() :],
            seconds=float(parts["seconds"]) if parts.get("seconds") and done == total else None,
        )
    return None
