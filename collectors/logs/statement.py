"""Parses one log line into a `Statement`: its step, epoch, loss and metrics.

Apart from table headers, nothing here depends on other lines. `progress` adds that context.
"""

import re
from collections.abc import Callable

from collectors.common.copying import copy_with
from collectors.logs import labels
from collectors.logs.bars import Bar, bar_at, find_bar, locate_bar
from collectors.logs.fields import as_count, as_number
from collectors.logs.figures import (
    LARGEST_EPOCH,
    PLAIN_BAR_PRIORITY,
    USER_PATTERN_PRIORITY,
    Count,
    Statement,
)
from collectors.logs.labels import words_of
from collectors.logs.prefixes import (
    find_line_number,
    is_from_a_tracker,
    without_line_number,
    without_span,
)
from collectors.logs.shapes import by_shape
from collectors.logs.tables import Tables
from collectors.logs.text import read_text

# The names from `figures` were released in this module.
__all__ = [
    "LARGEST_EPOCH",
    "PLAIN_BAR_PRIORITY",
    "USER_PATTERN_PRIORITY",
    "Count",
    "Statement",
    "read_statement",
]

# The length of the whole run: `Total optimization steps = 3,000`, `Total epochs: 20; iters: 3000`.
_TOTAL_STEPS = re.compile(
    r"total[ _](?:(?:number of|num|train|training|optimi[sz]ation|update)[ _]){0,2}"
    r"(?:epochs(?: needed)?:? \d{1,9}+[;,]? (?:for )?)?(?:steps|iters?|iterations|updates)"
    r"['\"]? *+[:=]? *+(\d[\d,_]{0,17}+)(?!\.\d|[kmb/]| ?\(?per\b)"
)
# The rank that wrote a line: `3: step 10` (from `srun --label`) or `[rank 3] step 10`.
_LABELLED_PROCESS = re.compile(r"\s{0,4}(\d{1,5}): ")
_NAMED_PROCESS = re.compile(r"\b(?:rank|gpu|worker)[ :=_]{0,2}(\d{1,5})\b")
# Words in a bar's title that show its work: `Training:`, or `Loading checkpoint shards:`.
_TRAINING_TITLE = labels.TRAINING | labels.STEPS | labels.MANY_STEPS | {"finetuning", "tuning"}
_SIDE_TITLE = labels.EVALUATION | frozenset(
    "dataset split map filter loading tokenizing caching generating sampling scanning "  # noqa: SIM905
    "downloading preparing processing encoding finding writing saving rollout".split()
)
_SIDE_UNITS = ("B", "iB", "examples", "ba", "file", "files")  # as in `12.3MB/s` or `900 examples/s`
_EPOCH_UNITS = ("epoch", "epochs")
_NAMED_UNITS = _SIDE_UNITS + _EPOCH_UNITS
# A word in a bar's title, unless it labels a metric. `Epoch 3 val loss=0.2` shows a validation
# loss, but the bar is not a validation.
_WORK = re.compile(r"\b[A-Za-z]++\b(?! ?(?i:loss|acc))")
_IGNORED_IN_TITLE = {"rank", "default", "info"}  # from prefixes such as `[rank0]:`
_NO_TABLES = Tables()
_BAR_COUNT = Count("", 0, 0, None, bar=True)  # copying it is faster than making a new one


def read_statement(line: str, tables: Tables, *, nested: bool) -> Statement:
    """Parse one line. `nested` means that the line is drawn below another progress bar."""
    if is_from_a_tracker(line):
        return Statement(metrics=read_text(line).metrics)
    line = without_line_number(line)
    if (bar := find_bar(line)) is None:
        statement = read_text(tables.labelled(line))
        if "otal" in line and statement.loss is None and statement.epoch is None:
            statement.total_steps = _announced_total(line)
    else:
        statement = _read_bar(bar, tables, nested)
    if statement.count:
        statement.process = _process(line)
    return statement


def reader_for(shape: str) -> Callable[[str, bool], Statement]:
    """Return a faster `read_statement` for the lines of this shape, in a log with no tables.

    Its arguments are the line and `nested`.
    """
    line_number = find_line_number(shape)
    text = without_span(shape, line_number)
    if (
        is_from_a_tracker(shape)
        or _TOTAL_STEPS.search(text.lower())
        or _NO_TABLES.labelled(text) != text
    ):
        return lambda line, nested: read_statement(line, _NO_TABLES, nested=nested)
    bar, names_process = locate_bar(text), _process(text) is not None

    def read(line: str, nested: bool) -> Statement:
        line = without_span(line, line_number)
        found = bar_at(line, *bar) if bar else None
        statement = _read_bar(found, _NO_TABLES, nested) if found else read_text(line)
        if names_process and statement.count:
            statement.process = _process(line)
        return statement

    return read


