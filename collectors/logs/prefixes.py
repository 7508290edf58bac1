"""Recognises the prefixes that loggers and experiment trackers put on a line."""

import re

_MAX_PREFIX_CHARS = 200
_LEVEL = r"(?:TRACE|DEBUG|INFO|SUCCESS|WARN|WARNING|ERROR|CRITICAL)"
# What may be a source line number: the 88 in `train_step:88 - `, `[train_epoch:88]` or
# `train_step(88) `.
_LINE_NUMBER = re.compile(r"[:(](?<=[a-z\d_>)].)\d{1,5}+\)?(?= *[-|:](?: |$)| *\]|(?<=\)) | +$)")
# The name before that number: `train_step`, or with its module, `pkg.trainer:step`.
_FUNCTION = re.compile(r"(?<![\w.<>])(?:(?P<module>[\w.]++):)?(?P<function>[a-z_<][\w.>]*+)$")
# Signs that a logger wrote the line: `INFO`, `10:00:01`, `__main__` or `train.py`.
_LOGGER_PREFIX = re.compile(rf"\b{_LEVEL}\b|\d\d:\d\d:\d\d|__main__|\.py\b")
# The default format of `logging`. In `INFO:root:step:5`, `root` is the logger and 5 is a step.
_BASIC_FORMAT = re.compile(rf"{_LEVEL}:(?:[\w.]++:)?$")
# `loss 0.25`, `step=3`.
_TRAINING_FIGURE = re.compile(r"(?:epoch|step|iter|loss)[ :=\[#]{1,3}\d", re.IGNORECASE)
_NOT_A_MODULE = re.compile(r"(?i:rank|gpu|worker)?_?\d+|Train|TRAIN")  # `rank0:step:349`
# `global_step`, `iter_num`.
_COUNTER_NAME = re.compile(r"^(?:global|cur|num)|_(?:num|no|id|idx|index)$")
_UNSPACED_FIGURE = re.compile(r"[a-z]:-?\d")  # `loss:0.25`
# `wandb: epoch 5`, perhaps after a rank's prefix such as `[rank0]: ` or `0: `.
_TRACKER = re.compile(r"(?:\[\w{1,20}\]: ?| {0,3}\d{1,5}: )?(?:wandb:|swanlab:|COMET |\[neptune\])")
# A prefix that starts with a date or a time and ends with the level: `2026-03-04 10:00 [INFO]: `.
_TIME_AND_LEVEL = re.compile(rf"\[?\d[\d:/,. \[\]|T-]{{7,40}}+{_LEVEL}\]?(?: ?[:|-])? ")


def without_time_and_level(line: str) -> str:
    """Remove a logger's time and level, which would otherwise be cells of a printed table."""
    prefix = _TIME_AND_LEVEL.match(line)
    return line[prefix.end() :] if prefix else line


def without_line_number(line: str) -> str:
    """Remove a logger's source line number, which would otherwise be read as a step.

    In `__main__:train_step:88 - iter 5`, 88 is a line number and 5 is the step.
    """
    return without_span(line, find_line_number(line))


def find_line_number(line: str) -> tuple[int, int] | None:
    """Return the start and the end of a logger's source line number, if the line has one."""
    for number in _LINE_NUMBER.finditer(line, 0, _MAX_PREFIX_CHARS):
        before, message = line[: number.start()].removesuffix("()"), line[number.end() :]
        if _names_a_function(before, message):
            return len(before), number.end()
    return None


def without_span(line: str, span: tuple[int, int] | None) -> str:
    """Replace what `find_line_number` has found with a separator."""
    return f"{line[: span[0]]} |{line[span[1] :]}" if span else line


def _names_a_function(before: str, message: str) -> bool:
    """Return whether `before` ends in a function's name, so that a line number follows it."""
    if not _LOGGER_PREFIX.search(before) or not (location := _FUNCTION.search(before)):
        return False
    if _TRAINING_FIGURE.search(before):  # the prefix is over, and the message has begun
        return False
    if location["module"] and not _BASIC_FORMAT.search(before, 0, location.start("function")):
        return not _NOT_A_MODULE.fullmatch(location["module"])
    # With no module, the name may instead label the message's first number. That is assumed for a
    # simple name (`step:349`), for a counter's name (`global_step:349`), and if the message writes
    # other numbers the same way (`train_step:349 | loss:0.25`).
    name = location["function"]
    compound = ("_" in name or "." in name) and not _COUNTER_NAME.search(name)
    return compound and not _UNSPACED_FIGURE.search(message)


def is_from_a_tracker(line: str) -> bool:
    """Return whether an experiment tracker, such as Weights & Biases, wrote the line.

    Trackers print the last values as they exit, even after a crash, so their lines are no progress.
    """
    return bool(_TRACKER.match(line))
