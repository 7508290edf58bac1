"""What one line says about training, before anything is known of the lines around it."""

import math
import re
from dataclasses import dataclass, field, replace
from itertools import pairwise

from collectors.logs import labels
from collectors.logs.bars import Bar, find_bar
from collectors.logs.fields import Field, as_count, read_fields
from collectors.logs.labels import Role, words_of
from collectors.logs.layouts import named_by_position
from collectors.logs.prefixes import is_from_a_tracker, without_line_number
from collectors.logs.tables import Tables

PLAIN_BAR = 0  # the rank of a bar that does not say what it counts
USERS_PATTERN = 9  # outranks every label
LARGEST_EPOCH = 1e12

_SETTINGS = re.compile(r"Namespace\(|Arguments\(|Config\(|[=:] ?(?:True|False|None)\b|^\s*+--\w")
_WARNING = re.compile(
    r"warn|retry|retries|attempt|waiting|overflow|error:(?! ?[\d.])|\[W|^W\d{4}", re.I
)
_MENTION = re.compile(
    r"\b(?:sav(?:e|ed|ing)|load(?:ed|ing)|resum|restor|checkpoint|ckpt|skip|best|early|improve)",
    re.IGNORECASE,
)
_PROCESS = re.compile(r"^\s{0,4}(\d{1,5}): |\b(?:rank|gpu|worker)[ :=_]{0,2}(\d{1,5})\b", re.I)
_PROSE = re.compile(r"[\]:.)\s-]*+(?!loss|done|complete|finished)[a-z]{3}", re.IGNORECASE)
_TRAINING_TITLE = labels.TRAINING | labels.STEPS | labels.MANY_STEPS | {"finetuning", "tuning"}
_SIDE_TITLE = labels.EVALUATION | frozenset(
    "dataset split map filter loading tokenizing caching generating sampling scanning "  # noqa: SIM905
    "downloading preparing processing encoding finding writing saving rollout".split()
)
_SIDE_UNITS = ("B", "iB", "examples", "ba", "file", "files")
_NOT_IN_TITLE = {"rank", "default", "info"}


@dataclass(frozen=True)
class Count:
    source: str  # counts from one source continue each other
    rank: int
    done: int
    total: int | None
    name: str = ""
    bar: bool = False
    before_epoch: bool = False  # printed ahead of the epoch, so not a part of it
    sure: bool = True  # otherwise it may be a setting, until it is seen to rise
    in_sentence: bool = False  # as in a sample of a model's text


@dataclass
class Statement:
    count: Count | None = None
    side: Count | None = None  # a counter of other work
    epoch: float | None = None
    total_epochs: int | None = None
    epoch_sure: bool = True
    epoch_seconds: float | None = None
    loss: float | None = None
    loss_rank: int = 0
    says_training: bool = False
    evaluation: bool = False  # it reports an evaluation and no training
    summary: bool = False  # the closing line, whose loss is the whole run's mean
    metrics: dict[str, float] = field(default_factory=dict)
    process: str | None = None  # the rank that wrote it


def read_statement(line: str, tables: Tables, *, nested: bool) -> Statement:
    """`nested`: the line is drawn below another bar."""
    if is_from_a_tracker(line):
        return Statement(metrics=_read_text(line).metrics)
    line = without_line_number(line)
    if (bar := find_bar(line)) is None:
        said = _read_text(tables.labelled(line))
    else:
        said = _read_bar(bar, tables, nested)
    if said.count and (process := _PROCESS.search(line, 0, 120)):
        said.process = process[1] or process[2]
    return said


