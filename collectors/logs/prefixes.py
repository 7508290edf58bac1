"""What loggers and experiment trackers put at the start of a line."""

import re

_MOST_PREFIX_CHARS = 200
_LEVEL = r"(?:TRACE|DEBUG|INFO|SUCCESS|WARN|WARNING|ERROR|CRITICAL)"
_LINE_NUMBER = re.compile(
    r"(?:\(\))?(?::|\()(?<=[a-z\d_>)].)\d{1,5}+\)?(?= *[-|:](?: |$)| *\]|(?<=\)) | +$)"
)
_FUNCTION = re.compile(r"(?<![\w.<>])(?:(?P<module>[\w.]++):)?(?P<function>[a-z_<][\w.>]*+)$")
_LOGGED = re.compile(rf"\b{_LEVEL}\b|\d\d:\d\d:\d\d|__main__|\.py\b")
_BASIC_FORMAT = re.compile(rf"{_LEVEL}:(?:[\w.]++:)?$")  # INFO:root:step:5
_HAS_FIGURE = re.compile(r"(?:epoch|step|iter|loss)[ :=\[#]{1,3}\d", re.IGNORECASE)
_NO_MODULE = re.compile(r"(?i:rank|gpu|worker)?_?\d+|Train|TRAIN")
_COUNTERS_NAME = re.compile(r"^(?:global|cur|num)|_(?:num|no|id|idx|index)$")
_TIGHT_FIGURE = re.compile(r"[a-z]:-?\d")
_TRACKER = re.compile(r"(?:\[\w{1,20}\]: ?| {0,3}\d{1,5}: )?(?:wandb:|swanlab:|COMET |\[neptune\])")


def without_line_number(line: str) -> str:
    """In `__main__:train_step:88 - iter 5`, 88 is a place in the source."""
    for number in _LINE_NUMBER.finditer(line, 0, _MOST_PREFIX_CHARS):
        before, message = line[: number.start()], line[number.end() :]
        if _names_a_function(before, message):
            return f"{before} |{message}"
    return line


def _names_a_function(before: str, message: str) -> bool:
    if not _LOGGED.search(before) or not (place := _FUNCTION.search(before)):
        return False
    if _HAS_FIGURE.search(before):  # the message has begun
        return False
    if place["module"] and not _BASIC_FORMAT.search(before, 0, place.start("function")):
        return not _NO_MODULE.fullmatch(place["module"])
    # With no module, it may be the message's first figure, if the others are written alike.
    name = place["function"]
    compound = ("_" in name or "." in name) and not _COUNTERS_NAME.search(name)
    return compound and not _TIGHT_FIGURE.search(message)


def is_from_a_tracker(line: str) -> bool:
    """Trackers list the last values on their way out, after a crash too."""
    return bool(_TRACKER.match(line))
