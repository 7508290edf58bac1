"""Reads the step, epoch, loss, time and metrics among the labelled numbers of some text."""

import math
import re
from itertools import pairwise

from collectors.logs import labels
from collectors.logs.fields import Field, as_count, read_fields
from collectors.logs.figures import LARGEST_EPOCH, Count, Statement
from collectors.logs.labels import Role
from collectors.logs.layouts import MAX_UNNAMED_EPOCHS, bare_number, named_by_position
from collectors.logs.templates import read_by_template

# A printed configuration: `Namespace(epoch=10)`, `resume=False` or `  --max_steps 500`.
_SETTINGS = re.compile(r"Namespace\(|Arguments\(|Config\(|[=:] ?(?:True|False|None)\b|^\s*+--\w")
# `UserWarning: step 50 was skipped` or `retry 3/10`, but not the metric `error: 0.04`.
_WARNING = re.compile(
    r"warn|retry|retries|attempt|waiting|overflow|error:(?! ?[\d.])|\[W|^W\d{4}", re.I
)
# A line that only refers to a step or epoch: `Saving checkpoint at step 500`, `Best epoch: 1`.
_MENTION = re.compile(
    r"\b(?:sav(?:e|ed|ing)|load(?:ed|ing)|resum|restor|checkpoint|ckpt|skip|best|early|improve"
    r"|(?:chang|reduc|adjust|decay|decreas)\w{1,3} (?:the )?(?:learning.rate|lr\b))",
    re.IGNORECASE,
)
# A heading such as `***** Epoch: 2 *****`, which no list of settings has.
_BANNER = re.compile(r"[*=#-]{3}")
_LETTER = re.compile(r"[^\W\d_]")
_NO_LABEL = labels.TRAINING | labels.EVALUATION | {""}  # these say nothing of what is counted
# Words after a number, as in `Step 2/4: building the model`. `Step 2 done` does not match.
_PROSE_AFTER_NUMBER = re.compile(
    r"[\]:.)\s-]*+(?!loss|done|complete|finished)[a-z]{3}", re.IGNORECASE
)


def read_text(line: str, *, on_bar: bool = False) -> Statement:
    """Parse a line of text or, if `on_bar`, the text around a progress bar."""
    return read_by_template(line, on_bar, parse_text)


def parse_text(line: str, on_bar: bool) -> Statement:
    """As `read_text`, without the help of earlier lines.

    If a choice here, or in `layouts`, comes to depend on a number's size in a new way, `templates`
    must make the same distinction.
    """
    statement = Statement()
    if not (fields := read_fields(line)):
        # A heading with no numbers, such as `Running evaluation`.
        statement.evaluation = labels.read_label(line[-100:]).opens_evaluation is True
        return statement
    fields = named_by_position(fields)
    if in_sentence := any(number.label.in_sentence for number in fields):
        fields = [number for number in fields if not _is_loss_in_prose(number)]
    if not any(number.label.words or number.total for number in fields):
        return statement  # return early, since a printed array has bare numbers by the thousand
    evaluating = _evaluation_scopes(fields)
    _read_loss(statement, fields, evaluating)
    has_loss = any(number.label.role is Role.LOSS for number in fields)
    # Settings, warnings and mentions name steps and losses without showing progress.
    if statement.loss_rank <= labels.PART_LOSS and _SETTINGS.search(line):
        return Statement()
    if not has_loss and _WARNING.search(line):
        return Statement()
    if not on_bar and _mentions_an_old_loss(statement, fields, line):
        return Statement(metrics=statement.metrics)
    statement.has_result = has_loss or any(number.label.metric for number in fields)
    if statement.has_result or (len(fields) == 1 and not _LETTER.search(line)):
        statement.fraction = _unlabelled_fraction(fields)
    if statement.loss is None and _is_a_mention(fields, line):
        statement.side = _fraction(fields)
        return statement
    statement.evaluation = statement.loss is None and any(evaluating)
    _read_count(statement, fields, has_loss, in_sentence)
    _read_epoch(statement, fields, has_loss)
    if not statement.epoch_sure and _BANNER.search(line):
        statement.epoch_sure = True
    if statement.count is None:
        statement.side = _fraction(fields)
        if statement.loss is not None:
            statement.bare_number = bare_number(fields)
    # A time beside a fractional epoch is no epoch's duration. Nor is a time on an evaluation's
    # line: `[Valid] Epoch 2 finished in 3.1s`.
    if (statement.epoch or 0) % 1 == 0 and not (statement.evaluation and evaluating[0]):
        _read_epoch_time(statement, fields)
    if (
        statement.count
        and statement.evaluation
        and statement.count.rank < labels.GLOBAL_STEP
        and any(
            in_evaluation and number.value == statement.count.done
            for number, in_evaluation in zip(fields, evaluating, strict=True)
        )
    ):
        # The count is the evaluation's own: `[Valid] Epoch 2 Iter 50/50`.
        statement.count, statement.side = None, statement.count
    if statement.epoch is not None and not (statement.has_result or statement.count or on_bar):
        # A heading whose number comes first: `Epoch 5 evaluation`.
        statement.evaluation |= labels.read_label(fields[-1].after).opens_evaluation is True
    return statement