def _read_bar(bar: Bar, tables: Tables, nested: bool) -> Statement:
    title = tables.labelled(bar.title)
    said = _read_text(f"{title} | {bar.rest}", on_bar=True)
    words = {word for word in words_of(title) if word.isalpha()} - _NOT_IN_TITLE
    # In `Epoch 3 val_loss=0.2`, the evaluation is a figure and not the bar's work.
    work = {word.lower() for word in re.findall(r"\b[A-Za-z]++\b(?! ?(?i:loss|acc))", title)}
    in_epoch = said.epoch is not None and bool(words & labels.EPOCHS)
    count = Count(f"bar of {bar.total}", labels.STEP, bar.done, bar.total, bar=True)
    own_loss = said.loss is not None and "{" not in bar.rest
    side = replace(count, source=f"{min(words, default='')} {count.source}")
    if work & labels.EVALUATION:
        return Statement(side=side, evaluation=True)
    if (work & _SIDE_TITLE or bar.unit in _SIDE_UNITS) and not own_loss:
        return Statement(side=side)
    if not in_epoch and (words & {"epoch", "epochs"} or bar.unit in ("epoch", "epochs")):
        said.epoch, said.total_epochs, said.epoch_sure = bar.done, bar.total, True
    elif said.count and said.count.rank >= labels.GLOBAL_STEP:
        said.count = replace(said.count, sure=True)
    elif in_epoch or own_loss or words & _TRAINING_TITLE:
        said.count, said.epoch_sure = count, True
        said.epoch_seconds = bar.seconds or None
    elif words or nested or bar.seconds is not None:
        said.side = side
    else:
        said.count = replace(count, rank=PLAIN_BAR)
    said.evaluation = said.evaluation and said.count is None
    return said


def _read_text(line: str, *, on_bar: bool = False) -> Statement:
    said = Statement()
    if not (fields := read_fields(line)):
        said.evaluation = labels.read_label(line[-100:]).opens_evaluation is True
        return said
    fields = [each for each in named_by_position(fields) if not _is_everyday_loss(each)]
    if not any(each.label.words or each.total for each in fields):
        return said  # bare numbers come by the thousand, as in a printed array
    evaluating = _evaluation_scopes(fields)
    _read_loss(said, fields, evaluating)
    has_loss = any(each.label.role is Role.LOSS for each in fields)
    if said.loss_rank <= labels.PART_LOSS and _SETTINGS.search(line):
        return Statement()
    if not has_loss and _WARNING.search(line):
        return Statement()
    if not on_bar and _recalls_a_loss(said, fields, line):
        return Statement(metrics=said.metrics)
    if said.loss is None and _MENTION.search(line):
        return Statement(side=_fraction(fields), metrics=said.metrics)
    said.evaluation = said.loss is None and any(evaluating)
    _read_count(said, fields, has_loss)
    _read_epoch(said, fields, has_loss)
    if said.count is None:
        said.side = _fraction(fields)
    if (said.epoch or 0) % 1 == 0 and not (said.evaluation and evaluating[0]):
        _read_epoch_time(said, fields)
    if (
        said.count
        and said.evaluation
        and any(
            scope and each.value == said.count.done
            for each, scope in zip(fields, evaluating, strict=True)
        )
    ):
        said.count, said.side = None, said.count
    return said


def _is_everyday_loss(each: Field) -> bool:
    """As in `The loss is 20 dollars`. Training's has decimals, unless it has broken down."""
    rounded = each.whole and each.value != 0 and math.isfinite(each.value)
    return each.label.role is Role.LOSS and rounded and each.label.in_sentence


def _recalls_a_loss(said: Statement, fields: list[Field], line: str) -> bool:
    """As in `Restored the model from epoch 3 with loss 0.4`, which is no news of training."""
    if said.loss is None or not math.isfinite(said.loss) or said.says_training:
        return False
    placed = _positions(fields, Role.STEP, False) or _positions(fields, Role.EPOCH, False)
    opening = line.lower().partition("loss")[0]
    return not placed and bool(_MENTION.search(opening) or _WARNING.search(opening))


def _evaluation_scopes(fields: list[Field]) -> list[bool]:
    scopes, evaluating = [], False
    for each in fields:
        label = each.label
        if label.opens_evaluation is not None:
            evaluating = label.opens_evaluation
        scopes.append(label.evaluation or (evaluating and not label.training))
    return scopes


