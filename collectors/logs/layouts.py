"""Gives roles to unlabelled numbers from their position, as in `Epoch: [3][10/500]`."""

import math
import re
from dataclasses import replace

from collectors.logs import labels
from collectors.logs.fields import Field, as_count
from collectors.logs.labels import Role

MAX_UNNAMED_EPOCHS = 1000  # an unlabelled fraction with a larger total counts steps
MIN_BRACKETED_STEP = 100
# Names that stand for the loss on a line that has a step or an epoch, and no better loss.
_OTHER_LOSS_NAMES = ("total", "tot", "mse", "nll", "xent", "bce", "entropy", "crossentropy")
# After these words, a `total` is not the sum of the loss's components.
_OTHER_SUMS = frozenset(
    "time times timing timings forward backward fwd bwd data load allocated "  # noqa: SIM905
    "reward rewards return score acc accuracy norm params".split()
)
_ROUNDS = ("fold", "stage", "phase", "trial", "run", "seed", "task")  # as in `Fold [2/5]`
_NO_NAMES = ("", "info")  # a logger's level names nothing
_THEN_LOSS = re.compile(r"\] (?:train.)?loss")  # the end of `[200] loss`
# A counter's name after its number, with no number of its own: `900 iter, 7 epoch / 20 epochs`.
_NAME_AFTER = re.compile(r" (?:(epoch)|iter(?:ation)?|step|batch)\b(?![ :=#\[(]*+\d)", re.I)
_UNIT = re.compile(r" ?[KMG]i?B?\b")


def named_by_position(fields: list[Field]) -> list[Field]:
    """Return the fields, with roles assigned or corrected where the line's layout is known."""
    fields = _without_batch_size(fields)
    named = list(fields)
    has_loss = any(field.label.role is Role.LOSS for field in fields)
    roles = {field.label.role for field in fields if field.whole}

    def assign(index: int, role: Role, rank: int = 0) -> None:
        label = replace(named[index].label, role=role, rank=rank, assigned=False)
        named[index] = replace(named[index], label=label)

    for index, field in enumerate(fields):
        previous = named[index - 1] if index else None
        bare = field.label.role is Role.NONE
        separator = field.before.strip()
        if separator == "is":
            bare, separator = True, ":"
        if previous and bare and previous.label.role in (Role.STEP, Role.EPOCH):
            of_loss = previous.label.words & {"loss", "cost"} and "best" not in previous.label.words
            if of_loss and separator in (":", "=") and not (field.total or field.has_unit):
                assign(index, Role.LOSS, labels.PLAIN_LOSS)  # `loss at step 200: 0.53`
                continue
            if previous.label.role is Role.EPOCH and field.total and Role.STEP not in roles:
                assign(index, Role.STEP, labels.BATCH)  # `Epoch: [3][10/500]`
                continue
        if previous and bare and _is_an_index(previous, separator):
            # In `loss 1: 0.65 loss 2: 0.1`, 1 and 2 are indexes of the loss's components.
            unnamed_index = replace(previous.label, role=Role.OTHER, metric=False)
            named[index - 1] = replace(previous, label=unnamed_index)
            if previous.label.role is Role.LOSS:
                part = replace(previous.label, rank=labels.PART_LOSS, metric=False)
                named[index] = replace(field, label=part)
            continue
        if (
            field.whole
            and field.label.name in _NO_NAMES
            and (name := _NAME_AFTER.match(field.after))
        ):
            role = Role.EPOCH if name[1] else Role.STEP
            if role not in roles:
                assign(index, role, labels.BATCH if "batch" in name[0].lower() else labels.STEP)
                roles.add(role)
                continue
        if (
            field.label.name == "cost"
            and not has_loss
            and field.spelled_seconds is None
            and "time" not in field.label.words
        ):
            assign(index, Role.LOSS, labels.MEAN_LOSS)  # `Epoch: 0001 cost= 1.18`
        elif (
            field.label.name.endswith(_OTHER_LOSS_NAMES)
            and roles & {Role.STEP, Role.EPOCH}
            and (rank := _rank_as_loss(field, fields))
        ):
            assign(index, Role.LOSS, rank)
        if previous and field.total and _is_outer_loop(previous, field) and Role.EPOCH not in roles:
            assign(index - 1, Role.EPOCH)
        # The remaining layouts find a step or an epoch on a line that has a loss and no step.
        if not has_loss or not field.whole or Role.STEP in roles:
            continue
        # A percentage may stand between the two: `Train: 3/80 (4%) [100/928 (11%)]`.
        first = index - 2 if previous and previous.after.startswith("%") else index - 1
        unnamed_pair = first >= 0 and bare and Role.EPOCH not in roles
        if unnamed_pair and _are_epoch_and_step(named[first], field):
            assign(first, Role.EPOCH)
            assign(index, Role.STEP, labels.BATCH)
        elif field.total and _may_be_a_position(field, previous):
            has_validation = any(each.label.evaluation and each.label.metric for each in fields)
            # A lone fraction counts steps: `loss: 1.9 [57664/60000]`. With a small total and a
            # validation result it counts epochs: `[4/50] train_loss 0.4 val_loss 0.5`.
            closes_epoch = (
                has_validation and field.total <= MAX_UNNAMED_EPOCHS and Role.EPOCH not in roles
            )
            if field.value <= field.total:
                assign(index, Role.EPOCH if closes_epoch else Role.STEP, labels.BATCH)
        elif (
            bare
            and separator.endswith("[")
            and field.value >= MIN_BRACKETED_STEP
            and _THEN_LOSS.match(field.after)
        ):
            # `[200] loss 0.5`. A smaller number in brackets may be a process's rank.
            assign(index, Role.STEP, labels.BATCH)
    return named