def _process(line: str) -> str | None:
    """Return the rank that wrote the line, if the line names it."""
    start = line[:120].lower()
    found = _LABELLED_PROCESS.match(start)
    if not found and ("rank" in start or "gpu" in start or "worker" in start):
        found = _NAMED_PROCESS.search(start)
    return found[1] if found else None


def _announced_total(line: str) -> int | None:
    """Return the run's total steps, if the line announces them."""
    lower = line.lower()
    found = _TOTAL_STEPS.search(lower)
    if found is None or "per epoch" in lower or "episode" in lower:
        return None
    return as_count(as_number(found[1])) or None


def _title_words(title: str) -> tuple[frozenset[str], frozenset[str]]:
    """Return the words of a bar's title, and those that may name its work."""
    words = frozenset(word for word in words_of(title) if word.isalpha()) - _IGNORED_IN_TITLE
    return words, frozenset(word.lower() for word in _WORK.findall(title))


_known_title_words = by_shape(_title_words)


def _count_of(bar: Bar, rank: int) -> Count:
    source = f"bar of {bar.total}"
    return copy_with(_BAR_COUNT, source=source, rank=rank, done=bar.done, total=bar.total)


def _read_bar(bar: Bar, tables: Tables, nested: bool) -> Statement:
    """Parse a progress bar, and decide whether it counts steps, epochs or side work."""
    if bar.total and bar.rest == "]" and not (bar.title or nested or bar.unit in _NAMED_UNITS):
        # The commonest line of all, tqdm's default bar, has no text to read.
        return Statement(_count_of(bar, PLAIN_BAR_PRIORITY))
    title = tables.labelled(bar.title)
    statement = read_text(f"{title} | {bar.rest}", on_bar=True)
    words, work = _known_title_words(title) or _title_words(title)
    in_epoch = statement.epoch is not None and bool(words & labels.EPOCHS)
    count = _count_of(bar, labels.STEP)
    if bar.logged:  # its title is only the logger's prefix
        return Statement(copy_with(count, rank=PLAIN_BAR_PRIORITY, rounded=True))
    if not (bar.done or bar.total) and statement.epoch is None:
        return Statement()  # `Training: 0/?` is drawn before anything is known
    # A loss in the postfix belongs to this bar. A loss in a dict was only printed after it.
    own_loss = statement.loss is not None and "{" not in bar.rest
    fraction, statement.fraction = statement.fraction, None
    if own_loss and fraction and bar.total not in (None, fraction[1]) and "/" in title:
        statement.epoch, statement.total_epochs = fraction  # `[7/90] loss 2.1: 22%|██| 44/200`
        in_epoch = True

    def side() -> Count:
        return copy_with(count, source=f"{min(words, default='')} {count.source}")

    if work & labels.EVALUATION:  # `Validating: 50%|`
        return Statement(side=side(), evaluation=True)
    if (work & _SIDE_TITLE or bar.unit in _SIDE_UNITS) and not own_loss:
        return Statement(side=side())
    if not in_epoch and (words & {"epoch", "epochs"} or bar.unit in _EPOCH_UNITS):
        # A bar over the epochs: `Epochs: 30%|███| 3/10`.
        statement.epoch, statement.total_epochs, statement.epoch_sure = bar.done, bar.total, True
    elif statement.count and statement.count.rank >= labels.GLOBAL_STEP:
        # A `global_step=500` beside the bar beats the bar's own count.
        statement.count = copy_with(statement.count, sure=True)
    elif in_epoch or own_loss or words & _TRAINING_TITLE:
        # A training bar: `Epoch 2: 50%|███| 6/12`, `Training: 50%|`, or any bar with a loss.
        statement.count, statement.epoch_sure = count, True
        statement.epoch_seconds = bar.seconds or None
    elif words or nested or bar.seconds is not None:
        # An unknown title, a nested bar, or a full Keras bar with no loss, as from predict().
        statement.side = side()
    else:
        statement.count = copy_with(count, rank=PLAIN_BAR_PRIORITY)
    statement.evaluation = statement.evaluation and statement.count is None
    return statement