def _read_loss(said: Statement, fields: list[Field], evaluating: list[bool]) -> None:
    by_name = {each.label.name: each.value for each in fields}
    said.summary = "train_runtime" in by_name
    losses = []
    for each, scope in zip(fields, evaluating, strict=True):
        label = each.label
        reported = scope or said.summary or "final" in label.words
        if reported and label.metric and math.isfinite(each.value) and not each.total:
            name = label.name if label.evaluation or not scope else f"eval_{label.name}"
            said.metrics[name] = each.value
        if label.role is Role.LOSS and not (scope or said.summary or each.clock):
            losses.append(each)
    if not losses:
        return
    best = max(losses, key=lambda each: (each.label.rank, each.label.training))
    if best.label.rank == labels.PART_LOSS and len(losses) > 1:
        # No part stands for the whole, but a part that is not finite spoils it.
        broken = [each for each in losses if not math.isfinite(each.value)]
        if not broken:
            return
        best = broken[0]
    said.loss, said.loss_rank = best.value, best.label.rank
    said.says_training = bool(best.label.words & labels.TRAINING)
    # Hugging Face's Trainer prints a NaN loss as 0.
    if said.loss == 0 and math.isnan(by_name.get("grad_norm", 0)):
        said.loss = math.nan


def _positions(fields: list[Field], role: Role, has_loss: bool) -> list[Field]:
    return [
        each
        for each in fields
        if each.label.role is role and not each.clock and (has_loss or not each.label.needs_loss)
    ]


def _read_count(said: Statement, fields: list[Field], has_loss: bool) -> None:
    steps = [
        each
        for each in _positions(fields, Role.STEP, has_loss)
        if as_count(each.value) is not None and not each.has_unit
    ]
    if not steps:
        return
    best = max(steps, key=lambda each: (each.label.rank, each.label.name == "step"))
    if not has_loss and best is fields[-1] and _PROSE.match(best.after):
        return  # Step 2/4: building the model
    totals = [
        *(each.total for each in steps if each.value == best.value and each.total),
        *(as_count(each.value) for each in fields if each.label.role is Role.TOTAL_STEPS),
    ]
    said.count = Count(
        source=f"text {best.label.rank}",
        rank=best.label.rank,
        done=int(best.value),
        total=totals[0] if totals else None,
        name=best.label.name,
        before_epoch=any(each.label.role is Role.EPOCH for each in fields[fields.index(best) :]),
        sure=has_loss or best.total is not None,
        in_sentence=any(each.label.in_sentence for each in fields),
    )


def _read_epoch(said: Statement, fields: list[Field], has_loss: bool) -> None:
    for each in _positions(fields, Role.EPOCH, True):
        if each.label.needs_loss and not has_loss and not each.label.words & {"time", "took"}:
            continue
        if 0 <= each.value <= LARGEST_EPOCH and not each.has_unit:
            said.epoch, said.total_epochs = each.value, each.total
            said.epoch_sure = (
                has_loss
                or not each.label.assigned
                or each.total is not None
                or bool(said.count and said.count.sure)
            )
            return


def _read_epoch_time(said: Statement, fields: list[Field]) -> None:
    def explicit(each: Field) -> bool:
        return each.label.role is Role.TIME and each.label.rank > 0

    def implied(each: Field, previous: Field) -> bool:
        if each.label.role is Role.TIME:
            # `Time: 14:02:11` is the time of day.
            return not (each.clock and each.text[2:3] == ":" and each.value >= 3600)
        unlabelled = each.label.role is Role.NONE and previous.spelled_seconds is None
        return unlabelled and each.spelled_seconds is not None

    times = [each for each in fields if explicit(each)]
    if not times and said.epoch is not None and said.count is None:
        times = [each for previous, each in pairwise(fields) if implied(each, previous)]
        times.sort(key=lambda each: each.label.role is Role.NONE)
    for each in times:
        needs_unit = each.label.name in ("in", "cost")
        seconds = each.spelled_seconds if needs_unit and not each.clock else each.seconds
        if seconds is not None and 0 < seconds < 1e7:
            said.epoch_seconds = seconds
            return


def _fraction(fields: list[Field]) -> Count | None:
    for each in fields:
        done = as_count(each.value)
        counts = each.label.role is not Role.EPOCH and not each.label.metric and each.whole
        if counts and each.total and done is not None and done <= each.total:
            if each.label.words & {"mem", "memory"}:
                continue
            return Count(f"{each.label.name} of {each.total}", 0, done, each.total)
    return None