def _without_batch_size(fields: list[Field]) -> list[Field]:
    """Return the fields without the size that ends `[4500/9000] loss 0.5 | batch 16`."""
    last = fields[-1] if fields else None
    if not last or last.label.name != "batch" or last.total:
        return fields
    has_steps = any(not f.label.name and (f.total or 0) > MAX_UNNAMED_EPOCHS for f in fields)
    return fields[:-1] if has_steps else fields


def _is_outer_loop(first: Field, second: Field) -> bool:
    """Return whether an iteration is a pass over the data, as in `iteration 11 step 10/29`."""
    names = (first.label.name, second.label.name)
    return names == ("iteration", "step") and first.value <= MAX_UNNAMED_EPOCHS


def bare_number(fields: list[Field]) -> int | None:
    """Return the last unlabelled whole number before the loss, as in `[420] lr=0.1, loss=4.06`."""
    found = None
    for field in fields:
        if field.label.role is Role.LOSS:
            break
        unlabelled = field.label.name in _NO_NAMES or field.label.name in labels.TRAINING
        if unlabelled and field.whole and not (field.total or field.after[:1].isalpha()):
            found = field
    return as_count(found.value) if found and not found.has_unit else None


def _may_be_a_position(fraction: Field, previous: Field | None) -> bool:
    """Return whether a fraction has no label that rules out a step or an epoch."""
    label, separator = fraction.label, fraction.before.strip()
    if label.role is Role.NONE:
        # In `acc 90% (450/500)` it is the accuracy again.
        after_metric = previous and previous.label.metric and previous.label.role is not Role.LOSS
        return not (after_metric and separator.lstrip("% ") == "(")
    if label.role is Role.EPOCH or label.metric or label.name in _ROUNDS:
        return False
    return separator.endswith("[") or label.name in labels.TRAINING


def _rank_as_loss(field: Field, fields: list[Field]) -> int:
    """Return the priority of a loss that is not called one, as in `total: 1.2`, or else 0."""
    name = field.label.name.removeprefix("train_")
    if name in ("total", "tot"):
        so_far = fields[: fields.index(field) + 1]
        other_sum = any(each.label.words & _OTHER_SUMS for each in so_far)
        other_sum |= any(each.label.words & {"mem", "memory"} for each in so_far[-2:])
        fractional = not (field.whole and math.isfinite(field.value)) and not field.clock
        has_unit = field.has_unit or _UNIT.match(field.after)
        return labels.MEAN_LOSS if fractional and not (other_sum or has_unit or field.total) else 0
    if name.removeprefix("cross_") not in _OTHER_LOSS_NAMES:
        return 0
    if name == "entropy" and "cross" not in field.label.words:
        return 0
    return 0 if any(each.label.role is Role.LOSS for each in fields) else labels.PART_LOSS


def _are_epoch_and_step(first: Field, second: Field) -> bool:
    """Return whether two numbers are laid out as an epoch and then a step."""
    if not first.whole:
        return False
    separator = second.before.strip()
    if separator == ",":  # `[3, 2000]` or `[train: 3, 50 / 1000]`
        opens = first.before.endswith("[") or (first.label.name == "train" and bool(second.total))
        return opens and second.after.startswith("]")
    # `Train: 3 [10/500]` or `[3/25][10/500]`
    bracketed = separator in ("[", "][", "] [", "%) [")
    return bracketed and bool(second.total) and first.label.name in ("", "train")


def _is_an_index(field: Field, separator: str) -> bool:
    """Return whether the number is part of the next number's name, as in `loss[1]=0.65`."""
    figure = field.label.role in (Role.LOSS, Role.TIME) or field.label.metric
    return (
        figure
        and field.whole
        and math.isfinite(field.value)
        and separator.lstrip("]) ") in (":", "=")
    )