def _is_loss_in_prose(number: Field) -> bool:
    """Return whether "loss" has its everyday sense, as in `The loss is 20 dollars`.

    A training loss has decimals, unless it has become zero, NaN or infinite.
    """
    rounded = number.whole and number.value != 0 and math.isfinite(number.value)
    return number.label.role is Role.LOSS and rounded and number.label.in_sentence


def _is_a_mention(fields: list[Field], line: str) -> bool:
    """Return whether a line with no training loss only refers to a step or an epoch.

    `Epoch 3 | acc 0.8 | best 0.9` is progress, since it reports a figure before the word "best".
    """
    if not (mention := _MENTION.search(line)):
        return False
    roles = [number.label.role for number in read_fields(line[: mention.start()])]
    positions = [index for index, role in enumerate(roles) if role in (Role.STEP, Role.EPOCH)]
    return not positions or Role.OTHER not in roles[positions[0] :]


def _unlabelled_fraction(fields: list[Field]) -> tuple[int, int] | None:
    """Return the fraction that may count epochs, on a line that names no epoch."""
    totals = [number for number in fields if number.total]
    if len(totals) != 1 or totals[0].label.name not in _NO_LABEL:
        return None
    number, total = totals[0], totals[0].total or 0
    if any(each.label.role is Role.EPOCH for each in fields):
        return None
    fits = number.whole and 0 <= number.value <= total <= MAX_UNNAMED_EPOCHS
    return (int(number.value), total) if fits else None


def _mentions_an_old_loss(statement: Statement, fields: list[Field], line: str) -> bool:
    """Return whether the line only refers to a loss from earlier, and so shows no progress.

    An example is `Restored the model from epoch 3 with loss 0.4`.
    """
    if statement.loss is None or not math.isfinite(statement.loss) or statement.says_training:
        return False
    if _positions(fields, Role.STEP, False) or _positions(fields, Role.EPOCH, False):
        return False
    opening = line.lower().partition("loss")[0]
    return bool(_MENTION.search(opening) or _WARNING.search(opening))


def _evaluation_scopes(fields: list[Field]) -> list[bool]:
    """Return, for each field, whether it belongs to an evaluation.

    In `Test: loss 4.1 acc 0.2` both do. In `val_acc 0.9 loss 0.4` only the first does.
    """
    scopes, evaluating = [], False
    for number in fields:
        label = number.label
        if label.opens_evaluation is not None:
            evaluating = label.opens_evaluation
        scopes.append(label.evaluation or (evaluating and not label.training))
    return scopes


def _read_loss(statement: Statement, fields: list[Field], evaluating: list[bool]) -> None:
    """Set the statement's training loss, and its evaluation or final metrics."""
    by_name = {number.label.name: number.value for number in fields}
    statement.summary = "train_runtime" in by_name
    losses = []
    for number, in_evaluation in zip(fields, evaluating, strict=True):
        label = number.label
        reported = in_evaluation or statement.summary or "final" in label.words
        if reported and label.metric and math.isfinite(number.value) and not number.total:
            name = label.name if label.evaluation or not in_evaluation else f"eval_{label.name}"
            statement.metrics[name] = number.value
        if label.role is Role.LOSS and not (in_evaluation or statement.summary or number.clock):
            losses.append(number)
        elif label.role is Role.LOSS and in_evaluation and label.rank > labels.PART_LOSS:
            statement.evaluation_loss = number.value
    if not losses:
        return
    best = max(losses, key=lambda n: (_loss_rank(n), n.label.training))
    if _loss_rank(best) == labels.PART_LOSS and len(losses) > 1:
        # In `Loss_D: 0.6 Loss_G: 4.1` neither component is the training loss. But one that is NaN
        # or infinite is reported, because it makes the total so too.
        non_finite = [number for number in losses if not math.isfinite(number.value)]
        if not non_finite:
            return
        best = non_finite[0]
    statement.loss, statement.loss_rank = best.value, best.label.rank
    statement.says_training = bool(best.label.words & labels.TRAINING)
    statement.loss_kind = best.label.qualifier
    statement.final_loss = "final" in best.label.words
    statement.nan_gradient = math.isnan(by_name.get("grad_norm", 0))


def _loss_rank(number: Field) -> int:
    """Return a loss's priority among the losses of one line."""
    return labels.PART_LOSS if number.label.qualified else number.label.rank


def _positions(fields: list[Field], role: Role, has_loss: bool) -> list[Field]:
    """Return the fields with this role that can show where training is."""
    return [
        number
        for number in fields
        if number.label.role is role
        and not number.clock
        and (has_loss or not number.label.needs_loss)
    ]


def _read_count(
    statement: Statement, fields: list[Field], has_loss: bool, in_sentence: bool
) -> None:
    """Set the statement's count from the step field with the highest priority."""
    steps = [
        number
        for number in _positions(fields, Role.STEP, has_loss)
        if as_count(number.value) is not None and not number.has_unit
    ]
    if not steps:
        _read_running_total(statement, fields)
        return
    best = max(steps, key=lambda number: (number.label.rank, number.label.name == "step"))
    if not has_loss and best is fields[-1] and _PROSE_AFTER_NUMBER.match(best.after):
        return  # a stage of the script: `Step 2/4: building the model`
    totals = [
        *(number.total for number in steps if number.value == best.value and number.total),
        *(as_count(number.value) for number in fields if number.label.role is Role.TOTAL_STEPS),
    ]
    statement.count = Count(
        source=f"text {best.label.rank}",
        rank=best.label.rank,
        done=int(best.value),
        total=totals[0] if totals else None,
        name=best.label.name,
        before_epoch=any(
            number.label.role is Role.EPOCH and "of" not in number.label.words
            for number in fields[fields.index(best) :]
        ),
        sure=has_loss or best.total is not None,
        in_sentence=in_sentence,
        of_episode=best.label.name == "steps" and any(n.label.name == "episode" for n in fields),
    )


def _read_running_total(statement: Statement, fields: list[Field]) -> None:
    """Set the count from `epoch 3, total_steps 960`. It is the step only if it is seen to rise."""
    roles = {number.label.role: number for number in fields}
    total = roles.get(Role.TOTAL_STEPS)
    if total and Role.EPOCH in roles and (done := as_count(total.value)) is not None:
        statement.count = Count("total", labels.GLOBAL_STEP, done, None, "total", sure=False)


def _read_epoch(statement: Statement, fields: list[Field], has_loss: bool) -> None:
    """Set the statement's epoch from the first usable epoch field."""
    # Beside another name for the epoch, `ep` is an episode.
    for number in sorted(_positions(fields, Role.EPOCH, True), key=lambda n: n.label.name == "ep"):
        # `at epoch 3` is only a mention, unless the line has a loss or times the epoch.
        if number.label.needs_loss and not has_loss and not number.label.words & {"time", "took"}:
            continue
        if 0 <= number.value <= LARGEST_EPOCH and not number.has_unit:
            statement.epoch, statement.total_epochs = number.value, number.total
            statement.epoch_sure = (
                has_loss
                or not number.label.assigned
                or number.total is not None
                or bool(statement.count and statement.count.sure)
            )
            return


def _read_epoch_time(statement: Statement, fields: list[Field]) -> None:
    """Set how long the epoch took, if the line gives that."""

    def explicit(number: Field) -> bool:
        """Match a time whose label names the epoch: `Epoch time: 26.55`."""
        return number.label.role is Role.TIME and number.label.rank > 0

    def implied(number: Field, previous: Field) -> bool:
        """Match any other time or duration: `Epoch 5 | Time: 356.4s` or `Epoch 5 (12.3s)`."""
        if number.label.role is Role.TIME:
            # `Time: 14:02:11` is the time of day.
            return not (number.clock and number.text[2:3] == ":" and number.value >= 3600)
        unlabelled = number.label.role is Role.NONE and previous.spelled_seconds is None
        unlabelled |= number.label.name in labels.TRAINING
        return unlabelled and number.spelled_seconds is not None

    times = [number for number in fields if explicit(number)]
    if not times and statement.epoch is not None and statement.count is None:
        times = [number for previous, number in pairwise(fields) if implied(number, previous)]
        # Labelled times come first, and among them those with a unit.
        times.sort(key=lambda n: (n.label.role is Role.NONE, n.spelled_seconds is None))
    for number in times:
        # `in 41s` is a duration, but `in 41` could be anything.
        needs_unit = number.label.name in ("in", "cost") and "time" not in number.label.words
        seconds = number.spelled_seconds if needs_unit and not number.clock else number.seconds
        if explicit(number) and number.after.startswith((" ms", "ms")):
            seconds = number.value / 1000
        if seconds is not None and 0 < seconds < 1e7:
            statement.epoch_seconds = seconds
            return


def _fraction(fields: list[Field]) -> Count | None:
    """Return the first fraction that counts work, such as `Processed 500/1200 files`.

    Epochs, metrics (`Accuracy: 9841/10000`) and memory (`GPU memory 3100/8000`) do not.
    """
    for number in fields:
        done = as_count(number.value)
        counts = number.label.role is not Role.EPOCH and not number.label.metric and number.whole
        if counts and number.total and done is not None and done <= number.total:
            if number.label.words & {"mem", "memory"}:
                continue
            name = number.label.name
            return Count(f"{name} of {number.total}", 0, done, number.total, name)
    return None
